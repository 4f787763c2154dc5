"""Fetching a tile of a dense operand, in chunks along whichever axis is contiguous."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass

from anygemm.core.problem import ITEM_BYTES, FloatType
from anygemm.kernels.parts.batch import BatchPlace
from anygemm.lang import (
    Builder,
    Index,
    Memory,
    Type,
    Value,
    Var,
    f32,
    minimum,
    select,
    u32,
    vector,
    when,
)
from anygemm.lang.halves import widen


@dataclass(frozen=True)
class Access:
    """How an operand of rows × K is read."""

    dtype: FloatType
    along_k: bool  # else a chunk runs along the rows
    aligned: bool  # every chunk is one aligned load, wholly inside the operand or wholly outside


class DenseReader:
    """The buffer `x` or `w`. Rows past the end read as others, and anything past K as zero."""

    def __init__(self, b: Builder, name: str, access: Access, place: BatchPlace) -> None:
        self._b, self.access = b, access
        self._words, self._start = b.buffer(name, u32), place.start(name)
        self._rows, self._k = b.param("m" if name == "x" else "n"), b.param("k")
        self._strides = b.param(f"{name}_row_stride"), b.param(f"{name}_column_stride")

    def load(self, row: Value, k: Value, size: int) -> list[Value]:
        """The words that hold a chunk. Nothing here uses them, so nothing waits for them."""
        per_word = 4 // ITEM_BYTES[self.access.dtype]
        if not self.access.aligned:
            return [self._words[at // per_word] for _, at in self._elements(row, k, size)]
        return list(self._words.view(Type("u32", size // per_word))[self._chunk(row, k, size)])

    def finish(self, words: Sequence[Value], row: Value, k: Value, size: int) -> Value:
        """What `load` gave, as f32x4 for a chunk of four, or as a u32x4 of untouched f16."""
        halves = self.access.dtype == "f16"
        if self.access.aligned:
            words = [select(k < self._k, word, 0) for word in words]
        else:
            words = [
                select(inside, word >> (at & 1) * 16 & 0xFFFF if halves else word, 0)
                for word, (inside, at) in zip(words, self._elements(row, k, size), strict=True)
            ]
            if halves:
                words = [words[i] | words[i + 1] << 16 for i in range(0, size, 2)]
        if size == 8:
            return vector(words)
        if halves:
            exact = self._b.program.f16_subnormals
            return vector([x for word in words for x in widen(word, exact)])
        return vector([word.bitcast(f32) for word in words])

    def floats(self, row: Value, k: Value) -> Value:
        return self.finish(self.load(row, k, 4), row, k, 4)

    def _chunk(self, row: Value, k: Value, size: int) -> Value:
        if self.access.along_k:
            at = minimum(row, self._rows - 1) * self._strides[0] + minimum(k, self._k - size)
        else:
            at = minimum(row, self._rows - size) + minimum(k, self._k - 1) * self._strides[1]
        return (self._start + at) // size

    def _elements(self, row: Value, k: Value, size: int) -> list[tuple[Value, Value]]:
        """Whether each element of a chunk is within K, and where to read it."""
        places = [(row, k + i) if self.access.along_k else (row + i, k) for i in range(size)]
        return [
            (
                k < self._k,
                self._start
                + minimum(row, self._rows - 1) * self._strides[0]
                + minimum(k, self._k - 1) * self._strides[1],
            )
            for row, k in places
        ]


class Prefetcher:
    """Holds the next tile of `rows` × `depth` in registers while this one is multiplied.

    A tile is *lines* of chunks: a line is a row if chunks run along K, and else one k.
    """

    def __init__(
        self,
        reader: DenseReader,
        first_row: Value,
        first_k: Value,
        shape: tuple[int, int],
        chunk: int,
        thread: Value,
        threads: int,
    ) -> None:
        self._reader, self._first_row, self._chunk = reader, first_row, chunk
        self._lines, length = shape if reader.access.along_k else shape[::-1]
        width = length // chunk
        self._even = self._lines * width % threads == 0
        items = [thread + first for first in range(0, self._lines * width, threads)]
        self._places = [(item // width, item % width) for item in items]
        loaded = [reader.load(*corner, chunk) for corner in self._corners(first_k)]
        self._held = [[Var(word) for word in words] for words in loaded]

    def _corners(self, k: Value) -> list[tuple[Value, Value]]:
        """The row and k at which each of this thread's chunks starts."""
        steps = [(line, at * self._chunk) for line, at in self._places]
        places = steps if self._reader.access.along_k else [step[::-1] for step in steps]
        return [(self._first_row + down, k + across) for down, across in places]

    def fetch(self, k: Value) -> None:
        for held, (row, own_k) in zip(self._held, self._corners(k), strict=True):
            for word, value in zip(held, self._reader.load(row, own_k, self._chunk), strict=True):
                word.value = value

    def store(
        self, k: Value, shared: Memory, start: Index, line_stride: int, chunk_stride: int = 1
    ) -> None:
        """Write out the tile that was fetched for this `k`."""
        chunks = zip(self._places, self._corners(k), self._held, strict=True)
        for (line, at), (row, own_k), held in chunks:
            value = self._reader.finish([word.value for word in held], row, own_k, self._chunk)
            with nullcontext() if self._even else when(line < self._lines):
                shared[line * line_stride + at * chunk_stride + start] = value
