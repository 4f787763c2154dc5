"""Ordering the steps of a graph so that independent ones share their barriers."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from anygemm.graph.steps import ElementwiseStep
from anygemm.graph.values import Step, Storage

_MOST_ABREAST = 6  # each holds its result, and any scratch, until the wave ends


class _Use(NamedTuple):
    reach: range
    writes: bool
    level: int


def latest_waves(steps: Sequence[Step]) -> list[list[Step]]:
    """Each step runs as late as its readers allow, so that its result is held briefly."""
    uses: dict[Storage, list[_Use]] = defaultdict(list)
    levels: dict[Step, int] = {}  # counted back from the last wave
    counts = Counter[int]()
    for step in reversed(steps):
        own = list(_touched(step))
        later = (
            use.level
            for root, reach, writes in own
            for use in uses[root]
            if (writes or use.writes)
            and reach.start < use.reach.stop
            and use.reach.start < reach.stop
        )
        level = max(later, default=-1) + 1
        while counts[level] >= _MOST_ABREAST:
            level += 1
        levels[step] = level
        counts[level] += 1
        for root, reach, writes in own:
            if root.constant is None and not root.is_input:
                uses[root].append(_Use(reach, writes, level))
    waves: list[list[Step]] = [[] for _ in counts]
    for step in steps:
        waves[-1 - levels[step]].append(step)
    return waves


def _touched(step: Step) -> Iterator[tuple[Storage, range, bool]]:
    """A gather reads past its views, so only the copies into a concatenation count as parts."""
    for writes, operands in ((False, step.reads()), (True, step.writes())):
        for placed in operands:
            root, start = placed.storage.root()
            is_part = writes and isinstance(step, ElementwiseStep)
            whole = range(start, start + placed.storage.size)
            yield root, placed.spec.view.reach() if is_part else whole, writes
