"""The timer: warm clocks, interleaved samples, and telling a gain from noise."""

import time
from collections.abc import Callable, Sequence
from math import ceil, inf
from statistics import median

from anygemm.runtime.device import Device

Timer = Callable[[], float]
"""Runs something, and returns the seconds it took."""

WARM_UP = 1.0  # seconds; after idling, an H100 took up to 0.6 s to regain its speed
ROUNDS, _CPU_ROUNDS = 7, 3
TICK = 1e-9  # what a coarse clock that reads zero is taken to have read
_PAUSE = 0.1  # seconds of idling, after which the clocks count as cold
_SAMPLE_SECONDS = 2e-3  # a submission's few microseconds vanish in it
_LONG_SAMPLE_SECONDS = 1e-2
_MOST_REPEATS = 256


def is_gpu(device: Device) -> bool:
    return device.kind not in ("cpu", "simulated")


class Clock:
    """Every reading of time, so that a test can supply its own."""

    def now(self) -> float:
        return time.perf_counter()

    def time(self, timer: Timer) -> float:
        return timer()


class Stopwatch:
    """It remembers when a GPU was last busy, and warms it only if its clocks may have dropped."""

    def __init__(
        self,
        on_gpu: bool,
        warm_up: float = WARM_UP,
        rounds: int | None = None,
        clock: Clock | None = None,
    ) -> None:
        self.on_gpu, self._warm_up, self.clock = on_gpu, warm_up, clock or Clock()
        self._rounds = rounds or (ROUNDS if on_gpu else _CPU_ROUNDS)
        self.now = self.clock.now
        self.warming = 0.0  # seconds so far
        self._busy_at = -inf

    def samples(self, timers: Sequence[Timer]) -> list[list[float]]:
        """Each timer's readings. They take turns, so that a drift touches all alike."""
        cold = self._is_cold()
        for timer in timers:
            self.clock.time(timer)  # a first run may compile, during which the device idles
        return self._read(timers, self._rounds, cold)

    def medians(self, timers: Sequence[Timer]) -> list[float]:
        return [median(own) for own in self.samples(timers)]

    def sample(self, timer: Timer) -> float:
        """One reading, even if it is the timer's first."""
        return self._read([timer], 1, self._is_cold())[0][0]

    def repeats(self, seconds: float, copies: int) -> int:
        """Ops in a sample: whole rounds of their weight's copies, unless too slow to need it."""
        if not self.on_gpu:
            return 1
        wanted = min(ceil(_SAMPLE_SECONDS / max(seconds, TICK)), _MOST_REPEATS)
        return wanted if seconds * copies > _LONG_SAMPLE_SECONDS else ceil(wanted / copies) * copies

    def _is_cold(self) -> bool:
        return self.on_gpu and self.now() - self._busy_at > _PAUSE

    def _read(self, timers: Sequence[Timer], rounds: int, cold: bool) -> list[list[float]]:
        start = self.now()
        while cold and self.now() < start + self._warm_up:
            for timer in timers:
                self.clock.time(timer)
        self.warming += self.now() - start
        turns = [[self.clock.time(timer) for timer in timers] for _ in range(rounds)]
        self._busy_at = self.now()
        return [list(own) for own in zip(*turns, strict=True)]


def median_seconds(
    timers: Sequence[Timer], warm_up: float = WARM_UP, rounds: int = ROUNDS
) -> list[float]:
    """For a measurement that stands alone: the device is taken to be cold."""
    return Stopwatch(True, warm_up, rounds).medians(timers)


def noise(samples: Sequence[float]) -> float:
    """Half their range, less the outermost two, as a share of the median."""
    inner = sorted(samples)[1:-1] if len(samples) > 3 else sorted(samples)
    return (inner[-1] - inner[0]) / 2 / max(median(samples), TICK)


def beats(samples: Sequence[float], rival: Sequence[float], gain: float = 1.02) -> bool:
    """Faster by `gain`, and with no overlap once each side has dropped its most awkward sample."""
    return median(samples) * gain <= median(rival) and sorted(samples)[-2] < sorted(rival)[1]
