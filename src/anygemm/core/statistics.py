"""Two figures of a pipeline, which every driver names in its own way."""

from collections.abc import Mapping

_SPILLS = (
    "Local Memory Size",  # NVIDIA
    "Spilled VGPRs",  # Mesa for AMD
    "scratchMemUsageInBytes",  # AMD
    "Spill Count",  # older Mesa for Intel
    "Spills",  # Mesa for Intel and Apple
    "Spills to memory",  # Mesa for NVIDIA
)
_REGISTERS = (
    "Register Count",
    "VGPRs",
    "numUsedVgprs",
    "Max live registers",
    "GPRs",
    "Number of GPRs",
)


def spills(statistics: Mapping[str, int | float]) -> int | None:
    """In the driver's own unit; None if it does not tell."""
    return _first(statistics, _SPILLS)


def registers(statistics: Mapping[str, int | float]) -> int | None:
    return _first(statistics, _REGISTERS)


def _first(statistics: Mapping[str, int | float], names: tuple[str, ...]) -> int | None:
    # The upper half of NVIDIA's numbers is not part of them.
    return next((int(statistics[it]) & 0xFFFFFFFF for it in names if it in statistics), None)
