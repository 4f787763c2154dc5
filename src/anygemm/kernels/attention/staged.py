"""`attend_staged`: attention on the matrix cores, for any tile, element order and head size.

A subgroup takes a tile of rows and one slice. Matrices are only ever loaded and stored whole.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add

from anygemm.core.caps import Caps, MatrixTile
from anygemm.core.ops.attention import PAGE
from anygemm.kernels.attention.blocks import BlockKernel, Join, Products, Rows, RowSoftmax
from anygemm.kernels.attention.operands import packed
from anygemm.kernels.attention.softmax import across
from anygemm.kernels.attention.staging import as_halves, query_factors, stage_query
from anygemm.kernels.base import Config
from anygemm.kernels.matmul.parts.fragments import matrix_types
from anygemm.lang import (
    Matrix,
    Value,
    Var,
    barrier,
    f32,
    f32x4,
    loop,
    minimum,
    muladd,
    u32x4,
    when,
)


@dataclass(frozen=True)
class AttendStaged(Config):
    name = "attend_staged"
    precision = "f16"
    tile: MatrixTile
    subgroup_size: int
    row_groups: int = 4
    slices: int = 1
    turn: int = 32

    @property
    def rows(self) -> int:
        return self.row_groups * self.tile.m

    @property
    def invocations(self) -> int:
        return self.row_groups * self.slices * self.subgroup_size

    @property
    def grain(self) -> int:
        return max(self.tile.n, self.tile.k)

    def refusal(self, caps: Caps) -> str | None:
        tile, subgroups = self.tile, self.row_groups * self.slices
        if self.subgroup_size != caps.subgroup_size or tile not in caps.tiles:
            return "the device has no such cooperative matrix"
        if tile.n % 8 or tile.k % 8 or tile.m % 4 or tile.m > min(self.subgroup_size, self.turn):
            return "the tile is too narrow, or too tall"
        if not 0 < subgroups <= caps.max_subgroups or self.invocations > caps.max_invocations:
            return "the device allows no workgroup of that size"
        if self.turn % self.grain or PAGE % self.turn:
            return "tiles must fill a turn, and turns a page"
        return None


@dataclass(frozen=True)
class StagedKernel(BlockKernel):
    name = AttendStaged.name
    least_own = 8
    config: AttendStaged

    @property
    def team(self) -> int:
        return min(super().team, self.config.subgroup_size)

    @property
    def lengths(self) -> tuple[int, int, int]:
        """Of lines, scores and weights, in 16 bytes. One more in each row spreads the banks."""
        config = self.config
        return (
            config.turn * (self.octets("k") + self.octets("v") + 2),
            config.slices * config.rows * (config.turn // 4 + 1),
            config.rows * (config.turn // 8 + 1),
        )

    @property
    def shared_bytes(self) -> int:
        return 16 * sum(self.lengths) + 4 * self.config.rows

    @property
    def registers(self) -> int:
        """For queries, sums, scores and what is on its way."""
        config, columns = self.config, self.slice("k") // 2 + self.slice("v") + self.config.turn
        return config.tile.m * columns // config.subgroup_size + self.staged_registers

    def products(self, rows: Rows) -> Products:
        return _Matrices(self, rows)


class _Matrices(Products):
    def __init__(self, kernel: StagedKernel, rows: Rows) -> None:
        b, config, (lines, scores, weights) = rows.io.b, kernel.config, kernel.lengths
        self._kernel, self._rows, self._config, self._tile = kernel, rows, config, config.tile
        self._a, self._b, self._sum = matrix_types(config.tile)
        self._lines, self._scores = b.shared("lines", u32x4, lines), b.shared("s", f32x4, scores)
        self._weights = b.shared("weights", u32x4, weights)
        self._shrinks = b.shared("shrinks", f32, config.rows)
        self._pitches = {name: kernel.octets(name) + 1 for name in "kv"}
        self._score_pitch, self._weight_pitch = config.turn // 4 + 1, config.turn // 8 + 1

        self._seat = b.subgroup * config.subgroup_size + b.lane
        self.row, self.member = divmod(self._seat, kernel.team)
        self._slice, group = divmod(b.subgroup, config.row_groups)
        self._top = group * config.tile.m
        self._queries = self._load_queries()
        zero = Matrix.splat(self._sum, 0.0)
        self._totals = [Var(zero) for _ in range(kernel.slice("v") // config.tile.n)]

    def _load_queries(self) -> list[Matrix]:
        """Through the lines, as many rows at a time as those hold."""
        rows, config, tile, pitch = self._rows, self._config, self._tile, self._pitches["k"]
        room = min(self._kernel.lengths[0] // pitch // tile.m * tile.m, config.rows)
        size = min(1 << (pitch - 2).bit_length(), config.subgroup_size)
        (team, member), teams = divmod(self._seat, size), config.invocations // size
        columns = range(0, self._kernel.slice("k"), tile.k)
        tiles = [Var(Matrix.splat(self._a, 0.0)) for _ in columns]
        with loop(0, config.rows, room) as first:
            with loop(0, room, teams) as at:
                line = at + team
                row = minimum(first + line, config.rows - 1)
                own = rows.head(row), rows.position(row), member, size, pitch - 1
                for octet, words in stage_query(rows.io, *own):
                    with when((line < room) & (octet < pitch - 1)):
                        self._lines[line * pitch + octet] = words
            barrier()
            with when(self._top - first < room):
                for var, column in zip(tiles, columns, strict=True):
                    start = self._at("k", self._top - first, column)
                    var.value = self._lines.load_matrix(self._a, start, pitch)
            barrier()
        return [it.value for it in tiles]

    def stage(self, name: str, line: Value, octet: Value, loaded: Sequence[Value]) -> None:
        at = line * self._pitches[name] + octet + self._start(name)
        self._lines[at] = as_halves(self._rows.io, self._rows.run, loaded)

    def score(self) -> None:
        tile, pitch = self._tile, self._pitches["k"]
        totals = [Matrix.splat(self._sum, 0.0)] * (self._config.turn // tile.n)
        for step, query in enumerate(self._queries):
            for j, total in enumerate(totals):
                at = self._at("k", j * tile.n, step * tile.k)
                keys = self._lines.load_matrix(self._b, at, pitch, column_major=True)
                totals[j] = muladd(query, keys, total)
        self._store(totals)

    def scores(self, quad: Value) -> Value:
        whole = reduce(add, (self._stored(it, quad) for it in range(self._config.slices)))
        return whole * query_factors(self._kernel.form)[1]

    def along_row(self, join: Join, value: Value) -> Value:
        return across(join, value, self._rows.io.b.lane, *range(self._kernel.team.bit_length() - 1))

    def give(self, column: Value, weights: Sequence[Value], shrink: Value) -> None:
        start = self.row * self._weight_pitch + column // 8
        for at in range(0, len(weights), 8):
            self._weights[start + at // 8] = packed(self._kernel.form, weights[at : at + 8])
        with when(self.member.eq(0)):
            self._shrinks[self.row] = shrink

    def add_values(self) -> None:
        """With a stride of 0, every column of a matrix is the rows' factors."""
        tile, pitch = self._tile, self._weight_pitch
        shrinks = self._shrinks.load_matrix(self._sum, self._top, 0, column_major=True)
        for total in self._totals:
            total.value *= shrinks
        for line in range(0, self._config.turn, tile.k):
            weights = self._weights.load_matrix(self._a, self._top * pitch + line // 8, pitch)
            for step, total in enumerate(self._totals):
                at = self._at("v", line, step * tile.n)
                values = self._lines.load_matrix(self._b, at, self._pitches["v"])
                total.value = muladd(weights, values, total.value)

    def write(self, softmax: RowSoftmax) -> None:
        """The sums go the way of the scores, a turn's width at a time."""
        rows, config, width = self._rows, self._config, self._kernel.slice("v")
        row = minimum(self.row, config.rows - 1)
        result, count = rows.result(row, *softmax.statistics()), config.turn // self._tile.n
        is_writing = (self.row < config.rows) & rows.exists(row)
        for at in range(0, len(self._totals), count):
            barrier()
            self._store([it.value for it in self._totals[at : at + count]])
            barrier()
            left, team = at * self._tile.n, self._kernel.team
            quads = min(config.turn, width - left) // 4
            with when(is_writing), loop(self.member, config.slices * quads, team) as number:
                own, quad = divmod(number, quads)
                result.write_quad(own * width + quad * 4 + left, self._stored(own, quad))
        result.finish(is_writing & self.member.eq(0))

    def _start(self, name: str) -> int:
        return (name == "v") * self._config.turn * self._pitches["k"]

    def _at(self, name: str, line: Value | int, column: int) -> Value:
        """In this subgroup's slice."""
        own = self._slice * (self._kernel.slice(name) // 8)
        return own + (line * self._pitches[name] + (self._start(name) + column // 8))

    def _store(self, tiles: Sequence[Matrix]) -> None:
        start = (self._slice * self._config.rows + self._top) * self._score_pitch
        for j, tile in enumerate(tiles):
            self._scores.store_matrix(tile, start + j * self._tile.n // 4, self._score_pitch)

    def _stored(self, slice: Value | int, quad: Value) -> Value:
        return self._scores[(self.row + slice * self._config.rows) * self._score_pitch + quad]
