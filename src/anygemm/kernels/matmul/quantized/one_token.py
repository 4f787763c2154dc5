"""`one_token`: the matrix cores for one token, in as few instructions as keep up with memory.

There is a workgroup for each multiprocessor. It converts x once, into shared memory, while its
first weights are on their way. Its *items*, each a K tile of 16 rows, are then shared evenly among
its subgroups, whatever the shape. Codes are multiplied as they are (`parts/codes.py`), so no weight
is rounded. It needs matrices that lie in the lanes by fours, and subnormal f16.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import and_
from typing import ClassVar

from anygemm.core.caps import Caps
from anygemm.formats.base import Format
from anygemm.kernels.matmul.base import SWITCH, MatrixKernel, Operands
from anygemm.kernels.matmul.parts.activations import InputReader, add_squares
from anygemm.kernels.matmul.parts.codes import UNIT, groups_of, multiply_codes
from anygemm.kernels.matmul.parts.fragments import Fragments, lies_by_fours
from anygemm.kernels.matmul.parts.output import OutputWriter
from anygemm.kernels.matmul.parts.post_norm import JoiningReader
from anygemm.kernels.matmul.parts.prepared import narrow_octet
from anygemm.kernels.matmul.parts.scaling import exponent_for, factor_of, magnitude_bits
from anygemm.kernels.matmul.parts.weights import KRange, RunPlace, WeightReader
from anygemm.lang import (
    Builder,
    Memory,
    Value,
    Var,
    barrier,
    f32,
    fma,
    loop,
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
    vector,
    when,
)
from anygemm.lang.tables import lookup

_ROWS, _LANES = 16, 32  # of a tile, and of a subgroup
_SPAN = 8 * _LANES  # of x: a subgroup converts it at once, under one exponent
_LOG_RECIPROCAL = 24  # exact for the items of any workgroup that fits its shared memory


@dataclass(frozen=True)
class OneToken(MatrixKernel):
    name = "one_token"
    use = "multiplies codes unscaled on the matrix cores, for one token"
    ranges: ClassVar = {
        "early": SWITCH,
        "block_m": (1,),
        "block_n": (_ROWS,),
        "block_k": range(_SPAN, 1 << 15, _SPAN),
    }
    block_k: int = 4096  # the most of K in a split
    workgroups: int = 1  # that run at once; each takes as many blocks of rows as that leaves it
    early: int = 1  # 1 fetches each item during the one before, in more registers

    @property
    def lanes(self) -> int:
        return 4

    @property
    def shared_bytes(self) -> int:
        return 2 * self.block_k + 16 + 4 * (self.block_k // _SPAN + 2 * self.subgroups * _ROWS)

    def shared_bytes_for(self, format: Format) -> int:
        return self.shared_bytes + 4 * _sum_count(format, self.block_k)

    @property
    def rows_sharing_x(self) -> int:
        return self.subgroups * _ROWS

    @property
    def norm_bytes(self) -> int:
        return 4 * self.subgroups

    @property
    def post_norm_bytes(self) -> int:
        return 4 * self.subgroups

    def prepared(self, format: Format) -> None:
        return None

    def fault(self) -> str | None:
        if not lies_by_fours(self.tile) or self.subgroup_size != _LANES:
            return "this driver's matrices do not lie in the lanes by fours"
        return None

    def refusal_for(self, format: Format, caps: Caps) -> str | None:
        if not (caps.f16_subnormals and groups_of(format)):
            return "it needs subnormal f16, and weights that are bit fields under a scale"
        return super().refusal_for(format, caps)

    def least_splits(self, k: int) -> int:
        return -(-k // self.block_k)

    def cut(self, tokens: int, rows: int, k_tiles: int, splits: int) -> tuple[int, dict[str, int]]:
        """A subgroup finishes one tile of rows at most, so more take several even rounds."""
        tiles, at_once = -(-rows // _ROWS), max(self.workgroups // (tokens * splits), 1)
        own = -(-tiles // (-(-tiles // (at_once * self.subgroups)) * at_once))
        each = -(-own * k_tiles // self.subgroups)
        reciprocal = -(-(1 << _LOG_RECIPROCAL) // each)
        return -(-tiles // own), {"row_tiles": own, "items": each, "reciprocal": reciprocal}

    def trace(self, b: Builder, operands: Operands) -> None:
        assert operands.x is not None
        fragments, lane, token = Fragments.of(self.tile), b.lane, b.workgroup[0]
        w = WeightReader(b, operands.packing)
        x = (JoiningReader if operands.x.post_norm else InputReader)(b, operands.x)
        y, share = OutputWriter(b, operands.y), KRange.of_split(b)
        k_tiles, first_tile = share.stop - share.first, b.workgroup[1] * b.param("row_tiles")
        row_tiles = minimum(b.param("row_tiles"), (w.rows + (_ROWS - 1)) // _ROWS - first_tile)
        first, count = b.subgroup * b.param("items"), row_tiles * k_tiles
        stop, side = minimum(first + b.param("items"), count), fragments.lane_in_row(lane)

        def load(tile: Value, k_tile: Value) -> list[Value]:
            place = RunPlace.of(w.format, share.first + k_tile, self.lanes, side)
            rows = fragments.rows(lane, (first_tile + tile) * _ROWS, 1)
            return [vector(w.load(field, row, place)) for row in rows for field in w.format.fields]

        staged = _StagedToken(self, b, x, w.format, share)
        at = minimum(first, count - 1)
        tile, k_tile = Var(at // k_tiles), Var(at % k_tiles)
        coming = load(tile.value, k_tile.value | staged.arrived()) if self.early else []
        held = [Var(it) for it in coming]
        staged.convert()
        own_row = (first_tile + b.subgroup) * _ROWS + lane
        finishes = (b.subgroup < row_tiles) & (lane < _ROWS)
        residual = y.fetch_own_residual(token, own_row, finishes)
        barrier()

        partial = b.shared("partial", f32, 2 * self.subgroups * _ROWS)
        totals = [Var(typed(0.0, f32)) for _ in range(2)]
        with loop(first, stop) as item:
            place = RunPlace.of(w.format, share.first + k_tile.value, self.lanes, side)
            runs = [w.decoder(place.part).run for _ in totals]
            words = iter([it.value for it in held] or load(tile.value, k_tile.value))
            for run in runs:
                run.words = {field.name: list(next(words)) for field in w.format.fields}
            octets, sums, unit = staged.of(k_tile.value)
            done, is_last, more = tile.value, (k_tile.value + 1).eq(k_tiles), item + 1 < stop
            # The last item is fetched again, from the cache, instead of branching.
            tile.value = select(is_last & more, done + 1, done)
            k_tile.value = select(more, select(is_last, 0, k_tile.value + 1), k_tile.value)
            products = multiply_codes(fragments, w.format, runs, octets, sums, lane)
            for total, product in zip(totals, products, strict=True):
                total.value = fma(product * (1 / UNIT), unit, total.value)
            if held:
                for var, it in zip(held, load(tile.value, k_tile.value), strict=True):
                    var.value = it
            with when(is_last | (item + 1).eq(stop)):
                _leave(totals, partial, done + b.subgroup, lane)
        barrier()

        with when(b.subgroup < row_tiles):
            result = _gathered(b, partial, k_tiles)
            result = result * staged.norm_scale() if x.has_norm else result
            with when(finishes):
                y.write(token, own_row, result, residual)
        if isinstance(x, JoiningReader):
            x.finish(x.row(token))


def _sum_count(format: Format, k: int) -> int:
    groups = groups_of(format)
    return k // 8 * len(groups.firsts) // groups.octets if groups else 0


def _leave(totals: Sequence[Var[Value]], partial: Memory, line: Value, lane: Value) -> None:
    """Add up the four lanes of each row. No two subgroups' tiles give the same line."""
    (upper, lower), is_odd = (it.value for it in totals), (lane & 1).ne(0)
    own = select(is_odd, lower, upper) + subgroup_shuffle(select(is_odd, upper, lower), lane ^ 1)
    own += subgroup_shuffle(own, lane ^ 2)
    with when((lane & 2).eq(0)):
        partial[line * _ROWS + (lane & 1) * 8 + (lane >> 2)] = own
    for it in totals:
        it.value = typed(0.0, f32)


