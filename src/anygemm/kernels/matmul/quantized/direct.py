"""`direct`: weights go from memory through registers straight into matrix fragments.

Each subgroup owns its share of the block's rows for all of the block's tokens, so every weight is
decoded once and only x passes through shared memory: two buffers, one barrier a step. It needs
cooperative matrices with a probed element order, and wins for many tokens.
"""

from collections.abc import Callable
from dataclasses import dataclass

from anygemm.kernels.matmul.base import MatrixKernel, Operands
from anygemm.kernels.matmul.parts.fragments import Fragments, order_refusal, zero_accumulators
from anygemm.kernels.matmul.parts.output import OutputWriter
from anygemm.kernels.matmul.parts.prepared import PreparedReader
from anygemm.kernels.matmul.parts.scaling import unscale_apart
from anygemm.kernels.matmul.parts.staging import Stager, buffer_of, steps_of
from anygemm.kernels.matmul.parts.strips import Strip, StripWriter
from anygemm.kernels.matmul.parts.weights import KRange, WeightReader, WeightStream
from anygemm.lang import Builder, Index, Value, barrier, u32x4


@dataclass(frozen=True)
class Direct(MatrixKernel):
    name = "direct"
    ahead: int = 2  # octets of prefetch for the weights
    early: int = 0  # 1 stores x a step ahead, which takes that off the way to the barrier
    decodes_first: int = 0  # 1 decodes a step's first weights before its barrier, in more registers

    @property
    def lanes(self) -> int:
        return Fragments.of(self.tile).lanes

    @property
    def _strip(self) -> Strip:
        return Strip(self.tile.n, self.block_n // self.subgroups, self.subgroup_size)

    @property
    def shared_bytes(self) -> int:
        return 16 * max(2 * 2 * self.block_m * self.lanes, self.subgroups * self._strip.size)

    def fault(self) -> str | None:
        if self.block_m % self.tile.n or self.block_n % (self.subgroups * self.tile.m):
            return "each subgroup must get whole tiles"
        return order_refusal(self.tile) or self._strip.fault()

    def trace(self, b: Builder, operands: Operands) -> None:
        fragments, order = Fragments.of(self.tile), self.order(operands.packing.format)
        w, x = WeightReader(b, operands.packing), PreparedReader(b, order)
        y = OutputWriter(b, operands.y)
        own_rows, lane = self.block_n // self.subgroups, b.lane
        first_row = b.workgroup[1] * self.block_n + b.subgroup * own_rows
        row_tiles, steps = own_rows // self.tile.m, steps_of(len(w.format.octets))

        k_tiles = KRange.of_split(b)
        rows, side = fragments.rows(lane, first_row, row_tiles), fragments.lane_in_row(lane)
        stream = WeightStream(w, rows, self.lanes, side, k_tiles, prefetch=self.ahead, rescale=True)
        stager = Stager(x, b.invocation, self.invocations, k_tiles)
        staged = b.shared("staged", u32x4, self.shared_bytes // 16)
        if self.early:
            first, stager = stager, Stager(x, b.invocation, self.invocations, k_tiles, 1)
            first.store(staged, (k_tiles.first & 1) * stager.size if len(steps) % 2 else 0)
        accumulators = zero_accumulators(self.tile, row_tiles, self.block_m // self.tile.n)
        with stream.each_k_tile() as k_tile:
            for step, octets in enumerate(steps):
                start = buffer_of(k_tile, step, len(steps)) * stager.size

                def read(octet: int, token: Index, holder: Index, start: Index = start) -> Value:
                    return staged[order.within_k_tile(octet % 2, token, holder) + start]

                ready = None
                if self.decodes_first and self.ahead >= 2:
                    ready = fragments.decoded(k_tile.decoders, octets[: fragments.octets_together])
                if not self.early:
                    stager.store(staged, start)
                barrier()
                if self.early:
                    stager.store(staged, stager.size - start)
                stager.fetch(k_tile, step + 1 + self.early)
                k_tile.fetch(octets)
                fragments.multiply(accumulators, k_tile.decoders, read, octets, lane, ready)

        def finisher(token: Value, row: Value) -> Callable[[int, Value], Value]:
            of_rows, of_token = w.exponent_word(row), x.exponent(token)
            return lambda i, total: unscale_apart(total, w.exponent_in(of_rows, row + i), of_token)

        writer = StripWriter(b, y, staged, self._strip, finisher)
        for j, column in enumerate(zip(*accumulators, strict=True)):
            tiles = {i * self.tile.m: total.value for i, total in enumerate(column)}
            writer.write(tiles, x.first_token + j * self.tile.n, first_row, by_row=True)
