"""What a graph comes to once it is fused: a list of steps, each usually one dispatch."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

from anygemm.core.op import Op, TensorSpec
from anygemm.core.ops.elementwise import RESULT, Elementwise, Gather, Pool, RowKind, Rowwise, Slide
from anygemm.core.terms import Read, Term, sources, with_sources
from anygemm.core.views import View
from anygemm.onnx.values import Placed
from anygemm.ops import fused
from anygemm.ops.tensor import Tensor

Locate = Callable[[Placed], Tensor]


@dataclass(eq=False)
class Step(ABC):
    kind: ClassVar[str]
    out: Placed
    labels: list[str] = field(default_factory=list, kw_only=True)  # the nodes that it does

    @abstractmethod
    def reads(self) -> list[Placed]: ...

    @abstractmethod
    def queue(self, locate: Locate) -> None:
        """Run it, or record it."""


@dataclass(eq=False)
class KernelStep(Step):
    """One of `kernels/graph`."""

    @abstractmethod
    def op(self, y: TensorSpec, xs: tuple[TensorSpec, ...]) -> Op: ...

    def queue(self, locate: Locate) -> None:
        y, *inputs = tensors = [locate(it) for it in (self.out, *self.reads())]
        out, *xs = (TensorSpec(it._view, it.dtype) for it in tensors)
        memory = {"y": y._memory, **{f"x{i}": it._memory for i, it in enumerate(inputs)}}
        y._engine.run(self.op(out, tuple(xs)), memory)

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
    w: Placed
    bias: Placed | None
    activation: str | None = field(default=None, kw_only=True)
    residual: Placed | None = field(default=None, kw_only=True)
    residual_first: bool = field(default=False, kw_only=True)

    def reads(self) -> list[Placed]:
        return [it for it in (self.x, self.w, self.bias, self.residual) if it]

    def _call(self, product: Callable[..., Any], locate: Locate, **settings: Any) -> None:
        product(
            locate(self.x),
            locate(self.w),
            locate(self.bias) if self.bias else None,
            out=locate(self.out),
            activation=self.activation,
            residual=locate(self.residual) if self.residual else None,
            residual_first=self.residual_first and bool(self.activation),
            **settings,
        )


@dataclass(eq=False)
class MatmulStep(ProductStep):
    kind = "matmul"
    alpha: float = 1.0
    beta: float = 1.0

    def queue(self, locate: Locate) -> None:
        self._call(fused.multiply, locate, alpha=self.alpha, beta=self.beta)


@dataclass(eq=False)
class ConvStep(ProductStep):
    kind = "conv"
    slides: tuple[Slide, ...]
    groups: int

    def queue(self, locate: Locate) -> None:
        _, stride, dilation, before, after = zip(*self.slides, strict=True)
        settings = {"stride": stride, "pads": before + after, "dilation": dilation}
        self._call(fused.convolve, locate, groups=self.groups, **settings)
