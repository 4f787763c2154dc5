"""Turns functions of values into steps, as late as it can, so that neighbours share one."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from math import prod

import numpy as np

from anygemm.core.caps import Caps
from anygemm.core.interrupts import safe_point
from anygemm.core.op import F16, F32, I32, I64, Array, DType, Op, Shape, TensorSpec
from anygemm.core.ops.elementwise import PLACES, SCANS, RowKind
from anygemm.core.terms import Call, Number, Read, Term, parts, sources
from anygemm.core.views import View
from anygemm.graph import fusion
from anygemm.graph.executable import Executable
from anygemm.graph.memory import Workspace, share_buffers
from anygemm.graph.steps import (
    ElementwiseStep,
    GatherStep,
    LinearStep,
    OpStep,
    ProductStep,
    RowsStep,
    Specs,
)
from anygemm.graph.values import (
    Lazy,
    Placed,
    Step,
    Storage,
    Value,
    fits_f16,
    narrowed,
    with_views,
)
from anygemm.ops import embedding
from anygemm.ops.compact import compacted
from anygemm.planner.cutting import is_contiguous, reshaped
from anygemm.planner.elementwise import most_inputs
from anygemm.runtime.internals import stored_of
from anygemm.runtime.pool import Allocation
from anygemm.runtime.weight import Weight, uploaded

MOST_FOLDED = 1 << 24  # elements; a small file could otherwise ask the host for any amount
_MOST_PARTS = 64  # of one formula
_broadcast_shapes = lru_cache(maxsize=2048)(np.broadcast_shapes)

Waves = Callable[[Sequence[Step]], list[list[Step]]]


class Builder:
    """With `halved`, f32 values are held in f16 from the first product or norm on.

    What lies before those stays in f32, since masks are often built from huge numbers. So does any
    formula of such numbers, and at either precision a sum of f16 values.
    With only `Caps` for a workspace it traces dry: it tells its steps, and cannot compile.
    """

    def __init__(
        self,
        workspace: Workspace | Caps,
        halved: bool = False,
        precision: str | None = None,
        in_waves: Waves = fusion.in_waves,
    ) -> None:
        self.precision = precision  # of products
        self.caps = workspace if isinstance(workspace, Caps) else workspace.engine.caps
        self.halved, self._workspace = halved, workspace
        self._in_waves = in_waves
        self.label = ""  # of the steps that follow
        self.index_bounds: dict[Storage, int] = {}  # for the inputs that are indices of a table
        self.inputs: dict[str, Placed] = {}
        self.writers: dict[Storage, Step] = {}
        self._steps: list[Step] = []

    def input(self, name: str, shape: Shape, dtype: DType) -> Lazy:
        """A value that each run is fed."""
        placed = self.inputs[name] = Placed.fresh(self.held(dtype), shape)
        placed.storage.is_input = True
        return Lazy(shape, dtype, Read(placed))

    def state(self, memory: Allocation, spec: TensorSpec) -> Lazy:
        """A value that outlives runs, and that ops may write."""
        storage = Storage(spec.dtype, memory.nbytes // spec.dtype.itemsize, memory=memory)
        return Lazy(spec.view.shape, spec.dtype, Read(Placed(storage, spec.view)))

    def derived(self, how: Hashable, array: Array, make: Callable[[], Array]) -> Array:
        """Another form of a constant, which all executables share."""
        assert isinstance(self._workspace, Workspace)
        return self._workspace.made(how, [array], make)

    def stored(
        self, how: Hashable, arrays: Sequence[Array], make: Callable[[], tuple[Array, str, int]]
    ) -> Weight:
        """Constants as a weight, which all executables share. `make` gives rows, format and K."""
        workspace = self._workspace
        assert isinstance(workspace, Workspace)
        assert workspace.device
        return workspace.made(how, arrays, lambda: uploaded(*make(), workspace.device))

    def compile(self, outputs: Mapping[str, Value]) -> Executable:
        assert isinstance(self._workspace, Workspace)
        waves, results = self._finished(outputs)
        return Executable(self._workspace, waves, self.inputs, results)

    def steps(self, outputs: Mapping[str, Value]) -> list[Step]:
        """What `compile` would run."""
        return [step for wave in self._finished(outputs)[0] for step in wave]

    def buffer_sizes(self, outputs: Mapping[str, Value]) -> list[int]:
        """What `compile` would borrow from the workspace."""
        waves, results = self._finished(outputs)
        return share_buffers(waves, (it for it in results.values() if isinstance(it, Placed)))[1]

    def _finished(
        self, outputs: Mapping[str, Value]
    ) -> tuple[list[list[Step]], dict[str, Placed | Array]]:
        results = {name: self._output(name, value) for name, value in outputs.items()}
        kept = (it for it in results.values() if isinstance(it, Placed))
        waves = self._in_waves(fusion.live(self._steps, kept))
        return fusion.with_post_norms(waves, self.caps), results

    def _output(self, name: str, value: Value) -> Placed | Array:
        """In the model's type, and contiguous so that just its bytes are fetched."""
        if not isinstance(value, Lazy):
            return value
        self.label, dtype, step, placed = name, self.held(value.dtype), value.producer, value.placed
        if placed and placed.storage.dtype == dtype and is_contiguous(placed.view):
            return placed
        keeps_type = isinstance(step, ProductStep) and (step.residual or type(step) is LinearStep)
        if step and not keeps_type:
            self._steps.append(replace(step, out=Placed.fresh(dtype, value.shape)))
            return self._steps[-1].out
        return self.copy(value, dtype)

    def held(self, dtype: DType, narrow: bool = False) -> DType:
        """The type in which to hold values. `narrow` allows f16 for f32."""
        if dtype == F32 and narrow and self.halved:
            return F16
        return I32 if dtype == I64 else dtype

    def held_like(self, dtype: DType, *terms: Term) -> DType:
        read = [it.storage for it in sources(*terms)]
        if dtype == F16 and read and all(it.is_wide for it in read):
            return F32
        return self.held(dtype, any(it.dtype == F16 for it in read) and not _is_wide(*terms))

    def emit(self, step: Step, dtype: DType, labels: Sequence[str] = ()) -> Lazy:
        """Append a step, and return what it writes."""
        safe_point()
        step.labels = list(dict.fromkeys([*step.labels, *labels, self.label]))
        if prod(step.out.view.shape):
            self._steps.append(step)
            self.writers[step.out.storage] = step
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
            is_wide = self.halved and value.dtype == F32 and not fits_f16(distinct)
            held = Storage(F32 if is_wide else dtype, distinct.size, distinct, is_wide=is_wide)
            return Placed(held, view)
        placed, value.producer = value.placed, None  # a merge would now repeat that step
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
        out.storage.is_wide |= out.storage.dtype == F32 and _is_wide(lazy.term)
        self.emit(step, lazy.dtype, lazy.labels)
        step.labels = list(lazy.labels) or step.labels

    def elementwise(self, function: str, *values: Value, dtype: DType | None = None) -> Lazy:
        """A function of `core.functions`, broadcast as in NumPy."""
        shape = _broadcast_shapes(*[value.shape for value in values])
        dtype = dtype or values[0].dtype
        arguments = [self.lazy(value) for value in values]
        stays_wide = self.halved and _is_wide(*(it.term for it in arguments))
        step = None if stays_wide else fusion.epilogue(function, arguments, shape, dtype, self.caps)
        if step:
            return self.emit(step, dtype, [it for lazy in arguments for it in lazy.labels])
        while True:
            terms = [with_views(it.term, lambda view: view.broadcast(shape)) for it in arguments]
            term = Call(function, tuple(terms))
            if len(sources(term)) <= most_inputs(self.caps) and _length(term) <= _MOST_PARTS:
                labels = [label for it in arguments for label in it.labels]
                return Lazy(shape, dtype, term, labels=tuple(dict.fromkeys([*labels, self.label])))
            self.place(max(arguments, key=lambda it: _length(it.term)))

    def apply(
        self,
        make: Callable[[Specs], Op],
        results: Mapping[str, tuple[Shape, DType]],
        **given: Value,
    ) -> list[Lazy]:
        """Any op, made from the specs of its named operands. It may write those that are state."""
        operands = {name: self.place(value) for name, value in given.items()}
        state = [name for name, it in operands.items() if it.storage.memory]
        made = {name: Placed.fresh(dtype, shape) for name, (shape, dtype) in results.items()}
        operands, written = operands | made, (*made, *state)
        step = OpStep(operands[written[0]], make, operands, written)
        self.emit(step, step.out.storage.dtype)
        return [Lazy(it.view.shape, it.storage.dtype, Read(it)) for it in made.values()]

    def embedding(self, ids: Value, table: Weight, dtype: DType = F32) -> Lazy:
        """The rows of a stored weight that a vector of ids names."""

        def make(specs: Specs) -> Op:
            (op,) = embedding.describe(specs["ids"].view, stored_of(table), specs["y"])[1]
            return op

        operands = {"ids": self.place(ids), "y": Placed.fresh(dtype, (ids.size, table.shape[1]))}
        self.emit(OpStep(operands["y"], make, operands, ("y",), table), F32)
        return Lazy(operands["y"].view.shape, F32, Read(operands["y"]))

    def linear(
        self, x: Value, weight: Weight, bias: Value | None = None, precision: str | None = None
    ) -> Lazy:
        """x @ weight.T + bias. A norm or a gate before a matrix x is its prologue."""
        if isinstance(x, Lazy) and x.ndim != 2:
            self.place(x, narrow=not x.placed)
        rows = self.reshape(x, (prod(x.shape[:-1]), x.shape[-1]))
        fused = fusion.prologue(rows) if isinstance(rows, Lazy) and not self.halved else None
        source, prologue, norm = fused or (self.place(rows, narrow=True), None, None)
        out = Placed.fresh(source.storage.dtype, (*x.shape[:-1], weight.shape[0]))
        added = None if bias is None else self.place(bias)
        step = LinearStep(out, source, added, weight, prologue, norm, precision or self.precision)
        return self.emit(step, x.dtype)

    def along_rows(self, how: RowKind, x: Value, axis: int, epsilon: float = 0.0) -> Lazy:
        lazy, out = self.lazy(x), Placed.fresh(self.held(x.dtype, how not in SCANS), x.shape)
        return self.emit(RowsStep(out, how, axis, lazy.term, epsilon=epsilon), x.dtype, lazy.labels)

    def reduced(self, how: RowKind, x: Value) -> Value:
        """Over the last axis, which is dropped."""
        dtype = I64 if how in PLACES else x.dtype
        widens = dtype == F16 and how not in ("max", "min")
        rows, out = (
            self.lazy(x),
            Placed.fresh(F32 if widens else self.held(dtype), (*x.shape[:-1], 1)),
        )
        out.storage.is_wide = widens or (out.storage.dtype == F32 and _is_wide(rows.term))
        step = RowsStep(out.viewed(out.view.broadcast(x.shape)), how, x.ndim - 1, rows.term)
        self.emit(step, dtype, rows.labels)
        return self.reshape(Lazy(out.view.shape, dtype, Read(out)), x.shape[:-1])

    def rms_norm(self, x: Value, weight: Value, epsilon: float) -> Lazy:
        if isinstance(x, Lazy):
            self.place(x)  # a residual has other readers, and a prologue takes no formula
        return self.multiply(self.along_rows("rms", x, x.ndim - 1, epsilon), weight)

    def add(self, a: Value, b: Value) -> Lazy:
        return self.elementwise("add", a, b)

    def multiply(self, a: Value, b: Value) -> Lazy:
        return self.elementwise("multiply", a, b)

    def take(self, x: Value, indices: Value, axis: int) -> Lazy:
        """As `np.take`. An index outside the axis gives NaN, or zero."""
        shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
        table, picks = self.place(x), self.place(indices)
        strides, still, after = table.view.strides, (0,) * indices.ndim, x.ndim - axis - 1
        first = View(shape, (*strides[:axis], *still, *strides[axis + 1 :]), table.view.offset)
        spread = View(shape, (0,) * axis + picks.view.strides + (0,) * after, picks.view.offset)
        out = Placed.fresh(self.held_like(x.dtype, Read(table)), shape)
        out.storage.is_wide = table.storage.is_wide
        step = GatherStep(
            out, table.viewed(first), picks.viewed(spread), x.shape[axis], strides[axis]
        )
        return self.emit(step, x.dtype)

    def rearranged(self, value: Value, change: Callable[[View], View]) -> Value:
        """A view. `change` may look only at shapes, since each operand of a formula has it done."""
        if isinstance(value, Lazy):
            term = with_views(value.term, change)
            view = (
                term.source.view if isinstance(term, Read) else change(View.contiguous(value.shape))
            )
            return Lazy(view.shape, value.dtype, term, labels=value.labels)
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
            copied = Placed.fresh(self.held_like(lazy.dtype, lazy.term), lazy.shape)
            if lazy.placed and reshaped(alike := _without_gaps(lazy.placed.view), shape):
                copied = copied.viewed(alike)  # a copy that transposes nothing is the quicker
            self.write(lazy, copied)
            lazy = Lazy(lazy.shape, lazy.dtype, Read(copied))
        return self.rearranged(lazy, lambda view: reshaped(view, shape) or view)

    def transpose(self, value: Value, axes: Sequence[int]) -> Value:
        if sorted(axes) != list(range(value.ndim)):
            raise ValueError(f"{list(axes)} is no order of {value.ndim} axes")
        if isinstance(value, Lazy) and (step := fusion.laid_out_for(value, axes)):
            self._steps.append(step)
            value = Lazy(value.shape, value.dtype, Read(step.out))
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


def _without_gaps(view: View) -> View:
    """Its axes lie in the same order, unless it repeats."""
    order = sorted(range(len(view.shape)), key=lambda axis: -view.strides[axis])
    if any(size > 1 and step <= 0 for size, step in zip(view.shape, view.strides, strict=True)):
        order.sort()
    laid = View.contiguous(tuple(view.shape[axis] for axis in order))
    return laid.permuted(*map(order.index, range(len(order))))


def _is_wide(*terms: Term) -> bool:
    """Whether they read numbers that f16 cannot hold."""
    for part in (it for term in terms for it in parts(term)):
        if isinstance(part, Number) and part.is_float:
            number = np.array(part.bits, np.uint32).view(F32)
            if np.isfinite(number) and not fits_f16(number):
                return True
        elif isinstance(part, Read) and part.source.storage.is_wide:
            return True
    return False


def _length(term: Term) -> int:
    return sum(1 for _ in parts(term))
