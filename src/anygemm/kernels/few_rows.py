"""`few_rows`: the matrix cores for a few tokens, at the speed the weights can be read.

A workgroup owns a few weight rows and its subgroups take turns along K, so that many loads are in
flight and their sums meet in shared memory, in a fixed order. Both operands go from memory straight
into fragments. It needs cooperative matrices with a probed element order.
"""

from dataclasses import dataclass

from anygemm.kernels.base import MatrixKernel, Operands
from anygemm.kernels.parts.fragments import Fragments, order_refusal, zero_sums
from anygemm.kernels.parts.output import OutputWriter
from anygemm.kernels.parts.prepared import PreparedReader
from anygemm.kernels.parts.scaling import unscale
from anygemm.kernels.parts.weights import SpanRange, WeightReader, WeightStream
from anygemm.lang import Builder, Index, Value, barrier, f32, minimum, when

_ONE_ROUND_BYTES = 32 << 10  # above this the sums meet one row tile at a time


@dataclass(frozen=True)
class FewRows(MatrixKernel):
    name = "few_rows"
    ahead: int = 0  # octets of prefetch for the weights

    @property
    def lanes(self) -> int:
        return Fragments.of(self.tile).lanes

    @property
    def round_rows(self) -> int:
        """The rows whose sums are in shared memory at once."""
        whole = 4 * self.subgroups * self.block_m * self.block_n
        return self.block_n if whole <= _ONE_ROUND_BYTES else self.tile.m

    @property
    def shared_bytes(self) -> int:
        return 4 * self.subgroups * self.block_m * self.round_rows

    def fault(self) -> str | None:
        if self.block_m % self.tile.n or self.block_n % self.tile.m:
            return "the block must be whole tiles"
        return order_refusal(self.tile)

    def trace(self, b: Builder, operands: Operands) -> None:
        fragments, order = Fragments.of(self.tile), self.order(operands.packing.format)
        w, x = WeightReader(b, operands.packing), PreparedReader(b, order)
        y = OutputWriter(b, operands.y)
        first_row, lane = b.workgroup[1] * self.block_n, b.lane
        row_tiles, octets = self.block_n // self.tile.m, range(len(w.format.octets))

        share = SpanRange.of_split(b)
        spans = SpanRange(share.first + b.subgroup, share.stop, self.subgroups)
        rows, side = fragments.rows(lane, first_row, row_tiles), fragments.lane_in_row(lane)
        stream = WeightStream(w, rows, self.lanes, side, spans, ahead=self.ahead, rescale=True)
        sums = zero_sums(self.tile, row_tiles, self.block_m // self.tile.n)
        last_token = x.last_token - x.first_token  # absent tokens repeat it, which saves traffic
        with stream.each_span() as span:
            start = x.span_start(span.index)

            def read(octet: int, token: Index, holder: Index) -> Value:
                return x.octets[
                    start + order.within_span(octet, minimum(last_token, token), holder)
                ]

            span.fetch_all()
            fragments.multiply(sums, span.decoders, read, octets, lane)

        height, outputs = self.round_rows, self.round_rows * self.block_m
        partial = b.shared("partial", f32, self.subgroups * outputs)
        for top in range(0, self.block_n, height):
            own = [b.invocation + first for first in range(0, outputs, self.invocations)]
            places = [(x.first_token + at // height, first_row + top + at % height) for at in own]
            # Loaded before the barrier, where the wait for them is hidden.
            exponents = [x.exponent(token) + w.exponent(row) for token, row in places]
            if top:
                barrier()
            for i in range(height // self.tile.m):
                for j, tile_sum in enumerate(sums[top // self.tile.m + i]):
                    corner = b.subgroup * outputs + (j * self.tile.n * height + i * self.tile.m)
                    partial.store_matrix(tile_sum.value, corner, height, column_major=True)
            barrier()
            for at, (token, row), exponent in zip(own, places, exponents, strict=True):
                with when(at < outputs):
                    others = (partial[at + part * outputs] for part in range(1, self.subgroups))
                    y.write(token, row, unscale(sum(others, partial[at]), exponent))
