"""`direct`: weights go from memory through registers straight into matrix fragments.

Each subgroup owns its share of the block's rows for all of the block's tokens, so every weight is
decoded once and only x passes through shared memory: two buffers, one barrier a step. It needs
cooperative matrices with a probed element order, and wins for many tokens.
"""

from dataclasses import dataclass

from anygemm.kernels.base import MatrixKernel, Operands
from anygemm.kernels.parts.fragments import Fragments, order_refusal, zero_sums
from anygemm.kernels.parts.output import OutputWriter
from anygemm.kernels.parts.prepared import PreparedReader
from anygemm.kernels.parts.scaling import unscale
from anygemm.kernels.parts.staging import Stager, buffer_of, steps_of
from anygemm.kernels.parts.weights import SpanRange, WeightReader, WeightStream
from anygemm.lang import Builder, Index, Value, barrier, u32x4, when


@dataclass(frozen=True)
class Direct(MatrixKernel):
    name = "direct"
    ahead: int = 2  # octets of prefetch for the weights

    @property
    def lanes(self) -> int:
        return Fragments.of(self.tile).lanes

    @property
    def shared_bytes(self) -> int:
        return 2 * 2 * 16 * self.block_m * self.lanes

    def fault(self) -> str | None:
        if self.block_m % self.tile.n or self.block_n % (self.subgroups * self.tile.m):
            return "each subgroup must get whole tiles"
        return order_refusal(self.tile)

    def trace(self, b: Builder, operands: Operands) -> None:
        fragments, order = Fragments.of(self.tile), self.order(operands.packing.format)
        w, x = WeightReader(b, operands.packing), PreparedReader(b, order)
        y = OutputWriter(b, operands.y)
        own_rows, lane = self.block_n // self.subgroups, b.lane
        first_row = b.workgroup[1] * self.block_n + b.subgroup * own_rows
        row_tiles, steps = own_rows // self.tile.m, steps_of(len(w.format.octets))

        spans = SpanRange.of_split(b)
        rows, side = fragments.rows(lane, first_row, row_tiles), fragments.lane_in_row(lane)
        stream = WeightStream(w, rows, self.lanes, side, spans, ahead=self.ahead, rescale=True)
        stager = Stager(x, b.invocation, self.invocations, spans)
        staged = b.shared("staged", u32x4, 2 * stager.size)
        sums = zero_sums(self.tile, row_tiles, self.block_m // self.tile.n)
        with stream.each_span() as span:
            for step, octets in enumerate(steps):
                start = buffer_of(span, step, len(steps)) * stager.size

                def read(octet: int, token: Index, holder: Index, start: Index = start) -> Value:
                    return staged[order.within_span(octet % 2, token, holder) + start]

                stager.store(staged, start)
                barrier()
                stager.fetch_after(span, octets)
                span.fetch(octets)
                fragments.multiply(sums, span.decoders, read, octets, lane)

        row_origin, token_origin = fragments.sum_origin(lane)
        top, left = first_row + row_origin, x.first_token + token_origin
        with when(fragments.is_owner(lane)):
            results = list(fragments.own_sums(sums))
            w_exponents = {row: w.exponent(top + row) for row in sorted({r for r, _, _ in results})}
            x_exponents = {at: x.exponent(left + at) for at in sorted({t for _, t, _ in results})}
            for row, token, total in results:
                y.write(
                    left + token, top + row, unscale(total, w_exponents[row] + x_exponents[token])
                )
