"""An array on a device."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from anygemm.core.errors import ArgumentError
from anygemm.core.views import View
from anygemm.runtime.device import Device
from anygemm.runtime.engine import Engine
from anygemm.runtime.pool import Allocation


class Tensor:
    """f32, f16, i32 or bool values on a device, made by `asarray` or by a product."""

    __slots__ = ("_device", "_dtype", "_engine", "_memory", "_view")

    _matmul: ClassVar[Callable[..., Any]]  # set by `ops`, which this layer may not import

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
        if self.ndim < 2:
            raise ArgumentError(f"`.mT` needs two axes or more, and the shape is {self.shape}.")
        return self._viewed(self._view.transposed())

    @property
    def T(self) -> Tensor:
        """A view with all axes reversed."""
        shape, strides, offset = self._view
        return self._viewed(View(shape[::-1], strides[::-1], offset))

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("A Tensor with no axes has no length.")
        return self.shape[0]

    # Python's defaults for these would answer for the object, and not for its values.
    def __bool__(self) -> bool:
        return bool(self.numpy())

    def __float__(self) -> float:
        return float(self.numpy())

    def __eq__(self, other: object) -> Any:
        return self.numpy() == _on_host(other)

    def __ne__(self, other: object) -> Any:
        return self.numpy() != _on_host(other)

    def __imatmul__(self, other: ArrayLike | Tensor) -> Tensor:
        raise ArgumentError("`t @= u` would overwrite t while it is read. Write `t = t @ u`.")

    def __matmul__(self, other: ArrayLike | Tensor) -> Tensor:
        product: Tensor = Tensor._matmul(self, other)
        return product

    def __rmatmul__(self, other: ArrayLike) -> Tensor:
        product: Tensor = Tensor._matmul(other, self)
        return product

    def __getitem__(self, key: Any) -> Tensor:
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

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ArgumentError("A Tensor reaches NumPy only by a copy; leave out `copy=False`.")
        return np.asarray(self.numpy(), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        """`array @ tensor` arrives here, and runs on the device. All else runs on a host copy."""
        if ufunc is np.matmul and method == "__call__" and options.keys() <= {"out"}:
            return Tensor._matmul(*inputs, out=options.get("out", (None,))[0])
        written = inputs[:1] if method == "at" else options.get("out", ())
        if any(isinstance(target, Tensor) for target in written):
            return NotImplemented
        options = {name: _on_host(value) for name, value in options.items()}
        return getattr(ufunc, method)(*map(_on_host, inputs), **options)

    def _viewed(self, view: View) -> Tensor:
        return Tensor(self._device, self._engine, self._memory, self._dtype, view)


def _on_host(value: Any) -> Any:
    return value.numpy() if isinstance(value, Tensor) else value
