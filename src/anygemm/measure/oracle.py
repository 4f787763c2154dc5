"""The float64 oracle: whether a timed output is right, by the op's reference on a part of it."""

from collections.abc import Mapping
from math import inf
from typing import Any

import numpy as np

from anygemm.core.bfloat16 import is_bfloat16, is_float
from anygemm.core.op import F16, Array, Op, Precision
from anygemm.core.ops.matmul import WORST_ELEMENT
from anygemm.measure.parts import part_of
from anygemm.runtime.self_test import mismatch, tolerance_of


class Oracle:
    """`arrays` are the inputs on the host. Only parts of them are read, and none is kept whole."""

    def __init__(self, op: Op, arrays: Mapping[str, Any], rows: int) -> None:
        with np.errstate(all="ignore"):  # a file's scales may be NaN
            self._op, part, self.picks = part_of(op, arrays, rows)
            self._arrays = {name: _widened(array) for name, array in part.items()}
            self._expected = self._op.reference(self._arrays)

    def error(self, y: Array) -> float:
        """‖y − y64‖ / ‖y64‖ over the part; infinite if any element at all is not finite."""
        if not np.isfinite(y).all():
            return inf
        expected = self._expected["y"]
        return _rms(y[np.ix_(*self.picks["y"])] - expected) / (_rms(expected) or 1.0)

    def accepts(self, name: str, found: Array, precision: Precision) -> bool:
        """Whether an output's part is right, in every element and in the mean."""
        expected = self._expected[name]
        tolerance = tolerance_of(name, self._op.tolerance(self._arrays, precision))
        size, rounding = _rms(expected), 2.0**-11 if found.dtype == F16 else 1e-6
        rounding = 2.0**-8 if is_bfloat16(found.dtype) else rounding
        # A single number is meant for results near 1, and a mean of many values is far smaller.
        usual = _rms(tolerance) / WORST_ELEMENT if np.ndim(tolerance) else tolerance * min(size, 1)
        in_the_mean = _rms(found - expected) <= usual + rounding * size
        return bool(in_the_mean) and not mismatch(found, expected, tolerance)


def _widened(array: Any) -> Any:
    holds_floats = isinstance(array, np.ndarray) and is_float(array.dtype)
    return array.astype(np.float64) if holds_floats else array


def _rms(array: Array | float) -> float:
    with np.errstate(all="ignore"):
        return float(np.sqrt(np.mean(np.square(array))))
