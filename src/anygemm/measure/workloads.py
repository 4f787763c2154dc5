"""Weights and activations set up for timing."""

import pickle
from copy import copy
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anygemm.core.op import F32, Array, Shape, TensorSpec
from anygemm.core.views import View
from anygemm.formats import find_format
from anygemm.measure.oracle import Oracle
from anygemm.measure.timing import is_gpu
from anygemm.ops.explain import explain
from anygemm.ops.linear import linear
from anygemm.ops.tensor import Tensor, asarray
from anygemm.ops.weights import weight
from anygemm.runtime.device import Device
from anygemm.runtime.recording import Recording
from anygemm.runtime.self_test import decoded, random_buffer

_COLD_BYTES = 200_000_000  # several times any GPU's cache
_MOST_COPIES = 256
_DISTINCT_ROWS = 251  # repeating is cheaper than drawing them all, and no tile divides a prime


def copy_count(nbytes: int, on_gpu: bool) -> int:
    """Enough that each has left the cache before its next turn."""
    return min(_COLD_BYTES // nbytes + 1, _MOST_COPIES) if on_gpu else 1


class Matrix:
    """Cold copies of one weight."""

    def __init__(
        self,
        raw: NDArray[np.uint8],
        format: str,
        shape: tuple[int, ...],
        device: Device,
        layout: str | None = None,
    ) -> None:
        self.raw, self.format, self.shape, self.device = raw, format, shape, device
        self.on_gpu = is_gpu(device)
        count = copy_count(raw.nbytes, self.on_gpu)
        self.copies = [weight(raw, format, shape, device, layout) for _ in range(count)]
        self._decoded: dict[bytes, Array] = {}

    def __getitem__(self, rows: Any) -> Array:
        """Rows in float64, from the original bytes. Every M asks for the same ones."""
        if (key := pickle.dumps(rows)) not in self._decoded:
            self._decoded = {key: decoded(self.raw[rows], self.format)}
        return self._decoded[key]


def random_rows(format: str, n: int, k: int) -> NDArray[np.uint8]:
    rows = find_format(format).random_rows(np.random.default_rng(0), min(n, _DISTINCT_ROWS), k)
    return np.resize(rows, (n, rows.shape[1]))


def random_matrix(
    format: str, n: int, k: int, device: Device, layout: str | None = None, stack: Shape = ()
) -> Matrix:
    raw = random_rows(format, prod(stack) * n, k).reshape(*stack, n, -1)
    return Matrix(raw, find_format(format).name, (*stack, n, k), device, layout)


class Workload:
    """`count` calls of `linear` on M tokens, each on the next copy, and all into one output.

    Two activations alternate, so that no implementation can reuse a converted one.
    """

    def __init__(self, matrix: Matrix, m: int, checked_rows: int = 4096) -> None:
        n, k = matrix.shape
        self.matrix, self.m, self._checked_rows = matrix, m, checked_rows
        rng = np.random.default_rng([m, n, k])  # unlike any seed that made the weight
        spec = TensorSpec(View.contiguous((m, k)), F32)
        self.xs = [spec.view.over(random_buffer(spec, None, rng)) for _ in range(2)]
        self.inputs = [asarray(x, matrix.device) for x in self.xs]
        self.output = self._blank()
        # Enough products to outweigh a submission, in whole rounds of the copies.
        wanted = min(max(int(2e12 / (max(m, 64) * n * k)), 8), 512) if matrix.on_gpu else 1
        self.count = -(-wanted // len(matrix.copies)) * len(matrix.copies)
        self._oracles: dict[int, Oracle] = {}

    def on(self, matrix: Matrix) -> "Workload":
        """The same work on another layout of the weight, into an output of its own."""
        other = copy(self)
        other.matrix, other.output = matrix, self._blank()
        return other

    def record(self, **options: Any) -> Recording:
        copies = self.matrix.copies
        with self.matrix.device.record() as recording:
            for i in range(self.count):
                linear(self.inputs[i % 2], copies[i % len(copies)], out=self.output, **options)
        return recording

    def error(self, y: Array) -> float:
        """Of the last product. It is infinite if any element is unwritten or not finite."""
        last = (self.count - 1) % 2
        if last not in self._oracles:
            op = explain(self.inputs[last], self.matrix.copies[0]).problem
            arrays = {"x": self.xs[last], "w": self.matrix}
            self._oracles[last] = Oracle(op, arrays, self._checked_rows)
        return self._oracles[last].error(y)

    def _blank(self) -> Tensor:
        return asarray(np.full((self.m, self.matrix.shape[0]), np.nan, F32), self.matrix.device)
