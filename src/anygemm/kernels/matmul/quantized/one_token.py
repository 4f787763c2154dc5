"""`one_token`: the matrix cores for one token, in as few instructions as keep up with memory.

There is a workgroup for each multiprocessor. It converts x once, into shared memory, while its
first weights are on their way. Its *items*, each a K tile of 16 rows, are then shared evenly among
its subgroups, whatever the shape. Codes are multiplied as they are (`parts/codes.py`), so no weight
is rounded. It needs matrices that lie in the lanes by fours, and subnormal f16.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import and_
from typing import ClassVar

from anygemm.core.caps import Caps
from anygemm.formats.base import Format
from anygemm.kernels.matmul.base import SWITCH, MatrixKernel, Operands
from anygemm.kernels.matmul.parts.activations import InputReader
from anygemm.kernels.matmul.parts.codes import UNIT, groups_of, multiply_codes
from anygemm.kernels.matmul.parts.fragments import Fragments, lies_by_fours
from anygemm.kernels.matmul.parts.output import OutputWriter
from anygemm.kernels.matmul.parts.post_norm import JoiningReader
from anygemm.kernels.matmul.parts.spans import (
    LANES,
    ROWS,
    SPAN,
    Spans,
    row_sum,
    span_bytes,
    sum_bytes,
)
from anygemm.kernels.matmul.parts.weights import KRange, Row, RunPlace, WeightReader
from anygemm.lang import (
    Builder,
    Memory,
    Value,
    Var,
    barrier,
    f32,
    fma,
    loop,
    minimum,
    opaque,
    select,
    subgroup_shuffle,
    typed,
    u32,
    when,
)

_LOG_RECIPROCAL = 24  # exact for the items of any workgroup that fits its shared memory


@dataclass(frozen=True)
class OneToken(MatrixKernel):
    name = "one_token"
    use = "multiplies codes unscaled on the matrix cores, for one token"
    ranges: ClassVar = {
        "early": SWITCH,
        "block_m": (1,),
        "block_n": (ROWS,),
        "block_k": range(SPAN, 1 << 15, SPAN),
    }
    block_k: int = 4096  # the most of K in a split
    workgroups: int = 1  # that run at once; each takes as many blocks of rows as that leaves it
    early: int = 1  # 1 fetches each item during the one before, in more registers

    @property
    def lanes(self) -> int:
        return 4

    @property
    def shared_bytes(self) -> int:
        return span_bytes(self.block_k) + 8 * self.subgroups * ROWS

    def shared_bytes_for(self, format: Format) -> int:
        return self.shared_bytes + sum_bytes(format, self.block_k)

    @property
    def rows_sharing_x(self) -> int:
        return self.subgroups * ROWS

    @property
    def norm_bytes(self) -> int:
        return 4 * self.subgroups

    @property
    def post_norm_bytes(self) -> int:
        return 4 * self.subgroups

    def prepared(self, format: Format) -> None:
        return None

    def fault(self) -> str | None:
        if not lies_by_fours(self.tile) or self.subgroup_size != LANES:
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
        tiles, at_once = -(-rows // ROWS), max(self.workgroups // (tokens * splits), 1)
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
        row_tiles = minimum(b.param("row_tiles"), (w.rows + (ROWS - 1)) // ROWS - first_tile)
        first, count = b.subgroup * b.param("items"), row_tiles * k_tiles
        stop, side = minimum(first + b.param("items"), count), fragments.lane_in_row(lane)

        def runs_of(tile: Value, k_tile: Value) -> tuple[list[Row], RunPlace]:
            place = RunPlace.of(w.format, share.first + k_tile, self.lanes, side)
            return fragments.rows(lane, (first_tile + tile) * ROWS, 1), place

        def load(tile: Value, k_tile: Value) -> list[Value]:
            return w.fetch_runs(*runs_of(tile, k_tile))

        staged = _StagedToken(self, b, x, w.format, share)
        at = minimum(first, count - 1)
        tile, k_tile = Var(at // k_tiles), Var(at % k_tiles)
        coming = load(tile.value, k_tile.value | staged.arrived()) if self.early else []
        held = [Var(it) for it in coming]
        staged.convert()
        own_row = (first_tile + b.subgroup) * ROWS + lane
        finishes = (b.subgroup < row_tiles) & (lane < ROWS)
        residual = y.fetch_own_residual(token, own_row, finishes)
        barrier()

        partial = b.shared("partial", f32, 2 * self.subgroups * ROWS)
        totals = [Var(typed(0.0, f32)) for _ in range(2)]
        with loop(first, stop) as item:
            words = [it.value for it in held] or load(tile.value, k_tile.value)
            decoders = w.decoders_of(words, *runs_of(tile.value, k_tile.value), [None, None])
            runs = [decoder.run for decoder in decoders]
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


def _leave(totals: Sequence[Var[Value]], partial: Memory, line: Value, lane: Value) -> None:
    """Add up the four lanes of each row. No two subgroups' tiles give the same line."""
    row, total, leads = row_sum(totals[0].value, totals[1].value, lane)
    with when(leads):
        partial[line * ROWS + row] = total
    for it in totals:
        it.value = typed(0.0, f32)


def _gathered(b: Builder, partial: Memory, k_tiles: Value) -> Value:
    """The sums of the tile that has this subgroup's number. Each half takes every other line."""
    start, total = b.subgroup * k_tiles, Var(typed(0.0, f32))
    first, last = (
        b.subgroup + (item * b.param("reciprocal") >> _LOG_RECIPROCAL)
        for item in (start, start + k_tiles - 1)
    )
    with loop(first + b.lane // ROWS, last + 1, 2) as line:
        total.value += partial[line * ROWS + b.lane % ROWS]
    return total.value + subgroup_shuffle(total.value, b.lane ^ ROWS)


class _StagedToken(Spans):
    """Its first spans are read at once, and converted later."""

    def __init__(
        self, kernel: OneToken, b: Builder, x: InputReader, format: Format, share: KRange
    ) -> None:
        super().__init__(b, x, format, share, kernel.block_k)
        self._row, self._most = x.row(b.workgroup[0]), kernel.block_k // SPAN
        if isinstance(x, JoiningReader):
            x.start(self._row)
        starts = range(0, self._most, kernel.subgroups)[:2]
        self._early = [self.read(self._row, b.subgroup + start) for start in starts]

    def arrived(self) -> Value:
        """Zero, once x is here. Its loads would otherwise queue behind other subgroups' weights."""
        return reduce(and_, (octet[-1].bitcast(u32) for _, octet in self._early), opaque(0))

    def convert(self) -> None:
        own, step = self._b.subgroup, self._subgroups
        for i, octet in enumerate(self._early):
            with when((span := own + i * step) < self.count):
                self.put(span, *octet)
        if (done := len(self._early) * step) < self._most:
            with loop(own + done, self.count, step) as span:
                self.put(span, *self.read(self._row, span))
        self.finish()
