"""Where the bytes of a weight lie on the device.

A layout gathers one block from each of some neighbouring rows into a *tile*. A tile is a list of
*sections*, and a section holds the same pieces of every row's block, row after row. Grouping
across rows is what aligns the fields of 18- or 210-byte blocks without padding them.

    rows      as in the file
    k_major   [k_block][tile]; a block's 16-byte pieces stay together, in the file's order
    fragment  [k_block][tile]; a section for each field, so that the load a subgroup makes for
              its matrix fragments is one contiguous stretch
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from math import gcd

import numpy as np
from numpy.typing import NDArray

from anygemm.formats.base import Field, Format
from anygemm.lang import Index, Value
from anygemm.lang.tables import lookup

Piece = tuple[int, int]
"""An offset in the file's block, and a size."""
Sections = list[list[Piece]]


def _pieces(*fields: Field) -> list[Piece]:
    return sorted((offset, field.size) for field in fields for offset in field.offsets)


def _whole_blocks(format: Format) -> Sections:
    return [_pieces(*format.fields)]


def _aligned_blocks(format: Format) -> Sections:
    small = [_pieces(field) for field in format.fields if field.size < 16]
    large = _pieces(*(field for field in format.fields if field.size == 16))
    return [*small, large] if large else small


def _by_field(format: Format) -> Sections:
    return [_pieces(field) for field in format.fields]


@dataclass(frozen=True)
class Layout:
    name: str
    tile_rows: int
    sections: Callable[[Format], Sections]

    @property
    def repacks(self) -> bool:
        """Whether it differs from the file; its tiles then go [k_block][tile]."""
        return self.tile_rows > 1


LAYOUTS = {
    layout.name: layout
    for layout in (
        Layout("rows", 1, _whole_blocks),
        Layout("k_major", 16, _aligned_blocks),
        Layout("fragment", 16, _by_field),
    )
}


@dataclass(frozen=True)
class Placement:
    """Where one field lies in a tile, in bytes."""

    starts: tuple[int, ...]  # for each run of a block, in the tile's first row
    row_stride: int
    alignment: int


@dataclass(frozen=True)
class Packing:
    """One format in one layout: the sizes and addresses of a slab of rows.

    A slab holds its tiles, then one byte a row: the exponent that brings the row into f16's range.
    The format's codebook comes last, since the least devices have no binding to spare for it.
    """

    format: Format
    layout: Layout

    @property
    def tile_bytes(self) -> int:
        return self.layout.tile_rows * self.format.block_bytes

    def tiles(self, rows: int) -> int:
        """Tiles down a slab; the last is filled up with zero bytes."""
        return -(-rows // self.layout.tile_rows)

    def data_bytes(self, rows: int, k: int) -> int:
        return self.tiles(rows) * self.format.blocks(k) * self.tile_bytes

    def exponents_at(self, rows: int, k: int) -> int:
        return -(-self.data_bytes(rows, k) // 16) * 16

    def codebook_at(self, rows: int, k: int) -> int:
        return self.exponents_at(rows, k) + -(-rows // 16) * 16

    def slab_bytes(self, rows: int, k: int) -> int:
        return self.codebook_at(rows, k) + self.format.codebook_bytes

    def pitch(self, rows: int, k: int) -> int:
        """From a slab to the next in a stack's bank, so that any device can bind each by itself."""
        return -(-self.slab_bytes(rows, k) // 256) * 256

    def bank_bytes(self, count: int, rows: int, k: int) -> int:
        return (count - 1) * self.pitch(rows, k) + self.slab_bytes(rows, k)

    def block_stride(self, rows: int) -> int:
        """Tiles from one block of a row to the next."""
        return self.tiles(rows) if self.layout.repacks else 1

    def tile_stride(self, k: int) -> int:
        """Tiles from one tile of rows to the next."""
        return 1 if self.layout.repacks else self.format.blocks(k)

    @cached_property
    def placements(self) -> dict[str, Placement]:
        where: dict[int, tuple[int, int]] = {}
        start = 0
        for section in self.layout.sections(self.format):
            width, at = sum(size for _, size in section), start
            for offset, size in section:
                where[offset] = at, width
                at += size
            start += width * self.layout.tile_rows
        runs, placements = len(self.format.run_starts), {}
        for field in self.format.fields:
            pieces = [field.offsets[run * len(field.offsets) // runs] for run in range(runs)]
            starts, width = tuple(where[piece][0] for piece in pieces), where[pieces[0]][1]
            alignment = gcd(field.size, self.tile_bytes, width, *starts)
            placements[field.name] = Placement(starts, width, alignment)
        return placements

    def address(self, field: Field, tile: Value, row: Value, part: Index) -> Value:
        """Where a run's piece of a field lies in the slab, in units of the field's alignment."""
        place = self.placements[field.name]
        unit = place.alignment
        within = lookup([start // unit for start in place.starts], part)
        if self.layout.repacks:
            within = row % self.layout.tile_rows * (place.row_stride // unit) + within
        return tile * (self.tile_bytes // unit) + within

    @cached_property
    def sources(self) -> NDArray[np.intp]:
        """For each byte of a tile, its index in the [row, byte] array of the tile's blocks."""
        shape = self.layout.tile_rows, self.format.block_bytes
        index = np.arange(self.tile_bytes).reshape(shape)
        return np.concatenate(
            [
                np.hstack([index[:, offset : offset + size] for offset, size in section]).ravel()
                for section in self.layout.sections(self.format)
            ]
        )

    def pack(self, raw: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """A slab's tiles from [rows, whole blocks] bytes: what the device's repacking must give."""
        if not self.layout.repacks:
            return raw.ravel()
        height, tiles = self.layout.tile_rows, self.tiles(len(raw))
        padded = np.pad(raw, ((0, tiles * height - len(raw)), (0, 0)))
        blocks = padded.reshape(tiles, height, -1, self.format.block_bytes).transpose(2, 0, 1, 3)
        return blocks.reshape(-1, self.tile_bytes)[:, self.sources].ravel()

    def unpack(self, data: NDArray[np.uint8], rows: int) -> NDArray[np.uint8]:
        """The exact inverse of `pack`."""
        if not self.layout.repacks:
            return data.reshape(rows, -1)
        height, tiles = self.layout.tile_rows, self.tiles(rows)
        blocks = data.reshape(-1, self.tile_bytes).take(np.argsort(self.sources), axis=1)
        by_row = blocks.reshape(-1, tiles * height, self.format.block_bytes).transpose(1, 0, 2)
        return by_row[:rows].reshape(rows, -1)


@cache
def find_packing(format: Format, layout: str) -> Packing:
    return Packing(format, LAYOUTS[layout])
