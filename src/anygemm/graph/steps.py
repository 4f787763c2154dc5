"""The steps of a graph. Each becomes ops once its operands have their places."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from math import prod
from typing import NamedTuple

from anygemm.core.caps import Caps
from anygemm.core.op import F32, Op, Stored, TensorSpec
from anygemm.core.ops.elementwise import RESULT, Elementwise, Gather, Pool, RowKind, Rowwise, Slide
from anygemm.core.ops.matmul import Glu, Matmul, PostNorm, RmsNorm
from anygemm.core.terms import Read, Term, sources, with_sources
from anygemm.core.views import View
from anygemm.formats import FORMATS
from anygemm.graph.values import Job, Placed, Step
from anygemm.ops import linear
from anygemm.ops.dense import DenseCall, Epilogue
from anygemm.ops.matmul import describe_product
from anygemm.ops.patches import Sliding, describe_convolution
from anygemm.planner.cutting import binding_room, reshaped
from anygemm.runtime.internals import stored_of
from anygemm.runtime.weight import Weight

Specs = Mapping[str, TensorSpec]
Named = Mapping[str, Placed]


@dataclass(eq=False)
class OpStep(Step):
    """Any op, made from the specs of its operands. `out` is one of those."""

    kind = "op"

    make: Callable[[Specs], Op]
    operands: Named
    written: tuple[str, ...]  # its results and its state
    weight: Weight | None = None

    def reads(self) -> list[Placed]:
        return list(self.operands.values())

    def writes(self) -> list[Placed]:
        return [self.operands[name] for name in self.written]

    def jobs(self, caps: Caps) -> Iterator[Job]:
        op = self.make({name: it.spec for name, it in self.operands.items()})
        yield Job(op, self.operands, self.weight)


@dataclass(eq=False)
class KernelStep(Step):
    """One of the ops that are not products."""

    @abstractmethod
    def op(self, y: TensorSpec, xs: tuple[TensorSpec, ...]) -> Op: ...

    def jobs(self, caps: Caps) -> Iterator[Job]:
        reads = self.reads()
        operands = {"y": self.out, **{f"x{number}": it for number, it in enumerate(reads)}}
        yield Job(self.op(self.out.spec, tuple(it.spec for it in reads)), operands)

    def _numbered(self, term: Term) -> Term:
        reads = self.reads()
        return with_sources(term, lambda it: it if it == RESULT else reads.index(it))


@dataclass(eq=False)
class ElementwiseStep(KernelStep):
    kind = "elementwise"

    term: Term

    def reads(self) -> list[Placed]:
        return sources(self.term)

    def op(self, y: TensorSpec, xs: tuple[TensorSpec, ...]) -> Op:
        return Elementwise(y, xs, self._numbered(self.term))


@dataclass(eq=False)
class RowsStep(KernelStep):
    """A reduction's `out` is repeated along the axis, so that it has the operands' shape."""

    kind = "rows"

    how: RowKind
    axis: int
    before: Term
    after: Term = field(default=Read(RESULT))
    epsilon: float = 0.0

    def reads(self) -> list[Placed]:
        return [it for it in sources(self.before, self.after) if it != RESULT]

    def op(self, y: TensorSpec, xs: tuple[TensorSpec, ...]) -> Op:
        axes = [*(it for it in range(len(y.view.shape)) if it != self.axis), self.axis]
        y, *moved = (it._replace(view=it.view.permuted(*axes)) for it in (y, *xs))
        terms = self._numbered(self.before), self._numbered(self.after)
        return Rowwise(y, tuple(moved), self.how, *terms, self.epsilon)


@dataclass(eq=False)
class GatherStep(KernelStep):
    """`table` and `indices` have the shape of `out`; `table` stands at its first entry."""

    kind = "gather"

    table: Placed
    indices: Placed
    entries: int
    pitch: int

    def reads(self) -> list[Placed]:
        return [self.table, self.indices]

    def op(self, y: TensorSpec, xs: tuple[TensorSpec, ...]) -> Op:
        (shape, strides, offset), dtype = xs[0]
        table = View((*shape, self.entries), (*strides, self.pitch), offset)
        return Gather(y, (TensorSpec(table, dtype), xs[1]))


@dataclass(eq=False)
class PoolStep(KernelStep):
    kind = "pool"

    x: Placed
    slides: tuple[Slide, ...]
    averages: bool
    counts_padding: bool

    def reads(self) -> list[Placed]:
        return [self.x]

    def op(self, y: TensorSpec, xs: tuple[TensorSpec, ...]) -> Op:
        return Pool(y, xs, self.slides, self.averages, self.counts_padding)


@dataclass(eq=False)
class ProductStep(Step):
    """activation(product + bias + residual), or with the residual added last."""

    x: Placed
    bias: Placed | None
    activation: str | None = field(default=None, kw_only=True)
    residual: Placed | None = field(default=None, kw_only=True)
    residual_first: bool = field(default=False, kw_only=True)

    @property
    def named(self) -> dict[str, Placed]:
        """What it reads, by its op's names."""
        given = {"x": self.x, "bias": self.bias, "residual": self.residual}
        return {name: it for name, it in given.items() if it}

    def reads(self) -> list[Placed]:
        return list(self.named.values())

    @property
    def _bias(self) -> TensorSpec | None:
        return self.bias.spec if self.bias else None

    @property
    def _epilogue(self) -> Epilogue:
        residual = self.residual.spec if self.residual else None
        return Epilogue(self.activation, residual, self.residual_first and bool(self.activation))


