"""`attend_prompt`: attention on the matrix cores, for consecutive tokens of one sequence.

A subgroup takes a tile of tokens for one query head, and a workgroup's subgroups share a key head,
whose keys and values pass through shared memory a turn at a time. Scores never leave the registers:
the sums of one product become the left operand of the next, so both need one element order.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add

from anygemm.core.caps import Caps, MatrixTile, Place
from anygemm.kernels.attention.cache import Heads, place_of
from anygemm.kernels.attention.flash_decode import NO_SCORE
from anygemm.kernels.matmul.parts.fragments import Fragments, matrix_types
from anygemm.lang import (
    Builder,
    Matrix,
    Memory,
    Program,
    Value,
    Var,
    barrier,
    exp,
    f16,
    f32,
    loop,
    maximum,
    minimum,
    muladd,
    select,
    subgroup_shuffle,
    typed,
    u32x4,
    when,
)


@dataclass(frozen=True)
class FlashPrefill:
    """The grid is (workgroups, key heads, 1); subgroups count through [tile of tokens][head]."""

    name = "attend_prompt"
    heads: Heads
    tile: MatrixTile
    subgroup_size: int
    subgroups: int
    turn: int  # positions
    f16_subnormals: bool

    @property
    def stride(self) -> int:
        """Of a line in shared memory, in octets."""
        return self.heads.size // 8 + 1

    def fits(self, caps: Caps) -> bool:
        tile, orders, threads = self.tile, self.tile.orders, self.subgroups * self.subgroup_size
        return (
            orders is not None
            and tile.m == tile.n == tile.k
            and orders.a.lane_bits == orders.sum.lane_bits
            and set(orders.a.elements) == set(orders.sum.elements)
            and (0, 0) not in orders.sum.lane_bits
            and not (self.heads.size % tile.k or self.turn % tile.k or tile.k % 8)
            and self.turn * self.heads.size % (8 * threads) == 0
            and 2 * 16 * self.turn * self.stride <= caps.max_shared_bytes
            and threads <= caps.max_invocations
            and self.subgroups <= caps.max_subgroups
        )

    def workgroups(self, tokens: int) -> int:
        return -(-(-(-tokens // self.tile.m) * self.heads.group) // self.subgroups)

    def program(self) -> Program:
        heads, side, threads = self.heads, self.tile.m, self.subgroups * self.subgroup_size
        with Builder(
            self.name, threads, subgroup_size=self.subgroup_size, f16_subnormals=self.f16_subnormals
        ) as b:
            # The last tokens have the most to do, so they start first.
            first_item = (b.param("workgroups") - 1 - b.workgroup[0]) * self.subgroups
            block, member = divmod(first_item + b.subgroup, heads.group)
            head, (slot, start) = b.workgroup[1] * heads.group + member, place_of(b, 0)
            end = ((first_item + (self.subgroups - 1)) // heads.group + 1) * side
            last = minimum(start + minimum(end, b.param("m")), b.param("context")) - 1

            rows = _Rows(self, b.lane)
            stager = _Stager(self, b, slot, last)
            queries = rows.queries(b, block * side, head)
            with loop(0, last + 1, self.turn) as first:
                barrier()
                stager.store()
                barrier()
                stager.fetch(first + self.turn)
                scores = self._scores(queries, stager.shared)
                weights = rows.weigh(scores, first, start + block * side + rows.top)
                self._add_values(rows.totals, weights, stager.shared)
            rows.write(b, block * side, head)
        return b.program

    def _scores(self, queries: Sequence[Matrix], shared: Memory) -> list[Matrix]:
        (_, b_type, sum_type), side = matrix_types(self.tile), self.tile.m
        scores = [Matrix.splat(sum_type, 0.0)] * (self.turn // side)
        for step, query in enumerate(queries):
            for j, total in enumerate(scores):
                at = j * side * self.stride + step * side // 8
                keys = shared.load_matrix(b_type, at, self.stride, column_major=True)
                scores[j] = muladd(query, keys, total)
        return scores

    def _add_values(
        self, totals: Sequence[Var[Matrix]], weights: Sequence[Matrix], shared: Memory
    ) -> None:
        b_type, side = matrix_types(self.tile)[1], self.tile.m
        for j, weight in enumerate(weights):
            for step, total in enumerate(totals):
                at = (self.turn + j * side) * self.stride + step * side // 8
                values = shared.load_matrix(b_type, at, self.stride)
                total.value = muladd(weight, values, total.value)


class _Stager:
    """A turn's keys and then its values. Those past `last` repeat it, being unwritten."""

    def __init__(self, kernel: FlashPrefill, b: Builder, slot: Value, last: Value) -> None:
        heads, octets, threads = kernel.heads, kernel.heads.size // 8, b.program.invocations
        self.shared = b.shared("turn", u32x4, 2 * kernel.turn * kernel.stride)
        cache = b.buffer("cache", u32x4)
        own = [divmod(b.invocation + at, octets) for at in range(0, kernel.turn * octets, threads)]
        starts = [heads.line(b, slot, b.workgroup[1] + at, 0) for at in (0, heads.keys)]
        self._places = [
            (line + at) * kernel.stride + octet for at in (0, kernel.turn) for line, octet in own
        ]
        self._load: Callable[[Value | int], list[Value]] = lambda first: [
            cache[(lines + minimum(line + first, last)) * octets + octet]
            for lines in starts
            for line, octet in own
        ]
        self._held = [Var(words) for words in self._load(0)]

    def fetch(self, first: Value) -> None:
        for held, words in zip(self._held, self._load(first), strict=True):
            held.value = words

    def store(self) -> None:
        for held, place in zip(self._held, self._places, strict=True):
            self.shared[place] = held.value


