"""Turns operators into steps, as late as it can, so that neighbours share one."""

from collections.abc import Callable, Sequence
from math import prod

import numpy as np

from anygemm.core.caps import Caps
from anygemm.core.op import F16, F32, I32, I64, Array, DType, Shape
from anygemm.core.terms import Call, Number, Read, Term, parts, sources
from anygemm.core.views import View
from anygemm.onnx import fusion
from anygemm.onnx.steps import ElementwiseStep, Step
from anygemm.onnx.values import Lazy, Placed, Storage, Value, reshaped, with_views
from anygemm.ops.compact import compacted
from anygemm.planner.elementwise import most_inputs

MOST_FOLDED = 1 << 24  # elements; a small file could otherwise ask the host for any amount
_MOST_PARTS = 64  # of one formula
_F16_RANGE = float(np.finfo(np.float16).max)


class Builder:
    """With `halved`, f32 values are held in f16 from the first product or norm on.

    What lies before those stays in f32, since masks are often built from huge numbers.
    """

    def __init__(self, caps: Caps, halved: bool) -> None:
        self.caps, self.halved = caps, halved
        self.steps: list[Step] = []
        self.label = ""  # of the node being traced
        self.index_bounds: dict[Storage, int] = {}  # for the inputs that are indices of a table

    def held(self, dtype: DType, narrow: bool = False) -> DType:
        """The type in which to hold values. `narrow` allows f16 for f32."""
        if dtype == F32 and narrow and self.halved:
            return F16
        return I32 if dtype == I64 else dtype

    def held_like(self, dtype: DType, *terms: Term) -> DType:
        return self.held(dtype, any(it.storage.dtype == F16 for it in sources(*terms)))

    def emit(self, step: Step, dtype: DType, labels: Sequence[str] = ()) -> Lazy:
        """Append a step, and return what it writes."""
        step.labels = list(dict.fromkeys([*step.labels, *labels, self.label]))
        if prod(step.out.view.shape):
            self.steps.append(step)
            return Lazy(step.out.view.shape, dtype, Read(step.out), step)
        return Lazy(step.out.view.shape, dtype, Read(step.out))

    def lazy(self, value: Value) -> Lazy:
        if isinstance(value, Lazy):
            return value
        distinct, _ = compacted(value)
        if distinct.size != 1:
            return Lazy(value.shape, value.dtype, Read(self.place(value)))
        is_float = value.dtype.kind == "f"
        number = narrowed(distinct, F32 if is_float else I32)
        return Lazy(value.shape, value.dtype, Number(number.view(np.uint32).item(), is_float))

    def place(self, value: Value, narrow: bool = False) -> Placed:
        """Where a value lies, once computed. `narrow` asks for what a product takes."""
        dtype = self.held(value.dtype, narrow)
        if not isinstance(value, Lazy):
            distinct, view = compacted(value)
            if dtype == F16 != value.dtype and not _fits_f16(distinct):
                dtype = F32
            return Placed(Storage(dtype, distinct.size, constant=distinct), view)
        placed = value.placed
        if placed and (not narrow or placed.storage.dtype == dtype):
            return placed
        if placed:  # other readers keep the wider copy
            return self.copy(value, dtype)
        placed = self.copy(value, dtype if narrow else self.held_like(value.dtype, value.term))
        value.term, value.labels = Read(placed), ()
        return placed

    def copy(self, value: Value, dtype: DType) -> Placed:
        """Compute a value into contiguous storage of its own."""
        out = Placed.fresh(dtype, value.shape)
        self.write(value, out)
        return out

    def write(self, value: Value, out: Placed) -> None:
        lazy = self.lazy(value)
        step = ElementwiseStep(out, lazy.term)
        self.emit(step, lazy.dtype, lazy.labels)
        step.labels = list(lazy.labels) or step.labels

    def apply(self, function: str, *values: Value, dtype: DType | None = None) -> Lazy:
        """A function of `kernels.graph.functions`, broadcast as in NumPy."""
        shape = np.broadcast_shapes(*(value.shape for value in values))
        dtype = dtype or values[0].dtype
        arguments = [self.lazy(value) for value in values]
        if step := fusion.join(function, arguments, shape, dtype, self.caps):
            self.steps.remove(step)  # it now runs here, after all that it has come to read
            return self.emit(step, dtype, [it for lazy in arguments for it in lazy.labels])
        while True:
            terms = [with_views(it.term, lambda view: view.broadcast(shape)) for it in arguments]
            term = Call(function, tuple(terms))
            if len(sources(term)) <= most_inputs(self.caps) and _length(term) <= _MOST_PARTS:
                labels = [label for it in arguments for label in it.labels]
                return Lazy(shape, dtype, term, labels=tuple(dict.fromkeys([*labels, self.label])))
            self.place(max(arguments, key=lambda it: _length(it.term)))

    def rearranged(self, value: Value, change: Callable[[View], View]) -> Value:
        """A view. `change` may look only at shapes, since each operand of a formula has it done."""
        if isinstance(value, Lazy):
            shape = change(View.contiguous(value.shape)).shape
            return Lazy(shape, value.dtype, with_views(value.term, change), labels=value.labels)
        distinct, view = compacted(value)
        return change(view).over(np.ascontiguousarray(distinct))

    def reshape(self, value: Value, shape: Shape) -> Value:
        if prod(shape) != value.size or min(shape, default=0) < 0:
            raise ValueError(f"the shape {value.shape} cannot become {shape}")
        if shape == value.shape:
            return value
        if not isinstance(value, Lazy) and (value.size <= MOST_FOLDED or value.flags.c_contiguous):
            return value.reshape(shape)
        lazy = self.lazy(value)
        if not all(reshaped(it.view, shape) for it in sources(lazy.term)):
            copied = self.copy(lazy, self.held_like(lazy.dtype, lazy.term))
            lazy = Lazy(lazy.shape, lazy.dtype, Read(copied))
        return self.rearranged(lazy, lambda view: reshaped(view, shape) or view)

    def transpose(self, value: Value, axes: Sequence[int]) -> Value:
        if sorted(axes) != list(range(value.ndim)):
            raise ValueError(f"{list(axes)} is no order of {value.ndim} axes")
        if isinstance(value, Lazy) and (laid := fusion.lay_out_for(value, axes)):
            return Lazy(laid.view.shape, value.dtype, Read(laid))
        return self.rearranged(value, lambda view: view.permuted(*axes))

    def slice(self, value: Value, axis: int, part: slice | int) -> Value:
        key = (*[slice(None)] * axis, part)
        return self.rearranged(value, lambda view: view.indexed(key))

    def broadcast(self, value: Value, shape: Shape) -> Value:
        if np.broadcast_shapes(value.shape, shape) != shape:
            raise ValueError(f"the shape {value.shape} does not broadcast to {shape}")
        return self.rearranged(value, lambda view: view.broadcast(shape))


def foldable(size: int, *values: Value) -> list[Array] | None:
    """The values, if the host has them all and should compute a result of that size."""
    arrays = [value for value in values if not isinstance(value, Lazy)]
    return arrays if len(arrays) == len(values) and size <= MOST_FOLDED else None


def narrowed(array: Array, dtype: DType) -> Array:
    """As the device holds it."""
    if array.dtype == I64 and array.size and not -(2**31) <= array.min() <= array.max() < 2**31:
        raise ValueError(
            f"integers from {array.min()} to {array.max()} pass the range of int32, in which the "
            "device holds them"
        )
    return np.ascontiguousarray(array, dtype)


def _fits_f16(array: Array) -> bool:
    return not array.size or bool(array.min() >= -_F16_RANGE and array.max() <= _F16_RANGE)


def _length(term: Term) -> int:
    return sum(1 for _ in parts(term))
