"""Timing many cases on several sides, with the device never left idle.

Workers upload and compile side by side. Then each side has the device alone for all its cases, so
it runs under its own sustained load. Outputs are checked last.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from math import ceil
from timeit import timeit
from typing import Any, NamedTuple

from anygemm.measure.timing import WARM_UP, Timer, median_seconds
from benchmarks.scoreboard.part import OURS, Case, Options, Reading
from benchmarks.turns import Turns, shared_out


class Entry(NamedTuple):
    """A side that is ready to run a case."""

    case: Case
    side: str
    timer: Timer
    error: Callable[[], float]  # of its last run
    bound: float
    variant: str = ""
    version: str = ""
    span: float = 0.0  # the least seconds that its samples cover


class Pace(NamedTuple):
    lead: float  # seconds of a case's own work before the clock starts
    rounds: int


Prepare = Callable[[Options, Sequence[Any], ExitStack], Iterable[Entry]]
"""Sets up a worker's share of the items. What it puts on the stack is closed at the end."""


def time_sides(
    prepare: Prepare, items: Sequence[Any], sides: Sequence[str], pace: Pace, options: Options
) -> Iterator[Reading]:
    if options.ours:
        sides = [side for side in sides if side.startswith(OURS)]
    work = partial(_work, prepare, sides, pace, options)
    for first in range(0, len(items), options.at_once):
        yield from shared_out(work, items[first : first + options.at_once], os.cpu_count() or 1)


def _rounds_in_span(entry: Entry) -> int:
    return ceil(entry.span / timeit(entry.timer, number=1)) if entry.span else 0


def _work(
    prepare: Prepare,
    sides: Sequence[str],
    pace: Pace,
    options: Options,
    share: Sequence[Any],
    turns: Turns,
) -> list[Reading]:
    with ExitStack() as stack:
        entries = list(prepare(options, share, stack))
        variants = {side: defaultdict(list) for side in sides}
        for entry in entries:
            entry.timer()  # compiles
            variants[entry.side][str(entry.case)].append(entry)

        seconds = {}
        for by_case in variants.values():
            with turns.alone() as first:
                for number, own in enumerate(by_case.values()):
                    lead = WARM_UP if first and not number else pace.lead
                    timers = [it.timer for it in own]
                    rounds = max(pace.rounds, *map(_rounds_in_span, own))
                    times = median_seconds(timers, *((0.0, 3) if options.tiny else (lead, rounds)))
                    seconds.update(zip(map(id, own), times, strict=True))
        return [
            Reading(it.case, it.side, seconds[id(it)], it.variant, it.error(), it.bound, it.version)
            for it in entries
        ]
