"""A prologue as a pass of its own, for a kernel or a device that cannot take it in a product."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from math import prod
from typing import TypeVar

from anygemm.core.caps import Caps
from anygemm.core.errors import SizeError
from anygemm.core.op import F32, TensorSpec
from anygemm.core.ops.elementwise import RESULT, Elementwise, Rowwise
from anygemm.core.ops.matmul import DTYPES, FloatType, Glu, Matmul
from anygemm.core.plan import Dispatch, Extent
from anygemm.core.terms import Call, Read
from anygemm.core.views import View
from anygemm.planner.elementwise import plan_elementwise, plan_rows
from anygemm.planner.family import Schedule

Product = TypeVar("Product", bound=Matmul)


class PrePassSchedule:
    """The pass writes x as `dtype` to scratch, after what the product without a prologue uses."""

    def __init__(
        self, op: Product, caps: Caps, dtype: FloatType, schedule: Callable[[Product], Schedule]
    ) -> None:
        self._op, self._caps = op, caps
        shape, strides, offset = op.spec("x").view
        # What a batch repeats is computed once.
        sizes = [axis.size if axis.x else 1 for axis in op.batch]
        self._x = View((*sizes, *shape[-2:]), strides, offset)
        self._result = TensorSpec(View.contiguous(self._x.shape), DTYPES[dtype])
        bare = op._replace(prologue=None, x=op.x._replace(dtype=dtype))
        self._product = schedule(bare.placed("x", self._result.view.broadcast(shape)))
        self.splits, alignment = self._product.splits, max(caps.binding_alignment, 16)
        self._start = -(-self._product.scratch_bytes // alignment) * alignment
        nbytes = max(prod(self._x.shape), 1) * DTYPES[dtype].itemsize
        self.scratch_bytes = self._start + -(-nbytes // 16) * 16
        if self.scratch_bytes > caps.max_buffer_bytes:
            raise SizeError(
                f"The norm or gate of x needs {self.scratch_bytes:,} bytes, and a buffer of "
                f"{caps.name} holds {caps.max_buffer_bytes:,}. Pass fewer rows at a time."
            )

    def dispatches(self) -> Iterator[Dispatch]:
        if prod(self._x.shape):
            yield from self._pre_pass()
        yield from moved(self._product.dispatches(), {"x": ("scratch", self._start)})

    def _pre_pass(self) -> Iterator[Dispatch]:
        prologue, x = self._op.prologue, TensorSpec(self._x, DTYPES[self._op.x.dtype])
        places = {"x0": ("x", 0), "y": ("scratch", self._start)}
        if isinstance(prologue, Glu):
            up = x._replace(view=x.view._replace(offset=x.view.offset + prologue.up))
            gated = Call("multiply", (Call(prologue.activation, (Read(0),)), Read(1)))
            gate = Elementwise(self._result, (x, up), gated)
            return moved(plan_elementwise(gate, self._caps), {**places, "x1": ("x", 0)})
        assert prologue
        weight = TensorSpec(View.contiguous(x.view.shape[-1:]).broadcast(x.view.shape), F32)
        weighted = Call("multiply", (Read(RESULT), Read(1)))
        norm = Rowwise(self._result, (x, weight), "rms", Read(0), weighted, prologue.epsilon)
        return moved(plan_rows(norm, self._caps), {**places, "x1": ("norm", 0)})


class PostNormSchedule:
    """The pass writes "joined", which the product without a post-norm then reads as its x."""

    def __init__(self, op: Matmul, caps: Caps, product: Schedule) -> None:
        self._op, self._caps, self._product = op, caps, product
        self.splits, self.scratch_bytes = product.splits, product.scratch_bytes

    def dispatches(self) -> Iterator[Dispatch]:
        x, post_norm = self._op.spec("x"), self._op.post_norm
        assert post_norm
        weight, gain = (TensorSpec(View(x.view.shape, (0, step)), F32) for step in (1, 0))
        joined = Call("add", (Read(1), Call("multiply", (Read(RESULT), Read(2)))))
        read = {"x": x, "stream": x, "post_norm": weight}
        if post_norm.has_gain:
            read["gain"], joined = gain, Call("multiply", (joined, Read(3)))
        rows = Rowwise(x, tuple(read.values()), "rms", Read(0), joined, post_norm.epsilon)
        places = {f"x{number}": (name, 0) for number, name in enumerate(read)}
        yield from moved(plan_rows(rows, self._caps), {**places, "y": ("joined", 0)})
        yield from moved(self._product.dispatches(), {"x": ("joined", 0)})


def moved(
    dispatches: Iterable[Dispatch], places: Mapping[str, tuple[str, int]]
) -> Iterator[Dispatch]:
    """`places` gives for some operands the one in which they lie, and from which byte."""

    def inside(extent: Extent) -> Extent:
        operand, start = places.get(extent.operand, (extent.operand, 0))
        return Extent(operand, start + extent.offset, extent.size)

    for dispatch in dispatches:
        yield replace(dispatch, buffers={name: inside(it) for name, it in dispatch.buffers.items()})
