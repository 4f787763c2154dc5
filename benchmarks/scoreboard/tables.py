"""Figures as Markdown. One that was not measured is an empty cell."""

from collections.abc import Iterable, Sequence
from statistics import geometric_mean


def table(heading: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    top, *rest = (f"| {' | '.join(map(str, row))} |" for row in (heading, *rows))
    return "\n".join([top, "|---" * len(heading) + "|", *rest])


def time(seconds: float | None, unit: float = 1e-6) -> str:
    if seconds is None:
        return ""
    value = seconds / unit
    return f"{value:.{2 if value < 10 else 1 if value < 1000 else 0}f}"


def error(value: float | None) -> str:
    return "" if value is None else f"{value:.1e}".replace("e-0", "e-")


def ratio(ratios: Sequence[float]) -> str:
    """The geometric mean, and of several the worst in brackets."""
    if not ratios:
        return ""
    return f"{geometric_mean(ratios):.2f}" + (f" ({min(ratios):.2f})" if len(ratios) > 1 else "")
