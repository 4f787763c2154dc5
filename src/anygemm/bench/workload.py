"""A weight and activations set up for timing, with a float64 reference."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anygemm.ops.linear import linear
from anygemm.ops.tensor import asarray
from anygemm.ops.weights import weight
from anygemm.runtime.device import Device
from anygemm.runtime.recording import Recording

_COLD_BYTES = 200e6  # several times any GPU's cache
_MOST_COPIES = 256
_CHECKED_TOKENS, _CHECKED_ROWS = 64, 4096


def _spread(count: int, most: int) -> NDArray[np.intp]:
    """At most `most` indices, the first and the last among them."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(np.intp)


class Matrix:
    """Copies of one weight, enough that each has left the cache before its next turn."""

    def __init__(
        self,
        raw: NDArray[np.uint8],
        format: str,
        shape: tuple[int, int],
        device: Device,
        layout: str | None = None,
    ) -> None:
        self.raw, self.format, self.shape, self.device = raw, format, shape, device
        self.on_gpu = device.kind not in ("cpu", "simulated")
        count = min(int(_COLD_BYTES // raw.nbytes) + 1, _MOST_COPIES) if self.on_gpu else 1
        self.copies = [weight(raw, format, shape, device, layout) for _ in range(count)]
        self.checked_rows = _spread(shape[0], _CHECKED_ROWS)

    @cached_property
    def reference(self) -> NDArray[np.float64]:
        """The checked rows, decoded by the `gguf` package from the original bytes."""
        import gguf

        kind = gguf.GGMLQuantizationType[self.format]
        return gguf.dequantize(self.raw[self.checked_rows], kind).astype(np.float64)


class Workload:
    """`count` products of M tokens, each on the next copy, and all into one output.

    Two activations alternate, so that no implementation can reuse a converted one.
    """

    def __init__(self, matrix: Matrix, m: int) -> None:
        n, k = matrix.shape
        self.matrix, self.m = matrix, m
        rng = np.random.default_rng([m, n, k])  # unlike any seed that made the weight
        self.xs = [rng.standard_normal((m, k), dtype=np.float32) for _ in range(2)]
        self.inputs = [asarray(x, matrix.device) for x in self.xs]
        self.output = asarray(np.full((m, n), np.nan, np.float32), matrix.device)
        # Enough products to outweigh a submission, in whole rounds of the copies.
        wanted = min(max(int(2e12 / (max(m, 64) * n * k)), 8), 512) if matrix.on_gpu else 1
        self.count = -(-wanted // len(matrix.copies)) * len(matrix.copies)
        self._tokens = _spread(m, _CHECKED_TOKENS)

    def record(self, **options: Any) -> Recording:
        copies = self.matrix.copies
        with self.matrix.device.record() as recording:
            for i in range(self.count):
                linear(self.inputs[i % 2], copies[i % len(copies)], out=self.output, **options)
        return recording

    @cached_property
    def expected(self) -> NDArray[np.float64]:
        last = self.xs[(self.count - 1) % 2]
        return last[self._tokens].astype(np.float64) @ self.matrix.reference.T

    def error(self, y: NDArray[np.float32]) -> float:
        """‖y − y64‖ / ‖y64‖ of the last product, over a spread of its tokens and rows.

        It is infinite if any element at all is unwritten or not finite.
        """
        if not np.isfinite(y).all():
            return float("inf")
        difference = y[np.ix_(self._tokens, self.matrix.checked_rows)] - self.expected
        return float(np.linalg.norm(difference) / (np.linalg.norm(self.expected) or 1.0))
