"""x in shared memory, as `multiply_codes` takes it. A subgroup converts a *span* of it at once."""

from collections.abc import Callable
from functools import reduce

from anygemm.formats.base import Format
from anygemm.kernels.matmul.parts.activations import InputReader, add_squares
from anygemm.kernels.matmul.parts.codes import UNIT, groups_of
from anygemm.kernels.matmul.parts.prepared import narrow_octet
from anygemm.kernels.matmul.parts.scaling import exponent_for, factor_of, magnitude_bits
from anygemm.kernels.matmul.parts.weights import KRange, RunPlace
from anygemm.lang import (
    Builder,
    Value,
    Var,
    f32,
    maximum,
    minimum,
    opaque,
    select,
    subgroup_add,
    subgroup_max,
    subgroup_shuffle,
    typed,
    u32,
    u32x4,
    unpack_half,
    when,
)
from anygemm.lang.tables import lookup

ROWS, LANES = 16, 32  # of a tile, and of a subgroup
SPAN = 8 * LANES  # elements, under one exponent


def span_bytes(length: int) -> int:
    """Of shared memory for so many elements, less `sum_bytes` and a norm's."""
    return 2 * length + 16 + 4 * (length // SPAN)


def sum_bytes(format: Format, length: int) -> int:
    groups = groups_of(format)
    return length // 2 * len(groups.firsts) // groups.octets if groups else 0


def row_sum(upper: Value, lower: Value, lane: Value) -> tuple[Value, Value, Value]:
    """Over the four lanes of two rows: a row of the tile, its sum, and whether this lane leads."""
    is_odd = (lane & 1).ne(0)
    own = select(is_odd, lower, upper) + subgroup_shuffle(select(is_odd, upper, lower), lane ^ 1)
    return (lane & 1) * 8 + (lane >> 2), own + subgroup_shuffle(own, lane ^ 2), (lane & 2).eq(0)


class Spans:
    """`length` elements as f16, by [K tile][octet][run], with groups' sums and spans' units."""

    def __init__(
        self, b: Builder, x: InputReader, format: Format, share: KRange, length: int
    ) -> None:
        groups = groups_of(format)
        assert groups
        self._b, self._x, self._format, self._groups, self._share = b, x, format, groups, share
        self._subgroups, self._zeros = b.program.invocations // LANES, length // 8
        self._octets = b.shared("octets", u32x4, self._zeros + 1)
        self._sums = b.shared("sums", f32, sum_bytes(format, length) // 4)
        self._units = b.shared("units", f32, length // SPAN)
        self._squares = b.shared("squares", f32, self._subgroups) if x.has_norm else None
        self._own_squares = Var(typed(0.0, f32))
        self.together = 8 // groups.octets  # K tiles in a span
        self.count = (share.stop - share.first + (self.together - 1)) // self.together

    def read(self, row: Value, span: Value) -> tuple[list[Value], list[Value]]:
        """A lane's octet, without and with a norm's weight."""
        x, format, lane, stop = self._x, self._format, self._b.lane, self._share.stop
        k_tile, octet = divmod(span * 8 + lane // 4, len(format.octets))
        k_tile += self._share.first
        place = RunPlace.of(format, minimum(k_tile, stop - 1), 4, lane % 4)
        k, whole = place.first_k(format) + lookup(format.octets, octet), len(format.run_starts) >= 4
        given = x.octet(row, k, inside=whole)
        if self.together > 1:
            given = [select(k_tile < stop, it, 0.0) for it in given]
        return given, x.weighted(given, k, inside=whole) if x.has_norm else given

    def put(self, span: Value, given: list[Value], octet: list[Value]) -> None:
        lane, groups = self._b.lane, self._groups
        if self._squares:
            self._own_squares.value = add_squares(given, self._own_squares.value)
        largest = subgroup_max(reduce(maximum, map(magnitude_bits, octet)))
        exponent = minimum(exponent_for(largest), 253)  # so that the unit is no subnormal
        self._octets[span * LANES + lane] = words = narrow_octet(octet, factor_of(exponent))
        # Of the rounded values, since a minimum cancels most of what the codes give. NVIDIA's
        # compiler would see through the two conversions, and sum them unrounded.
        rounded = (it for word in words for it in unpack_half(word ^ opaque(0)))
        total = reduce(Value.__add__, rounded)
        for bit in (1, 2, 4):
            if bit & groups.within:
                total += subgroup_shuffle(total, lane ^ 4 * bit)
        k_tile, own = divmod(span * 8 + lane // 4, groups.octets)
        numbers = [groups.firsts.index(it & ~groups.within) for it in range(groups.octets)]
        with when((own & groups.within).eq(0)):
            run = k_tile * 4 + lane % 4
            self._sums[run * len(groups.firsts) + lookup(numbers, own)] = total * UNIT
        with when(lane.eq(0)):
            self._units[span] = factor_of(254 - exponent)

    def finish(self) -> None:
        """After the last `put`, and before a barrier."""
        b = self._b
        with when(b.invocation.eq(0)):
            self._octets[self._zeros] = typed(0, u32x4)
        if self._squares:
            total = subgroup_add(self._own_squares.value)
            with when(b.lane.eq(0)):
                self._squares[b.subgroup] = total

    def of(self, k_tile: Value) -> tuple[Callable[[int], Value], list[Value], Value]:
        """For `multiply_codes`, and then what an f16 of x is worth."""
        groups, (column, run) = self._groups, divmod(self._b.lane, 4)
        is_own, count = (column // 2).eq(run), len(groups.firsts)
        start = (k_tile * groups.octets + column % 2 * groups.apart) * 4 + run
        start, step = select(is_own, start, self._zeros), select(is_own, typed(4, u32), 0)
        sums = [self._sums[(k_tile * 4 + run) * count + i] for i in range(count)]
        unit = self._units[k_tile // self.together]
        return lambda at: self._octets[start + step * at], sums, unit

    def norm_scale(self) -> Value:
        assert self._squares
        lane, count = self._b.lane, self._subgroups
        own = select(lane < count, self._squares[minimum(lane, count - 1)], 0.0)
        return self._x.norm_scale(subgroup_add(own))
