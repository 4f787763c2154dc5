"""Which sequence holds which pages. It touches no device, so a pass can be tried on a copy."""

from collections.abc import Sequence
from typing import NamedTuple

from anygemm.core.errors import ArgumentError
from anygemm.core.ops.attention import PAGE, TokenRun
from anygemm.core.ops.delta_net import NO_STATE, StateRun
from anygemm.llm.kv_cache.layers import FULL, SLIDING, STATES, pages_for
from anygemm.llm.kv_cache.pool import Holders

_MOST_SNAPSHOTS = 2  # of one sequence
Pages = tuple[int, ...]


class Run(NamedTuple):
    """Neighbouring tokens of a pass, with which a sequence then ends."""

    slot: int
    start: int
    tokens: int
    drafts: int = 0  # so many of the last tokens may be taken back
    snapshot: int = 0  # a length to come back to; it counts if a run without drafts reaches it


class Recent(NamedTuple):
    """A sequence's sliding pages, from its `first`."""

    first: int = 0
    pages: Pages = ()

    def between(self, first: int, stop: int) -> "Recent":
        first = max(first, self.first)
        return Recent(first, self.pages[first - self.first : max(stop - self.first, 0)])


class Snapshot(NamedTuple):
    length: int
    recent: Recent
    state: int
    time: int = 0


class Held(NamedTuple):
    """A sequence. `settled` is its length without drafts, and `before` its state there."""

    length: int = 0
    pages: Pages = ()
    recent: Recent = Recent()
    state: int = NO_STATE
    settled: int = 0
    before: int = NO_STATE
    snapshots: tuple[Snapshot, ...] = ()

    def shares(self) -> tuple[object, ...]:
        return self.pages, self.recent, self.state, self.before, self.snapshots

    def holdings(self, kind: int) -> Pages:
        if kind == FULL:
            return self.pages
        if kind == SLIDING:
            return sum((it.recent.pages for it in self.snapshots), self.recent.pages)
        states = self.state, self.before, *(it.state for it in self.snapshots)
        return tuple(it for it in states if it != NO_STATE)


_NOTHING = Held()


class Placement(NamedTuple):
    full: list[TokenRun]
    sliding: list[TokenRun]
    states: list[StateRun]
    copies: list[tuple[int, int, int]]  # before the pass: a kind, a shared page and its copy


