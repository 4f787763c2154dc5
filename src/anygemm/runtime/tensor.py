"""An array on a device."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from anygemm.core.errors import ArgumentError
from anygemm.runtime.device import Device
from anygemm.runtime.engine import Engine
from anygemm.runtime.pool import Allocation
from anygemm.runtime.views import View


class Tensor:
    """f32, f16, i32 or bool values on a device, made by `asarray` or by a product."""

    __slots__ = ("_device", "_dtype", "_engine", "_memory", "_view")

    def __init__(
        self, device: Device, engine: Engine, memory: Allocation, dtype: np.dtype[Any], view: View
    ) -> None:
        self._device, self._engine, self._memory = device, engine, memory
        self._dtype, self._view = dtype, view

    @property
    def device(self) -> Device:
        return self._device

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self._view.shape

    @property
    def ndim(self) -> int:
        return len(self._view.shape)

    @property
    def mT(self) -> Tensor:
        """A view with the last two axes swapped."""
        shape, strides, offset = self._view
        if len(shape) < 2:
            raise ArgumentError(f"`.mT` needs two axes or more, and the shape is {shape}.")
        return self._viewed(
            View(shape[:-2] + shape[:-3:-1], strides[:-2] + strides[:-3:-1], offset)
        )

    def __getitem__(self, key: Any) -> Tensor:
        """A view, by NumPy's basic indexing."""
        return self._viewed(self._view.indexed(key))

    def __repr__(self) -> str:
        return f"<Tensor {self._dtype} {list(self.shape)} on {self._device.id}>"

    def numpy(self) -> NDArray[Any]:
        """Wait for the values, and copy them to the host."""
        view, item, reach = self._view, self._dtype.itemsize, self._view.reach()
        data = self._engine.download(self._memory, reach.start * item, len(reach) * item)
        if not reach:
            return np.empty(view.shape, self._dtype)
        strides = [stride * item for stride in view.strides]
        start = (view.offset - reach.start) * item
        return np.asarray(np.ndarray(view.shape, self._dtype, data, start, strides), order="C")

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ArgumentError("A Tensor reaches NumPy only by a copy; leave out `copy=False`.")
        return np.asarray(self.numpy(), dtype)

    def _viewed(self, view: View) -> Tensor:
        return Tensor(self._device, self._engine, self._memory, self._dtype, view)
