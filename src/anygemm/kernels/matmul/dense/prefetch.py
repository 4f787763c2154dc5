"""Holding the next step's part of an operand in registers while this step's is multiplied."""

from collections.abc import Callable
from contextlib import nullcontext

from anygemm.kernels.matmul.dense.base import Block
from anygemm.kernels.matmul.dense.chunks import Chunk, DenseReader
from anygemm.kernels.matmul.dense.patches import PatchChunk, PatchReader
from anygemm.lang import Index, Memory, Value, Var, minimum, when


class HeldChunk:
    """A chunk of the block's first step, or of the one `lead` further along K, to begin with."""

    def __init__(self, block: Block, chunk: Chunk | PatchChunk, lead: int = 0) -> None:
        self._block, self._chunk = block, chunk
        self._words = [Var(word) for word in self._load(block.first_k + lead)]

    def fetch(self, k: Value) -> None:
        for word, value in zip(self._words, self._load(k), strict=True):
            word.value = value

    def take(self, k: Value) -> Value:
        """What was fetched for this `k`."""
        return self._chunk.finish([word.value for word in self._words], k)

    def _load(self, k: Value) -> list[Value]:
        return self._chunk.load(minimum(k, self._block.last_k))


class Prefetcher:
    """A workgroup's tile of `rows` × the kernel's depth, on its way to shared memory.

    A tile is *lines* of chunks: a line is a row if chunks run along K, and else one k.
    """

    def __init__(
        self,
        block: Block,
        reader: DenseReader | PatchReader,
        first_row: Value,
        rows: int,
        thread: Value,
        lead: int = 0,
    ) -> None:
        kernel, along_k = block.kernel, reader.access.along_k
        self._lines, length = (rows, kernel.depth) if along_k else (kernel.depth, rows)
        size, threads = kernel.chunk, kernel.invocations
        width = length // size
        self._even = self._lines * width % threads == 0
        line, at = divmod(thread, width)
        # With constant steps between a thread's chunks, one register addresses them all.
        self._places = [
            divmod(thread + first, width) if threads % width else (line + first // width, at)
            for first in range(0, self._lines * width, threads)
        ]
        self._held = []
        for line, at in self._places:
            inside = line if self._even else minimum(line, self._lines - 1)
            row, k = (inside, at * size) if along_k else (at * size, inside)
            self._held.append(HeldChunk(block, reader.chunk(first_row + row, k, size), lead))

    def fetch(self, k: Value) -> None:
        for held in self._held:
            held.fetch(k)

    def store(
        self, k: Value, shared: Memory, start: Index, place: Callable[[Value, Value], Index]
    ) -> None:
        """Write out the tile that was fetched for this `k`, by `place(line, chunk)`."""
        for (line, at), held in zip(self._places, self._held, strict=True):
            value = held.take(k)
            with nullcontext() if self._even else when(line < self._lines):
                shared[start + place(line, at)] = value
