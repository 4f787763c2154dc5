"""Sorting, and the ops that work on what is sorted. Each y is a matrix."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from anygemm.core.functions import FUNCTIONS
from anygemm.core.op import Array, Arrays, Rng, TensorSpec
from anygemm.core.ops.elementwise import StridedOp
from anygemm.core.views import View


def _sized(spec: TensorSpec, *shape: int) -> TensorSpec:
    return spec._replace(view=View.contiguous(shape))


@dataclass(frozen=True)
class Merge(StridedOp):
    """y lists the places in each row of x0, sorted in runs of twice `run`. Ties keep their order.

    x1 is the same for runs of `run`, a power of two, and is left out if that is 1.
    """

    run: int
    descending: bool

    @property
    def work(self) -> int:
        return super().work * 2 * self.run.bit_length()

    def miniature(self, config: Any) -> Self:
        y, *xs = (_sized(it, 3, 75) for it in (self.y, *self.xs))
        return replace(self, y=y, xs=tuple(xs), run=min(self.run, 8))

    def example(self, rng: Rng) -> Arrays:
        values = rng.integers(2 if self.xs[0].dtype.kind == "b" else 9, size=self.y.view.shape)
        return {"x0": values} | ({"x1": self._order(values, self.run)} if self.run > 1 else {})

    def reference(self, arrays: Arrays) -> dict[str, Array]:
        return {"y": self._order(arrays["x0"], 2 * self.run)}

    def _order(self, values: Array, run: int) -> Array:
        runs = np.broadcast_to(np.arange(values.shape[1]) // run, values.shape)
        return np.lexsort((values * (-1.0 if self.descending else 1.0), runs))


@dataclass(frozen=True)
class Scatter(StridedOp):
    """The table x0, in which each row of x2 replaces the row that x1 names, or joins it.

    x1 is sorted. An index outside the table does nothing.
    """

    function: str | None  # of the row so far and the update

    @property
    def work(self) -> int:
        return super().work * 2 * self.xs[1].view.shape[0].bit_length()

    def miniature(self, config: Any) -> Self:
        table, indices, updates = self.xs
        xs = _sized(table, 40, 5), _sized(indices, 30), _sized(updates, 30, 5)
        return replace(self, y=_sized(self.y, 40, 5), xs=xs)

    def example(self, rng: Rng) -> Arrays:
        indices = rng.integers(-1, self.y.view.shape[0] + 1, self.xs[1].view.shape)
        return {**super().example(rng), "x1": np.sort(indices)}

    def reference(self, arrays: Arrays) -> dict[str, Array]:
        y = arrays["x0"].copy()
        for at, new in zip(arrays["x1"], arrays["x2"], strict=True):
            if 0 <= at < len(y):
                y[at] = FUNCTIONS[self.function](y[at], new) if self.function else new
        return {"y": y}


@dataclass(frozen=True)
class Suppress(StridedOp):
    """y is 1 for the boxes that non-maximum suppression keeps, and 0 for the others.

    Each row of x0 has boxes as two corners, the best first. x1 says how many are candidates.
    """

    most: int
    limit: float  # of the intersection over the union

    @property
    def work(self) -> int:
        return super().work * self.most

    def miniature(self, config: Any) -> Self:
        xs = _sized(self.xs[0], 2, 150, 4), _sized(self.xs[1], 2)
        return replace(self, y=_sized(self.y, 2, 150), xs=xs, most=6, limit=0.3)

    def example(self, rng: Rng) -> Arrays:
        rows, length = self.y.view.shape
        return {"x1": rng.integers(length // 2, length + 1, rows)}

    def reference(self, arrays: Arrays) -> dict[str, Array]:
        y, corners = (
            np.zeros(self.y.view.shape, int),
            arrays["x0"].reshape(len(arrays["x0"]), -1, 2, 2),
        )
        for kept, low, high, count in zip(
            y, corners.min(2), corners.max(2), arrays["x1"], strict=True
        ):
            areas, left = (high - low).prod(1), np.arange(count)
            while left.size and kept.sum() < self.most:
                best, left = left[0], left[1:]
                kept[best] = 1
                sides = np.minimum(high[best], high[left]) - np.maximum(low[best], low[left])
                both = sides.clip(0).prod(1)
                left = left[both <= self.limit * (areas[best] + areas[left] - both)]
        return {"y": y}
