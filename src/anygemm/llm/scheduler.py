"""Runs every request of a model: each pass takes whatever they need next, oldest first.

It has no thread. Whoever wants a token calls `step`, and the other requests come along. A slot's
record is cut before the device writes and grows only afterwards, so after an error or Ctrl-C it
claims no more than is there.

While sequences only decode, each step queues the next pass before it waits for its own, and the
device hands the drawn ids on by itself. So it never waits for the host.
"""

import operator
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import compress, count
from typing import NamedTuple

from numpy.typing import ArrayLike

from anygemm.core.errors import ArgumentError, SizeError
from anygemm.core.interrupts import safe_point
from anygemm.core.op import Array
from anygemm.core.ops.attention import PAGE
from anygemm.core.ops.sample import Draw
from anygemm.llm.kv_cache import Run
from anygemm.llm.network import Logits, Network, token_ids
from anygemm.llm.passes import MOST_CHECKED
from anygemm.llm.request import Request
from anygemm.llm.sampling import Results

_REWRITTEN = 8  # tokens at a prompt's end that a template may change in the next turn


@dataclass(eq=False)
class _Slot:
    """It outlives its request, since a later one may begin alike."""

    number: int
    ids: list[int]
    held: int = 0  # how many of them the cache has
    is_taken: bool = True
    shared: int = 0  # a length at which another sequence branched off


class _Work(NamedTuple):
    request: Request
    slot: _Slot
    run: Run
    drafts: list[int]

    @property
    def is_drawing(self) -> bool:
        return self.run.start + self.run.tokens >= len(self.request.ids)


class _Pass(NamedTuple):
    """One that the device has been given."""

    works: list[_Work]
    results: Results


