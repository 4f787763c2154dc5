"""`Tensor`: an array on a device, with Python's operators and the array protocols."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from anygemm.core.errors import ArgumentError
from anygemm.core.op import Array
from anygemm.ops.arrays import float_array, real_array
from anygemm.ops.matmul import matmul
from anygemm.ops.operands import described, resident
from anygemm.runtime import discovery
from anygemm.runtime.device import Device
from anygemm.runtime.internals import engine_of
from anygemm.runtime.tensor import BaseTensor

_DLPACK_CPU = 1, 0


class Tensor(BaseTensor):
    """f32, f16, i32 or bool values on a device, made by `asarray` or by a product."""

    __slots__ = ()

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
        product: Tensor = matmul(self, other)
        return product

    def __rmatmul__(self, other: ArrayLike) -> Tensor:
        product: Tensor = matmul(other, self)
        return product

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ArgumentError("A Tensor reaches NumPy only by a copy; leave out `copy=False`.")
        return np.asarray(self.numpy(), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        """`array @ tensor` arrives here, and runs on the device. All else runs on a host copy."""
        if ufunc is np.matmul and method == "__call__" and options.keys() <= {"out"}:
            return matmul(*inputs, out=options.get("out", (None,))[0])
        written = inputs[:1] if method == "at" else options.get("out", ())
        if any(isinstance(target, Tensor) for target in written):
            return NotImplemented
        options = {name: _on_host(value) for name, value in options.items()}
        return getattr(ufunc, method)(*map(_on_host, inputs), **options)

    def __dlpack__(self, *, copy: bool | None = None, **options: Any) -> Any:
        """Exports a host copy. PyTorch's `as_tensor` knows this protocol, and not `__array__`."""
        if copy is False:
            raise BufferError("A Tensor leaves its device only by a copy; leave out `copy=False`.")
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CPU


def _on_host(value: Any) -> Any:
    return value.numpy() if isinstance(value, Tensor) else value


def asarray(a: ArrayLike | Tensor, device: Device | str | None = None) -> Tensor:
    """Copy an array to a device. A Tensor that is already there is returned as it is.

    f32, f16 and bool keep their type, integers become i32, and wider floats become f32.
    """
    if isinstance(a, Tensor) and (device is None or discovery.device(device) is a.device):
        return a
    array, target = real_array(a, "The array"), discovery.device(device)
    if array.dtype.kind in "iu":
        limits = np.iinfo(np.int32)
        if array.size and not limits.min <= int(array.min()) <= int(array.max()) <= limits.max:
            raise ArgumentError(
                f"Tensors hold integers as int32, and these run from {array.min()} to "
                f"{array.max()}. Convert them to float32 if they are to be multiplied."
            )
        array = array.astype(np.int32, copy=False)
    elif array.dtype.kind != "b":
        array = float_array(array, "The array")
    engine = engine_of(target)
    return Tensor(target, engine, resident(array, engine), described(array))
