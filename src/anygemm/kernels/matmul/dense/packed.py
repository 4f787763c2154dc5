"""`packed` for dense operands: register tiles in f32.

Each operand reaches shared memory the way it lies, so no transposition costs a load or a store,
and the next step's tiles wait in registers. It needs nothing optional, and takes any types.
Teams that share out each step's K let a small block have large register tiles.
"""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import ClassVar

from anygemm.kernels.matmul.base import SWITCH
from anygemm.kernels.matmul.dense.base import Block, DenseKernel, DenseOperands
from anygemm.kernels.matmul.dense.prefetch import Prefetcher
from anygemm.kernels.matmul.parts.registers import DEPTH, RegisterTile, SharedTile, Teams
from anygemm.lang import Builder, barrier, f32x4, loop


@dataclass(frozen=True)
class DensePacked(DenseKernel):
    name = "packed"
    use = "tiles any operands in f32, and splits K when there are few tiles"
    is_plain = True
    ranges: ClassVar = {"buffers": (1, 2), "unrolled": SWITCH}
    tokens: int  # for each invocation
    rows: int
    buffers: int = 2
    teams: int = 1
    block_k: int = DEPTH
    unrolled: bool = True  # a CPU driver compiles a loop several times sooner

    @property
    def depth(self) -> int:
        return self.block_k

    @property
    def invocations(self) -> int:
        return self.teams * (self.block_m // self.tokens) * (self.block_n // self.rows)

    @property
    def shared_bytes(self) -> int:
        sides = self.block_m, self.block_n
        tiles = self.buffers * sum(SharedTile(side, depth=self.depth).size for side in sides)
        exchange = self.invocations * self.teams * self.rows // 4 if self.teams > 1 else 0
        return 16 * max(tiles, exchange)

    def fault(self) -> str | None:
        if (
            self.tokens % 4
            or self.rows % 4
            or self.block_m % (2 * self.tokens)
            or self.block_n % self.rows
        ):
            return "tokens and rows must be multiples of 4 that divide the block, tokens in pairs"
        if self.block_k % (4 * self.teams) or self.tokens % self.teams:
            return "each team must get whole quads of K, and whole tokens to add up"
        return None

    def trace(self, b: Builder, operands: DenseOperands) -> None:
        block, depth = Block(b, self, operands), self.depth
        x_tile = SharedTile(self.block_m, operands.x.along_k, depth)
        w_tile = SharedTile(self.block_n, operands.w.along_k, depth)
        shared = b.shared("tiles", f32x4, self.shared_bytes // 16)
        fetchers = (
            Prefetcher(block, block.x, block.first_token, self.block_m, b.invocation),
            Prefetcher(block, block.w, block.first_row, self.block_n, b.invocation),
        )
        size, quads = self.invocations // self.teams, depth // 4 // self.teams
        teams = Teams(self.teams, size, *divmod(b.invocation, size))
        first_quad = teams.own * quads if self.teams > 1 else 0
        accumulators = RegisterTile(teams.member, x_tile, w_tile, self.tokens, self.rows)
        with loop(block.first_k, block.stop_k, depth) as k:
            x_start = k // depth % 2 * (x_tile.size + w_tile.size) if self.buffers == 2 else 0
            starts = x_start, x_start + x_tile.size
            if self.buffers == 1:
                barrier()
            for fetcher, tile, start in zip(fetchers, (x_tile, w_tile), starts, strict=True):
                fetcher.store(k, shared, start, tile.place)
            barrier()
            for fetcher in fetchers:
                fetcher.fetch(k + depth)
            for iteration in map(nullcontext, range(quads)) if self.unrolled else [loop(0, quads)]:
                with iteration as quad:
                    accumulators.add(shared, *starts, first_quad + quad)
        if self.teams == 1:
            accumulators.write(block.y, block.first_token, block.first_row)
        else:
            accumulators.write_added(block.y, block.first_token, block.first_row, shared, teams)
