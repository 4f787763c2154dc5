"""`one_pair`: the matrix cores for experts that have about one token each.

Such a product waits for instructions, not for memory, so codes are multiplied as they are
(`parts/codes.py`). A workgroup converts its pair's x once, into shared memory; or that of each slot
of a token, which it then sums. It needs matrices that lie in the lanes by fours, and subnormal f16.
"""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import ClassVar

from anygemm.core.caps import Caps
from anygemm.formats.base import Format
from anygemm.kernels.matmul.base import PREFETCH, MatrixKernel, Operands
from anygemm.kernels.matmul.parts.activations import InputReader
from anygemm.kernels.matmul.parts.codes import UNIT, groups_of, multiply_codes
from anygemm.kernels.matmul.parts.fragments import Fragments, lies_by_fours
from anygemm.kernels.matmul.parts.output import OutputWriter
from anygemm.kernels.matmul.parts.spans import (
    LANES,
    ROWS,
    SPAN,
    Spans,
    row_sum,
    span_bytes,
    sum_bytes,
)
from anygemm.kernels.matmul.parts.weights import KRange, WeightReader, WeightStream
from anygemm.lang import Builder, Value, Var, barrier, f32, fma, loop, typed, u32, when


@dataclass(frozen=True)
class OnePair(MatrixKernel):
    name = "one_pair"
    use = "multiplies codes unscaled on the matrix cores, for experts with about one token"
    ranges: ClassVar = {"block_m": (1,), "block_k": range(SPAN, 1 << 15, SPAN), "ahead": PREFETCH}
    row_groups: int = 1  # sets of subgroups, which take the tiles of rows in turn
    block_k: int = 2048  # the longest K that it takes
    slots: int = 1  # whose x it has room for
    ahead: int = 0  # octets of prefetch for the weights

    @property
    def k_groups(self) -> int:
        return self.subgroups // self.row_groups

    @property
    def lanes(self) -> int:
        return 4

    @property
    def shared_bytes(self) -> int:
        return span_bytes(self.slots * self.block_k) + 4 * self.k_groups * self.block_n

    def shared_bytes_for(self, format: Format) -> int:
        return self.shared_bytes + sum_bytes(format, self.slots * self.block_k)

    @property
    def rows_sharing_x(self) -> int:
        return self.block_n

    @property
    def norm_bytes(self) -> int:
        return 4 * self.subgroups

    def sums_slots(self, slots: int) -> bool:
        return slots <= self.slots and self.k_groups % slots == 0

    def k_group(self, b: Builder) -> Value:
        return b.subgroup // self.row_groups if self.k_groups > 1 else typed(0, u32)

    def prepared(self, format: Format) -> None:
        return None

    def fault(self) -> str | None:
        if not lies_by_fours(self.tile) or self.subgroup_size != LANES:
            return "this driver's matrices do not lie in the lanes by fours"
        if self.subgroups % self.row_groups or self.block_n % (self.row_groups * ROWS):
            return "each subgroup must get whole tiles"
        return None

    def refusal_for(self, format: Format, caps: Caps) -> str | None:
        if not (caps.f16_subnormals and groups_of(format)):
            return "it needs subnormal f16, and weights that are bit fields under a scale"
        return super().refusal_for(format, caps)

    def trace(self, b: Builder, operands: Operands) -> None:
        assert operands.x is not None
        fragments, lane, share = Fragments.of(self.tile), b.lane, KRange.of_split(b)
        w, x = WeightReader(b, operands.packing), InputReader(b, operands.x)
        y, slots = OutputWriter(b, operands.y), operands.slots or 1
        token, first_row, k_group = b.workgroup[0], b.workgroup[1] * self.block_n, self.k_group(b)
        row_group, (turn, slot) = b.subgroup % self.row_groups, divmod(k_group, slots)
        k_tiles = KRange(share.first + turn, share.stop, self.k_groups // slots)

        def streamed(top: Value) -> WeightStream:
            rows, side = fragments.rows(lane, first_row + top, 1), fragments.lane_in_row(lane)
            return WeightStream(w, rows, self.lanes, side, k_tiles, prefetch=self.ahead)

        tops = row_group * ROWS, self.block_n, self.row_groups * ROWS
        only = streamed(tops[0]) if tops[1] == tops[2] else None  # its first loads overlap x's
        spans = Spans(b, x, w.format, share, self.slots * self.block_k)
        first_span, x_row = slot * (self.block_k // SPAN), x.row(token)
        with loop(turn * self.row_groups + row_group, spans.count, self.subgroups // slots) as span:
            spans.put(first_span + span, *spans.read(x_row, span))
        spans.finish()
        residual = (
            y.fetch_residual(token, first_row, 1, self.block_n) if self.k_groups > 1 else None
        )
        barrier()

        partial = b.shared("partial", f32, self.k_groups * self.block_n)
        scale = b.param("share").bitcast(f32) if operands.slots else None
        scale = spans.norm_scale() if x.has_norm else scale
        with nullcontext(tops[0]) if only else loop(*tops) as top:
            upper, lower = Var(typed(0.0, f32)), Var(typed(0.0, f32))
            with (only or streamed(top)).each_k_tile() as k_tile:
                k_tile.fetch_all()
                octets, sums, unit = spans.of(
                    first_span * spans.together + k_tile.index - share.first
                )
                runs = [decoder.run for decoder in k_tile.decoders]
                products = multiply_codes(fragments, w.format, runs, octets, sums, lane)
                for total, product in zip((upper, lower), products, strict=True):
                    total.value = fma(product * (1 / UNIT), unit, total.value)
            row, result, leads = row_sum(upper.value, lower.value, lane)
            result = result if scale is None else result * scale
            with when(leads):
                if self.k_groups > 1:
                    partial[k_group * self.block_n + top + row] = result
                else:
                    y.write(token, first_row + top + row, result)
        if self.k_groups > 1:
            barrier()
            with loop(b.invocation, self.block_n, self.invocations) as at:
                others = (partial[at + group * self.block_n] for group in range(1, self.k_groups))
                y.write(token, first_row + at, sum(others, partial[at]), residual)
