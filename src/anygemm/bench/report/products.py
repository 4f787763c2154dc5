"""One weight in several layouts, timed and checked on shared activations and one reference."""

from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from anygemm.bench.dry_run import Setup
from anygemm.bench.report.sources import Source
from anygemm.bench.workload import Matrix, _spread
from anygemm.measure.timing import TICK, Stopwatch, noise
from anygemm.ops.linear import linear
from anygemm.ops.tensor import Tensor, asarray
from anygemm.runtime.device import Device
from anygemm.runtime.recording import Recording

_CHECKED_TOKENS, _CHECKED_ROWS = 32, 512


class Result(NamedTuple):
    seconds: float
    noise: float
    error: float


class Activations:
    """Two arrays that take turns, so that no converted copy is reused. M takes their first rows."""

    def __init__(self, m: int, k: int, device: Device) -> None:
        self.shape = m, k
        first = np.random.default_rng([m, k]).standard_normal((m, k), dtype=np.float32)
        self.on_host = first, first[::-1, ::-1]  # drawing them takes longer than timing them
        self.on_device = [asarray(x, device) for x in self.on_host]


class Products:
    """Holds cold copies of the weight for each layout that was uploaded."""

    def __init__(self, source: Source, x: Activations, setup: Setup, stopwatch: Stopwatch) -> None:
        import gguf  # slow to import

        self._source, self._x, self._setup, self._stopwatch = source, x, setup, stopwatch
        self._raw, self._rows = source.raw(), _spread(source.n, _CHECKED_ROWS)
        self.weight_bytes = self._raw.nbytes
        kind = gguf.GGMLQuantizationType[source.format]
        with np.errstate(all="ignore"):  # a file's scales may be NaN
            self._reference = gguf.dequantize(self._raw[self._rows], kind).astype(np.float64)
        self._matrices: dict[str, Matrix] = {}

    def upload(self, layout: str) -> None:
        format, shape = self._source.format, (self._source.n, self._source.k)
        self._matrices[layout] = Matrix(self._raw, format, shape, self._setup.device, layout)

    def measure(self, m: int, layouts: Sequence[str]) -> list[Result]:
        """Times the layouts in turn, and checks the output that each one's timed runs wrote."""
        blank, device = np.full((m, self._source.n), np.nan, np.float32), self._setup.device
        outputs = {layout: asarray(blank, device) for layout in layouts}
        count = self._count(m, layouts[0], outputs[layouts[0]])
        runs = [self._record(m, layout, y, count) for layout, y in outputs.items()]
        samples = self._stopwatch.samples([run._time for run in runs])
        tokens = _spread(m, _CHECKED_TOKENS)
        with np.errstate(all="ignore"):
            x = self._x.on_host[(count - 1) % 2][tokens].astype(np.float64)
            expected = x @ self._reference.T
            errors = [self._error(y.numpy(), tokens, expected) for y in outputs.values()]
        return [
            Result(max(median(readings) / count, TICK), noise(readings), error)
            for readings, error in zip(samples, errors, strict=True)
        ]

    def _count(self, m: int, layout: str, y: Tensor) -> int:
        """Products in a run: an even number, so that the last has other activations than this."""
        if not self._stopwatch.on_gpu:
            return 1
        one, copies = self._record(m, layout, y, 1), len(self._matrices[layout].copies)
        count = self._stopwatch.repeats(one._time(), copies)
        return count + count % 2

    def _record(self, m: int, layout: str, y: Tensor, count: int) -> Recording:
        setup, copies = self._setup, self._matrices[layout].copies
        xs = [x[:m] for x in self._x.on_device]
        with setup.device.record() as recording:
            for i in range(count):
                w = copies[i % len(copies)]
                linear(xs[i % 2], w, out=y, kernel=setup.kernel, precision=setup.precision)
        return recording

    def _error(
        self, y: NDArray[np.float32], tokens: NDArray[np.intp], expected: NDArray[np.float64]
    ) -> float:
        if not np.isfinite(y).all():
            return float("inf")
        difference = y[np.ix_(tokens, self._rows)] - expected
        return float(np.linalg.norm(difference) / (np.linalg.norm(expected) or 1.0))
