"""`direct`: weights go from memory through registers straight into matrix fragments.

Each subgroup owns its share of the block's rows for all of the block's tokens, so every weight is
decoded once and only x passes through shared memory: two buffers, one barrier a step. It needs
cooperative matrices with a probed element order, and wins for many tokens.
"""

from dataclasses import dataclass
from typing import ClassVar

from anygemm.kernels.matmul.base import MOST_JOINED, PREFETCH, SWITCH, MatrixKernel, Operands
from anygemm.kernels.matmul.parts.blocks import BlockWriter, Rounds
from anygemm.kernels.matmul.parts.fragments import (
    Fragments,
    lies_by_fours,
    order_refusal,
    zero_accumulators,
)
from anygemm.kernels.matmul.parts.output import OutputWriter
from anygemm.kernels.matmul.parts.prepared import PreparedReader
from anygemm.kernels.matmul.parts.staging import DoubleBuffer
from anygemm.kernels.matmul.parts.weights import KRange, WeightReader, WeightStream
from anygemm.lang import Builder, u32x4


@dataclass(frozen=True)
class Direct(MatrixKernel):
    name = "direct"
    use = "decodes weights straight into matrix fragments, for many tokens"
    ranges: ClassVar = {"ahead": PREFETCH, "early": SWITCH}
    retired = ("decodes_first",)
    ahead: int = 2  # octets of prefetch for the weights
    early: int = 0  # 1 stores x a step ahead, which takes that off the way to the barrier

    @property
    def lanes(self) -> int:
        return Fragments.of(self.tile).lanes

    @property
    def _staged(self) -> int:
        """In vectors: two buffers of two octets."""
        return 2 * 2 * self.block_m * self.lanes

    @property
    def _rounds(self) -> Rounds:
        return Rounds(self.tile, self.block_m, self.block_n, self._staged * 17 // 16)

    @property
    def shared_bytes(self) -> int:
        return 16 * max(self._staged, self._rounds.size)

    @property
    def joins_splits(self) -> bool:
        return self.block_m * self.block_n <= MOST_JOINED

    def fault(self) -> str | None:
        if self.block_m % self.tile.n or self.block_n % (self.subgroups * self.tile.m):
            return "each subgroup must get whole tiles"
        return order_refusal(self.tile)

    def trace(self, b: Builder, operands: Operands) -> None:
        fragments, order = Fragments.of(self.tile), self.order(operands.packing.format)
        w = WeightReader(b, operands.packing, small=lies_by_fours(self.tile))
        x, y = PreparedReader(b, order), OutputWriter(b, operands.y)
        own_rows, lane = self.block_n // self.subgroups, b.lane
        first_row = b.workgroup[1] * self.block_n + b.subgroup * own_rows
        row_tiles, k_tiles = own_rows // self.tile.m, KRange.of_split(b)
        rows, side = fragments.rows(lane, first_row, row_tiles), fragments.lane_in_row(lane)

        weights = WeightStream(
            w, rows, self.lanes, side, k_tiles, prefetch=self.ahead, rescale=True
        )
        shared = b.shared("staged", u32x4, self.shared_bytes // 16)
        tokens = DoubleBuffer(b, x, shared, k_tiles, self.early)
        accumulators = zero_accumulators(self.tile, row_tiles, self.block_m // self.tile.n)
        with weights.each_k_tile() as k_tile:
            for step, octets in enumerate(tokens.steps):
                tokens.stage(k_tile, step)
                tokens.prefetch(k_tile, step)
                k_tile.fetch(octets)
                fragments.multiply(accumulators, k_tile.decoders, tokens.read, octets, lane)

        writer = BlockWriter(b, self._rounds, shared, w, x, y, is_in_use=True)
        writer.write(accumulators, b.subgroup * own_rows)
