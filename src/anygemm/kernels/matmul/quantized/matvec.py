"""`matvec`: dot products in f32, for one token or a few.

A workgroup owns `block_n` rows and spreads their runs over its invocations. Each invocation takes
`rows` rows, which share its loads of x. It needs nothing optional, and no pre-pass.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from anygemm.formats.base import Format
from anygemm.formats.quads import Scale, Scaled
from anygemm.kernels.matmul.base import PREFETCH, Kernel, Operands
from anygemm.kernels.matmul.parts.activations import InputReader
from anygemm.kernels.matmul.parts.norm import RunningNorm, fold
from anygemm.kernels.matmul.parts.output import OutputWriter
from anygemm.kernels.matmul.parts.weights import KRange, KTile, WeightReader, WeightStream
from anygemm.lang import Builder, Operand, Value, Var, barrier, f32, fma, loop, minimum, typed, when

_MOST_SHARING = 32.0  # the most weights that share an offset
_FOLDED = 8  # parts that are left after a first step
_Group = tuple[Var[Value], Scale, int]  # the sum it goes to, its scale and its codes' unit
RunAdder = Callable[[Sequence[Sequence[Var[Value]]], KTile], None]
"""Adds a K tile's runs, times x, to sums[row][token]."""


@dataclass(frozen=True)
class MatVec(Kernel):
    name = "matvec"
    use = "needs no pre-pass and wastes no tile on very few tokens"
    is_plain = True
    ranges: ClassVar = {"ahead": PREFETCH}
    gain: ClassVar[float] = 1.0  # of what its adder sums
    rows: int  # for each invocation
    k_groups: int  # K tiles in work at once
    ahead: int = 0  # octets of prefetch

    @property
    def lanes(self) -> int:
        return 4

    @property
    def parts(self) -> int:
        """The runs of a row in work at once."""
        return 4 * self.k_groups

    @property
    def row_lanes(self) -> int:
        return self.block_n // self.rows

    @property
    def invocations(self) -> int:
        return self.parts * self.row_lanes

    @property
    def registers(self) -> float:
        """Fitted to Q4_K under Intel's compiler: an octet of each token, and sums by group."""
        return 48 + (8 + 10 * self.rows) * self.block_m

    @property
    def shared_bytes(self) -> int:
        return 4 * self.invocations * self.rows * self.block_m

    @property
    def rows_sharing_x(self) -> int:
        return self.rows

    @property
    def norm_bytes(self) -> int:
        return 4 * self.parts * self.block_m

    def sums_slots(self, slots: int) -> bool:
        return type(self) is MatVec and self.block_m == 1 and self.k_groups % slots == 0

    def k_group(self, b: Builder) -> Value:
        return b.invocation // self.row_lanes // self.lanes

    def fault(self) -> str | None:
        return "rows must divide block_n" if self.block_n % self.rows else None

    def adder(self, b: Builder, operands: Operands) -> tuple[RunAdder, RunningNorm | None]:
        assert operands.x is not None
        x = InputReader(b, operands.x)
        x_rows = [x.row(b.workgroup[0] * self.block_m + token) for token in range(self.block_m)]
        parts, tokens = self.parts, self.block_m
        norm = RunningNorm(b, x, tokens, parts, own=tokens) if x.has_norm else None

        def read(k: Value, further: int) -> list[list[Value]]:
            if norm:
                return [norm.octet(row, k, further, i, inside=True) for i, row in enumerate(x_rows)]
            return [x.octet(row, k, further, inside=True) for row in x_rows]

        return partial(_add_run, operands.packing.format, read), norm

    def trace(self, b: Builder, operands: Operands) -> None:
        w, (add_run, norm) = WeightReader(b, operands.packing), self.adder(b, operands)
        y = OutputWriter(b, operands.y)
        first_token, first_row = b.workgroup[0] * self.block_m, b.workgroup[1] * self.block_n
        group, lane = divmod(b.invocation // self.row_lanes, self.lanes)

        # A lane stops at its own last run, so that x needs no bounds check.
        share, slots = KRange.of_split(b), operands.slots or 1
        own_k_tiles = (w.blocks * len(w.format.run_starts) + (self.lanes - 1) - lane) // self.lanes
        first = share.first + group // slots
        k_tiles = KRange(first, minimum(share.stop, own_k_tiles), self.k_groups // slots)
        rows = [first_row + row for row in self.own_rows(b)]
        stream = WeightStream(w, rows, self.lanes, lane, k_tiles, prefetch=self.ahead)
        accumulators = [[Var(typed(0.0, f32)) for _ in range(self.block_m)] for _ in rows]
        residual = y.fetch_residual(first_token, first_row, self.block_m, self.block_n)
        with stream.each_k_tile() as k_tile:
            k_tile.fetch_all(together=not self.ahead)
            add_run(accumulators, k_tile)

        for (total,) in accumulators if operands.slots else ():
            total.value *= b.param("share").bitcast(f32)
        squares = [norm.squares(token) for token in range(self.block_m)] if norm else []
        self.write(b, y, accumulators, residual, norm, squares)

    def own_rows(self, b: Builder) -> list[Value]:
        """Neighbours take neighbouring rows: they then read the same x, in one access."""
        return [b.invocation % self.row_lanes + i * self.row_lanes for i in range(self.rows)]

    def write(
        self,
        b: Builder,
        y: OutputWriter,
        accumulators: Sequence[Sequence[Var[Value]]],
        residual: Value | None,
        norm: RunningNorm | None,
        squares: Sequence[Value],
    ) -> None:
        """Add up the parts, in a fixed order. `squares` are this part's, for each token."""
        first_token, first_row = b.workgroup[0] * self.block_m, b.workgroup[1] * self.block_n
        outputs, parts = self.block_m * self.block_n, self.parts
        own, row_lane = divmod(b.invocation, self.row_lanes)
        shared = b.shared("partial", f32, parts * outputs)
        for row, row_accumulators in zip(self.own_rows(b), accumulators, strict=True):
            for token, total in enumerate(row_accumulators):
                shared[own * outputs + token * self.block_n + row] = total.value
        if norm:
            with when(row_lane.eq(0)):
                for token, total_squares in enumerate(squares):
                    norm.share(own, token, total_squares)
        barrier()
        if self.k_groups % 32 == 0 and self.block_m == 1:  # so many would make a long, slow chain
            fold(b, shared, parts * outputs, _FOLDED * outputs)
            parts = _FOLDED
            if norm:
                norm.fold(b, parts)
            barrier()
        with loop(b.invocation, outputs, self.invocations) as at:
            result = sum((shared[at + part * outputs] for part in range(1, parts)), shared[at])
            where = first_token + at // self.block_n, first_row + at % self.block_n
            result = result if self.gain == 1 else result * self.gain
            y.write(*where, result * norm.scale(at // self.block_n) if norm else result, residual)


def _add_run(
    format: Format,
    read: Callable[[Value, int], list[list[Value]]],
    accumulators: Sequence[Sequence[Var[Value]]],
    k_tile: KTile,
) -> None:
    """Sum code × x within each group, and apply the group's scale once, not to every weight.

    Codes count as fractions, so that a group's sum is no larger than its largest x.
    """
    octets, first_k = format.octets, k_tile.place.first_k(format)
    dots: dict[_Group, Value] = {}
    x_sums: dict[_Group, Value] = {}  # alike for all rows: drivers merge them
    for octet, further in enumerate(octets):
        xs = read(first_k, further)
        for row_accumulators, decoder in zip(accumulators, k_tile.decoders, strict=True):
            for half, quad in enumerate(decoder.quads(octet)):
                numbers = (
                    quad.centred(quad.log_fraction) if isinstance(quad, Scaled) else quad.floats()
                )
                for total, token in zip(row_accumulators, xs, strict=True):
                    four = token[4 * half : 4 * half + 4]
                    if isinstance(quad, Scaled):
                        key = total, quad.scale, quad.log_fraction
                        dots[key] = _dot(numbers, four, dots.get(key))
                        if quad.scale.offset is not None:
                            x_sums[key] = _dot([1 / _MOST_SHARING] * 4, four, x_sums.get(key))
                    else:
                        total.value = _dot(numbers, four, total.value)
    for (total, scale, log_unit), dot in dots.items():
        total.value = scale.add_steps(dot, -log_unit, total.value)
        if scale.offset is not None:
            total.value = fma(
                x_sums[total, scale, log_unit], scale.offset * _MOST_SHARING, total.value
            )


def _dot(numbers: Sequence[Operand], xs: Sequence[Value], total: Value | None) -> Value:
    for number, x in zip(numbers, xs, strict=True):
        total = x * number if total is None else fma(x, number, total)
    assert total is not None
    return total
