"""What the operations on Tensors share: where their operands lie, and running one op on them."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from anygemm.core.bfloat16 import is_float
from anygemm.core.errors import ArgumentError
from anygemm.core.op import DType, Shape, TensorSpec
from anygemm.core.ops.elementwise import Elementwise, StridedOp
from anygemm.core.terms import Read
from anygemm.core.views import GRAIN, View
from anygemm.ops.arrays import held_array
from anygemm.ops.batching import broadcast_shape
from anygemm.ops.compact import compacted
from anygemm.ops.operands import allocated, downloaded, require_together, resident
from anygemm.ops.types import cast
from anygemm.runtime import discovery
from anygemm.runtime.device import Device
from anygemm.runtime.engine import Engine
from anygemm.runtime.internals import engine_of, memory_of, spec_of
from anygemm.runtime.pool import Allocation
from anygemm.runtime.tensor import BaseTensor

_NAMES = "x0", "x1", "x2"


class Place:
    """A call's device: that of its Tensors. With none, the result goes back to the host."""

    __slots__ = ("_anchor", "device", "engine")

    def __init__(
        self, named: Sequence[tuple[str, Any]], device: Device | str | None = None
    ) -> None:
        for what, anchor in named:
            if isinstance(anchor, BaseTensor):
                self.engine = require_together(anchor, what, named, device)
                self.device = anchor.device
                self._anchor: BaseTensor | None = anchor
                return
        self.device, self._anchor = discovery.device(device), None
        self.engine = engine_of(self.device)

    def tensor(self, operand: Any, what: str) -> BaseTensor:
        if isinstance(operand, BaseTensor):
            return operand
        self.engine.refuse_while_recording("An operation on NumPy arrays")
        distinct, view = compacted(held_array(operand, what))
        memory = resident(distinct, self.engine)
        return BaseTensor(self.device, self.engine, memory, TensorSpec(view, distinct.dtype))

    def number(self, value: float, dtype: DType) -> BaseTensor:
        """In a buffer, since each constant in a formula would need a pipeline of its own."""
        try:
            with np.errstate(over="ignore"):
                data = np.array(float(value) if is_float(dtype) else value, dtype).tobytes()
        except (OverflowError, ValueError):
            raise ArgumentError(
                f"{dtype} cannot hold {value}. Convert the Tensor with `.astype` first."
            ) from None
        spec = TensorSpec(View((), ()), dtype)
        return BaseTensor(self.device, self.engine, _uploaded(self.engine, data), spec)

    def allocated(self, spec: TensorSpec) -> BaseTensor:
        return allocated(self.device, self.engine, spec, self._anchor)

    def result(self, y: BaseTensor) -> Any:
        return downloaded(y, None) if self._anchor is None else y


@lru_cache(maxsize=256)
def _uploaded(engine: Engine, data: bytes) -> Allocation:
    return engine.upload(np.frombuffer(data, np.uint8))


def is_number(operand: Any) -> bool:
    """Python's own, as against NumPy's, which have a type."""
    return type(operand) in (float, int, bool)


def viewed(t: BaseTensor, view: View) -> BaseTensor:
    return type(t)(t.device, engine_of(t), memory_of(t), TensorSpec(view, t.dtype))


def room(like: BaseTensor, shape: Shape, dtype: DType) -> BaseTensor:
    return allocated(like.device, engine_of(like), TensorSpec(View.contiguous(shape), dtype), like)


def spread(spec: TensorSpec, shape: Shape) -> TensorSpec:
    return TensorSpec(spec.view.broadcast(shape), spec.dtype)


def run(op: StridedOp, y: BaseTensor, xs: Sequence[BaseTensor]) -> None:
    if 0 not in op.y.view.shape:
        operands = {"y": memory_of(y), **dict(zip(_NAMES, map(memory_of, xs), strict=False))}
        engine_of(y).run(op, operands)  # type: ignore[arg-type]


def collides(y: BaseTensor, x: BaseTensor) -> bool:
    """Whether one invocation might write a word of y that another reads of x."""
    if memory_of(y) is not memory_of(x) or (spec_of(y) == spec_of(x) and y.dtype.itemsize == 4):
        return False
    written, read = spec_of(y).view.reach(), spec_of(x).view.reach()
    return written.start < read.stop + GRAIN and read.start < written.stop + GRAIN


def copy_into(y: BaseTensor, x: BaseTensor) -> None:
    """With broadcasting and conversion, and as if all of x were read first."""
    if memory_of(y) is memory_of(x) and spec_of(y) == spec_of(x):
        return
    if collides(y, x):
        x = converted(x, x.dtype)
    run(_copy(spec_of(y), spec_of(x)), y, (x,))


@lru_cache(maxsize=2048)
def _copy(y: TensorSpec, x: TensorSpec) -> Elementwise:
    shape, view = y.view.shape, x.view
    while len(view.shape) > len(shape) and view.shape[0] == 1:
        view = view.indexed(0)
    if broadcast_shape(view.shape, shape) != shape:
        raise ArgumentError(f"Values of shape {x.view.shape} do not broadcast to {shape}.")
    source = TensorSpec(view.broadcast(shape), x.dtype)
    return Elementwise(y, (source,), cast(Read(0), x.dtype, y.dtype))


def converted(t: BaseTensor, dtype: DType) -> BaseTensor:
    """A contiguous copy."""
    copy_into(y := room(t, t.shape, dtype), t)
    return y
