"""`few_rows`: the matrix cores for a few tokens, at the speed the weights can be read.

A workgroup owns a few weight rows and its subgroups take turns along K, so that many loads are in
flight and their sums meet in shared memory, in a fixed order. Both operands go from memory straight
into fragments. It needs cooperative matrices with a probed element order.
"""

from dataclasses import dataclass
from typing import ClassVar

from anygemm.formats.base import Format
from anygemm.kernels.matmul.base import MOST_JOINED, PREFETCH, MatrixKernel, Operands
from anygemm.kernels.matmul.parts.blocks import BlockWriter, Rounds
from anygemm.kernels.matmul.parts.fragments import (
    Fragments,
    lies_by_fours,
    order_refusal,
    zero_accumulators,
)
from anygemm.kernels.matmul.parts.output import OutputWriter
from anygemm.kernels.matmul.parts.prepared import PreparedOrder, PreparedReader
from anygemm.kernels.matmul.parts.scaling import unscale_apart
from anygemm.kernels.matmul.parts.staging import TokenStream
from anygemm.kernels.matmul.parts.weights import KRange, WeightReader, WeightStream
from anygemm.lang import Builder, barrier, f32, loop, u32x4, when

_ONE_ROUND_BYTES = 36 << 10  # above this the sums meet one tile of tokens at a time
_MOST_NARROW = 16  # tokens; larger blocks are mostly full, and have many sums to write


@dataclass(frozen=True)
class FewRows(MatrixKernel):
    name = "few_rows"
    use = "feeds the matrix cores with nothing staged, for few tokens or few rows"
    ranges: ClassVar = {"ahead": PREFETCH, "x_ahead": PREFETCH}
    ahead: int = 0  # octets of prefetch for the weights
    row_groups: int = 1  # sets of subgroups, each with its share of the rows
    x_ahead: int = 0  # octets of x that are loaded during the K tile before theirs

    @property
    def k_groups(self) -> int:
        return self.subgroups // self.row_groups

    @property
    def lanes(self) -> int:
        return Fragments.of(self.tile).lanes

    @property
    def _line(self) -> int:
        """A token's sums in shared memory, padded against bank conflicts."""
        return self.block_n + 4

    @property
    def _round_tokens(self) -> int:
        """The tokens whose sums are in shared memory at once."""
        whole = 4 * self.k_groups * self.block_m * self._line
        return self.block_m if whole <= _ONE_ROUND_BYTES else self.tile.n

    @property
    def _rounds(self) -> Rounds:
        return Rounds(self.tile, self.block_m, self.block_n, _ONE_ROUND_BYTES // 16, self.k_groups)

    @property
    def shared_bytes(self) -> int:
        if self.block_m > _MOST_NARROW:
            return 16 * self._rounds.size
        return 4 * self.k_groups * self._round_tokens * self._line

    def order(self, format: Format) -> PreparedOrder:
        return PreparedOrder(format, self.block_m, self.lanes, parts=self.k_groups)

    @property
    def joins_splits(self) -> bool:
        return self.block_m * self.block_n <= MOST_JOINED

    def fault(self) -> str | None:
        if self.subgroups % self.row_groups:
            return "the row groups must divide the subgroups"
        if self.block_m % self.tile.n or self.block_n % (self.row_groups * self.tile.m):
            return "each subgroup must get whole tiles"
        return order_refusal(self.tile)

    def trace(self, b: Builder, operands: Operands) -> None:
        fragments, order = Fragments.of(self.tile), self.order(operands.packing.format)
        w = WeightReader(b, operands.packing, small=lies_by_fours(self.tile))
        x, y = PreparedReader(b, order), OutputWriter(b, operands.y)
        own_rows, lane = self.block_n // self.row_groups, b.lane
        k_group, top = b.subgroup // self.row_groups, b.subgroup % self.row_groups * own_rows
        first_row = b.workgroup[1] * self.block_n
        row_tiles, octets = own_rows // self.tile.m, range(len(w.format.octets))

        share = KRange.of_split(b)
        k_tiles = KRange(share.first + k_group, share.stop, self.k_groups)
        rows, side = fragments.rows(lane, first_row + top, row_tiles), fragments.lane_in_row(lane)
        stream = WeightStream(w, rows, self.lanes, side, k_tiles, prefetch=self.ahead, rescale=True)
        accumulators = zero_accumulators(self.tile, row_tiles, self.block_m // self.tile.n)
        is_wide, origin = self.block_m > _MOST_NARROW, (x.first_token, first_row)
        residual = None if is_wide else y.fetch_residual(*origin, self._round_tokens, self.block_n)
        tokens = TokenStream(x, fragments, lane, k_tiles, self.x_ahead, clamps=not is_wide)
        with stream.each_k_tile() as k_tile:
            k_tile.fetch_all()
            fragments.multiply(accumulators, k_tile.decoders, tokens.source(k_tile), octets, 0)
            tokens.prefetch(k_tile)

        part = k_tiles.first % self.k_groups
        if is_wide:
            shared = b.shared("partial", u32x4, self._rounds.size)
            return BlockWriter(b, self._rounds, shared, w, x, y).write(accumulators, top, part)
        down, across = fragments.sum_origin(lane)
        own = list(fragments.own_accumulators(accumulators))
        of_rows = {
            row: w.exponent(first_row + top + down + row) for row in sorted({it[0] for it in own})
        }
        of_tokens = {
            at: x.exponent(x.first_token + across + at, part)
            for at in sorted({it[1] for it in own})
        }
        results = [
            (token, row, unscale_apart(total, of_rows[row], of_tokens[token]))
            for row, token, total in own
        ]
        count = self._round_tokens
        partial, size = b.shared("partial", f32, self.shared_bytes // 4), count * self._line
        corner = k_group * size + top + down + across * self._line
        for first in range(0, self.block_m, count):
            if first:
                barrier()
            with when(fragments.is_owner(lane)):
                for token, row, result in results:
                    if first <= token < first + count:
                        partial[corner + ((token - first) * self._line + row)] = result
            barrier()
            with loop(b.invocation, count * self.block_n, self.invocations) as at:
                line, column = divmod(at, self.block_n)
                place = line * self._line + column
                others = (partial[place + group * size] for group in range(1, self.k_groups))
                where = x.first_token + first + line, first_row + column
                y.write(*where, sum(others, partial[place]), None if first else residual)
