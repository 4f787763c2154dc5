"""`one_pass`: the matrix cores for a few tokens, reading x as it is given.

Like `few_rows`, but with no pre-pass, which at these sizes takes a quarter of the time. The columns
that the tokens leave free share out the conversion: each token has several, and each of those
holds another *part* of the run. A product is of use in one part's columns and is dropped in the
rest. It needs cooperative matrices in which a lane holds one column of B.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

from anygemm.formats.base import Format
from anygemm.kernels.matmul.base import PREFETCH, SWITCH, MatrixKernel, Operands
from anygemm.kernels.matmul.parts.activations import InputReader
from anygemm.kernels.matmul.parts.fragments import (
    Fragments,
    lies_by_fours,
    matrix_types,
    order_refusal,
)
from anygemm.kernels.matmul.parts.norm import RunningNorm
from anygemm.kernels.matmul.parts.output import OutputWriter
from anygemm.kernels.matmul.parts.post_norm import JoiningReader
from anygemm.kernels.matmul.parts.prepared import narrow_octet
from anygemm.kernels.matmul.parts.scaling import (
    LARGEST_EXPONENT,
    exponent_for,
    factor_of,
    magnitude_bits,
    shrink,
    unscale,
)
from anygemm.kernels.matmul.parts.weights import KRange, KTile, RunPlace, WeightReader, WeightStream
from anygemm.lang import (
    Builder,
    Index,
    Matrix,
    Value,
    Var,
    barrier,
    f32,
    loop,
    minimum,
    select,
    subgroup_shuffle,
    typed,
    u32,
    when,
)
from anygemm.lang.tables import weigh_bits


@dataclass(frozen=True)
class OnePass(MatrixKernel):
    name = "one_pass"
    use = "uses the matrix cores with no pre-pass, for very few tokens"
    ranges: ClassVar = {"ahead": PREFETCH, "together": SWITCH}
    row_groups: int = 1  # sets of subgroups, each with its share of the rows
    ahead: int = 0  # octets of prefetch for the weights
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
        w = WeightReader(b, operands.packing, small=lies_by_fours(self.tile))
        x = (JoiningReader if operands.x.post_norm else InputReader)(b, operands.x)
        y = OutputWriter(b, operands.y)
        first_token, first_row = b.workgroup[0] * self.block_m, b.workgroup[1] * self.block_n
        own_rows, k_group = self.block_n // self.row_groups, self.k_group(b)
        top, row_tiles = b.subgroup % self.row_groups * own_rows, -(-own_rows // self.tile.m)
        columns = _Columns(fragments, w.format, lane, self.block_m)

        share, slots = KRange.of_split(b), operands.slots or 1
        k_tiles = KRange(share.first + k_group // slots, share.stop, self.k_groups // slots)
        rows, side = fragments.rows(lane, first_row + top, row_tiles), fragments.lane_in_row(lane)
        rows = rows[:1] if self._has_half_a_tile else rows
        stream = WeightStream(w, rows, self.lanes, side, k_tiles, prefetch=self.ahead, rescale=True)
        x_row = x.row(first_token + columns.own // columns.parts % self.block_m)
        accumulators = _Accumulators(columns, row_tiles)
        residual = y.fetch_residual(first_token, first_row, self.block_m, self.block_n)
        norm = RunningNorm(b, x, self.block_m, self.k_groups) if x.has_norm else None
        if isinstance(x, JoiningReader):
            x.start(x_row)
        with stream.each_k_tile() as k_tile:
            k_tile.fetch_all(together=bool(self.together))
            octets = columns.read(x, x_row, k_tile.index, norm)
            factor = accumulators.make_room_for(octets)
            words = [narrow_octet(octet, factor) for octet in octets]
            for part in range(columns.parts):
                accumulators.add(part, k_tile, words)

        outputs = self.block_m * self.block_n
        partial = b.shared("partial", f32, self.k_groups * outputs)
        for row, column, result in accumulators.joined(w, first_row + top, own_rows):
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
        with loop(b.invocation, outputs, self.invocations) as at:
            others = (partial[at + group * outputs] for group in range(1, self.k_groups))
            token, row = first_token + at // self.block_n, first_row + at % self.block_n
            total = sum(others, partial[at])
            y.write(token, row, total * norm.scale(at // self.block_n) if norm else total, residual)
        if isinstance(x, JoiningReader):
            x.finish(x_row)


class _Columns:
    """Column c of B holds part c % parts of token c // parts."""

    def __init__(self, fragments: Fragments, format: Format, lane: Value, tokens: int) -> None:
        self.fragments, self._format, self.lane = fragments, format, lane
        self._steps = fragments.orders.b.lane_bits
        self.own = typed(weigh_bits(lane, [column for _, column in self._steps]), u32)
        # Bits of an octet's number pick its part. Those that move least along K do, so that
        # neighbouring lanes read the same cache line.
        count = len(format.octets)
        bits = [1 << bit for bit in range(count.bit_length() - 1)]
        free = sorted(
            (b for b in bits if b >= fragments.octets_together), key=format.octets.__getitem__
        )
        self._part_bits = free[: (fragments.tile.n // tokens).bit_length() - 1]
        self.parts = 1 << len(self._part_bits)

    def octets(self, part: int) -> list[int]:
        mask, wanted = sum(self._part_bits), weigh_bits(part, self._part_bits)
        return [octet for octet in range(len(self._format.octets)) if octet & mask == wanted]

    def read(
        self, x: InputReader, row: Value, k_tile: Value, norm: RunningNorm | None
    ) -> list[list[Value]]:
        """This lane's part of its run of x, by octet."""
        format, lanes = self._format, self.fragments.lanes
        place = RunPlace.of(format, k_tile, lanes, self.fragments.lane_in_column(self.lane))
        steps = [format.octets[bit] for bit in self._part_bits]
        k = place.first_k(format) + weigh_bits(self.own, steps)
        whole = lanes <= len(format.run_starts)  # no K tile ends past the last block
        read = norm.octet if norm else x.octet
        return [read(row, k, format.octets[octet], inside=whole) for octet in self.octets(0)]

    def column_sum(self, value: Value) -> Value:
        """Over the lanes that share this lane's column."""
        for bit, (k, _) in enumerate(self._steps):
            if k:
                value += subgroup_shuffle(value, self.lane ^ 1 << bit)
        return value

    def token_sum(self, value: Value) -> Value:
        """Over the lanes that hold this lane's token."""
        for bit, (k, column) in enumerate(self._steps):
            if k or 0 < column < self.parts:
                value += subgroup_shuffle(value, self.lane ^ 1 << bit)
        return value

    @property
    def leads_token(self) -> Value:
        """True in one of those lanes."""
        within = sum(1 << bit for bit, (_, column) in enumerate(self._steps) if column < self.parts)
        return (self.lane & within).eq(0)

    def fetch(self, value: Value, column: Index) -> Value:
        """`value` as the lanes of a column have it."""
        bits = {step: 1 << bit for bit, (_, step) in enumerate(self._steps) if step}
        return subgroup_shuffle(value, weigh_bits(column, [bits[step] for step in sorted(bits)]))


class _Accumulators:
    """A lane's sums, in the scale of their columns.

    Nothing has seen the whole of x, so a column's exponent starts at its largest and falls
    whenever larger values come, and the sums so far shrink to match.
    """

    def __init__(self, columns: _Columns, row_tiles: int) -> None:
        self._columns, self._fragments = columns, columns.fragments
        self._places = self._fragments.orders.sum.elements
        self._offsets = sorted({column for _, column in self._places})
        self._top, self._left = (typed(i, u32) for i in self._fragments.sum_origin(columns.lane))
        self._exponent = Var(typed(LARGEST_EXPONENT, u32))
        self._totals = [[Var(typed(0.0, f32)) for _ in self._places] for _ in range(row_tiles)]

    def _by_offset(self, value: Value) -> dict[int, Value]:
        return {at: self._columns.fetch(value, self._left + at) for at in self._offsets}

    def make_room_for(self, octets: Sequence[Sequence[Value]]) -> Value:
        """Lower the exponents as far as these values need, and return this column's factor."""
        # A sum bounds the largest, at half the cost: NVIDIA compares at half the rate it adds.
        first, *others = (sum(map(abs, octet[1:]), abs(octet[0])) for octet in octets)
        bound = magnitude_bits(self._columns.column_sum(sum(others, first)))
        before = self._exponent.value
        self._exponent.value = now = minimum(before, exponent_for(bound))
        ratios = self._by_offset(shrink(before, now))
        for totals in self._totals:
            for (_, offset), total in zip(self._places, totals, strict=True):
                total.value *= ratios[offset]
        return factor_of(now)

    def add(self, part: int, k_tile: KTile, words: Sequence[Value]) -> None:
        """Multiply one part of the weights' runs, and keep the columns that hold the same part."""
        columns, parts = self._columns, self._columns.parts
        zero = Matrix.splat(matrix_types(self._fragments.tile)[2], 0.0)
        products, octets = [[Var(zero)] for _ in self._totals], columns.octets(part)
        self._fragments.multiply(
            products, k_tile.decoders, lambda at, *_: words[octets.index(at)], octets, columns.lane
        )
        fixed = sum(set(self._offsets) & {1 << bit for bit in range(parts.bit_length() - 1)})
        for totals, (product,) in zip(self._totals, products, strict=True):
            for element, ((_, offset), total) in enumerate(zip(self._places, totals, strict=True)):
                if (offset ^ part) & fixed == 0:  # else it is another part's in every lane
                    mine = ((self._left + offset) % parts).eq(part)
                    total.value = select(mine, total.value + product.value[element], total.value)

    def joined(
        self, w: WeightReader, first_row: Value, rows: int
    ) -> Iterator[tuple[Value, Value, Value]]:
        """Row, column and unscaled sum over a token's parts; right in a token's first column."""
        columns, height = self._columns, self._fragments.tile.m
        exponents = self._by_offset(self._exponent.value)
        lane_steps = self._fragments.orders.sum.lane_bits
        for i, totals in enumerate(self._totals):
            joined: dict[tuple[int, int], Value] = {}
            for (row, offset), total in zip(self._places, totals, strict=True):
                key = i * height + row, offset - offset % columns.parts
                if key[0] >= rows:
                    continue
                exponent = exponents[offset] + w.exponent(first_row + self._top + key[0])
                value = unscale(total.value, exponent)
                joined[key] = joined[key] + value if key in joined else value
            for (row, offset), value in joined.items():
                for bit, (_, step) in enumerate(lane_steps):
                    if 0 < step < columns.parts:
                        value += subgroup_shuffle(value, columns.lane ^ 1 << bit)
                yield self._top + row, self._left + offset, value
