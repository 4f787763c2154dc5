"""Timing one thing after another, with the GPU's clocks warmed only when they may have dropped."""

import time
from collections.abc import Callable, Sequence

from anygemm.bench.timing import WARM_UP, Timer

_PAUSE = 0.1  # seconds of idling, after which the clocks count as cold
_GPU_ROUNDS, _CPU_ROUNDS = 7, 3


class Clocks:
    """Remembers when the device was last busy."""

    def __init__(
        self, on_gpu: bool, now: Callable[[], float] = time.perf_counter, rounds: int | None = None
    ) -> None:
        self.on_gpu, self._now = on_gpu, now
        usual_rounds = _GPU_ROUNDS if on_gpu else _CPU_ROUNDS
        self._rounds = usual_rounds if rounds is None else rounds
        self._busy_at = float("-inf")

    def samples(self, timers: Sequence[Timer]) -> list[list[float]]:
        """Each timer's readings. They take turns, so that a drift touches all alike."""
        cold = self.on_gpu and self._now() - self._busy_at > _PAUSE
        for timer in timers:
            timer()  # a first run records its commands, and a CPU driver compiles
        deadline = self._now() + WARM_UP
        while cold and self._now() < deadline:
            for timer in timers:
                timer()
        rounds = [[timer() for timer in timers] for _ in range(self._rounds)]
        self._busy_at = self._now()
        return [list(column) for column in zip(*rounds, strict=True)]
