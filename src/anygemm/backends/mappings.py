"""Lavapipe maps memory for each live dispatch, and crashes once Linux allows it no more maps."""

import sys
from pathlib import Path

from anygemm.core.caps import Caps
from anygemm.core.errors import OutOfMemoryError

_BETWEEN_COUNTS = 2048  # dispatches; counting is slow
_RESERVE = 8192  # for the rest of the process, and for other devices between their counts


def free_mappings() -> int:
    try:
        most = int(Path("/proc/sys/vm/max_map_count").read_bytes())
        return most - Path("/proc/self/maps").read_bytes().count(b"\n")
    except OSError:  # not Linux
        return sys.maxsize


class MappingBudget:
    def __init__(self, caps: Caps) -> None:
        self._name = caps.name
        self._credit = _BETWEEN_COUNTS if caps.kind == "cpu" else sys.maxsize

    def spend(self, dispatches: int) -> None:
        if self._credit < dispatches:
            if free_mappings() < _RESERVE:
                raise OutOfMemoryError(
                    f"{self._name} takes a memory mapping for each live dispatch, and this process "
                    "has too few left. Record fewer operations at a time, drop some recordings or "
                    "sessions, or raise vm.max_map_count."
                )
            self._credit = _BETWEEN_COUNTS
        self._credit -= dispatches
