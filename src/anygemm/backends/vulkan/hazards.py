"""Which commands need a barrier before them. Nothing here calls the driver.

A barrier orders everything before it on the queue, in earlier submissions too, so one tracker
serves a device. Ranges are physical, so a buffer that takes over freed memory waits for the last
user of that memory like any other dependant.
"""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from anygemm.backends.vulkan.ranges import Ranges, merge, overlap

MAX_EDGES = 512
"""Past this many, a barrier that nothing needs is cheaper than keeping track."""


Barrier = Literal["compute", "full", "host"]
"""Dispatches before dispatches, which is cheapest; dispatches and copies before both; copies
before the host's reads."""


class Footprint(NamedTuple):
    """The memory that a command touches, in addresses that are unique on its device."""

    touched: Ranges
    written: Ranges


def united(footprints: Iterable[Footprint]) -> Footprint:
    whole = Footprint([], [])
    for footprint in footprints:
        merge(whole.touched, footprint.touched)
        merge(whole.written, footprint.written)
    return whole


class Hazards:
    """What has been touched since the last barrier."""

    def __init__(self) -> None:
        self._touched: Ranges = []
        self._written: Ranges = []
        self._copied = False  # a copy is among the ranges
        self._forgot_dispatches = False  # behind a compute barrier, which does not hold up copies

    def before_dispatch(self, footprint: Footprint) -> Barrier | None:
        if not self._conflicts(footprint):
            return None
        return "full" if self._copied else "compute"

    def before_copy(self, footprint: Footprint) -> Barrier | None:
        return "full" if self._forgot_dispatches or self._conflicts(footprint) else None

    def note(self, footprint: Footprint, barrier: Barrier | None, copy: bool = False) -> None:
        """Take in a command, and the barrier that was placed before it."""
        if barrier is None:
            self._copied |= copy
            merge(self._touched, footprint.touched)
            merge(self._written, footprint.written)
        else:
            self._copied, self._forgot_dispatches = copy, barrier == "compute"
            self._touched, self._written = footprint.touched[:], footprint.written[:]

    def _conflicts(self, footprint: Footprint) -> bool:
        return (
            overlap(self._touched, footprint.written)
            or overlap(self._written, footprint.touched)
            or len(self._touched) + len(self._written) > MAX_EDGES
        )
