"""One weight in several layouts, timed in turn on the same activations."""

from collections.abc import Sequence
from functools import partial
from statistics import median
from typing import NamedTuple

from anygemm.bench.dry_run import Setup
from anygemm.bench.report.sources import Source
from anygemm.measure.timing import TICK, Stopwatch, Timer, noise
from anygemm.measure.workloads import Matrix, Workload
from anygemm.runtime.internals import timed_run

_CHECKED_ROWS = 512


class Result(NamedTuple):
    seconds: float
    noise: float
    error: float


class Products:
    """Holds cold copies of the weight for each layout that was uploaded."""

    def __init__(self, source: Source, setup: Setup, stopwatch: Stopwatch) -> None:
        self._source, self._setup, self._stopwatch = source, setup, stopwatch
        self._raw = source.raw()
        self.weight_bytes = self._raw.nbytes
        self._matrices: dict[str, Matrix] = {}

    def upload(self, layout: str) -> None:
        format, shape = self._source.format, (self._source.n, self._source.k)
        self._matrices[layout] = Matrix(self._raw, format, shape, self._setup.device, layout)

    def measure(self, m: int, layouts: Sequence[str]) -> list[Result]:
        """Checks the output that each layout's timed runs wrote."""
        first, *others = (self._matrices[layout] for layout in layouts)
        work = Workload(first, m, _CHECKED_ROWS)
        work.count = 1
        if self._stopwatch.on_gpu:
            count = self._stopwatch.repeats(self._timer(work)(), len(first.copies))
            work.count = count + count % 2  # so that the last has other activations than that one
        works = [work, *map(work.on, others)]
        samples = self._stopwatch.samples([self._timer(it) for it in works])
        return [
            Result(max(median(own) / it.count, TICK), noise(own), it.error(it.output.numpy()))
            for it, own in zip(works, samples, strict=True)
        ]

    def _timer(self, work: Workload) -> Timer:
        setup = self._setup
        return partial(timed_run, work.record(kernel=setup.kernel, precision=setup.precision))