class Scheduler:
    def __init__(self, network: Network) -> None:
        self._network: Network | None = network
        self._lock = threading.RLock()  # a signal handler may close the model
        self._requests: dict[Request, _Slot | None] = {}  # oldest first
        self._slots: list[_Slot] = []  # the longest unused first
        self._numbers = count(1)  # `Network.logits` has the first
        self._kept = 0  # so many slots are made before any is used again
        self._parallel = self._most = network.logit_rows  # `_most` is less while the cache is full
        self._ahead: _Pass | None = None  # it may be dropped, since no slot counts on it yet

    @property
    def network(self) -> Network:
        if self._network is None:
            raise ArgumentError(
                "The model is closed. Use it, and read its answers, inside the `with` block."
            )
        return self._network

    def prepare(self, parallel: int) -> None:
        """From now on, so many requests run at once, and none waits for a pass to be made."""
        with self._lock:
            self._parallel = self._most = self._kept = min(parallel, self.network.logit_rows)
            self._ahead = None
            self.forget()
            self.network.prepare(self._parallel)

    def submit(self, request: Request) -> None:
        """Any thread may call it, and it never waits."""
        self._requests.setdefault(request)

    def step(self, meanwhile: Callable[[], object] | None = None) -> bool:
        """One pass, if any request needs one. `meanwhile` is called while the device works.

        An error goes to the requests that were in the pass.
        """
        safe_point()
        with self._lock:
            network, started, self._ahead = self.network, self._ahead, None
            while works := started.works if started else self._plan():
                try:
                    self._run(started or _start(network, works), meanwhile)
                except Exception as error:
                    is_full = not started and isinstance(error, MemoryError | SizeError)
                    if is_full and self._made_room([it.request for it in works]):
                        continue
                    for work in works:
                        if not work.request.finish_reason:
                            work.request.error = error
                return True
            return False

    def advance(self, request: Request, length: int) -> None:
        """Step until a request is longer than that, or over."""
        while len(request.ids) <= length and not request.is_over:
            with self._lock:
                if len(request.ids) <= length:  # another thread's step may have served it
                    self.step()

    def logits(self, ids: ArrayLike) -> Logits:
        with self._lock:
            while True:
                network = self.network
                try:
                    return network.logits(ids)
                except (MemoryError, SizeError):
                    is_too_long = len(token_ids(ids, network.vocabulary)) > network.context
                    if is_too_long or not self._made_room([]):
                        raise
                finally:
                    if self._network:
                        network.cache.cut(0)

    def forget(self) -> None:
        """Give the cache back what only ended requests hold."""
        with self._lock:
            self._reap()
            for slot in [it for it in self._slots if not it.is_taken]:
                self._drop(slot)

    def close(self) -> None:
        with self._lock:
            network, self._network, self._ahead = self._network, None, None
            if network is not None:
                network.close()

    def _reap(self) -> None:
        for request, slot in self._requests.copy().items():
            if request.is_over:
                if slot:
                    self._requests[request] = None
                    slot.is_taken, self._most = False, self._parallel
                    self._slots.sort(key=lambda it: it is slot)
                del self._requests[request]

    def _plan(self) -> list[_Work]:
        """Every sequence that decodes gets its token, and prompts share the rest of a chunk."""
        self._reap()
        cache, works = self.network.cache, list[_Work]()
        ready = self._ready()
        spare = self.network.chunk - len(ready)
        for request, slot in ready:
            if not slot and (spare or not works):
                slot = self._seat(request, works)
            if not slot:
                continue
            if cache.length(slot.number) != slot.held:
                slot.held = cache.cut(slot.number, slot.held)
            tokens = min(len(request.ids) - slot.held, spare + 1)
            spare -= tokens - 1
            snapshot = (
                slot.shared if slot.shared > slot.held else request.prompt_length - _REWRITTEN
            )
            works.append(_Work(request, slot, Run(slot.number, slot.held, tokens, 0, snapshot), []))
        room = self._room(len(works))
        if all(it.run.tokens <= room for it in works):
            return [self._with_drafts(it, room, len(works)) for it in works]
        return works

    def _ready(self) -> list[tuple[Request, _Slot | None]]:
        requests = self._requests.copy().items()
        return [it for it in requests if len(it[0].ids) < it[0].horizon][: self._most]

    def _room(self, sequences: int) -> int:
        """The tokens that each may have in a pass with drafts."""
        return min(MOST_CHECKED, self.network.logit_rows) // max(sequences, 1)

    def _following(self, works: list[_Work]) -> list[_Work]:
        """The pass after this one, if that is the same sequences' next tokens and no more."""
        if not self.network.runs_ahead or self._ready() != [it[:2] for it in works]:
            return []
        following, most = [], self._room(len(works)) - 1
        for request, slot, run, drafts in works:
            length = len(request.ids)
            is_last = request.is_over or length + 1 >= min(request.end, request.horizon)
            if is_last or drafts or run.start + run.tokens < length:
                return []
            if most and request.drafter and request.drafter.is_keen(request, most, len(works)):
                return []
            following.append(_Work(request, slot, Run(slot.number, length, 1), []))
        return following

    def _with_drafts(self, work: _Work, room: int, sequences: int) -> _Work:
        request, run = work.request, work.run
        most = min(room - run.tokens, request.end - len(request.ids) - 1)
        if not request.drafter or most < 1 or len(request.ids) == request.prompt_length:
            return work
        try:
            drafts = request.drafter(request, most, sequences)
        except Exception as error:  # the draft model's, which must not end the others
            request.error, drafts = error, []
        run = run._replace(tokens=run.tokens + len(drafts), drafts=len(drafts))
        return _Work(request, work.slot, run, drafts)

    def _seat(self, request: Request, works: list[_Work]) -> _Slot | None:
        """A slot with as much of its start as any has. None, if the pass is about to run more."""
        cache, ids = self.network.cache, request.ids
        # The last token always runs, since logits are not kept.
        common = {it: min(_common_prefix(it.ids, ids), len(ids) - 1) for it in self._slots}
        usable = {it: cache.reusable(it.number, min(n, it.held)) for it, n in common.items()}
        source = max(usable, key=usable.__getitem__, default=None)
        length = usable[source] if source else 0
        for at, (_, other, run, _) in enumerate(works):
            if common[other] >= max(length, other.held) + PAGE:
                other.shared = common[other]
                works[at] = works[at]._replace(run=run._replace(snapshot=other.shared))
                return None
        idle = [it for it in self._slots if not it.is_taken]
        if source and source in idle and 2 * length > source.held:
            slot = source
        elif idle and len(self._slots) >= self._kept:
            slot = idle[0]
        else:
            self._slots.append(slot := _Slot(next(self._numbers), [], is_taken=False))
        slot.held = 0
        held = cache.fork((source or slot).number, slot.number, length)
        branch = max(common.values(), default=0)
        slot.ids, slot.held, slot.shared = ids, held, branch if branch >= held + PAGE else 0
        slot.is_taken, self._requests[request] = True, slot
        if request.cached is None:
            request.cached = held
        return slot

    def _run(self, started: _Pass, meanwhile: Callable[[], object] | None) -> None:
        """The next pass's draws wait for this one's results, on which masks and penalties hang."""
        unfinished = [started]

        def finish() -> None:
            if unfinished:
                if meanwhile:
                    meanwhile()
                results = unfinished.pop().results()
                self.network  # noqa: B018  (a signal handler may have closed it meanwhile)
                _take(started.works, results)

        def draws(rows: Sequence[int]) -> list[Draw]:
            finish()
            return _draws(following, rows)

        if following := self._following(started.works):
            runs = [it.run for it in following]
            with suppress(MemoryError, SizeError):  # `_plan` will make room
                results = self.network.start(None, runs, range(len(runs)), draws)
                self._ahead = _Pass(following, results)
        finish()

    def _made_room(self, running: Sequence[Request]) -> bool:
        """Drops an idle slot, or else a waiting request's, or else the youngest of several."""
        seated = [request for request, slot in self._requests.copy().items() if slot]
        waiting = [it for it in seated if it not in running]
        if not (slot := next((it for it in self._slots if not it.is_taken), None)):
            if not waiting and len(running) < 2:
                return False
            if not waiting:
                self._most = len(running) - 1
            request = (waiting or running)[-1]
            slot, self._requests[request] = self._requests[request], None
        assert slot
        self._drop(slot)
        return True

    def _drop(self, slot: _Slot) -> None:
        slot.held, slot.is_taken = 0, False
        self.network.cache.cut(slot.number)
        self._slots.remove(slot)


