"""Bringing prepared activations to shared memory, a *step* of two octets at a time."""

from collections.abc import Callable
from contextlib import nullcontext

from anygemm.kernels.matmul.parts.prepared import PreparedReader
from anygemm.kernels.matmul.parts.weights import KRange, KTile
from anygemm.lang import Builder, Index, Memory, Value, Var, barrier, minimum, when


def steps_of(octets: int) -> list[range]:
    return [range(first, first + 2) for first in range(0, octets, 2)]


def buffer_of(k_tile: KTile, step: int, steps: int) -> Index:
    """Which of two alternating buffers a step uses; known while tracing if the steps are even."""
    return k_tile.index + step & 1 if steps % 2 else step % 2


class Stager:
    """Holds the next step's activations in registers while this step is multiplied."""

    def __init__(
        self, x: PreparedReader, thread: Value, threads: int, k_tiles: KRange, first_step: int = 0
    ) -> None:
        self._x, self.size = x, 2 * x.order.octet_stride
        self._even = self.size % threads == 0
        self._items = [thread + first for first in range(0, self.size, threads)]
        self._gathered = [x.item_at(item) for item in self._loaded()] if x.gathers else []
        self._steps, self._stop = len(steps_of(len(x.order.format.octets))), k_tiles.stop
        self._held = [Var(octet) for octet in self._load(self._start(k_tiles.first, first_step))]

    def _start(self, k_tile: Value, step: int) -> Value:
        """Only a step of a later K tile is clamped: a clamp takes registers that `direct` lacks."""
        start = self._x.k_tile_start(k_tile) + step * self.size
        if step < self._steps:
            return start
        return minimum(start, self._x.k_tile_start(self._stop) - self.size)

    def _load(self, start: Value) -> list[Value]:
        return [self._x.octets[start + item] for item in self._gathered or self._loaded()]

    def _loaded(self) -> list[Value]:
        return self._items if self._even else [minimum(i, self.size - 1) for i in self._items]

    def fetch(self, k_tile: KTile, step: int) -> None:
        """Start loading a step, counted from this K tile's first; past the end, an earlier one."""
        opens_next = step == self._steps
        start = (
            self._x.k_tile_start(k_tile.following)
            if opens_next
            else self._start(k_tile.index, step)
        )
        for held, octet in zip(self._held, self._load(start), strict=True):
            held.value = octet

    def store(
        self, shared: Memory, start: Index, place: Callable[[Value], Value] | None = None
    ) -> None:
        """Write what is held from `start` on, as it lay in memory or where `place` puts each."""
        for item, held in zip(self._items, self._held, strict=True):
            with nullcontext() if self._even else when(item < self.size):
                shared[(place(item) if place else item) + start] = held.value


class DoubleBuffer:
    """Steps take turns in two halves of `shared`, so that each needs one barrier.

    With `early` 1, a step is stored during the one before it.
    """

    def __init__(
        self, b: Builder, x: PreparedReader, shared: Memory, k_tiles: KRange, early: int
    ) -> None:
        self._order, self._shared, self._early = x.order, shared, early
        self.steps, threads = steps_of(len(x.order.format.octets)), b.program.invocations
        self._stager = first = Stager(x, b.invocation, threads, k_tiles)
        self._start: Index = 0
        if early:
            self._stager = Stager(x, b.invocation, threads, k_tiles, 1)
            first.store(shared, (k_tiles.first & 1) * first.size if len(self.steps) % 2 else 0)

    def stage(self, k_tile: KTile, step: int) -> None:
        """Make a step the one that `read` gives."""
        self._start = buffer_of(k_tile, step, len(self.steps)) * self._stager.size
        if not self._early:
            self._stager.store(self._shared, self._start)
        barrier()
        if self._early:
            self._stager.store(self._shared, self._stager.size - self._start)

    def prefetch(self, k_tile: KTile, step: int) -> None:
        """Start loading what the step after this one stores."""
        self._stager.fetch(k_tile, step + 1 + self._early)

    def read(self, octet: int, token: Index, lane: Index) -> Value:
        return self._shared[self._order.within_k_tile(octet % 2, token, lane) + self._start]
