"""An array on a device, without the operators that run ops."""

from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from anygemm.core.errors import ArgumentError
from anygemm.core.op import DType, TensorSpec
from anygemm.core.views import View
from anygemm.runtime.device import Device
from anygemm.runtime.engine import Engine
from anygemm.runtime.pool import Allocation


class BaseTensor:
    """What ops take. They give the class that they were given, so none imports `Tensor`."""

    __slots__ = ("_device", "_dtype", "_engine", "_memory", "_spec", "_view")

    def __init__(
        self, device: Device, engine: Engine, memory: Allocation, spec: TensorSpec
    ) -> None:
        self._device, self._engine, self._memory = device, engine, memory
        self._view, self._dtype = self._spec = spec

    @property
    def device(self) -> Device:
        return self._device

    @property
    def dtype(self) -> DType:
        return self._dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self._view.shape

    @property
    def ndim(self) -> int:
        return len(self._view.shape)

    @property
    def mT(self) -> Self:
        """A view with the last two axes swapped."""
        if self.ndim < 2:
            raise ArgumentError(f"`.mT` needs two axes or more, and the shape is {self.shape}.")
        return self._viewed(self._view.transposed())

    @property
    def T(self) -> Self:
        """A view with all axes reversed."""
        shape, strides, offset = self._view
        return self._viewed(View(shape[::-1], strides[::-1], offset))

    def __getitem__(self, key: Any) -> Self:
        """A view, by NumPy's basic indexing."""
        return self._viewed(self._view.indexed(key))

    def __repr__(self) -> str:
        return f"<Tensor {self._dtype} {list(self.shape)} on {self._device.id}>"

    def numpy(self) -> NDArray[Any]:
        """Wait for the values, and copy them to the host."""
        view, item, reach = self._view, self._dtype.itemsize, self._view.reach()
        data = self._engine.download(self._memory, reach.start * item, len(reach) * item)
        fetched = View(view.shape, view.strides, view.offset - reach.start)
        return np.asarray(fetched.over(data.view(self._dtype)), order="C")

    def _viewed(self, view: View) -> Self:
        return type(self)(self._device, self._engine, self._memory, TensorSpec(view, self._dtype))
