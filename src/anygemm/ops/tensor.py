"""`Tensor`: an array on a device, with Python's operators and the array protocols."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from anygemm.core.bfloat16 import is_bfloat16
from anygemm.core.errors import ArgumentError
from anygemm.core.op import Array
from anygemm.ops import shapes
from anygemm.ops.arrays import held_array, real_array
from anygemm.ops.eager import Place, converted, copy_into, is_number
from anygemm.ops.elements import apply
from anygemm.ops.matmul import matmul
from anygemm.ops.operands import described, resident
from anygemm.ops.rows import reduced
from anygemm.ops.types import held_type
from anygemm.runtime import discovery
from anygemm.runtime.device import Device
from anygemm.runtime.internals import engine_of
from anygemm.runtime.tensor import BaseTensor

_DLPACK_CPU = 1, 0
_DELEGATING = {
    *(np.sum, np.mean, np.max, np.amax, np.min, np.amin, np.argmax, np.argmin),
    *(np.reshape, np.transpose, np.moveaxis, np.rollaxis),
}
"""NumPy's functions that would call a method of Tensor."""

Axes = int | tuple[int, ...] | None


def _operator(function: str, form: str = "plain") -> Callable[[Tensor, Any], Tensor]:
    """With an array or a scalar of NumPy's, it is left to NumPy, which works on a host copy."""

    def method(self: Tensor, other: Any) -> Any:
        if not (isinstance(other, Tensor) or is_number(other)):
            return NotImplemented
        operands = (other, self) if form == "reflected" else (self, other)
        return apply(function, *operands, out=self if form == "in place" else None)

    return method


def _operators(function: str) -> list[Callable[[Tensor, Any], Tensor]]:
    return [_operator(function, form) for form in ("plain", "reflected", "in place")]


class Tensor(BaseTensor):
    """Values on a device. Each operation returns at once, and its work follows there."""

    __slots__ = ()

    __add__, __radd__, __iadd__ = _operators("add")
    __sub__, __rsub__, __isub__ = _operators("subtract")
    __mul__, __rmul__, __imul__ = _operators("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _operators("divide")
    __pow__, __rpow__, __ipow__ = _operators("power")
    __and__, __rand__, __iand__ = _operators("and")
    __or__, __ror__, __ior__ = _operators("or")
    __xor__, __rxor__, __ixor__ = _operators("xor")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")

    def __neg__(self) -> Tensor:
        return cast(Tensor, apply("negative", self))

    def __abs__(self) -> Tensor:
        return cast(Tensor, apply("abs", self))

    def __invert__(self) -> Tensor:
        return cast(Tensor, apply("not", self))

    def __setitem__(self, key: Any, value: ArrayLike | Tensor) -> None:
        place = Place((("t", self), ("value", value)))
        number: Any = value.item() if isinstance(value, np.generic) else value
        if is_number(number):
            copy_into(self[key], place.number(number, self.dtype))
        elif isinstance(value, Tensor):
            copy_into(self[key], value)
        else:  # converted here, since float32 or int32 on the way might not hold it
            array = real_array(value, "value").astype(self.dtype, copy=False)
            copy_into(self[key], place.tensor(array, "value"))

    def astype(self, dtype: DTypeLike) -> Tensor:
        """A contiguous copy. Floats saturate as they become integers."""
        return cast(Tensor, converted(self, held_type(dtype)))

    def reshape(self, *shape: Any) -> Tensor:
        """A view if strides allow one, and else a copy. One size may be -1."""
        return cast(Tensor, shapes.reshape(self, shape[0] if len(shape) == 1 else shape))

    def transpose(self, *axes: Any) -> Tensor:
        """A view with its axes in this order, or else reversed."""
        if not axes or axes[0] is None:
            return self.T
        return cast(Tensor, shapes.transpose(self, axes[0] if len(axes) == 1 else axes))

    def sum(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        """Floats are summed in f32, and the rest in int32."""
        return cast(Tensor, reduced("sum", self, axis, keepdims))

    def mean(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        return cast(Tensor, reduced("mean", self, axis, keepdims))

    def max(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        return cast(Tensor, reduced("max", self, axis, keepdims))

    def min(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        return cast(Tensor, reduced("min", self, axis, keepdims))

    def argmax(self, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
        """The first place of the largest value, as int32."""
        return cast(Tensor, reduced("argmax", self, axis, keepdims))

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError(
                "A Tensor with no axes has no length. If an older PyTorch asks for one, convert "
                "with `torch.from_dlpack`."
            )
        return self.shape[0]

    # Python's defaults for these would answer for the object, and not for its values.
    def __bool__(self) -> bool:
        return bool(self.numpy())

    def __float__(self) -> float:
        return float(self.numpy())

    def __int__(self) -> int:
        return int(self.numpy())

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

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        """NumPy's functions give arrays, even those that a Tensor has as methods."""
        if function in _DELEGATING:
            args = (*map(_on_host, args[:1]), *args[1:])
            options = {name: _on_host(it) if name == "a" else it for name, it in options.items()}
        return np.empty(0).__array_function__(function, (np.ndarray,), args, options)

    def __dlpack__(self, *, copy: bool | None = None, **options: Any) -> Any:
        """Exports a host copy. PyTorch's `as_tensor` knows this protocol, and not `__array__`."""
        if copy is False:
            raise BufferError("A Tensor leaves its device only by a copy; leave out `copy=False`.")
        values: Any = self.numpy()
        if is_bfloat16(self.dtype) and (torch := sys.modules.get("torch")):  # NumPy exports none
            values = torch.from_numpy(values.view(np.int16)).view(torch.bfloat16)
        return values.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CPU


def _on_host(value: Any) -> Any:
    return value.numpy() if isinstance(value, Tensor) else value


def asarray(a: ArrayLike | Tensor, device: Device | str | None = None) -> Tensor:
    """Copy an array to a device. A Tensor that is already there is returned as it is.

    f32, f16, bf16 and bool keep their type, integers become i32, and wider floats become f32.
    """
    if isinstance(a, Tensor) and (device is None or discovery.device(device) is a.device):
        return a
    array, target = held_array(a, "The array"), discovery.device(device)
    engine = engine_of(target)
    return Tensor(target, engine, resident(array, engine), described(array))
