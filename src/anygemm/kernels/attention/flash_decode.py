"""`attend`: attention for one token at a time, split over its context. It needs nothing optional.

A workgroup takes some query heads of one key head. In each turn, every invocation scores one
position; then they regroup, each weighing one octet of the values at some of those positions.
Softmax runs along, so no more than a turn's scores ever exist.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from anygemm.kernels.attention.cache import Heads, place_of
from anygemm.lang import (
    Builder,
    Memory,
    Program,
    Value,
    Var,
    barrier,
    exp,
    f32,
    f32x4,
    fma,
    loop,
    maximum,
    minimum,
    select,
    typed,
    u32x4,
    vector,
    when,
)
from anygemm.lang.halves import widen

TURN = 128  # positions, and invocations
NO_SCORE = -1e30  # finite, so that the difference of two is no NaN


class _Softmax:
    """An octet of one head's weighted values, and their weights' sum, under a running maximum."""

    def __init__(self) -> None:
        self.row_max, self.row_sum = Var(typed(NO_SCORE, f32)), Var(typed(0.0, f32))
        self.totals = [Var(typed(0.0, f32)) for _ in range(8)]

    def add(self, scores: Sequence[Value], values: Sequence[Sequence[Value]]) -> None:
        """Weights gathered under `NO_SCORE` vanish as soon as there is a real one."""
        before = self.row_max.value
        self.row_max.value = row_max = reduce(maximum, scores, before)
        shrink, weights = exp(before - row_max), [exp(score - row_max) for score in scores]
        self.row_sum.value = sum(weights, self.row_sum.value * shrink)
        for total, column in zip(self.totals, zip(*values, strict=True), strict=True):
            result = total.value * shrink
            for weight, value in zip(weights, column, strict=True):
                result = fma(weight, value, result)
            total.value = result


@dataclass(frozen=True)
class FlashDecode:
    """The grid is (tokens, key heads × their blocks of query heads, splits).

    If it is `split`, `out` takes [token][head][split] of sums, peak and mass, for `JoinAttention`.
    """

    name = "attend"
    heads: Heads
    block: int  # query heads
    split: bool
    f16_subnormals: bool

    @property
    def blocks(self) -> int:
        return -(-self.heads.group // self.block)

    def program(self) -> Program:
        heads, octets = self.heads, self.heads.size // 8
        with Builder(self.name, TURN, f16_subnormals=self.f16_subnormals) as b:
            token, (key_head, block) = b.workgroup[0], divmod(b.workgroup[1], self.blocks)
            (slot, position), cache = place_of(b, token), b.buffer("cache", u32x4)
            last = minimum(position, b.param("context") - 1)
            members = [block * self.block + i for i in range(self.block)]
            own_heads = [key_head * heads.group + minimum(it, heads.group - 1) for it in members]
            queries = self._share_queries(b, token, own_heads)
            scores = b.shared("scores", f32, self.block * TURN)
            keys, values = (heads.line(b, slot, key_head + at, 0) for at in (0, heads.keys))

            def cached(lines: Value, at: Value, octet: Value | int) -> Value:
                return cache[(lines + minimum(at, last)) * octets + octet]

            teams, (team, octet) = TURN // octets, divmod(b.invocation, octets)
            offsets = [team + at for at in range(0, TURN, teams)]
            sums = [_Softmax() for _ in members]
            with loop(b.workgroup[2] * TURN, last + 1, b.param("splits") * TURN) as first:
                key = [cached(keys, first + b.invocation, i) for i in range(octets)]
                held = [cached(values, first + offset, octet) for offset in offsets]
                barrier()
                for i, score in enumerate(self._scores(queries, key)):
                    seen = first + b.invocation <= last
                    scores[b.invocation + i * TURN] = select(seen, score, NO_SCORE)
                barrier()
                wide = [self._widened(words) for words in held]
                for i, softmax in enumerate(sums):
                    own = [scores[minimum(at, TURN - 1) + i * TURN] for at in offsets]
                    own[-1] = select(offsets[-1] < TURN, own[-1], NO_SCORE)
                    softmax.add(own, wide)
            self._write(b, sums, token * heads.queries + key_head * heads.group, members)
        return b.program

    def _widened(self, words: Value) -> list[Value]:
        return [x for word in words for x in widen(word, self.f16_subnormals)]

    def _share_queries(self, b: Builder, token: Value, own_heads: Sequence[Value]) -> Memory:
        quads, qkv = self.heads.size // 4, b.buffer("qkv", f32x4)
        shared = b.shared("queries", f32x4, self.block * quads)
        with when(b.invocation < quads):
            for i, head in enumerate(own_heads):
                four = qkv[(token * self.heads.count + head) * quads + b.invocation]
                shared[b.invocation + i * quads] = four * self.heads.size**-0.5
        return shared

    def _scores(self, queries: Memory, key: Sequence[Value]) -> list[Value]:
        wide = [x for words in key for x in self._widened(words)]
        fours = [vector(wide[at : at + 4]) for at in range(0, len(wide), 4)]
        totals = [typed(0.0, f32x4)] * self.block
        for quad, four in enumerate(fours):
            totals = [fma(queries[i * len(fours) + quad], four, it) for i, it in enumerate(totals)]
        return [(total[0] + total[1]) + (total[2] + total[3]) for total in totals]

    def _write(
        self, b: Builder, sums: Sequence[_Softmax], first_head: Value, members: Sequence[Value]
    ) -> None:
        """The teams' sums meet in shared memory, a head at a time."""
        size, octets = self.heads.size, self.heads.size // 8
        out, shared = b.buffer("out", f32, writable=True), b.shared("sums", f32, 10 * TURN)
        for softmax, member in zip(sums, members, strict=True):
            barrier()
            for i, number in enumerate((*softmax.totals, softmax.row_max, softmax.row_sum)):
                shared[b.invocation + i * TURN] = number.value
            barrier()
            with when(member < self.heads.group), loop(b.invocation, size, TURN) as column:
                holders = [column // 8 + at for at in range(0, TURN // octets * octets, octets)]
                lines = column % 8 * TURN, 8 * TURN, 9 * TURN
                total, row_max, row_sum = joined(
                    [[shared[it + at] for at in lines] for it in holders]
                )
                if not self.split:
                    out[(first_head + member) * size + column] = total / row_sum
                    continue
                start = ((first_head + member) * b.param("splits") + b.workgroup[2]) * (size + 2)
                out[start + column] = total
                with when(column.eq(0)):
                    out[start + size], out[start + size + 1] = row_max, row_sum


def joined(parts: Sequence[Sequence[Value]]) -> tuple[Value, Value, Value]:
    """One sum, peak and mass from several."""
    totals, row_maxes, row_sums = zip(*parts, strict=True)
    row_max = reduce(maximum, row_maxes)
    total = row_sum = typed(0.0, f32)
    for own_total, own_row_max, own_row_sum in zip(totals, row_maxes, row_sums, strict=True):
        weight = exp(own_row_max - row_max)
        total, row_sum = fma(own_total, weight, total), fma(own_row_sum, weight, row_sum)
    return total, row_max, row_sum


@dataclass(frozen=True)
class JoinAttention:
    """Joins the splits of `FlashDecode`. The grid is (tokens, query heads, 1)."""

    name = "join_attention"
    heads: Heads
    splits: int

    def program(self) -> Program:
        size = self.heads.size
        with Builder(self.name, min(size, TURN)) as b:
            parts, out = b.buffer("parts", f32), b.buffer("out", f32, writable=True)
            head = b.workgroup[0] * self.heads.queries + b.workgroup[1]
            starts = [(head * self.splits + i) * (size + 2) for i in range(self.splits)]
            with loop(b.invocation, size, TURN) as column:
                places = column, size, size + 1
                total, _, row_sum = joined([[parts[it + at] for at in places] for it in starts])
                out[head * size + column] = total / row_sum
        return b.program
