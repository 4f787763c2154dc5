"""Multiplying by a few tokens whose conversion the columns of B share out.

Each token has several columns, and each of those holds another *part* of the run. A product is of
use in one part's columns and is dropped in the rest.
"""

from collections.abc import Iterator, Sequence

from anygemm.formats.base import Format
from anygemm.kernels.matmul.parts.activations import InputReader
from anygemm.kernels.matmul.parts.codes import Groups, groups_of
from anygemm.kernels.matmul.parts.fragments import Fragments, matrix_types
from anygemm.kernels.matmul.parts.norm import RunningNorm
from anygemm.kernels.matmul.parts.prepared import narrow_octet
from anygemm.kernels.matmul.parts.scaling import (
    LARGEST_EXPONENT,
    exponent_for,
    factor_of,
    magnitude_bits,
    shrink,
    unscale,
)
from anygemm.kernels.matmul.parts.weights import Decoder, RunPlace, WeightReader
from anygemm.lang import (
    Index,
    Matrix,
    Value,
    Var,
    f16x2,
    f32,
    minimum,
    muladd,
    select,
    subgroup_shuffle,
    typed,
    u32,
    vector,
)
from anygemm.lang.tables import weigh_bits

_GROUP = 32  # the most weights under one offset; x's sum over them may pass f16's range


def pairwise_sum(terms: Sequence[Value]) -> Value:
    """Its additions wait less for each other than those of a running sum."""
    half = len(terms) // 2
    return pairwise_sum(terms[:half]) + pairwise_sum(terms[half:]) if half else terms[0]


