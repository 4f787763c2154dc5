"""`repack`: rearranges a slab from the file's order into a layout's, once, at upload.

The layout comes as a table of byte sources, so one program serves every format and layout.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from anygemm.lang import Builder, Program, loop, minimum, select, typed, u32
from anygemm.layouts import Packing


def source_table(packing: Packing) -> NDArray[np.uint8]:
    """A word for each byte of a tile: its row << 16, plus its place in that row's block."""
    row, byte = np.divmod(packing.sources, packing.format.block_bytes)
    return np.array(row << 16 | byte, "<u4").view(np.uint8)


def repack_params(packing: Packing, rows: int, k: int) -> dict[str, int]:
    return {
        "n": rows,
        "tiles": packing.tiles(rows),
        "blocks": packing.format.blocks(k),
        "tile_rows": packing.layout.tile_rows,
        "block_bytes": packing.format.block_bytes,
        "tile_words": packing.tile_bytes // 4,
    }


@dataclass(frozen=True)
class Repack:
    """The grid is (tiles, any number, 1); a workgroup takes every so many blocks of its rows."""

    name = "repack"

    def program(self) -> Program:
        with Builder(self.name, 128) as b:
            raw, table = b.buffer("raw", u32), b.buffer("table", u32)
            slab = b.buffer("w", u32, writable=True)
            tile, rows, blocks = b.workgroup[0], b.param("n"), b.param("blocks")
            tile_words = b.param("tile_words")
            with (
                loop(b.workgroup[1], blocks, b.param("grid_y")) as block,
                loop(b.invocation, tile_words, 128) as at,
            ):
                word = typed(0, u32)
                for byte in range(4):
                    source = table[at * 4 + byte]
                    row = tile * b.param("tile_rows") + (source >> 16)
                    start = (minimum(row, rows - 1) * blocks + block) * b.param("block_bytes")
                    address = start + (source & 0xFFFF)
                    value = raw[address >> 2] >> (address & 3) * 8 & 0xFF
                    word |= select(row < rows, value, 0) << 8 * byte
                slab[(block * b.param("tiles") + tile) * tile_words + at] = word
        return b.program
