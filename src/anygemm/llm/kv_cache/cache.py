"""One interface over every kind of layer."""

from collections.abc import Sequence

import numpy as np

from anygemm.core.errors import ArgumentError, SizeError
from anygemm.core.op import Array, TensorSpec
from anygemm.core.ops import delta_net
from anygemm.core.ops.attention import PassShape, TokenRun
from anygemm.core.powers import power_above
from anygemm.llm.kv_cache.layers import (
    FULL,
    KINDS,
    SLIDING,
    STATES,
    Layer,
    pages_needed,
    widest_window,
)
from anygemm.llm.kv_cache.ledger import Ledger, Placement
from anygemm.llm.kv_cache.ledger import Run as Run
from anygemm.llm.kv_cache.pool import Pool
from anygemm.runtime.engine import Engine
from anygemm.runtime.pool import Allocation

_LEAST_DEPTH = 128  # of a pass; shallower ones share its recording
Runs = Sequence[Run | tuple[int, int, int]]


class KvCache:
    """A sequence has a *slot*, which is any number. The caller holds a lock around every call.

    A state cannot be rewound and a window forgets, so a sequence that is cut or forked may come
    out shorter than was asked. The caller runs the rest again.
    """

    def __init__(self, engine: Engine, layers: Sequence[Layer]) -> None:
        self._layers = tuple(layers)
        self._pools = [
            Pool(engine, {n: it for n, it in enumerate(layers) if it.kind == kind})
            for kind in KINDS
        ]
        self._kinds = [kind for kind in KINDS if self._pools[kind].layers]
        self._window = widest_window(layers)
        self._ledger = Ledger(self._kinds, self._window)
        self._is_reserved = self._is_final = False

    @property
    def generation(self) -> int:
        """Changes when buffers are replaced, which outdates every recording of them."""
        return sum(pool.resizes for pool in self._pools)

    @property
    def nbytes(self) -> int:
        return sum(memory.nbytes for pool in self._pools for memory in pool.memory.values())

    @property
    def pages_in_use(self) -> int:
        """Of all kinds. One that is shared counts once."""
        return sum(it.in_use for it in self._ledger.holders.values())

    def layer(self, number: int) -> tuple[Allocation, TensorSpec]:
        """As of this generation, so ask after `place`."""
        layer = self._layers[number]
        pool = self._pools[layer.kind]
        return pool.memory[number], layer.spec(pool.capacity)

    def table_length(self, shape: PassShape) -> int:
        """Of what `place` gives: a table for each kind of layer."""
        return sum(_table_length(kind, shape) for kind in self._kinds)

    def table_part(self, number: int, shape: PassShape) -> slice:
        """A layer's own."""
        own = self._layers[number].kind
        start = sum(_table_length(kind, shape) for kind in self._kinds if kind < own)
        return slice(start, start + _table_length(own, shape))

    def length(self, slot: int) -> int:
        return self._ledger[slot].length

    def reusable(self, slot: int, length: int) -> int:
        """What `cut` or `fork` would keep."""
        return self._ledger.prefix(slot, length).length

    def cut(self, slot: int, length: int = 0) -> int:
        """Keep no more than a sequence's first `length` positions, and say how many are left."""
        return self.fork(slot, slot, length)

    def fork(self, source: int, slot: int, length: int) -> int:
        """Make a slot share the source's first `length` positions at most, and say how many."""
        self._ledger[slot] = self._ledger.prefix(source, length)
        return self.length(slot)

    def reserve(self, lengths: Sequence[int], chunk: int = 0, is_final: bool = False) -> None:
        """Make room now for sequences of these lengths, in passes of up to `chunk` tokens.

        From then on, old snapshots are dropped before the cache grows. If it `is_final`, a pass
        that does not fit is refused.
        """
        for pool, pages in zip(
            self._pools, pages_needed(self._window, lengths, chunk), strict=True
        ):
            pool.grow(pages, is_exact=True)
        self._is_reserved, self._is_final = True, is_final

    def has_room(self, lengths: Sequence[int], chunk: int) -> bool:
        """Whether such sequences could all be held without growing, if there were no others."""
        pages = pages_needed(self._window, lengths, chunk)
        return all(pages[kind] <= self._pools[kind].capacity for kind in self._kinds)

    def fits(self, runs: Runs) -> bool:
        """Whether `place` would do without growing."""
        return self._is_within(self._tried(_as_runs(runs), self._is_reserved)[0])

    def place(
        self, runs: Runs, tokens: int, shape: PassShape | None = None
    ) -> tuple[PassShape, Array]:
        """The shape and tables of a pass of `tokens`, whose first are these runs in order.

        If the pass then fails, `cut` each run back to its start. If there is no room, nothing
        changes.
        """
        own = _as_runs(runs)
        if sum(run.tokens for run in own) > tokens:
            raise ArgumentError(f"A pass of {tokens} tokens cannot hold the runs {runs}.")
        ledger, (full, sliding, states, copies) = self._with_room(own)
        self._ledger = ledger
        try:
            for kind, source, target in copies:
                self._pools[kind].copy(source, target)
        except BaseException:
            for run in own:
                self.cut(run.slot)
            raise
        shape = shape or shape_of(full, tokens)
        tables = [
            shape.page_table({FULL: full, SLIDING: sliding}[kind])
            if kind != STATES
            else delta_net.state_table(shape, states)
            for kind in self._kinds
        ]
        return shape, np.concatenate(tables) if tables[1:] else tables[0]

    def _with_room(self, runs: Sequence[Run]) -> tuple[Ledger, Placement]:
        ledger, placement = self._tried(runs, self._is_reserved)
        if self._is_final and not self._is_within(ledger):
            raise SizeError("The cache is full. Let a sequence end, or reserve more.")
        try:
            for kind in self._kinds:
                self._pools[kind].grow(len(ledger.holders[kind].counts))
        except (SizeError, MemoryError):
            ledger, placement = self._tried(runs, drops_snapshots=True)
            if not self._is_within(ledger):
                raise
        return ledger, placement

    def _tried(self, runs: Sequence[Run], drops_snapshots: bool) -> tuple[Ledger, Placement]:
        if len({run.slot for run in runs}) < len(runs) or not all(
            0 <= run.drafts < run.tokens for run in runs
        ):
            raise ArgumentError(
                f"Each run needs its own slot and a token that is no draft: {runs}."
            )
        ledger = self._ledger.copy()
        ledger.rewind(runs)
        placement = ledger.advance(runs)
        if not drops_snapshots or self._is_within(ledger):
            return ledger, placement
        rewound = self._ledger.copy()
        rewound.rewind(runs)
        while not self._is_within(ledger) and rewound.drop_snapshot():
            ledger = rewound.copy()
            placement = ledger.advance(runs)
        return ledger, placement

    def _is_within(self, ledger: Ledger) -> bool:
        return all(len(ledger.holders[it].counts) <= self._pools[it].capacity for it in self._kinds)


def _as_runs(runs: Runs) -> list[Run]:
    return [it if isinstance(it, Run) else Run(*it) for it in runs]


def _table_length(kind: int, shape: PassShape) -> int:
    return delta_net.table_length(shape) if kind == STATES else shape.table_spec.view.shape[0]


def shape_of(runs: Sequence[TokenRun], tokens: int) -> PassShape:
    """Counts are rounded up to powers of two, so that few shapes are recorded."""
    depth = power_above(max(_LEAST_DEPTH, *(run.start + run.tokens for run in runs)))
    chunks = sum(run.tokens > 1 for run in runs)
    if not chunks:
        return PassShape(tokens, 0, tokens, depth)
    singles = min(power_above(len(runs) - chunks), tokens - 2) if len(runs) > chunks else 0
    return PassShape(tokens, power_above(chunks) + 1, singles, depth)  # one is for the padding
