"""`one_pass`: the matrix cores for a few tokens, reading x as it is given.

Like `few_rows`, but with no pre-pass, which at these sizes takes a quarter of the time. The columns
that the tokens leave free share out the conversion (`parts/columns.py`). It needs cooperative
matrices in which a lane holds one column of B.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

from anygemm.formats.base import Format
from anygemm.kernels.matmul.base import PREFETCH, SWITCH, MatrixKernel, Operands
from anygemm.kernels.matmul.parts.activations import InputReader
from anygemm.kernels.matmul.parts.columns import Columns, ColumnSums, pairwise_sum
from anygemm.kernels.matmul.parts.fragments import Fragments, lies_by_fours, order_refusal
from anygemm.kernels.matmul.parts.norm import RunningNorm
from anygemm.kernels.matmul.parts.output import OutputWriter
from anygemm.kernels.matmul.parts.post_norm import JoiningReader
from anygemm.kernels.matmul.parts.scaling import factor_of
from anygemm.kernels.matmul.parts.weights import (
    Decoder,
    KRange,
    Row,
    RunPlace,
    WeightReader,
    WeightStream,
)
from anygemm.lang import Builder, Index, Value, Var, barrier, f32, loop, opaque, when


@dataclass(frozen=True)
class OnePass(MatrixKernel):
    name = "one_pass"
    use = "uses the matrix cores with no pre-pass, for very few tokens"
    ranges: ClassVar = {"ahead": PREFETCH, "together": SWITCH}
    row_groups: int = 1  # sets of subgroups, each with its share of the rows
    ahead: int = 0  # octets of prefetch for the weights; 8 takes x ahead too, in more registers
    together: int = 0  # 1 has a K tile wait for memory only once, in more registers

    @property
    def k_groups(self) -> int:
        return self.subgroups // self.row_groups

    @property
    def lanes(self) -> int:
        return Fragments.of(self.tile).lanes

    @property
    def shared_bytes(self) -> int:
        return 4 * self.k_groups * self.block_m * self.block_n

    @property
    def rows_sharing_x(self) -> int:
        return self.block_n // self.row_groups

    @property
    def norm_bytes(self) -> int:
        return 4 * self.k_groups * self.block_m

    @property
    def _has_half_a_tile(self) -> bool:
        """A narrow weight then keeps twice as many multiprocessors busy."""
        return (self.block_n, self.row_groups) == (8, 1) and lies_by_fours(self.tile)

    def sums_slots(self, slots: int) -> bool:
        return self.block_m == 1 and self.k_groups % slots == 0

    @property
    def post_norm_bytes(self) -> int | None:
        return 4 * self.subgroups if self.block_m == 1 else None

    def k_group(self, b: Builder) -> Value:
        return b.subgroup // self.row_groups

    def prepared(self, format: Format) -> None:
        return None

    def fault(self) -> str | None:
        if self.tile.n % self.block_m:
            return "the tokens must divide a tile's columns"
        is_whole = self._has_half_a_tile or not self.block_n % (self.row_groups * self.tile.m)
        if self.subgroups % self.row_groups or not is_whole:
            return "each subgroup must get whole tiles"
        if refusal := order_refusal(self.tile):
            return refusal
        if any(column for _, column in Fragments.of(self.tile).orders.b.elements):
            return "a lane holds several columns of B in this driver's matrices"
        return None

    def trace(self, b: Builder, operands: Operands) -> None:
        assert operands.x is not None
        fragments, lane = Fragments.of(self.tile), b.lane
        # In blocks of 32 an offset often cancels a code exactly, and would not if added apart.
        apart = operands.packing.format.block > 32
        w = WeightReader(b, operands.packing, small=lies_by_fours(self.tile), adds_offsets=apart)
        x = (JoiningReader if operands.x.post_norm else InputReader)(b, operands.x)
        y = OutputWriter(b, operands.y)
        first_token, first_row = b.workgroup[0] * self.block_m, b.workgroup[1] * self.block_n
        own_rows, k_group = self.block_n // self.row_groups, self.k_group(b)
        top, row_tiles = b.subgroup % self.row_groups * own_rows, -(-own_rows // self.tile.m)
        columns = Columns(fragments, w.format, lane, self.block_m)

        share, slots = KRange.of_split(b), operands.slots or 1
        k_tiles = KRange(share.first + k_group // slots, share.stop, self.k_groups // slots)
        rows, side = fragments.rows(lane, first_row + top, row_tiles), fragments.lane_in_row(lane)
        rows = rows[:1] if self._has_half_a_tile else rows
        stream = (
            _WholeAhead(w, rows, self.lanes, side, k_tiles)
            if self.ahead == PREFETCH[-1]
            else WeightStream(w, rows, self.lanes, side, k_tiles, prefetch=self.ahead, rescale=True)
        )
        x_row = x.row(first_token + columns.own // columns.parts % self.block_m)
        sums = ColumnSums(columns, w, first_row + top, own_rows)
        residual = y.fetch_residual(first_token, first_row, self.block_m, self.block_n)
        norm = RunningNorm(b, x, self.block_m, self.k_groups) if x.has_norm else None
        if isinstance(x, JoiningReader):
            x.start(x_row)
        if isinstance(stream, _WholeAhead):
            stream.feed(sums, lambda k_tile: columns.read(x, x_row, k_tile, norm))
        else:
            with stream.each_k_tile() as k_tile:
                k_tile.fetch_all(together=bool(self.together))
                sums.add(k_tile.decoders, columns.read(x, x_row, k_tile.index, norm))

        outputs = self.block_m * self.block_n
        partial = b.shared("partial", f32, self.k_groups * outputs)
        for row, column, result in sums.joined():
            result = result * b.param("share").bitcast(f32) if operands.slots else result
            token = column // columns.parts
            leads = (column % columns.parts).eq(0) & (token < self.block_m)
            with when(leads & fragments.is_owner(lane)):
                partial[k_group * outputs + token * self.block_n + top + row] = result
        if norm:
            squares, token = columns.token_sum(norm.squares()), columns.own // columns.parts
            with when(columns.leads_token & (token < self.block_m) & top.eq(0)):
                norm.share(k_group, token, squares)
        barrier()
        for first in range(0, outputs, self.invocations):
            with when((at := b.invocation + first) < outputs):
                token, row = divmod(at, self.block_n)
                total = pairwise_sum([partial[at + it * outputs] for it in range(self.k_groups)])
                total = total * norm.scale(token) if norm else total
                y.write(first_token + token, first_row + row, total, residual)
        if isinstance(x, JoiningReader):
            x.finish(x_row)


class _WholeAhead:
    """A lane's runs and their x, each K tile loaded while the one before is multiplied.

    NVIDIA's compiler would move the loads down to the end of the loop, so a branch that is always
    taken stands between. The last K tile is traced apart, and loads nothing.
    """

    def __init__(
        self, w: WeightReader, rows: Sequence[Row], lanes: int, lane: Index, k_tiles: KRange
    ) -> None:
        self._w, self._rows, self._k_tiles = w, rows, k_tiles
        self._lanes, self._lane = lanes, lane
        self._held = [Var(it) for it in self._fetch(k_tiles.first)]
        self._exponents = [w.exponent_word(row.number) for row in rows]
        w.codebook.share()

    def _place(self, k_tile: Value) -> RunPlace:
        return RunPlace.of(self._w.format, k_tile, self._lanes, self._lane)

    def _fetch(self, k_tile: Value) -> list[Value]:
        return self._w.fetch_runs(self._rows, self._place(k_tile))

    def _decoders(self, k_tile: Value, words: Sequence[Value]) -> list[Decoder]:
        exponents = zip(self._exponents, self._rows, strict=True)
        factors = [factor_of(self._w.exponent_in(word, row.number)) for word, row in exponents]
        return self._w.decoders_of(words, self._rows, self._place(k_tile), factors)

    def feed(self, sums: ColumnSums, read: Callable[[Value], list[Value]]) -> None:
        first, stop, step = self._k_tiles
        with when(first < stop):
            at, x = Var(first), [Var(it) for it in read(first)]
            with loop(first + step, stop, step) as following:
                words, values = _values(self._held), _values(x)
                _assign(self._held, self._fetch(following))
                with when((following & opaque(0)).eq(0)):
                    _assign(x, read(following))  # here, since a prologue waits for its loads
                    sums.add(self._decoders(at.value, words), values)
                at.value = following
            sums.add(self._decoders(at.value, _values(self._held)), _values(x))


def _values(held: Sequence[Var[Value]]) -> list[Value]:
    return [it.value for it in held]


def _assign(held: Sequence[Var[Value]], values: Sequence[Value]) -> None:
    for var, value in zip(held, values, strict=True):
        var.value = value