class _Rows:
    """A lane's share of a tile of tokens: their weighted values, under a running softmax."""

    def __init__(self, kernel: FlashPrefill, lane: Value) -> None:
        fragments, self._lane, self._kernel = Fragments.of(kernel.tile), lane, kernel
        self._orders, self._types = fragments.orders, matrix_types(kernel.tile)
        self.top, self._left = fragments.sum_origin(lane)
        self._row_maxes = {row: Var(typed(NO_SCORE, f32)) for row in fragments.own_rows}
        self._row_sums = {row: Var(typed(0.0, f32)) for row in fragments.own_rows}
        zero = Matrix.splat(self._types[2], 0.0)
        self.totals = [Var(zero) for _ in range(kernel.heads.size // kernel.tile.n)]

    def queries(self, b: Builder, first_token: Value, head: Value) -> list[Matrix]:
        heads, qkv = self._kernel.heads, b.buffer("qkv", f32)
        tokens = {
            row: minimum(first_token + self.top + row, b.param("m") - 1) for row in self._row_maxes
        }
        starts = {
            row: (it * heads.count + head) * heads.size + self._left for row, it in tokens.items()
        }
        return [
            self._operand(
                lambda row, column, at=at: qkv[starts[row] + (at + column)] * heads.size**-0.5
            )
            for at in range(0, heads.size, self._kernel.tile.k)
        ]

    def weigh(self, scores: Sequence[Matrix], first: Value, position: Value) -> list[Matrix]:
        """The weights of a turn's scores. `position` is that of this lane's first row."""
        side, elements = self._kernel.tile.n, self._orders.sum.elements
        masked: list[dict[Place, Value]] = [
            {
                (row, column): select(
                    first + self._left + (j * side + column) <= position + row, tile[i], NO_SCORE
                )
                for i, (row, column) in enumerate(elements)
            }
            for j, tile in enumerate(scores)
        ]
        shrinks = {}
        for row, row_max in self._row_maxes.items():
            own = [(tile, place) for tile in masked for place in tile if place[0] == row]
            before = row_max.value
            highest = reduce(maximum, (tile[place] for tile, place in own), before)
            row_max.value = now = self._along_row(maximum, highest)
            shrinks[row] = exp(before - now)
            for tile, place in own:
                tile[place] = exp(tile[place] - now)
            row_sum = self._row_sums[row]
            row_sum.value = sum((tile[place] for tile, place in own), row_sum.value * shrinks[row])
        for total in self.totals:
            was = total.value
            shrunk = [was[i] * shrinks[row] for i, (row, _) in enumerate(elements)]
            total.value = Matrix.build(self._types[2], shrunk)
        return [self._operand(lambda *place, tile=tile: tile[place]) for tile in masked]

    def write(self, b: Builder, first_token: Value, head: Value) -> None:
        heads, out = self._kernel.heads, b.buffer("out", f32, writable=True)
        totals = [total.value for total in self.totals]
        for row, row_sum in self._row_sums.items():
            token, scale = (
                first_token + self.top + row,
                typed(1.0, f32) / self._along_row(add, row_sum.value),
            )
            start = (token * heads.queries + head) * heads.size + self._left
            with when(token < b.param("m")):
                for j, total in enumerate(totals):
                    for i, place in enumerate(self._orders.sum.elements):
                        if place[0] == row:
                            out[start + (j * self._kernel.tile.n + place[1])] = total[i] * scale

    def _operand(self, element: Callable[..., Value]) -> Matrix:
        return Matrix.build(
            self._types[0], [element(*it).to(f16) for it in self._orders.a.elements]
        )

    def _along_row(self, join: Callable[[Value, Value], Value], value: Value) -> Value:
        for bit, (_, step) in enumerate(self._orders.sum.lane_bits):
            if step:
                value = join(value, subgroup_shuffle(value, self._lane ^ 1 << bit))
        return value