class Columns:
    """Column c of B holds part c % parts of token c // parts."""

    def __init__(self, fragments: Fragments, format: Format, lane: Value, tokens: int) -> None:
        self.fragments, self._format, self.lane, self._tokens = fragments, format, lane, tokens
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
    ) -> list[Value]:
        """This lane's part of its run of x, octet after octet."""
        format, lanes = self._format, self.fragments.lanes
        place = RunPlace.of(format, k_tile, lanes, self.fragments.lane_in_column(self.lane))
        steps = [format.octets[bit] for bit in self._part_bits]
        k = place.first_k(format) + weigh_bits(self.own, steps)
        whole = lanes <= len(format.run_starts)  # no K tile ends past the last block
        read = norm.octet if norm else x.octet
        return [it for at in self.octets(0) for it in read(row, k, format.octets[at], inside=whole)]

    def group_sums(self, values: Sequence[Value], groups: Groups) -> list[Value]:
        """Of what `read` gave, for each group of the run; zero where it has nothing of one."""
        mask, sums = sum(self._part_bits) & ~groups.within, []
        firsts = [octet & ~groups.within for octet in self.octets(0)]
        for first in groups.firsts:
            terms = [it for i, it in enumerate(values) if firsts[i // 8] == first & ~mask]
            total = pairwise_sum(terms)
            if mask:
                mine = typed(weigh_bits(self.own, self._part_bits), u32) & mask
                total = select(mine.eq(first & mask), total, 0.0)
            sums.append(total)
        return sums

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
        """`value`, which a token's lanes share, as those of a column have it."""
        if self._tokens == 1:
            return value
        bits = {step: 1 << bit for bit, (_, step) in enumerate(self._steps) if step}
        return subgroup_shuffle(value, weigh_bits(column, [bits[step] for step in sorted(bits)]))


class ColumnSums:
    """A lane's sums for so many rows, in the scale of their tokens.

    Nothing has seen the whole of x, so a token's exponent starts at its largest and falls
    whenever larger values come, and the sums so far shrink to match.
    """

    def __init__(self, columns: Columns, w: WeightReader, first_row: Value, rows: int) -> None:
        self._columns, self._fragments, self._w = columns, columns.fragments, w
        self._places, height = self._fragments.orders.sum.elements, self._fragments.tile.m
        self._top, self._left = (typed(i, u32) for i in self._fragments.sum_origin(columns.lane))
        # Half a tile's rows fill the other half with their next part.
        self._folds = rows < height and columns.parts > 1
        self._exponent = Var(typed(LARGEST_EXPONENT, u32))
        keys = {
            (top + row, offset - offset % columns.parts)
            for top in range(0, rows, height)
            for row, offset in self._places
            if top + row < rows
        }
        self._totals = {key: Var(typed(0.0, f32)) for key in sorted(keys)}
        numbers = {row: first_row + self._top + row for row, _ in self._totals}
        self._rows = {row: (w.exponent_word(it), it) for row, it in numbers.items()}

    def _by_token(self, value: Value) -> dict[int, Value]:
        offsets = sorted({offset for _, offset in self._totals})
        return {at: self._columns.fetch(value, self._left + at) for at in offsets}

    def _make_room_for(self, values: Sequence[Value]) -> Value:
        """Lower the exponents as far as these values need, and return this token's factor."""
        # A sum bounds the largest, at half the cost: NVIDIA compares at half the rate it adds.
        own = pairwise_sum([abs(it) for it in values])
        before, bound = self._exponent.value, magnitude_bits(self._columns.token_sum(own))
        self._exponent.value = now = minimum(before, exponent_for(bound))
        ratios = self._by_token(shrink(before, now))
        for (_, offset), total in self._totals.items():
            total.value *= ratios[offset]
        return factor_of(now)

    def add(self, decoders: Sequence[Decoder], values: Sequence[Value]) -> None:
        """Multiply each part of the runs by x, and keep the columns that hold the same part."""
        columns, fragments, factor = self._columns, self._fragments, self._make_room_for(values)
        words = [narrow_octet(values[at : at + 8], factor) for at in range(0, len(values), 8)]
        x = fragments.b_tiles(lambda at, *_: words[at], range(len(words)), 0, columns.lane)
        decoders = [*decoders] * (1 + self._folds)
        starts = self._of_offsets(decoders, [it * factor for it in values])
        for part in range(0, columns.parts, 1 + self._folds):
            pairs = [
                [it for octet in columns.octets(part + i * self._folds) for it in row.pairs(octet)]
                for i, row in enumerate(decoders)
            ]
            for i, weights in enumerate(fragments.a_tiles(pairs)):
                product = starts[i]
                for a, b in zip(weights, x, strict=True):
                    product = muladd(a, b, product)
                self._keep(product, i * fragments.tile.m, part)

    def _of_offsets(self, decoders: Sequence[Decoder], scaled: Sequence[Value]) -> list[Matrix]:
        """By tile, any offsets that the weights leave out, times each column's sums of x."""
        w, columns, fragments = self._w, self._columns, self._fragments
        zero = Matrix.splat(matrix_types(fragments.tile)[2], 0.0)
        if not (w.log_shrink and w.format.has_offsets):
            return [zero] * len(decoders)
        groups, unit = groups_of(w.format), _GROUP * 2.0**-w.log_shrink
        assert groups
        offsets = [_halves([row.offset(it) * unit for it in groups.firsts]) for row in decoders]
        means = [it * (1 / _GROUP) for it in columns.group_sums(scaled, groups)]
        words = [pair.bitcast(u32) for pair in _halves(means)]
        b, _ = fragments.b_tiles(lambda *_: vector(words * 2), [0], 0, columns.lane)
        return [muladd(a, b, zero) for (a,) in fragments.a_tiles(offsets)]

    def _keep(self, product: Matrix, top: int, first_part: int) -> None:
        parts = self._columns.parts
        fixed = sum(
            {it for _, it in self._places} & {1 << i for i in range(parts.bit_length() - 1)}
        )
        for element, (row, offset) in enumerate(self._places):
            row, part = (0, first_part + bool(row)) if self._folds else (top + row, first_part)
            total = self._totals.get((row, offset - offset % parts))
            if total and (offset ^ part) & fixed == 0:  # else it is another part's in every lane
                mine = ((self._left + offset) % parts).eq(part)
                total.value = select(mine, total.value + product[element], total.value)

    def joined(self) -> Iterator[tuple[Value, Value, Value]]:
        """Row, column and unscaled sum over a token's parts; right in a token's first column."""
        columns, exponents = self._columns, self._by_token(self._exponent.value)
        for (row, offset), total in self._totals.items():
            value = total.value
            for bit, (_, step) in enumerate(self._fragments.orders.sum.lane_bits):
                if 0 < step < columns.parts:
                    value += subgroup_shuffle(value, columns.lane ^ 1 << bit)
            of_row = self._w.exponent_in(*self._rows[row]) - self._w.log_shrink
            yield self._top + row, self._left + offset, unscale(value, exponents[offset] + of_row)


def _halves(values: Sequence[Value]) -> list[Value]:
    """Up to four f32 as two f16x2, which are a lane's share of one step along K."""
    first, second, third, fourth = *values, *[typed(0.0, f32)] * (4 - len(values))
    return [vector(pair).to(f16x2) for pair in ([first, second], [third, fourth])]
