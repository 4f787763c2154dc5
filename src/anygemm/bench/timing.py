"""The timing loop."""

import time
from collections.abc import Callable, Sequence
from statistics import median

Timer = Callable[[], float]
"""Runs something, and returns the seconds it took."""

WARM_UP = 1.0  # seconds; after idling, an H100 took up to 0.6 s to regain its speed


def median_seconds(
    timers: Sequence[Timer], warm_up: float = WARM_UP, rounds: int = 7
) -> list[float]:
    """Each timer's median. They take turns, so that a drift in the clocks touches all alike."""
    for timer in timers:
        timer()  # compiles, during which the device idles
    deadline = time.perf_counter() + warm_up
    while time.perf_counter() < deadline:
        for timer in timers:
            timer()
    samples = [[timer() for timer in timers] for _ in range(rounds)]
    return [median(column) for column in zip(*samples, strict=True)]