class Ledger:
    def __init__(self, kinds: Sequence[int], window: int) -> None:
        self.holders = {kind: Holders() for kind in kinds}
        self._kinds, self._window = kinds, window
        self._held: dict[int, Held] = {}
        self._passes = 0
        self._last: set[int] = set()  # the slots of the last pass

    def copy(self) -> "Ledger":
        other = Ledger.__new__(Ledger)
        holders = {kind: it.copy() for kind, it in self.holders.items()}
        vars(other).update(vars(self), holders=holders, _held=dict(self._held))
        return other

    def __getitem__(self, slot: int) -> Held:
        return self._held.get(slot, _NOTHING)

    def __setitem__(self, slot: int, new: Held) -> None:
        old = self[slot]
        if old is new:
            return
        if old.shares() != new.shares():  # most steps stay within their pages
            for kind, holders in self.holders.items():
                holders.exchange(old.holdings(kind), new.holdings(kind))
        self._held[slot] = new
        if not new.length:
            del self._held[slot]

    def prefix(self, slot: int, most: int) -> Held:
        """The longest start of a sequence, of `most` positions at most, from which it can go on."""
        held = self[slot]
        if most >= held.length:
            return held
        earlier = tuple(it for it in held.snapshots if it.length <= most)
        points = [Snapshot(held.settled, held.recent, held.before), *earlier]
        if STATES in self._kinds:
            points = [it for it in points if it.length <= most and it.state != NO_STATE]
        else:  # any length will do whose window is still there
            points = [it._replace(length=min(it.length, most)) for it in held.snapshots]
            points.append(Snapshot(most, held.recent, NO_STATE))
        usable = (it for it in points if it.recent.first <= self._first_seen(it.length))
        length, recent, state, _ = max(usable, default=Snapshot(0, Recent(), NO_STATE))
        if length <= 0:
            return _NOTHING
        stop = pages_for(length)
        return Held(
            length, held.pages[:stop], recent.between(0, stop), state, length, NO_STATE, earlier
        )

    def rewind(self, runs: Sequence[Run]) -> None:
        """Bring sequences to the start of their runs, and drop what has left every window."""
        slots = {run.slot for run in runs}
        for slot in self._last - slots:
            self[slot] = self._trimmed(self[slot])
        for run in runs:
            held = self.prefix(run.slot, run.start)
            if held.length != run.start:
                raise ArgumentError(
                    f"Slot {run.slot} cannot go on from {run.start} positions, but from "
                    f"{held.length}."
                )
            if held.settled != run.start:
                held = held._replace(settled=run.start, before=NO_STATE)
            self[run.slot] = self._trimmed(held)
        self._last, self._passes = slots, self._passes + 1

    def advance(self, runs: Sequence[Run]) -> Placement:
        """Nothing is given back until all is taken, since the runs of a pass go at once."""
        placement = Placement([], [], [], [])
        for run, held in [(run, self._advanced(run, placement)) for run in runs]:
            self[run.slot] = held
        return placement

    def drop_snapshot(self) -> bool:
        """The oldest, if there is any."""
        times = [(it.snapshots[0].time, slot) for slot, it in self._held.items() if it.snapshots]
        if times:
            slot = min(times)[1]
            self[slot] = self[slot]._replace(snapshots=self[slot].snapshots[1:])
        return bool(times)

    def _first_seen(self, position: int) -> int:
        """The first sliding page that a token there sees."""
        return max(position - self._window + 1, 0) // PAGE if self._window else 0

    def _trimmed(self, held: Held) -> Held:
        if (first := self._first_seen(held.settled)) <= held.recent.first:
            return held
        return held._replace(recent=held.recent.between(first, pages_for(held.length)))

    def _advanced(self, run: Run, placement: Placement) -> Held:
        held, end = self[run.slot], run.start + run.tokens
        pages, recent = held.pages, held.recent
        if FULL in self._kinds:
            pages = self._extended(FULL, 0, pages, run, placement)
        placement.full.append(TokenRun(run.start, run.tokens, pages))
        if self._window:
            recent = Recent(recent.first, self._extended(SLIDING, *recent, run, placement))
            listed = (0,) * recent.first + recent.pages
            placement.sliding.append(TokenRun(run.start, run.tokens, listed))

        keeps = not run.drafts and run.start < run.snapshot <= end
        mark = run.snapshot if keeps else end - run.drafts
        state = marked = NO_STATE
        if STATES in self._kinds:
            states = self.holders[STATES]
            is_own = held.state != NO_STATE and states.counts[held.state] == 1
            state = held.state if is_own else states.take()
            marked = states.take() if mark < end else state
            count = mark - run.start if mark < end else 0
            placement.states.append(StateRun(run.tokens, held.state, state, count, marked))
        snapshots = held.snapshots
        if keeps and (self._window or state != NO_STATE):
            seen = recent.between(self._first_seen(mark), pages_for(mark))
            snapshots = (*snapshots, Snapshot(mark, seen, marked, self._passes))[-_MOST_SNAPSHOTS:]
        before = marked if run.drafts else NO_STATE
        return Held(end, pages, recent, state, end - run.drafts, before, snapshots)

    def _extended(
        self, kind: int, first: int, pages: Pages, run: Run, placement: Placement
    ) -> Pages:
        """With pages for a run. One that it shares and would write to is copied first."""
        holders = self.holders[kind]
        if run.start % PAGE and holders.counts[pages[-1]] > 1:
            placement.copies.append((kind, pages[-1], page := holders.take()))
            pages = (*pages[:-1], page)
        for _ in range(pages_for(run.start + run.tokens) - first - len(pages)):
            pages += (holders.take(),)
        return pages
