"""`attend_prompt`: attention on the matrix cores, for runs of many tokens.

A subgroup takes a tile of tokens for one query head, and a workgroup's subgroups share a key
head, whose keys and values pass through shared memory a turn at a time. Scores never leave the
registers: the sums of one product become the left operand of the next, so both need one element
order.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import reduce
from operator import add

from anygemm.core.caps import Caps, MatrixTile, Place
from anygemm.core.ops.attention import PAGE
from anygemm.kernels.attention.operands import Form, Ports, RunInfo
from anygemm.kernels.attention.softmax import LOWEST, UNSEEN, Result, across, adjusted
from anygemm.kernels.attention.staging import Stager, as_halves, query_factors, stage_query
from anygemm.kernels.base import Config
from anygemm.kernels.matmul.parts.fragments import Fragments, matrix_types
from anygemm.lang import (
    Builder,
    Matrix,
    Memory,
    Program,
    Value,
    Var,
    barrier,
    exp2,
    f16,
    f32,
    loop,
    maximum,
    minimum,
    muladd,
    select,
    typed,
    u32,
    u32x4,
    when,
)


@dataclass(frozen=True)
class AttendPrompt(Config):
    name = "attend_prompt"
    precision = "f16"
    tile: MatrixTile
    subgroup_size: int
    subgroups: int = 8
    turn: int = 64  # the positions that are staged at once

    def refusal(self, caps: Caps) -> str | None:
        tile, orders = self.tile, self.tile.orders
        if self.subgroup_size != caps.subgroup_size or tile not in caps.tiles:
            return "the device has no such cooperative matrix"
        if not (
            orders
            and tile.m == tile.n == tile.k
            and tile.k % 8 == 0
            and orders.a.lane_bits == orders.sum.lane_bits
            and set(orders.a.elements) == set(orders.sum.elements)
            and (0, 0) not in orders.sum.lane_bits
        ):
            return "this driver's sums do not lie in the lanes as its left operands do"
        if (
            not 0
            < self.subgroups
            <= min(caps.max_subgroups, caps.max_invocations // self.subgroup_size)
        ):
            return "the device allows no workgroup of that size"
        if self.turn % tile.k or (PAGE % self.turn and self.turn % PAGE):
            return "tiles must fill a turn, and turns and pages each other"
        return None


@dataclass(frozen=True)
class PromptKernel:
    """The grid is (key heads × splits, workgroups, runs); subgroups count [tokens][head]."""

    name = AttendPrompt.name
    form: Form
    config: AttendPrompt

    @property
    def operands(self) -> tuple[str, ...]:
        return self.form.attending_operands

    @property
    def width(self) -> int:
        return self.form.kv_heads

    @property
    def height(self) -> int:
        """The tokens of a subgroup."""
        return self.config.tile.m

    @property
    def pitch(self) -> int:
        """Of a line in shared memory, in octets."""
        return self.form.size // 8 + 1

    @property
    def shared_bytes(self) -> int:
        """Queries pass through it first."""
        config = self.config
        lines = max(2 * config.turn, config.subgroups * config.tile.m)
        return 16 * lines * self.pitch

    def tokens_of(self, workgroups: range) -> range:
        items, group = self.config.subgroups, self.form.group
        first, stop = workgroups.start * items // group, -(-workgroups.stop * items // group)
        return range(first * self.height, stop * self.height)

    @property
    def registers(self) -> int:
        """For queries, sums, scores and what is on its way."""
        config, size, lanes = self.config, self.form.size, self.config.subgroup_size
        staged = config.turn * size // (config.subgroups * lanes) * (1 if self.form.packed else 2)
        return self.height * (size * 3 // 2 + config.turn) // lanes + staged

    def workgroups(self, tokens: int) -> int:
        return -(-(-(-tokens // self.height) * self.form.group) // self.config.subgroups)

    def program(self) -> Program:
        form, config, lanes = self.form, self.config, self.config.subgroup_size
        with Builder(
            self.name,
            config.subgroups * lanes,
            subgroup_size=lanes,
            f16_subnormals=form.halves.subnormals,
        ) as b:
            io = Ports(b, form, ["y", "parts"])
            run = RunInfo(io, b.workgroup[2] + b.param("first_run"))
            # The last tokens have the most to do, so they start first.
            first_item = (b.param("last_workgroup") - b.workgroup[1]) * config.subgroups
            with when(first_item // form.group * self.height < run.count):
                self._attend(io, run, first_item)
        return b.program

    def _attend(self, io: Ports, run: RunInfo, first_item: Value) -> None:
        b, form, config = io.b, self.form, self.config
        split, kv_head = divmod(b.workgroup[0], form.kv_heads)
        block, member = divmod(first_item + b.subgroup, form.group)
        end = ((first_item + (config.subgroups - 1)) // form.group + 1) * self.height
        low = run.seen(run.position(first_item // form.group * self.height))[0]
        stop = run.seen(run.position(minimum(end, run.count) - 1))[1]
        begin, stride = (low // config.turn + split) * config.turn, b.param("splits") * config.turn

        shared = b.shared("turn", u32x4, self.shared_bytes // 16)
        octets = dict.fromkeys("kv", form.size // 8)
        stager = Stager(io, run, kv_head, config.turn, (low, stop), begin, octets)
        stager.fetch(begin, stride)
        rows = _Rows(self, io, run, kv_head * form.group + member, block * self.height)
        queries = rows.queries(shared)
        with loop(begin, stop, stride) as first:
            barrier()
            for name, line, octet, loaded in stager.held():
                at = (line + (name == "v") * config.turn) * self.pitch + octet
                shared[at] = as_halves(io, run, loaded)
            barrier()
            stager.fetch(first + stride, stride)
            weights = rows.weigh(self._scores(queries, shared), first)
            self._add_values(rows.totals, weights, shared)
        rows.write(split)

    def _scores(self, queries: Sequence[Matrix], shared: Memory) -> list[Matrix]:
        (_, b_type, sum_type), side = matrix_types(self.config.tile), self.config.tile.m
        scores = [Matrix.splat(sum_type, 0.0)] * (self.config.turn // side)
        for step, query in enumerate(queries):
            for j, total in enumerate(scores):
                at = j * side * self.pitch + step * side // 8
                keys = shared.load_matrix(b_type, at, self.pitch, column_major=True)
                scores[j] = muladd(query, keys, total)
        return scores

    def _add_values(
        self, totals: Sequence[Var[Matrix]], weights: Sequence[Matrix], shared: Memory
    ) -> None:
        b_type, side = matrix_types(self.config.tile)[1], self.config.tile.m
        for j, weight in enumerate(weights):
            for step, total in enumerate(totals):
                at = (self.config.turn + j * side) * self.pitch + step * side // 8
                values = shared.load_matrix(b_type, at, self.pitch)
                total.value = muladd(weight, values, total.value)


class _Rows:
    """A lane's share of a tile of tokens: their weighted values, under a running softmax."""

    def __init__(
        self, kernel: PromptKernel, io: Ports, run: RunInfo, head: Value, first_token: Value
    ) -> None:
        self._kernel, self._io, self._run, self._head = kernel, io, run, head
        self._first_token, self._side = first_token, kernel.config.tile.m
        fragments = Fragments.of(kernel.config.tile)
        self._orders, self._types = fragments.orders, matrix_types(kernel.config.tile)
        self._top, self._left = (typed(it, u32) for it in fragments.sum_origin(io.b.lane))
        self._row_maxes = {row: Var(typed(LOWEST, f32)) for row in fragments.own_rows}
        self._row_sums = {row: Var(typed(0.0, f32)) for row in fragments.own_rows}
        zero = Matrix.splat(self._types[2], 0.0)
        self.totals = [Var(zero) for _ in range(kernel.form.size // self._side)]
        self._after = query_factors(kernel.form)[1]

    def queries(self, shared: Memory) -> list[Matrix]:
        """Teams of lanes prepare them an octet each, so that loads are wide."""
        io, run, form, pitch = self._io, self._run, self._kernel.form, self._kernel.pitch
        lanes, octets, lane = self._kernel.config.subgroup_size, form.size // 8, io.b.lane
        size = min(max(1 << (octets - 1).bit_length(), lanes // self._side), lanes)
        (team, member), start = divmod(lane, size), io.b.subgroup * (self._side * pitch)
        lines = []
        for row in (team + at for at in range(0, self._side, lanes // size)):
            nth = self._token(row)
            head, position = [*run.indices(nth), self._head], run.position(nth)
            lines += [(row, *it) for it in stage_query(io, head, position, member, size, octets)]
        for row, octet, words in lines:  # after every load
            with when(octet < octets) if octets % size else nullcontext():
                shared[start + row * pitch + octet] = words
        barrier()
        steps = range(0, octets, self._side // 8)
        tiles = [shared.load_matrix(self._types[0], start + at, pitch) for at in steps]
        barrier()
        return tiles

    def weigh(self, tiles: Sequence[Matrix], first: Value) -> list[Matrix]:
        """The weights of the scores of the positions from `first`."""
        side, elements = self._side, self._orders.sum.elements
        scores = self._masked(
            {
                (row, j * side + column): tile[i] * self._after
                for j, tile in enumerate(tiles)
                for i, (row, column) in enumerate(elements)
            },
            first,
        )
        by_row = {row: [it for it in scores if it[0] == row] for row in self._row_maxes}
        self._rescale(
            {row: reduce(maximum, map(scores.__getitem__, by_row[row])) for row in by_row}
        )
        weights: dict[Place, Value] = {}
        for row, places in by_row.items():
            row_max, row_sum = self._row_maxes[row].value, self._row_sums[row]
            own = {place: exp2(scores[place] - row_max) for place in places}
            row_sum.value = sum(own.values(), row_sum.value)
            weights |= own
        return [
            Matrix.build(
                self._types[0],
                [weights[row, at + column].to(f16) for row, column in self._orders.a.elements],
            )
            for at in range(0, len(tiles) * side, side)
        ]

    def write(self, split: Value) -> None:
        io, run, elements = self._io, self._run, self._orders.sum.elements
        totals = [total.value for total in self.totals]
        together = 2 if all((row, column ^ 1) in elements for row, column in elements) else 1
        for row, row_sum in self._row_sums.items():
            nth = self._first_token + self._top + row
            statistics = self._row_maxes[row].value, self._along_row(add, row_sum.value)
            with when(nth < run.count):
                *batch, seat = indices = run.indices(nth)
                seat = batch[0] * run.count + seat if batch else seat
                result = Result(io, [*indices, self._head], seat, split, *statistics)
                columns = [at for own, at in elements if own == row and at % together == 0]
                for j, total in enumerate(totals):
                    for column in columns:
                        own = [total[elements.index((row, column + i))] for i in range(together)]
                        result.write(self._left + (j * self._side + column), own)
                result.finish(self._left.eq(0))

    def _token(self, row: Value | int) -> Value:
        """Rows past the run's end repeat its last."""
        return minimum(self._first_token + row, self._run.count - 1)

    def _masked(self, scores: dict[Place, Value], first: Value) -> dict[Place, Value]:
        """Only a turn at an edge of what the tile sees pays for comparisons."""
        run, form, left = self._run, self._kernel.form, first + self._left
        tokens = {row: self._token(self._top + row) for row in self._row_maxes}
        held = {}
        for (row, column), score in scores.items():
            if form.softcap or form.among("mask"):
                head = [*run.indices(tokens[row]), self._head]
                score = adjusted(self._io, score, head, minimum(left + column, run.length - 1))
            held[row, column] = Var(score)
        at_edge = first + self._kernel.config.turn > run.seen(run.position(self._token(0)))[1]
        if form.window:
            at_edge |= first < run.seen(run.position(self._token(self._side - 1)))[0]
        with when(at_edge):
            bounds = {row: run.seen(run.position(token)) for row, token in tokens.items()}
            for (row, column), kept in held.items():
                (low, stop), at = bounds[row], left + column
                seen = (at >= low) & (at < stop) if form.window else at < stop
                kept.value = select(seen, kept.value, UNSEEN)
        return {place: kept.value for place, kept in held.items()}

    def _rescale(self, highest: dict[int, Value]) -> None:
        """`highest` is of this lane's new scores in each row."""
        shrinks = {}
        for row, row_max in self._row_maxes.items():
            before = row_max.value
            row_max.value = now = self._along_row(maximum, maximum(before, highest[row]))
            shrinks[row] = exp2(before - now)
            self._row_sums[row].value *= shrinks[row]
        for total in self.totals:
            was, elements = total.value, self._orders.sum.elements
            shrunk = [was[i] * shrinks[row] for i, (row, _) in enumerate(elements)]
            total.value = Matrix.build(self._types[2], shrunk)

    def _along_row(self, join: Callable[[Value, Value], Value], value: Value) -> Value:
        bits = (bit for bit, (_, step) in enumerate(self._orders.sum.lane_bits) if step)
        return across(join, value, self._io.b.lane, *bits)