class Joining(NamedTuple):
    """A post-norm, with its further inputs by name, and where it writes."""

    post_norm: PostNorm
    inputs: Named
    joined: Placed


@dataclass(eq=False)
class LinearStep(ProductStep):
    """A matrix of tokens by a stored weight. `out` may have the tokens on several axes."""

    kind = "linear"

    weight: Weight
    prologue: RmsNorm | Glu | None = None
    norm: Placed | None = None
    precision: str | None = None
    residual_multiplies: bool = False
    joining: Joining | None = None

    @property
    def named(self) -> dict[str, Placed]:
        named = super().named | ({"norm": self.norm} if self.norm else {})
        return {**named, **self.joining.inputs} if self.joining else named

    def writes(self) -> list[Placed]:
        return [self.out, self.joining.joined] if self.joining else [self.out]

    def jobs(self, caps: Caps) -> Iterator[Job]:
        given = self.x.spec, stored_of(self.weight), self._bias, _as_matrix(self.out.spec)
        epilogue = self._epilogue
        if epilogue.residual:
            epilogue = epilogue._replace(residual=_as_matrix(epilogue.residual))
        op = _linear_op(*given, self.prologue, epilogue, self.precision)
        op = op._replace(residual_multiplies=True) if self.residual_multiplies else op
        operands = {**self.named, "y": self.out}
        if self.joining:
            op, operands["joined"] = (
                op._replace(post_norm=self.joining.post_norm),
                self.joining.joined,
            )
        yield Job(op, operands, self.weight)


def as_matrix(view: View) -> View | None:
    return reshaped(view, (prod(view.shape[:-1]), view.shape[-1])) if len(view.shape) != 2 else view


def _as_matrix(spec: TensorSpec) -> TensorSpec:
    view = as_matrix(spec.view)
    assert view
    return spec._replace(view=view)


def precision_for(w: Stored, asked: str | None) -> str | None:
    """Weights that are floats have no int8 kernel."""
    return None if asked == "int8" and FORMATS[w.format].element_bytes else asked


@lru_cache(maxsize=2048)  # a model's layers repeat their ops
def _linear_op(
    x: TensorSpec,
    w: Stored,
    bias: TensorSpec | None,
    y: TensorSpec,
    prologue: RmsNorm | Glu | None,
    epilogue: Epilogue,
    precision: str | None,
) -> Matmul:
    precision = precision_for(w, precision)
    ((_, op),) = linear.describe(x, w, (), bias, y, epilogue.activation, precision, None).problems
    op = op._replace(prologue=prologue, residual_first=epilogue.residual_first)
    residual = epilogue.residual
    return op._replace(residual=op.y).placed("residual", residual.view) if residual else op


@dataclass(eq=False)
class DenseStep(ProductStep):
    w: Placed
    precision: str | None = field(default=None, kw_only=True)

    @property
    def named(self) -> dict[str, Placed]:
        return {**super().named, "w": self.w}

    @property
    def _level(self) -> str | None:
        """A graph's precision is that of its f32 products."""
        return self.precision if self.x.spec.dtype == self.w.spec.dtype == F32 else None

    def _jobs(self, call: DenseCall, x: Placed, w: Placed) -> Iterator[Job]:
        factors = {"x": w, "w": x} if call.swapped else {"x": x, "w": w}
        return (Job(op, {**self.named, **factors, "y": self.out}) for op in call.problems)


@dataclass(eq=False)
class MatmulStep(DenseStep):
    kind = "matmul"

    alpha: float = 1.0
    beta: float = 1.0

    def jobs(self, caps: Caps) -> Iterator[Job]:
        given = self.x.spec, self.w.spec, self.out.spec, self._level, None, self._bias
        call = describe_product(*given, scales=(self.alpha, self.beta), epilogue=self._epilogue)
        return self._jobs(call, self.x, self.w)


@dataclass(eq=False)
class ConvStep(DenseStep):
    """x is the images and w the filters, each of whose elements must be evenly spaced."""

    kind = "conv"

    slides: tuple[Slide, ...]
    groups: int

    def jobs(self, caps: Caps) -> Iterator[Job]:
        _, stride, dilation, before, after = zip(*self.slides, strict=True)
        sliding = Sliding(stride, before, after, dilation, self.groups)
        given = self.w.spec, self.x.spec, self._bias, self.out.spec, sliding, binding_room(caps)
        call = describe_convolution(*given, self._level, None, self._epilogue)
        return self._jobs(call, self.w, self.x)
