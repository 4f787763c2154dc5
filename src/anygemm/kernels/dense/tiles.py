"""Fetching a tile of a dense operand, in chunks along whichever axis is contiguous."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

from anygemm.core.problem import FloatType
from anygemm.kernels.parts.activations import read_element
from anygemm.kernels.parts.batch import BatchPlace
from anygemm.lang import (
    Builder,
    Index,
    Memory,
    Value,
    Var,
    f32x4,
    minimum,
    select,
    u32,
    u32x2,
    u32x4,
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

    def floats(self, row: Value, k: Value) -> Value:
        """A chunk of four, as f32x4."""
        if not self.access.aligned:
            places = self._elements(row, k, 4)
            read = [
                (ok, read_element(self._b, self._words, self.access.dtype, at)) for ok, at in places
            ]
            return vector([select(ok, value, 0.0) for ok, value in read])
        at = self._chunk(row, k, 4)
        if self.access.dtype == "f32":
            return select(k < self._k, self._words.view(f32x4)[at], 0.0)
        words = select(k < self._k, self._words.view(u32x2)[at], 0)
        return vector([x for word in words for x in widen(word, self._b.program.f16_subnormals)])

    def halves(self, row: Value, k: Value) -> Value:
        """A chunk of eight f16, untouched, as u32x4."""
        if self.access.aligned:
            return select(k < self._k, self._words.view(u32x4)[self._chunk(row, k, 8)], 0)
        bits = [
            select(ok, self._words[at >> 1] >> (at & 1) * 16 & 0xFFFF, 0)
            for ok, at in self._elements(row, k, 8)
        ]
        return vector([low | high << 16 for low, high in zip(bits[::2], bits[1::2], strict=True)])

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
        self.along_k, self._first_row, self._chunk = reader.access.along_k, first_row, chunk
        self._read: Callable[[Value, Value], Value] = reader.floats if chunk == 4 else reader.halves
        self._lines, length = shape if self.along_k else shape[::-1]
        width = length // chunk
        self._even = self._lines * width % threads == 0
        items = [thread + first for first in range(0, self._lines * width, threads)]
        self._places = [(item // width, item % width) for item in items]
        self._held = [Var(value) for value in self._load(first_k)]

    def _load(self, k: Value) -> Sequence[Value]:
        steps = [(line, at * self._chunk) for line, at in self._places]
        places = steps if self.along_k else [step[::-1] for step in steps]
        return [self._read(self._first_row + down, k + across) for down, across in places]

    def fetch(self, k: Value) -> None:
        for held, value in zip(self._held, self._load(k), strict=True):
            held.value = value

    def store(self, shared: Memory, start: Index, line_stride: int, chunk_stride: int = 1) -> None:
        for (line, at), held in zip(self._places, self._held, strict=True):
            with nullcontext() if self._even else when(line < self._lines):
                shared[line * line_stride + at * chunk_stride + start] = held.value
