"""Reading a dense operand, in chunks along whichever axis is contiguous."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from anygemm.core.ops.matmul import ITEM_BYTES, FloatType
from anygemm.kernels.matmul.parts.batch import BatchPlace
from anygemm.lang import (
    Builder,
    Index,
    Type,
    Value,
    f32,
    i32,
    maximum,
    minimum,
    select,
    typed,
    u32,
    vector,
)
from anygemm.lang.halves import widen
from anygemm.lang.tables import slid

Loads = Literal["aligned", "shifted", "single"]
"""A chunk is one aligned load, wholly inside the operand or wholly outside; or it is contiguous
f16, cut from the two aligned loads that it straddles; or each element is a load."""


@dataclass(frozen=True)
class ChunkAccess:
    """How an operand of rows × K is read."""

    dtype: FloatType
    along_k: bool  # else a chunk runs along the rows
    loads: Loads
    ragged: bool  # the last step reaches past K


class DenseReader:
    """The buffer `x` or `w`. Rows past the end read as anything, and anything past K as zero."""

    def __init__(self, b: Builder, name: str, access: ChunkAccess, place: BatchPlace) -> None:
        self.access, self.keeps_subnormals = access, b.program.f16_subnormals
        self.words, self.start = b.buffer(name, u32), place.start(name)
        self.rows, self.k = b.param("m" if name == "x" else "n"), b.param("k")
        self.row_stride = b.param(f"{name}_row_stride")
        self.k_stride = b.param(f"{name}_column_stride")
        reaches = (self.rows - 1) * self.row_stride, (self.k - 1) * self.k_stride
        self.last = sum((maximum(it.bitcast(i32), 0).bitcast(u32) for it in reaches), self.start)

    def chunk(self, row: Value, k: Index, size: int) -> "Chunk":
        return Chunk(self, row, k, size)


class Chunk:
    """`size` neighbouring elements at one place in every step's tile.

    Its address is its own part, found once, plus the step's, which all invocations share.
    """

    def __init__(self, reader: DenseReader, row: Value, k: Index, size: int) -> None:
        self._reader, self._own_k, self._size = reader, k, size
        access = reader.access
        single, along_k = access.loads == "single", access.along_k
        row_stride = reader.row_stride if single or along_k else 1
        self._k_stride = reader.k_stride if single or not along_k else typed(1, u32)
        last_row = reader.rows - (size if access.loads == "aligned" and not along_k else 1)
        steps = [(0, i) if along_k else (i, 0) for i in range(size if single else 1)]
        self._firsts = [
            reader.start
            + minimum(row + down, last_row) * row_stride
            + self._k_stride * (k + across)
            for down, across in steps
        ]

    def load(self, k: Value) -> list[Value]:
        """Its words in the step from `k`. Nothing here uses them, so nothing waits for them."""
        reader, size, access = self._reader, self._size, self._reader.access
        per_word = 4 // ITEM_BYTES[access.dtype]
        if access.loads == "single":
            return [reader.words[at // per_word] for at in self._elements(k)]
        # Signed, as a place past K may lie before the start.
        own, step = (
            (it.bitcast(i32) >> size.bit_length() - 1).bitcast(u32)
            for it in (self._firsts[0], k * self._k_stride)
        )
        places = [own + step] if access.loads == "aligned" else [own + step, own + step + 1]
        if access.ragged or access.loads == "shifted":
            places = [minimum(at, reader.last // size) for at in places]
        chunks = reader.words.view(Type("u32", size // per_word))
        return [word for at in places for word in chunks[at]]

    def finish(self, words: Sequence[Value], k: Value) -> Value:
        """What `load` gave, as `as_vector` makes it."""
        access = self._reader.access
        halves = access.dtype == "f16"
        if access.loads == "shifted":
            words = _shifted(words, self._firsts[0])
        elif access.loads == "single" and halves:
            pairs = zip(words, self._elements(k), strict=True)
            parts = [word >> (at & 1) * 16 & 0xFFFF for word, at in pairs]
            words = [parts[i] | parts[i + 1] << 16 for i in range(0, self._size, 2)]
        if access.ragged:
            words = self._within_k(words, k + self._own_k)
        return as_vector(words, access.dtype, self._size, self._reader.keeps_subnormals)

    def _elements(self, k: Value) -> list[Value]:
        return [minimum(first + k * self._k_stride, self._reader.last) for first in self._firsts]

    def _within_k(self, words: Sequence[Value], k: Value) -> list[Value]:
        access, stop = self._reader.access, self._reader.k
        if access.loads == "aligned" or not access.along_k:
            return [select(k < stop, word, 0) for word in words]
        if access.dtype == "f32":
            return [select(k + i < stop, word, 0) for i, word in enumerate(words)]
        return [
            select(k + (2 * i + 1) < stop, word, select(k + 2 * i < stop, word & 0xFFFF, 0))
            for i, word in enumerate(words)
        ]


def as_vector(words: Sequence[Value], dtype: FloatType, size: int, keeps_subnormals: bool) -> Value:
    """A chunk's words as f32x4 for a chunk of four, or as a u32x4 of untouched f16."""
    if size == 8:
        return vector(words)
    if dtype == "f16":
        return vector([x for word in words for x in widen(word, keeps_subnormals)])
    return vector([word.bitcast(f32) for word in words])


def _shifted(words: Sequence[Value], first: Value) -> list[Value]:
    """The chunk of f16 that starts at element `first`, from the words of two aligned chunks."""
    count = len(words) // 2
    words = slid(words, first, count + 1, unit=2)
    odd = (first & 1).ne(0)
    return [select(odd, words[i] >> 16 | words[i + 1] << 16, words[i]) for i in range(count)]
