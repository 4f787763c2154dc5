"""`attend_packed`: attention over f32 register tiles, for devices without matrix cores.

An invocation holds one slice of the queries and sums of a few rows, so that each element it reads
from shared memory serves them all. Neighbours take the same slice, and read the same address.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from math import gcd
from operator import add
from typing import ClassVar

from anygemm.core.caps import Caps
from anygemm.core.ops.attention import PAGE
from anygemm.kernels.attention.blocks import BlockKernel, Join, Products, Rows, RowSoftmax
from anygemm.kernels.attention.prologue import turned
from anygemm.kernels.attention.softmax import LOG2_E
from anygemm.kernels.attention.staging import rounds
from anygemm.kernels.base import Config
from anygemm.lang import (
    Index,
    Value,
    Var,
    barrier,
    f32,
    f32x4,
    fma,
    minimum,
    typed,
    vector,
    when,
)


@dataclass(frozen=True)
class AttendPacked(Config):
    name = "attend_packed"
    subgroup_size: ClassVar[int] = 0
    grain: ClassVar[int] = 8
    row_groups: int = 16
    slices: int = 8
    height: int = 4  # the rows of an invocation
    turn: int = 8
    unroll: int = 8  # positions

    @property
    def rows(self) -> int:
        return self.row_groups * self.height

    @property
    def invocations(self) -> int:
        return self.row_groups * self.slices

    def refusal(self, caps: Caps) -> str | None:
        if not 0 < self.invocations <= caps.max_invocations:
            return "the device allows no workgroup of that size"
        if self.unroll % 4 or self.turn % self.unroll or PAGE % self.turn:
            return "quads must fill what is unrolled, that a turn, and turns a page"
        if not 0 < self.height <= min(self.slices, 8):
            return "an invocation takes up to 8 rows, and no more than there are slices"
        return None


@dataclass(frozen=True)
class PackedKernel(BlockKernel):
    name = AttendPacked.name
    least_own = 4
    config: AttendPacked

    @property
    def lengths(self) -> tuple[int, int, int]:
        """Of lines, scores and weights, in quads."""
        config, weights = self.config, self.config.turn // 4 * self.config.rows
        lines = config.turn * 2 * (self.octets("k") + self.octets("v"))
        return lines, config.slices * weights, weights

    @property
    def shared_bytes(self) -> int:
        return 16 * sum(self.lengths) + 4 * self.config.rows * (self.team + 1)

    @property
    def registers(self) -> int:
        """For queries, sums, scores and what is on its way."""
        return self.config.height * (self.slice("k") + self.slice("v") + 4) + self.staged_registers

    def products(self, rows: Rows) -> Products:
        return _Registers(self, rows)


class _Registers(Products):
    """Rows come last in shared memory, and a line has its octets' first halves first."""

    def __init__(self, kernel: PackedKernel, rows: Rows) -> None:
        b, config, (lines, scores, weights) = rows.io.b, kernel.config, kernel.lengths
        self._kernel, self._rows, self._config = kernel, rows, config
        self._lines, self._scores = b.shared("lines", f32x4, lines), b.shared("s", f32x4, scores)
        self._weights = b.shared("weights", f32x4, weights)
        self._shrinks = b.shared("shrinks", f32, config.rows)
        self._joined = b.shared("joined", f32, config.rows * kernel.team)

        self._slice, group = divmod(b.invocation, config.row_groups)
        self._own_rows = [group + at for at in range(0, config.rows, config.row_groups)]
        team, self._weighed = divmod(b.invocation, config.rows)
        idle, self.member = divmod(team, kernel.team)
        self.row = self._weighed + idle * config.rows
        self._queries = self._load_queries()
        zero = typed(0.0, f32x4)
        self._totals = [[Var(zero) for _ in self._quads("v")] for _ in self._own_rows]

    def _load_queries(self) -> list[list[Value]]:
        rows, form, config = self._rows, self._kernel.form, self._config
        given = [
            [
                turned(rows.io, "q", rows.head(row), self._column(*it), rows.position(row))
                for it in self._quads("k")
            ]
            for row in self._own_rows
        ]
        squares: Sequence[Value | None] = [None] * config.height
        if form.epsilon is not None:
            for row, quads in zip(self._own_rows, given, strict=True):
                own = reduce(add, (it.squares for it in quads))
                self._scores[self._score_at(self._slice, 0, row)] = typed(own, f32x4)
            barrier()
            squares = [self._summed(0, row)[0] for row in self._own_rows]
        return [
            [vector(it.scaled(form, own)) * (form.factor * LOG2_E) for it in quads]
            for quads, own in zip(given, squares, strict=True)
        ]

    def stage(self, name: str, line: Value, octet: Value, loaded: Sequence[Value]) -> None:
        values = self._rows.run.widened(loaded)
        for half in (0, 1):
            self._lines[self._at(name, line, octet, half)] = vector(values[4 * half :][:4])

    def score(self) -> None:
        with rounds(self._config.turn // 4, self._config.unroll // 4) as quads:
            for quad in quads:
                dots = [[typed(0.0, f32)] * 4 for _ in self._own_rows]
                for j, place in enumerate(self._quads("k")):
                    for i in range(4):
                        key = self._read("k", quad * 4 + i, *place)
                        for own, query in zip(dots, self._queries, strict=True):
                            for x, y in zip(query[j], key, strict=True):
                                own[i] = fma(x, y, own[i])
                for row, own in zip(self._own_rows, dots, strict=True):
                    self._scores[self._score_at(self._slice, quad, row)] = vector(own)

    def scores(self, quad: Value) -> Value:
        return self._summed(quad, self.row)

    def along_row(self, join: Join, value: Value) -> Value:
        rows, team = self._config.rows, self._kernel.team
        if team == 1:
            return value
        with when(self.row < rows):
            self._joined[self._rows.io.b.invocation] = value
        barrier()
        return reduce(join, (self._joined[self._weighed + i * rows] for i in range(team)))

    def give(self, column: Value, weights: Sequence[Value], shrink: Value) -> None:
        for at in range(0, len(weights), 4):
            quad = column // 4 + at // 4
            self._weights[quad * self._config.rows + self.row] = vector(weights[at : at + 4])
        with when(self.member.eq(0)):
            self._shrinks[self.row] = shrink

    def add_values(self) -> None:
        shrinks = [self._shrinks[row] for row in self._own_rows]
        with when(reduce(minimum, shrinks) < 1.0):  # seldom, once a row's highest score is found
            for totals, shrink in zip(self._totals, shrinks, strict=True):
                for total in totals:
                    total.value *= shrink
        with rounds(self._config.turn // 4, self._config.unroll // 4) as quads:
            for quad in quads:
                weights = [self._weights[row + quad * self._config.rows] for row in self._own_rows]
                for i in range(4):
                    for j, place in enumerate(self._quads("v")):
                        value = self._read("v", quad * 4 + i, *place)
                        for totals, weight in zip(self._totals, weights, strict=True):
                            totals[j].value = fma(value, weight[i], totals[j].value)

    def write(self, softmax: RowSoftmax) -> None:
        rows, (row_max, row_sum) = self._rows, softmax.statistics()
        barrier()
        with when(rows.io.b.invocation < self._config.rows):
            self._weights[self.row] = vector([row_max, row_sum] * 2)
        barrier()
        for row, totals in zip(self._own_rows, self._totals, strict=True):
            with when(rows.exists(row)):
                result = rows.result(row, *list(self._weights[row])[:2])
                for place, total in zip(self._quads("v"), totals, strict=True):
                    result.write_quad(self._column(*place), total.value)
                result.finish(self._slice.eq(0))

    def _quads(self, name: str) -> list[tuple[int, int]]:
        """Of the first slice, as octets and halves. The slices' octets alternate."""
        octets = range(0, self._kernel.octets(name), self._config.slices)
        return [(octet, half) for octet in octets for half in (0, 1)]

    def _column(self, octet: int, half: int) -> Value:
        return self._slice * 8 + (octet * 8 + half * 4)

    def _at(self, name: str, line: Index, octet: Value, half: int) -> Value:
        start = (name == "v") * self._config.turn * 2 * self._kernel.octets("k")
        return octet + ((line * 2 + half) * self._kernel.octets(name) + start)

    def _read(self, name: str, line: Index, octet: int, half: int) -> Value:
        return self._lines[self._at(name, line, self._slice + octet, half)]

    def _score_at(self, slice: Index, quad: Index, row: Value) -> Value:
        return row + (slice * (self._config.turn // 4) + quad) * self._config.rows

    def _summed(self, quad: Index, row: Value) -> Value:
        total = Var(typed(0.0, f32x4))
        with rounds(self._config.slices, gcd(self._config.slices, 8)) as slices:
            total.value += reduce(
                add, (self._scores[self._score_at(it, quad, row)] for it in slices)
            )
        return total.value