def _gathered(b: Builder, partial: Memory, k_tiles: Value) -> Value:
    """The sums of the tile that has this subgroup's number. Each half takes every other line."""
    start, total = b.subgroup * k_tiles, Var(typed(0.0, f32))
    first, last = (
        b.subgroup + (item * b.param("reciprocal") >> _LOG_RECIPROCAL)
        for item in (start, start + k_tiles - 1)
    )
    with loop(first + b.lane // _ROWS, last + 1, 2) as line:
        total.value += partial[line * _ROWS + b.lane % _ROWS]
    return total.value + subgroup_shuffle(total.value, b.lane ^ _ROWS)


class _StagedToken:
    """x as f16, by [K tile][octet][run], with each group's sum and each span's unit."""

    def __init__(
        self, kernel: OneToken, b: Builder, x: InputReader, format: Format, share: KRange
    ) -> None:
        groups = groups_of(format)
        assert groups
        self._b, self._x, self._format, self._groups, self._share = b, x, format, groups, share
        self._subgroups, self._zeros = kernel.subgroups, kernel.block_k // 8
        self._octets = b.shared("octets", u32x4, self._zeros + 1)
        self._sums = b.shared("sums", f32, _sum_count(format, kernel.block_k))
        self._units = b.shared("units", f32, kernel.block_k // _SPAN)
        self._squares = b.shared("squares", f32, kernel.subgroups) if x.has_norm else None
        self._together = 8 // groups.octets  # K tiles in a span
        self._spans = (share.stop - share.first + (self._together - 1)) // self._together
        self._row = x.row(b.workgroup[0])
        if isinstance(x, JoiningReader):
            x.start(self._row)
        rounds = min(-(-kernel.block_k // (_SPAN * kernel.subgroups)), 2)
        self._early = [self._read(b.subgroup + i * kernel.subgroups) for i in range(rounds)]

    def _read(self, span: Value) -> tuple[list[Value], list[Value]]:
        """A lane's octet, without and with a norm's weight."""
        x, format, lane, stop = self._x, self._format, self._b.lane, self._share.stop
        k_tile, octet = divmod(span * 8 + lane // 4, len(format.octets))
        k_tile += self._share.first
        place = RunPlace.of(format, minimum(k_tile, stop - 1), 4, lane % 4)
        k, whole = place.first_k(format) + lookup(format.octets, octet), len(format.run_starts) >= 4
        given = x.octet(self._row, k, inside=whole)
        if self._together > 1:
            given = [select(k_tile < stop, it, 0.0) for it in given]
        return given, x.weighted(given, k, inside=whole) if x.has_norm else given

    def arrived(self) -> Value:
        """Zero, once x is here. Its loads would otherwise queue behind other subgroups' weights."""
        return reduce(and_, (octet[-1].bitcast(u32) for _, octet in self._early), opaque(0))

    def convert(self) -> None:
        b, squares = self._b, Var(typed(0.0, f32))
        for i, octet in enumerate(self._early):
            with when((span := b.subgroup + i * self._subgroups) < self._spans):
                self._put(span, *octet, squares)
        if len(self._early) * self._subgroups * _LANES < self._zeros:
            rest = b.subgroup + len(self._early) * self._subgroups
            with loop(rest, self._spans, self._subgroups) as span:
                self._put(span, *self._read(span), squares)
        with when(b.invocation.eq(0)):
            self._octets[self._zeros] = typed(0, u32x4)
        if self._squares:
            total = subgroup_add(squares.value)
            with when(b.lane.eq(0)):
                self._squares[b.subgroup] = total

    def _put(
        self, span: Value, given: list[Value], octet: list[Value], squares: Var[Value]
    ) -> None:
        lane, groups = self._b.lane, self._groups
        if self._squares:
            squares.value = add_squares(given, squares.value)
        largest = subgroup_max(reduce(maximum, map(magnitude_bits, octet)))
        exponent = minimum(exponent_for(largest), 253)  # so that the unit is no subnormal
        self._octets[span * _LANES + lane] = words = narrow_octet(octet, factor_of(exponent))
        # Of the rounded values, since a minimum cancels most of what the codes give.
        total = reduce(Value.__add__, (it for word in words for it in unpack_half(word)))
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

    def of(self, k_tile: Value) -> tuple[Callable[[int], Value], list[Value], Value]:
        """For `multiply_codes`, and then what an f16 of x is worth."""
        groups, (column, run) = self._groups, divmod(self._b.lane, 4)
        is_own, count = (column // 2).eq(run), len(groups.firsts)
        start = (k_tile * groups.octets + column % 2 * groups.apart) * 4 + run
        start, step = select(is_own, start, self._zeros), select(is_own, typed(4, u32), 0)
        sums = [self._sums[(k_tile * 4 + run) * count + i] for i in range(count)]
        return (
            lambda at: self._octets[start + step * at],
            sums,
            self._units[k_tile // self._together],
        )

    def norm_scale(self) -> Value:
        """After a barrier."""
        assert self._squares
        lane, count = self._b.lane, self._subgroups
        own = select(lane < count, self._squares[minimum(lane, count - 1)], 0.0)
        return self._x.norm_scale(subgroup_add(own))
