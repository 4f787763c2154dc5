"""Bringing prepared activations to registers, or to shared memory in *steps* of two octets."""

from collections.abc import Callable
from contextlib import nullcontext

from anygemm.kernels.matmul.parts.fragments import Fragments, OctetSource
from anygemm.kernels.matmul.parts.prepared import PreparedReader
from anygemm.kernels.matmul.parts.weights import KRange, KTile
from anygemm.lang import Builder, Index, Memory, Value, Var, barrier, minimum, typed, u32, when

_NO_WRAP = (1 << 26) - 1
"""A mask that scratch memory never passes. It spares a driver 64-bit sums for further offsets."""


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
        self._offsets = range(0, self.size, threads)
        self._items = [thread + first for first in self._offsets]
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


class _WholeStager(Stager):
    """For steps that the invocations share evenly, and so load from one address each."""

    def _load(self, start: Value) -> list[Value]:
        if self._gathered or not self._even:
            return super()._load(start)
        first = start + self._items[0] & _NO_WRAP
        return [self._x.octets[first + it] for it in self._offsets]


class DoubleBuffer:
    """Steps take turns in two halves of `shared`, so that each needs one barrier.

    With `early` 1, a step is stored during the one before it.
    """

    def __init__(
        self, b: Builder, x: PreparedReader, shared: Memory, k_tiles: KRange, early: int
    ) -> None:
        self._order, self._shared, self._early = x.order, shared, early
        self.steps, threads = steps_of(len(x.order.format.octets)), b.program.invocations
        self._stager = first = _WholeStager(x, b.invocation, threads, k_tiles)
        self._start: Index = 0
        if early:
            self._stager = _WholeStager(x, b.invocation, threads, k_tiles, 1)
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


class TokenStream:
    """A lane's octets of x, straight from memory, by their tokens' distance from its first.

    The first `ahead` of a K tile are loaded during the one before. With `clamps`, absent tokens
    repeat the last, which saves traffic.
    """

    def __init__(
        self,
        x: PreparedReader,
        fragments: Fragments,
        lane: Value,
        k_tiles: KRange,
        ahead: int,
        clamps: bool,
    ) -> None:
        self._x, order = x, x.order
        first, side = typed(fragments.first_column(lane), u32), fragments.lane_in_column(lane)
        tokens = fragments.own_columns(order.tokens)

        def place(token: Value) -> Index:
            token = minimum(token, x.last_token - x.first_token) if clamps else token
            return order.within_k_tile(0, x.token_at(token), side)

        self._places = {it: place(first + it) for it in (tokens if clamps or x.gathers else [0])}
        load = self._loader(minimum(k_tiles.first, k_tiles.stop - 1))
        octets = range(min(ahead, len(order.format.octets)))
        self._held: dict[tuple[int, Index], Var[Value]] = {
            (octet, token): Var(load(octet, token)) for octet in octets for token in tokens
        }

    def _loader(self, k_tile: Value) -> Callable[[int, Index], Value]:
        start, within = self._x.k_tile_start(k_tile), self._x.order.within_k_tile
        bases: dict[Index, Value] = {it: start + at & _NO_WRAP for it, at in self._places.items()}

        def load(octet: int, token: Index) -> Value:
            base = token if token in bases else 0
            return self._x.octets[bases[base] + within(octet, token - base, 0)]

        return load

    def source(self, k_tile: KTile) -> OctetSource:
        """To be read as lane 0 would, since the lane's own place is already in it."""
        load, held = self._loader(k_tile.index), self._held
        return lambda octet, token, _: (
            held[octet, token].value if (octet, token) in held else load(octet, token)
        )

    def prefetch(self, k_tile: KTile) -> None:
        """Call it once this K tile has been read."""
        if self._held:
            load = self._loader(k_tile.following)
            for place, held in self._held.items():
                held.value = load(*place)