def _start(network: Network, works: list[_Work]) -> _Pass:
    ids: list[int] = []
    wanted: list[int] = []
    drawing = [it for it in works if it.is_drawing]
    for work in works:
        run = work.run
        ids += work.request.ids[run.start : run.start + run.tokens] + work.drafts
        if work.is_drawing:
            wanted += range(len(ids) - run.drafts - 1, len(ids))
    runs = [it.run for it in works]
    return _Pass(works, network.start(ids, runs, wanted, partial(_draws, drawing)))


def _draws(drawing: list[_Work], rows: Sequence[int]) -> list[Draw]:
    found: list[Draw] = []
    for work in drawing:
        found += work.request.draws(rows[len(found)], work.drafts)
    return found


def _take(works: list[_Work], results: Array) -> None:
    for request, _, run, drafts in [it for it in works if it.is_drawing]:
        request.take(results[: run.drafts + 1], drafts)
        results = results[run.drafts + 1 :]
    for request, slot, run, _ in works:
        known = len(request.ids) - (request.stop is None)
        if request.stop is not None and run.start == known:
            # A state cannot give back the stop token that ran ahead, and the next turn has it too.
            slot.ids, known = [*request.ids, request.stop], known + 1
        slot.held = 0 if request.error else min(run.start + run.tokens, known)


def _common_prefix(a: list[int], b: list[int]) -> int:
    return next(compress(count(), map(operator.ne, a, b)), min(len(a), len(b)))
