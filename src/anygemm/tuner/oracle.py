"""Whether an output is right, by float64 on a spread of its elements."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anygemm.core.op import ERROR_BOUNDS
from anygemm.core.ops.matmul import Matmul
from anygemm.core.views import View
from anygemm.tuner.operands import RandomWeight, buffer_bytes, gaussian_rows

_TOKENS, _ROWS = 64, 128
_MOST_READ_BYTES = 128 << 20  # of a larger output, only the checked tokens are downloaded
_F16_ROUNDING = 2.0**-11
_WORST_ELEMENT = 20  # times the norm's bound: a few bad elements vanish in a norm


def _spread(count: int, most: int) -> NDArray[np.intp]:
    """Both edges, and random places between them, since even steps would fall alike in tiles."""
    if count <= most:
        return np.arange(count)
    between = np.random.default_rng(0).choice(count - 8, most - 8, replace=False) + 4
    return np.sort(np.concatenate([np.arange(4), between, np.arange(count - 4, count)]))


class Oracle:
    def __init__(self, problem: Matmul, weight: RandomWeight | None) -> None:
        self._y = problem.spec("y").view
        self._tokens, self._rows = _spread(problem.m, _TOKENS), _spread(problem.w.n, _ROWS)
        batch = self._y.shape[:-2]
        self._items = sorted({(0,) * len(batch), tuple(size - 1 for size in batch)})
        expected, sizes = [], []
        for item in self._items:
            x = gaussian_rows(problem, "x", item, self._tokens)
            w = weight.rows(self._rows) if weight else gaussian_rows(problem, "w", item, self._rows)
            expected.append(x @ w.T)
            sizes.append(np.square(x).mean(0) @ np.square(w).mean(0))
        self._expected = np.array(expected)
        # The usual size of a sum, since a few sums may all cancel by chance.
        rounding = _F16_ROUNDING if problem.y.dtype == "f16" else 0.0
        self._bound = (ERROR_BOUNDS[problem.precision] + rounding) * np.sqrt(np.mean(sizes))
        self._whole = buffer_bytes(problem, "y") <= _MOST_READ_BYTES or problem.y.column_stride != 1

    @property
    def windows(self) -> list[View]:
        """The parts of the output that are read, and must hold NaN beforehand."""
        if self._whole:
            return [self._y]
        return [self._y.indexed((*item, token)) for item in self._items for token in self._tokens]

    def accepts(self, read: Callable[[View], NDArray[Any]]) -> bool:
        parts = [read(window) for window in self.windows]
        if not all(np.isfinite(part).all() for part in parts):
            return False
        if self._whole:
            parts = [parts[0][item][self._tokens] for item in self._items]
        found = np.reshape(parts, (len(self._items), len(self._tokens), -1))[..., self._rows]
        errors = abs(found - self._expected)
        norm = np.sqrt(np.square(errors).mean())
        return bool(norm <= self._bound and errors.max() <= _WORST_ELEMENT * self._bound)
