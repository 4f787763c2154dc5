"""Timing with warm clocks, and telling a gain from noise."""

import time
from collections.abc import Sequence
from statistics import median

from anygemm.tuner.harness import Recorded

ROUNDS = 7
LEAST_GAIN = 1.02
# An idle GPU runs several times slower for some tenths of a second.
_PAUSE_SECONDS, _WARM_SECONDS = 0.1, 0.4
_SAMPLE_SECONDS, _LONG_SAMPLE_SECONDS = 0.001, 0.004
_MOST_PRODUCTS = 256
_TICK = 1e-9  # a coarse clock can read zero


class Clock:
    """Every reading of time, so that a test can supply its own."""

    def now(self) -> float:
        return time.perf_counter()

    def time(self, run: Recorded) -> float:
        """Run it, and give the seconds by the device's clock."""
        with run.engine:
            return run.engine.backend.time(run.replay)


class Stopwatch:
    def __init__(self, clock: Clock, on_gpu: bool) -> None:
        self.now, self._clock, self._on_gpu = clock.now, clock, on_gpu
        self._busy_until = -float("inf")
        self.warming = 0.0  # seconds so far

    def sample(self, run: Recorded) -> float:
        """Seconds for one product. After a pause, the device is warmed first."""
        start = self.now()
        if self._on_gpu and (pause := start - self._busy_until) > _PAUSE_SECONDS:
            while self.now() < start + min(pause, _WARM_SECONDS):
                self._clock.time(run)
            self.warming += self.now() - start
        seconds = self.as_is(run)
        self._busy_until = self.now()
        return seconds

    def as_is(self, run: Recorded) -> float:
        return max(self._clock.time(run), _TICK) / run.count

    def in_turn(self, runs: Sequence[Recorded]) -> list[list[float]]:
        """Each run's samples. They take turns, so that a drift in the clocks touches all alike."""
        rounds = [[self.sample(run) for run in runs] for _ in range(ROUNDS)]
        return [list(samples) for samples in zip(*rounds, strict=True)]

    def count_for(self, seconds: float, copies: int) -> int:
        """Products in a sample: whole rounds of the copies, unless they are too slow to need it."""
        if not self._on_gpu:
            return 1
        if seconds * copies > _LONG_SAMPLE_SECONDS:
            return max(int(_LONG_SAMPLE_SECONDS / seconds), 1)
        wanted = min(int(_SAMPLE_SECONDS / seconds) + 1, _MOST_PRODUCTS)
        return -(-wanted // copies) * copies


def beats(samples: Sequence[float], rival: Sequence[float], gain: float = LEAST_GAIN) -> bool:
    """Faster by `gain`, and with no overlap once each side has dropped its most awkward sample."""
    return median(samples) * gain <= median(rival) and sorted(samples)[-2] < sorted(rival)[1]
