"""What a part of the scoreboard is given, and what it gives back."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

OURS = "anygemm"
"""Our sides' names start with this."""

Case = dict[str, Any]


@dataclass(frozen=True)
class Options:
    """The command line's, which describes them."""

    inputs: Path
    llama: Path | None = None
    ours: bool = False
    tiny: bool = False
    only: Mapping[str, Sequence[str]] = field(default_factory=dict)
    kernel: str | None = None
    precision: str | None = None
    dims: Mapping[str, int] = field(default_factory=dict)
    at_once: int = 32

    def wants(self, case: Case) -> bool:
        return all(str(case[key]) in self.only[key] for key in self.only.keys() & case.keys())

    def llama_folder(self, name: str) -> Path:
        if not self.llama:
            raise SystemExit("This part needs llama.cpp. Pass --llama PREFIX, or --ours.")
        return self.llama / name


class Reading(NamedTuple):
    """One side's figure for one case. Where sides are compared, `value` is in seconds."""

    case: Case
    side: str
    value: float
    variant: str = ""  # our kernel, or how the peer was set up; a side's fastest counts
    error: float | None = None  # of the output that was timed; None if there is none to check
    bound: float | None = None
    version: str = ""  # the peer's

    @property
    def right(self) -> bool:
        """False for an error of NaN too."""
        return self.error is None or self.error <= self.bound

    @property
    def counts(self) -> bool:
        """A time that is a difference of two can drown in noise."""
        return self.right and self.value > 0


class Readings:
    """Looks up the readings that count, by what their cases hold."""

    def __init__(self, readings: Iterable[Reading]) -> None:
        self._all = [it for it in readings if it.counts]

    def where(self, **case: Any) -> "Readings":
        return Readings(it for it in self._all if case.items() <= it.case.items())

    def cases(self) -> list[Case]:
        return list({tuple(it.case.items()): it.case for it in self._all}.values())

    def distinct(self, key: str) -> list[Any]:
        return list(dict.fromkeys(it.case[key] for it in self._all if key in it.case))

    def value(self, *sides: str) -> float | None:
        """The least of these sides'."""
        return min((it.value for it in self._all if it.side in sides), default=None)

    def mean(self, side: str) -> float | None:
        """The geometric mean over the cases, if the side ran them all."""
        values = [self.where(**case).value(side) for case in self.cases()]
        return geometric_mean(values) if values and all(values) else None

    def error(self, *sides: str) -> float | None:
        """The largest of these sides'."""
        errors = (it.error for it in self._all if it.side in sides and it.error is not None)
        return max(errors, default=None)

    def ratios(self, ours: str, *peers: str) -> list[float]:
        """How many times as fast as the fastest of `peers` we are, in each case that both ran."""
        alone = (self.where(**case) for case in self.cases())
        pairs = ((it.value(*peers), it.value(ours)) for it in alone)
        return [their / our for their, our in pairs if their and our]


class Headline(NamedTuple):
    """A row of the README's table."""

    work: str
    speed: str
    beside: str


@dataclass(frozen=True)
class Part:
    name: str
    measure: Callable[[Options], Iterable[Reading]]  # runs in a process of its own
    table: Callable[[Readings], str]  # Markdown, for the part's block in the docs
    headline: Callable[[Readings], Headline] | None = None
    environment: Mapping[str, str] = field(default_factory=dict)
