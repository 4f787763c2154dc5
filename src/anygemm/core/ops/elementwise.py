"""The ops that are not products. Their result is "y", and their inputs are "x0" and on."""

from dataclasses import dataclass, replace
from math import prod
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from anygemm.core.functions import FUNCTIONS
from anygemm.core.op import I32, Array, Arrays, Precision, Rng, TensorSpec
from anygemm.core.terms import Call, Read, Term
from anygemm.core.views import View, closed, shrunk

ELEMENT_WORK = 16  # multiply-adds that take as long as reading an element
_FEW_WORKGROUPS = 600  # elements
_LONG_ROW = 8193  # from here on, no row is held in registers and all share a shader

RowKind = Literal[
    "softmax", "log_softmax", "norm", "rms", "cumsum", "cumprod",
    "sum", "mean", "max", "min", "prod", "argmax", "argmin",
]  # fmt: skip
PLACES = ("argmax", "argmin")
"""The reductions that give an int32: the place of the first NaN, or else of the first extreme."""
REDUCTIONS = ("sum", "mean", "max", "min", "prod", *PLACES)
SCANS = ("cumsum", "cumprod")
RESULT = "result"
"""The source by which the formula `after` reads the row's result."""


class Slide(NamedTuple):
    """How a window moves along one axis."""

    taps: int
    stride: int
    dilation: int
    before: int  # padding
    after: int


@dataclass(frozen=True)
class StridedOp:
    y: TensorSpec
    xs: tuple[TensorSpec, ...]

    @property
    def inputs(self) -> dict[str, TensorSpec]:
        return {f"x{number}": x for number, x in enumerate(self.xs)}

    @property
    def outputs(self) -> dict[str, TensorSpec]:
        return {"y": self.y}

    @property
    def work(self) -> int:
        return prod(self.y.view.shape) * ELEMENT_WORK

    def summary(self) -> str:
        return f"{type(self).__name__.lower()} into {self.y.dtype} {list(self.y.view.shape)}"

    def example(self, rng: Rng) -> Arrays:
        """Integers of both signs, and no zero to divide by."""
        integers = {name: x.view.shape for name, x in self.inputs.items() if x.dtype == I32}
        return {name: rng.choice([-7, -2, 1, 3, 8], shape) for name, shape in integers.items()}

    def tolerance(self, arrays: Arrays, precision: Precision) -> float:
        return 1e-4

    def _shrunk(self, row: int | None = None) -> Self:
        """Over a few workgroups, with a last axis of `row` if that is given.

        A shader depends on which axes merge, and on what is a multiple of four. Both are kept.
        """
        sizes = self.y.view.shape[: None if row is None else -1]
        shape = [shrunk(size, 2, 4) for size in sizes]
        if sizes:
            longest, others = sizes.index(max(sizes)), prod(sorted(shape)[:-1]) * (row or 1)
            shape[longest] = shrunk(sizes[longest], 2 + _FEW_WORKGROUPS // max(others, 1), 4)
        shape += [] if row is None else [row]

        def small(spec: TensorSpec) -> TensorSpec:
            further = (shrunk(size, 9) for size in spec.view.shape[len(shape) :])
            return spec._replace(view=closed(spec.view, (*shape, *further)))

        return replace(self, y=small(self.y), xs=tuple(map(small, self.xs)))

    def _evaluated(self, term: Term, arrays: Arrays) -> Array:
        if isinstance(term, Call):
            value = FUNCTIONS[term.function](*(self._evaluated(t, arrays) for t in term.arguments))
        elif isinstance(term, Read):
            value = arrays[RESULT if term.source == RESULT else f"x{term.source}"]
        else:
            value = np.uint32(term.bits).view(np.float32 if term.is_float else np.int32)
        return np.broadcast_to(value, self.y.view.shape)


@dataclass(frozen=True)
class Elementwise(StridedOp):
    """A formula of inputs that all have y's shape."""

    term: Term

    def miniature(self, config: Any) -> Self:
        return self._shrunk()

    def reference(self, arrays: Arrays) -> dict[str, Array]:
        return {"y": self._evaluated(self.term, arrays)}


@dataclass(frozen=True)
class Rowwise(StridedOp):
    """A function of the last axis, between two formulas. A reduction's y stands still on it."""

    kind: RowKind
    before: Term
    after: Term
    epsilon: float = 0.0

    def miniature(self, config: Any) -> Self:
        return self._shrunk(shrunk(self.y.view.shape[-1], _LONG_ROW, 4))

    def reference(self, arrays: Arrays) -> dict[str, Array]:
        x = self._evaluated(self.before, arrays)
        if self.kind in REDUCTIONS:
            x = getattr(x, self.kind)(-1, keepdims=True)
        elif self.kind in SCANS:
            x = getattr(x, self.kind)(-1)
        elif self.kind in ("norm", "rms"):
            x = x - x.mean(-1, keepdims=True) if self.kind == "norm" else x
            x = x / np.sqrt(np.square(x).mean(-1, keepdims=True) + self.epsilon)
        else:
            x = x - np.logaddexp.reduce(x, -1, keepdims=True)
            x = np.exp(x) if self.kind == "softmax" else x
        return {"y": self._evaluated(self.after, {**arrays, RESULT: x})}


@dataclass(frozen=True)
class Gather(StridedOp):
    """x0 is a table with y's axes and then one of entries, from which the indices x1 pick."""

    def miniature(self, config: Any) -> Self:
        return self._shrunk()

    def example(self, rng: Rng) -> Arrays:
        return {"x1": rng.integers(self.xs[0].view.shape[-1], size=self.y.view.shape)}

    def reference(self, arrays: Arrays) -> dict[str, Array]:
        return {"y": np.take_along_axis(arrays["x0"], arrays["x1"][..., None], -1)[..., 0]}


@dataclass(frozen=True)
class Pool(StridedOp):
    """The maximum or mean of a window over the last two of four axes."""

    slides: tuple[Slide, ...]
    averages: bool
    counts_padding: bool

    @property
    def work(self) -> int:
        return super().work * prod(slide.taps for slide in self.slides)

    def miniature(self, config: Any) -> Self:
        def corner(spec: TensorSpec, sides: list[int]) -> TensorSpec:
            shape = map(min, spec.view.shape, (2, 2, *sides))
            return spec._replace(view=View.contiguous(tuple(shape)))

        reaches = [8 * slide.stride + slide.taps * slide.dilation for slide in self.slides]
        return replace(self, y=corner(self.y, [8, 8]), xs=(corner(self.xs[0], reaches),))

    def reference(self, arrays: Arrays) -> dict[str, Array]:
        x, counts = arrays["x0"], np.ones(())
        for axis, slide in enumerate(self.slides, 2):
            size, starts = x.shape[axis], np.arange(self.y.view.shape[axis]) * slide.stride
            at = starts[:, None] + np.arange(slide.taps) * slide.dilation - slide.before
            inside = (at >= 0) & (at < size)
            taps = np.moveaxis(x, axis, -1)[..., at * inside]
            x = (
                taps.sum(-1, where=inside)
                if self.averages
                else taps.max(-1, initial=-np.inf, where=inside)
            )
            x = np.moveaxis(x, -1, axis)
            counted = at < size + slide.after if self.counts_padding else inside
            counts = np.multiply.outer(counts, counted.sum(-1))
        return {"y": x / np.maximum(counts, 1) if self.averages else x}
