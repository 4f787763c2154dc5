"""`packed` for dense operands: register tiles in f32.

Each operand reaches shared memory the way it lies, so no transposition costs a load or a store,
and the next step's tiles wait in registers. It needs nothing optional, and takes any types.
"""

from contextlib import nullcontext
from dataclasses import dataclass

from anygemm.kernels.dense.base import Block, DenseKernel, DenseOperands
from anygemm.kernels.dense.tiles import Prefetcher
from anygemm.kernels.parts.registers import DEPTH, RegisterTile, SharedTile
from anygemm.lang import Builder, barrier, f32x4, loop


@dataclass(frozen=True)
class DensePacked(DenseKernel):
    name = "packed"
    tokens: int  # for each invocation
    rows: int
    buffers: int = 2
    unrolled: int = 4  # quads of K; a CPU driver compiles 1 several times sooner

    @property
    def depth(self) -> int:
        return DEPTH

    @property
    def invocations(self) -> int:
        return self.block_m // self.tokens * (self.block_n // self.rows)

    @property
    def shared_bytes(self) -> int:
        return 16 * self.buffers * (SharedTile(self.block_m).size + SharedTile(self.block_n).size)

    def fault(self) -> str | None:
        if (
            self.tokens % 4
            or self.rows % 4
            or self.block_m % (2 * self.tokens)
            or self.block_n % self.rows
        ):
            return "tokens and rows must be multiples of 4 that divide the block, tokens in pairs"
        if self.buffers not in (1, 2) or self.unrolled not in (1, 2, 4):
            return "there are one or two buffers, and 1, 2 or 4 quads unrolled"
        return None

    def trace(self, b: Builder, operands: DenseOperands) -> None:
        block = Block(b, self, operands)
        x_tile = SharedTile(self.block_m, operands.x.along_k)
        w_tile = SharedTile(self.block_n, operands.w.along_k)
        size = x_tile.size + w_tile.size
        shared = b.shared("tiles", f32x4, self.buffers * size)
        sides = (block.x, block.first_token, x_tile), (block.w, block.first_row, w_tile)
        fetchers = [
            Prefetcher(
                reader, first, block.first_k, (tile.rows, DEPTH), 4, b.invocation, self.invocations
            )
            for reader, first, tile in sides
        ]
        sums = RegisterTile(b.invocation, x_tile, w_tile, self.tokens, self.rows)
        with loop(block.first_k, block.stop_k, DEPTH) as k:
            x_start = k // DEPTH % 2 * size if self.buffers == 2 else 0
            starts = x_start, x_start + x_tile.size
            if self.buffers == 1:
                barrier()
            for fetcher, tile, start in zip(fetchers, (x_tile, w_tile), starts, strict=True):
                fetcher.store(
                    k, shared, start, *((1, tile.stride) if tile.along_k else (tile.stride, 1))
                )
            barrier()
            for fetcher in fetchers:
                fetcher.fetch(k + DEPTH)
            with nullcontext(0) if self.unrolled == 4 else loop(0, 4, self.unrolled) as first:
                for quad in range(self.unrolled):
                    sums.add(shared, *starts, first + quad)
        sums.write(block.y, block.first_token, block.first_row)
