"""The memory of the layers of one kind, in pages that have one number in all of them."""

from collections.abc import Mapping, Sequence
from heapq import heappop, heappush

from anygemm.core.errors import SizeError
from anygemm.core.op import I32, TensorSpec
from anygemm.core.ops.attention import PAGE
from anygemm.core.ops.elementwise import Elementwise
from anygemm.core.terms import Read
from anygemm.core.views import View
from anygemm.llm.kv_cache.layers import STATES, Layer
from anygemm.runtime.engine import Engine

_FIRST_PAGES = 16


class Holders:
    """How many hold each page. Numbers never run out, so a pass is planned before it gets room."""

    def __init__(self, counts: Sequence[int] = (), free: Sequence[int] = ()) -> None:
        self.counts = list(counts)
        self._free = list(free)  # a heap, which keeps the pages in use together

    def copy(self) -> "Holders":
        return Holders(self.counts, self._free)

    @property
    def in_use(self) -> int:
        return len(self.counts) - len(self._free)

    def take(self) -> int:
        """The lowest free number, which `exchange` must then be given."""
        if self._free:
            return heappop(self._free)
        self.counts.append(0)
        return len(self.counts) - 1

    def exchange(self, old: Sequence[int], new: Sequence[int]) -> None:
        if old == new:
            return
        for page in new:
            self.counts[page] += 1
        for page in old:
            self.counts[page] -= 1
            if not self.counts[page]:
                heappush(self._free, page)


class Pool:
    def __init__(self, engine: Engine, layers: Mapping[int, Layer]) -> None:
        self.layers, self._engine = layers, engine
        self.memory = {number: engine.allocate(0) for number in layers}
        self.capacity = self.resizes = 0

    def grow(self, pages: int, is_exact: bool = False) -> None:
        if pages <= self.capacity or not self.layers:
            return
        caps, widest = self._engine.caps, max(self.layers.values(), key=lambda it: it.page_bytes)
        most = min(caps.max_binding_bytes, caps.max_buffer_bytes) // widest.page_bytes
        unit, what, first = (
            (1, "states", 1) if widest.kind == STATES else (PAGE, "tokens", _FIRST_PAGES)
        )
        if pages > most:
            raise SizeError(
                f"The cache would hold {pages * unit:,} {what}, and {caps.name} can bind one "
                f"layer's memory for {most * unit:,}. Use shorter or fewer sequences."
            )
        try:
            self._resize(pages if is_exact else min(max(pages, 2 * self.capacity, first), most))
        except MemoryError:
            self._resize(pages)

    def copy(self, source: int, target: int) -> None:
        self._engine.refuse_while_recording("Running a model")
        for number, layer in self.layers.items():
            y, x = (_words(layer.page_bytes, page) for page in (target, source))
            memory = self.memory[number]
            self._engine.run(Elementwise(y, (x,), Read(0)), {"y": memory, "x0": memory})

    def _resize(self, pages: int) -> None:
        """A layer at a time, so that little is held twice. Each is whole if a later one fails."""
        self._engine.refuse_while_recording("Running a model")  # the copies would never run
        self.resizes += 1
        for number, layer in self.layers.items():
            memory = self._engine.allocate(pages * layer.page_bytes)
            if self.capacity:
                words = _words(self.capacity * layer.page_bytes, 0)
                copy = Elementwise(words, (words,), Read(0))
                self._engine.run(copy, {"y": memory, "x0": self.memory[number]})
            self.memory[number] = memory
        self.capacity = pages


def _words(nbytes: int, nth: int) -> TensorSpec:
    return TensorSpec(View((nbytes // 4,), (1,), nth * nbytes // 4), I32)
