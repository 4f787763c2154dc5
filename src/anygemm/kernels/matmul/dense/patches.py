"""Reading an image as the matrix of its patches, which is never written out.

A row of that matrix is an output pixel, and K runs over [channel][tap row][tap column]. An
element's address is its pixel's part, found once, plus its tap's. Padding is loaded from anywhere
in the binding and zeroed afterwards, so no load waits behind a branch.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby, islice, product
from typing import NamedTuple

from anygemm.core.ops.matmul import ITEM_BYTES, FloatType, Taps
from anygemm.kernels.matmul.dense.chunks import as_vector
from anygemm.kernels.matmul.parts.batch import BatchPlace
from anygemm.lang import Builder, Index, Type, Value, f32, i32, maximum, minimum, select, typed, u32


@dataclass(frozen=True)
class PatchAccess:
    """How an image is read. The filter's shape is constant, so dividing by it is cheap."""

    along_k = False  # a chunk is neighbouring pixels under one tap
    dtype: FloatType
    taps: Taps
    ragged: bool  # the last step reaches past K
    in_windows: bool = False  # rows are in aligned fours, and steps are whole channels


class Tap(NamedTuple):
    row: Index
    column: Index
    offset: Value


class PatchReader:
    """The buffer `w`. Pixels past the end read as anything, and anything past K as zero."""

    def __init__(self, b: Builder, access: PatchAccess, place: BatchPlace) -> None:
        self.access, self.keeps_subnormals = access, b.program.f16_subnormals
        self.words, self.start, self.k = b.buffer("w", u32), place.start("w"), b.param("k")
        self.first_pixel, self.out_width = b.param("first_pixel"), b.param("out_width")
        self.top, self.sides = b.param("top"), (b.param("height"), b.param("width"))
        self.strides = [b.param(f"w_{axis}_stride") for axis in ("column", "down", "across")]
        sizes = self.k // access.taps.area, *self.sides
        reaches = [(size - 1) * stride for size, stride in zip(sizes, self.strides, strict=True)]
        self.last = sum((maximum(it.bitcast(i32), 0).bitcast(u32) for it in reaches), self.start)

    def chunk(self, row: Value, k: Index, size: int) -> "PatchChunk":
        return PatchChunk(self, row, k, size)

    def tap(self, channel: Value, number: Index) -> Tap:
        taps = self.access.taps
        row, column = number // taps.size[1], number % taps.size[1]
        steps = channel, row * taps.dilation[0], column * taps.dilation[1]
        first, *rest = (stride * step for stride, step in zip(self.strides, steps, strict=True))
        return Tap(row, column, sum(rest, first))

    def tap_at(self, k: Value) -> Tap:
        return self.tap(*divmod(k, self.access.taps.area))


class Pixel:
    """An output pixel's patch. Places before the image wrap round, and so compare as past it."""

    def __init__(self, reader: PatchReader, number: Value) -> None:
        self._reader, taps = reader, reader.access.taps
        down, across = divmod(number + reader.first_pixel, reader.out_width)
        self._corner = down * taps.stride[0] - reader.top, across * taps.stride[1] - taps.left
        self._first = reader.start + self._corner[0] * reader.strides[1]
        self._first += self._corner[1] * reader.strides[2]
        # A bit for each row and column of the filter that is in the image: one register, one test.
        self._bits = None
        if taps.padded and sum(taps.size) <= 32:
            lines = [(axis, line) for axis in (0, 1) for line in range(taps.size[axis])]
            self._bits = typed(0, u32)
            for bit, line in enumerate(lines):
                self._bits |= select(self._inside(*line), typed(1 << bit, u32), 0)

    def load(self, tap: Tap) -> Value:
        """The word that holds its element under a tap."""
        at = minimum(self._first + tap.offset, self._reader.last)
        return self._reader.words[at >> 1 if self._reader.access.dtype == "f16" else at]

    def element(self, word: Value, tap: Tap) -> Value:
        """The element's bits, from the word that `load` gave; zero in the padding."""
        access = self._reader.access
        if access.dtype == "f16":
            word = word >> (self._first + tap.offset & 1) * 16 & 0xFFFF
        if not access.taps.padded:
            return word
        if self._bits is None:
            return select(self._inside(0, tap.row) & self._inside(1, tap.column), word, 0)
        one = typed(1, u32)
        needed = one << tap.row | one << tap.column + access.taps.size[0]
        return select((self._bits & needed).eq(needed), word, 0)

    def _inside(self, axis: int, line: Index) -> Value:
        place = self._corner[axis] + line * self._reader.access.taps.dilation[axis]
        return place < self._reader.sides[axis]


