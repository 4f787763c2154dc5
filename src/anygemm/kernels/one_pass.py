"""`one_pass`: the matrix cores for a few tokens, reading x as it is given.

Like `few_rows`, but with no pre-pass, which at these sizes takes a quarter of the time. The columns
that the tokens leave free share out the conversion: each token has several, and each of those
holds another *part* of the run. A product is of use in one part's columns and is dropped in the
rest. It needs cooperative matrices in which a lane holds one column of B.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from anygemm.formats.base import Format
from anygemm.kernels.base import MatrixKernel, Operands
from anygemm.kernels.parts.activations import InputReader
from anygemm.kernels.parts.fragments import Fragments, matrix_types, order_refusal
from anygemm.kernels.parts.output import OutputWriter
from anygemm.kernels.parts.prepared import narrow_octet
from anygemm.kernels.parts.scaling import (
    LARGEST_EXPONENT,
    exponent_for,
    factor_of,
    magnitude_bits,
    shrink,
    unscale,
)
from anygemm.kernels.parts.weights import Span, SpanRange, WeightReader, WeightStream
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
from anygemm.lang.tables import lookup, weigh_bits


@dataclass(frozen=True)
class OnePass(MatrixKernel):
    name = "one_pass"
    most_parts: int = 8
    ahead: int = 0  # octets of prefetch for the weights

    @property
    def lanes(self) -> int:
        return Fragments.of(self.tile).lanes

    @property
    def shared_bytes(self) -> int:
        return 4 * self.subgroups * self.block_m * self.block_n

    def prepared(self, format: Format) -> None:
        return None

    def fault(self) -> str | None:
        if self.tile.n % self.block_m or self.block_n % self.tile.m:
            return "the tokens must divide a tile's columns, and the rows be whole tiles"
        if refusal := order_refusal(self.tile):
            return refusal
        if any(column for _, column in Fragments.of(self.tile).orders.b.elements):
            return "a lane holds several columns of B in this driver's matrices"
        return None

    def trace(self, b: Builder, operands: Operands) -> None:
        assert operands.x is not None
        fragments, lane = Fragments.of(self.tile), b.lane
        w, x = WeightReader(b, operands.packing), InputReader(b, operands.x)
        y = OutputWriter(b, operands.y)
        first_token, first_row = b.workgroup[0] * self.block_m, b.workgroup[1] * self.block_n
        row_tiles = self.block_n // self.tile.m
        most = len(w.format.octets) // fragments.octets_together
        columns = _Columns(fragments, lane, min(self.tile.n // self.block_m, most, self.most_parts))

        share = SpanRange.of_split(b)
        spans = SpanRange(share.first + b.subgroup, share.stop, self.subgroups)
        rows, side = fragments.rows(lane, first_row, row_tiles), fragments.lane_in_row(lane)
        stream = WeightStream(w, rows, self.lanes, side, spans, ahead=self.ahead, rescale=True)
        x_row = x.row(first_token + columns.own // columns.parts % self.block_m)
        sums = _Sums(columns, row_tiles)
        with stream.each_span() as span:
            span.fetch_all()
            octets = columns.read(x, x_row, stream, span)
            factor = sums.make_room_for(octets)
            words = [narrow_octet(octet, factor) for octet in octets]
            for part in range(columns.parts):
                sums.add(part, span, words)

        outputs = self.block_m * self.block_n
        partial = b.shared("partial", f32, self.subgroups * outputs)
        for row, column, result in sums.joined(w, first_row):
            token = column // columns.parts
            leads = (column % columns.parts).eq(0) & (token < self.block_m)
            with when(leads & fragments.is_owner(lane)):
                partial[b.subgroup * outputs + token * self.block_n + row] = result
        barrier()
        with loop(b.invocation, outputs, self.invocations) as at:
            others = (partial[at + part * outputs] for part in range(1, self.subgroups))
            y.write(
                first_token + at // self.block_n,
                first_row + at % self.block_n,
                sum(others, partial[at]),
            )


class _Columns:
    """Column c of B holds part c % parts of token c // parts."""

    def __init__(self, fragments: Fragments, lane: Value, parts: int) -> None:
        self.fragments, self.lane, self.parts = fragments, lane, parts
        self._steps = fragments.orders.b.lane_bits
        self.own = typed(weigh_bits(lane, [column for _, column in self._steps]), u32)

    def read(
        self, x: InputReader, row: Value, stream: WeightStream, span: Span
    ) -> list[list[Value]]:
        """This lane's part of its run of x, by octet."""
        format = stream.reader.format
        each = len(format.octets) // self.parts
        place = stream.place(span.index, self.fragments.lane_in_column(self.lane))
        k = place.first_k(format) + lookup(format.octets[::each], self.own % self.parts)
        whole = self.fragments.lanes <= len(format.run_starts)  # no span ends past the last block
        return [x.octet(row, k, further, inside=whole) for further in format.octets[:each]]

    def column_sum(self, value: Value) -> Value:
        """Over the lanes that share this lane's column."""
        for bit, (k, _) in enumerate(self._steps):
            if k:
                value += subgroup_shuffle(value, self.lane ^ 1 << bit)
        return value

    def fetch(self, value: Value, column: Index) -> Value:
        """`value` as the lanes of a column have it."""
        bits = {step: 1 << bit for bit, (_, step) in enumerate(self._steps) if step}
        return subgroup_shuffle(value, weigh_bits(column, [bits[step] for step in sorted(bits)]))


class _Sums:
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

    def add(self, part: int, span: Span, words: Sequence[Value]) -> None:
        """Multiply one part of the weights' runs, and keep the columns that hold the same part."""
        fragments, parts, each = self._fragments, self._columns.parts, len(words)
        zero = Matrix.splat(matrix_types(fragments.tile)[2], 0.0)
        products = [[Var(zero)] for _ in self._totals]
        octets = range(part * each, (part + 1) * each)
        fragments.multiply(
            products,
            span.decoders,
            lambda octet, *_: words[octet % each],
            octets,
            self._columns.lane,
        )
        fixed = sum(set(self._offsets) & {1 << bit for bit in range(parts.bit_length() - 1)})
        for totals, (product,) in zip(self._totals, products, strict=True):
            for element, ((_, offset), total) in enumerate(zip(self._places, totals, strict=True)):
                if (offset ^ part) & fixed == 0:  # else it is another part's in every lane
                    mine = ((self._left + offset) % parts).eq(part)
                    total.value = select(mine, total.value + product.value[element], total.value)

    def joined(self, w: WeightReader, first_row: Value) -> Iterator[tuple[Value, Value, Value]]:
        """Row, column and unscaled sum over a token's parts; right in a token's first column."""
        columns, height = self._columns, self._fragments.tile.m
        exponents = self._by_offset(self._exponent.value)
        lane_steps = self._fragments.orders.sum.lane_bits
        for i, totals in enumerate(self._totals):
            joined: dict[tuple[int, int], Value] = {}
            for (row, offset), total in zip(self._places, totals, strict=True):
                key = i * height + row, offset - offset % columns.parts
                exponent = exponents[offset] + w.exponent(first_row + self._top + key[0])
                value = unscale(total.value, exponent)
                joined[key] = joined[key] + value if key in joined else value
            for (row, offset), value in joined.items():
                for bit, (_, step) in enumerate(lane_steps):
                    if 0 < step < columns.parts:
                        value += subgroup_shuffle(value, columns.lane ^ 1 << bit)
                yield self._top + row, self._left + offset, value
