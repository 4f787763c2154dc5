"""Every layer's keys and values, in pages that sequences take as they grow.

A page has one number in all layers, so one page table serves a whole pass.
"""

from collections.abc import Sequence
from heapq import heappop, heappush
from typing import NamedTuple

from anygemm.core.errors import ArgumentError, SizeError
from anygemm.core.op import F16, I32, Array, TensorSpec
from anygemm.core.ops.attention import PAGE, PassShape, TokenRun
from anygemm.core.ops.elementwise import Elementwise
from anygemm.core.terms import Read
from anygemm.core.views import View
from anygemm.runtime.engine import Engine
from anygemm.runtime.pool import Allocation

_LEAST_DEPTH = 128  # of a pass; shallower ones share its recording
_FIRST_PAGES = 16


class LayerShape(NamedTuple):
    kv_heads: int
    size: int

    @property
    def page_bytes(self) -> int:
        return 2 * self.kv_heads * PAGE * self.size * F16.itemsize

    def spec(self, pages: int) -> TensorSpec:
        return TensorSpec(View.contiguous((pages, 2, self.kv_heads, PAGE, self.size)), F16)


class KvCache:
    """A sequence has a *slot*, which is any number. The caller holds a lock around every call."""

    def __init__(self, engine: Engine, layers: Sequence[LayerShape]) -> None:
        self.generation = 0
        """Changes when the buffers are replaced, which outdates every recording of them."""
        self._engine, self._shapes = engine, tuple(layers)
        self._memory = [engine.allocate(0) for _ in layers]
        self._capacity = 0  # pages
        self._free: list[int] = []  # a heap, which keeps the pages in use together
        self._pages: dict[int, list[int]] = {}
        self._lengths: dict[int, int] = {}

    @property
    def nbytes(self) -> int:
        return sum(memory.nbytes for memory in self._memory)

    @property
    def pages_in_use(self) -> int:
        return self._capacity - len(self._free)

    def layer(self, number: int) -> tuple[Allocation, TensorSpec]:
        """As of this generation, so ask after `place`."""
        return self._memory[number], self._shapes[number].spec(self._capacity)

    def length(self, slot: int) -> int:
        return self._lengths.get(slot, 0)

    def place(self, runs: Sequence[tuple[int, int, int]], tokens: int) -> tuple[PassShape, Array]:
        """The shape and page table of a pass of `tokens`, whose first are these runs in order.

        A run is a slot, a first position and a count, and its sequence now ends with it. If the
        pass then fails, `cut` it back. If there is no room, nothing changes.
        """
        wanted = 0
        for slot, start, count in runs:
            if not 0 <= start <= self.length(slot):
                raise ArgumentError(f"Slot {slot} does not hold {start} positions.")
            wanted += _pages_for(start + count) - len(self._pages.get(slot, ()))
        counts = [count for _, _, count in runs]
        if len({run[0] for run in runs}) < len(runs) or min(counts) < 1 or sum(counts) > tokens:
            raise ArgumentError(f"A pass of {tokens} tokens cannot hold the runs {runs}.")
        self._grow(self.pages_in_use + wanted)
        for slot, start, count in runs:
            self.cut(slot, start + count)
        placed = []
        for slot, start, count in runs:
            pages = self._pages.setdefault(slot, [])
            pages += [heappop(self._free) for _ in range(_pages_for(start + count) - len(pages))]
            self._lengths[slot] = start + count
            placed.append(TokenRun(start, count, pages))
        shape = shape_of(placed, tokens)
        return shape, shape.page_table(placed)

    def cut(self, slot: int, length: int = 0) -> None:
        """Keep no more than a sequence's first `length` positions."""
        if length < self.length(slot):
            self._lengths[slot], pages = length, self._pages[slot]
            while len(pages) > _pages_for(length):
                heappush(self._free, pages.pop())

    def reserve(self, lengths: Sequence[int]) -> None:
        """Make room now for sequences of these lengths, so that no recording is outdated later."""
        self._grow(sum(map(_pages_for, lengths)))

    def _grow(self, pages: int) -> None:
        if pages <= self._capacity:
            return
        caps, widest = self._engine.caps, max(shape.page_bytes for shape in self._shapes)
        most = min(caps.max_binding_bytes, caps.max_buffer_bytes) // widest
        if pages > most:
            raise SizeError(
                f"The cache would hold {pages * PAGE:,} tokens, and {caps.name} can bind one "
                f"layer's keys and values for {most * PAGE:,}. Use shorter or fewer sequences."
            )
        try:
            self._resize(min(max(pages, 2 * self._capacity, _FIRST_PAGES), most))
        except MemoryError:
            self._resize(pages)

    def _resize(self, pages: int) -> None:
        """A layer at a time, so that little is held twice. Each is whole if a later one fails."""
        self.generation += 1
        for number, shape in enumerate(self._shapes):
            memory = self._engine.allocate(pages * shape.page_bytes)
            if self.pages_in_use:
                words = TensorSpec(View.contiguous((self._capacity * shape.page_bytes // 4,)), I32)
                copy = Elementwise(words, (words,), Read(0))
                self._engine.run(copy, {"y": memory, "x0": self._memory[number]})
            self._memory[number] = memory
        self._free += range(self._capacity, pages)
        self._capacity = pages


def _pages_for(length: int) -> int:
    return -(-length // PAGE)


def shape_of(runs: Sequence[TokenRun], tokens: int) -> PassShape:
    """Counts are rounded up to powers of two, so that few shapes are recorded."""
    depth = _power_of_two(max(_LEAST_DEPTH, *(run.start + run.tokens for run in runs)))
    chunks = sum(run.tokens > 1 for run in runs)
    if not chunks:
        return PassShape(tokens, 0, tokens, depth)
    singles = min(_power_of_two(len(runs) - chunks), tokens - 2)
    return PassShape(tokens, _power_of_two(chunks) + 1, singles, depth)  # one is for the padding


def _power_of_two(count: int) -> int:
    return count and 1 << (count - 1).bit_length()