class PatchChunk:
    """`size` neighbouring pixels at one place in every step's tile; it is used as a `Chunk` is."""

    def __init__(self, reader: PatchReader, row: Value, k: Index, size: int) -> None:
        self._reader, self._own_k = reader, k
        self._pixels = [Pixel(reader, row + i) for i in range(size)]

    def load(self, k: Value) -> list[Value]:
        tap = self._reader.tap_at(k + self._own_k)
        return [pixel.load(tap) for pixel in self._pixels]

    def finish(self, words: Sequence[Value], k: Value) -> Value:
        reader, access, size = self._reader, self._reader.access, len(self._pixels)
        tap = reader.tap_at(k + self._own_k)
        words = [pixel.element(word, tap) for pixel, word in zip(self._pixels, words, strict=True)]
        if access.dtype == "f16":
            words = [words[i] | words[i + 1] << 16 for i in range(0, size, 2)]
        if access.ragged:
            words = [select(k + self._own_k < reader.k, word, 0) for word in words]
        return as_vector(words, access.dtype, size, reader.keeps_subnormals)


class Windows:
    """The patches of four neighbouring pixels, which overlap and so share their loads."""

    def __init__(self, reader: PatchReader, first: Value, depth: int) -> None:
        self._reader, taps = reader, reader.access.taps
        self._channels = depth // taps.area
        down, across = divmod(first + reader.first_pixel, reader.out_width)
        self._columns = [
            [
                pixel * taps.stride[1] + tap * taps.dilation[1] - taps.left
                for tap in range(taps.size[1])
            ]
            for pixel in range(4)
        ]
        columns = sorted({column for own in self._columns for column in own})
        self._fours = {four: list(own) for four, own in groupby(columns, lambda it: it // 4)}
        self._places: dict[tuple[int, int], tuple[Value, Value]] = {}
        for line, four in product(range(taps.size[0]), self._fours):
            row = down * taps.stride[0] + line * taps.dilation[0] - reader.top
            column = across * taps.stride[1] + (4 * four & 0xFFFFFFFF)
            inside = (row < reader.sides[0]) & (column < reader.sides[1])
            at = reader.start + select(inside, row * reader.strides[1] + column, 0)
            self._places[line, four] = inside, at >> 2

    def load(self, k: Value) -> list[Value]:
        """The words of whole channels from `k` on. Nothing here waits for them."""
        reader, access = self._reader, self._reader.access
        pitch = (reader.strides[0].bitcast(i32) >> 2).bitcast(u32)
        first = minimum(k, reader.k - self._channels * access.taps.area) // access.taps.area
        fours, words = reader.words.view(Type("u32", ITEM_BYTES[access.dtype])), list[Value]()
        for channel, ((_, four), (_, at)) in product(range(self._channels), self._places.items()):
            at += (first + channel) * pitch
            lone = self._lone(four)
            words += list(fours[at]) if lone is None else [reader.words[at * 4 + lone]]
        return words

    def finish(self, words: Sequence[Value], k: Value) -> list[list[Value]]:
        """What `load` gave, as [pixel][k]."""
        access, keeps, rest = self._reader.access, self._reader.keeps_subnormals, iter(words)
        pixels: list[list[Value]] = [[] for _ in self._columns]
        for _, line in product(range(self._channels), range(access.taps.size[0])):
            found: dict[int, Value] = {}
            for four, columns in self._fours.items():
                if self._lone(four) is None:
                    own = list(islice(rest, ITEM_BYTES[access.dtype]))
                    values = list(as_vector(own, access.dtype, 4, keeps))
                else:
                    values = [next(rest).bitcast(f32)] * 4
                inside = self._places[line, four][0]
                found |= {it: select(inside, values[it % 4], 0.0) for it in columns}
            for pixel, taps in zip(pixels, self._columns, strict=True):
                pixel += [found[column] for column in taps]
        return pixels

    def _lone(self, four: int) -> int | None:
        """The only word of a four that is needed, if there is just one."""
        first, *others = self._fours[four]
        return None if others or self._reader.access.dtype == "f16" else first % 4
