"""`sample`: a workgroup makes one draw from what `scores` wrote. It needs nothing optional.

Nothing is sorted. Each question is a *survey* of the tokens above an edge, which skips the blocks
below it: few are left once top-k has a first bound.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

from anygemm.core.ops.sample import LARGEST, RESULT
from anygemm.kernels.elementwise.functions import INFINITY, larger, log
from anygemm.kernels.sampling.scores import BLOCK, LANES, SLICE, Operands, mixed
from anygemm.lang import (
    Builder,
    Memory,
    Program,
    Value,
    Var,
    barrier,
    exp,
    f32,
    loop,
    maximum,
    select,
    typed,
    u32,
    u32x4,
    vector,
    when,
)

_ROUNDS = 128  # of a search that takes 2 ln(vocabulary) on average, and usually far fewer
_FAN_IN = 8
_FEW = 5
_NONE = 0xFFFFFFFF


class _Edge(NamedTuple):
    """Above it are greater scores, and equal ones of lower ids."""

    score: Value
    id: Value

    def is_under(self, score: Value, id: Value) -> Value:
        return (score > self.score) | (score.eq(self.score) & (id < self.id))


class _Tally(NamedTuple):
    """Of some tokens: their number, their weight, and the one whose `rating` is highest."""

    tokens: Value
    mass: Value
    rating: Value
    id: Value

    @staticmethod
    def of(words: Value) -> "_Tally":
        return _Tally(words[0], words[1].bitcast(f32), words[2].bitcast(f32), words[3])

    @staticmethod
    def empty() -> "_Tally":
        return _Tally(typed(0, u32), typed(0.0, f32), typed(-LARGEST, f32), typed(_NONE, u32))

    def words(self) -> Value:
        return vector([it.bitcast(u32) for it in self])

    def plus(self, other: "_Tally") -> "_Tally":
        wins = _Edge(self.rating, self.id).is_under(other.rating, other.id)
        rating, id = larger(self.rating, other.rating), select(wins, other.id, self.id)
        return _Tally(self.tokens + other.tokens, self.mass + other.mass, rating, id)


@dataclass(frozen=True)
class SampleKernel:
    """The grid is (1, draws, 1)."""

    name = "sample"
    invocations: int  # a power of two, from 128

    def program(self) -> Program:
        with Builder(self.name, self.invocations) as b:
            row, y = _Row(b, self.invocations), b.buffer("y", f32, writable=True)
            first = row.draw.number * RESULT

            def write(place: Value | int, id: Value, value: Value) -> None:
                with when(b.invocation.eq(0)):
                    y[first + place * 2], y[first + place * 2 + 1] = id, value

            with loop(typed(0, u32), RESULT // 2) as place:
                write(place, typed(0.0, f32), typed(0.0, f32))
            write(0, typed(-1.0, f32), row.top)
            with when((row.top.bitcast(u32) & INFINITY).ne(INFINITY) & (row.top > -LARGEST)):
                drawn = row.top_p(row.top_k())
                write(0, drawn.to(f32), typed(0.0, f32))
                with when(row.draw["logprobs"].ne(0)):
                    row.logprobs(drawn, write)
        return b.program


class _Row:
    """Every method is for the whole workgroup, and gives each invocation the same result."""

    def __init__(self, b: Builder, invocations: int) -> None:
        self._b, self._invocations = b, invocations
        self.draw = draw = Operands(b, writes_scratch=False)
        self._levels: list[tuple[int, Memory]] = []
        for size in (invocations, invocations // _FAN_IN, invocations // _FAN_IN**2):
            self._levels.append((size, b.shared(f"tallies{size}", u32x4, size)))
        own = Var(typed(-LARGEST, f32))
        with self._blocks() as block:
            own.value = larger(own.value, draw.scratch[draw.maxima_at + block])
        self._own = own.value  # the best of this invocation's blocks
        self.top = self._joined(_Tally.empty()._replace(rating=self._own)).rating
        self._least = maximum(self.top - draw["reach"], -LARGEST)  # by min-p
        self._coldness = draw["coldness"]

    def top_k(self) -> _Edge:
        """The edge with k tokens above it, by quickselect."""
        k, lowest = self.draw["top_k"], typed(-LARGEST, f32)
        bound = Var(select(self.draw["top_p"] < 1.0, lowest, self._least))
        with when(k <= self._invocations):
            bound.value = maximum(bound.value, self._kth_of_invocations(k))
        low, low_id = Var(bound.value), Var(typed(_NONE, u32))  # with k or more above, if so many
        high, high_id = Var(self.top), Var(typed(0, u32))  # with fewer
        above = Var(self.draw.vocabulary)

        def as_pivot(score: Value, id: Value) -> Value:
            """The least likely token, if the bound is almost right, and else one at random."""
            is_near = (attempt < _FEW) & (attempt.eq(0) | (above.value - k < _FEW))
            rating = select(is_near, -score, (mixed(id) >> 8).to(f32))
            return select(_Edge(high.value, high_id.value).is_under(score, id), lowest, rating)

        with loop(0, _ROUNDS) as attempt, when(above.value > k):
            between = self._survey(_Edge(low.value, low_id.value), as_pivot)
            above.value = between.tokens
            with when(between.tokens > k):
                pivot = _Edge(self._score(between.id), between.id + 1)
                count = self._survey(pivot, lambda score, id: score).tokens
                # With too many above it, the pivot itself is out too.
                with when(count >= k):
                    low.value, low_id.value = pivot.score, select(count > k, between.id, pivot.id)
                    above.value = select(count > k, count - 1, count)
                with when(count < k):
                    high.value, high_id.value = pivot
        return _Edge(low.value, low_id.value)

    def top_p(self, edge: _Edge) -> Value:
        """A token is in the nucleus if the likelier ones weigh less than top_p.

        If a draw is not, only those likelier ones can be, so the next draw is among them.
        """

        def noisy(score: Value, id: Value) -> Value:
            return select(score < self._least, -LARGEST, self.draw.scratch[self.draw.noisy_at + id])

        whole, share = self._survey(edge, noisy), self.draw["top_p"]
        drawn, is_open = Var(whole.id), Var(share < 1.0)
        with loop(0, _ROUNDS), when(is_open.value):
            likelier = self._survey(_Edge(self._score(drawn.value), typed(0, u32)), noisy)
            is_open.value = likelier.tokens.ne(0) & (likelier.mass >= whole.mass * share)
            drawn.value = select(is_open.value, likelier.id, drawn.value)
        return drawn.value

    def logprobs(self, drawn: Value, write: Callable[[Value | int, Value, Value], None]) -> None:
        """The likeliest logits, one a round. The second round also sums their weights."""
        draw, asked = self.draw, self.draw["logprobs"]
        last, last_id = Var(typed(LARGEST, f32)), Var(typed(0, u32))
        top, log_sum = Var(self.top), Var(self.top)
        with loop(0, maximum(asked, 2)) as place:
            own, listed = Var(_Tally.empty().words()), _Edge(last.value, last_id.value)
            with loop(self._b.invocation, draw.vocabulary, self._invocations) as id:
                logit = draw.logit(id)
                rating = select(listed.is_under(logit, id), -LARGEST, logit)
                token = _Tally(typed(1, u32), exp(logit - top.value), rating, id)
                own.value = _Tally.of(own.value).plus(token).words()
            found = self._joined(_Tally.of(own.value))
            top.value = select(place.eq(0), found.rating, top.value)
            log_sum.value = top.value + log(found.mass)
            with when(place.ne(0) & (place < asked)):
                write(place, (listed.id - 1).to(f32), listed.score - log_sum.value)
            last.value, last_id.value = found.rating, found.id + 1
        write(0, drawn.to(f32), draw.logit(drawn) - log_sum.value)

    def _kth_of_invocations(self, k: Value) -> Value:
        """At least k scores reach the kth largest of the invocations' own, and seldom many more."""
        bests, reaching = self._b.shared("bests", f32, self._invocations), Var(typed(0, u32))
        bests[self._b.invocation] = self._own
        barrier()
        with loop(0, self._invocations, _FAN_IN) as first:
            for i in range(_FAN_IN):
                reaching.value += select(bests[first + i] >= self._own, typed(1, u32), 0)
        bound = select(reaching.value >= k, self._own, -LARGEST)
        return self._joined(_Tally.empty()._replace(rating=bound)).rating

    def _survey(self, edge: _Edge, rate: Callable[[Value, Value], Value]) -> _Tally:
        draw, own = self.draw, Var(_Tally.empty().words())
        with (
            when(self._own >= edge.score),
            self._blocks() as block,
            when(draw.scratch[draw.maxima_at + block] >= edge.score),
            loop(0, SLICE, BLOCK // 2 * LANES) as half,
        ):
            first = block // LANES * SLICE + block % LANES + half
            ids = [first + i * LANES for i in range(BLOCK // 2)]
            for id, score in [(id, self._score(id)) for id in ids]:  # the loads travel together
                with when(edge.is_under(score, id)):
                    weight = exp((score - self.top) * self._coldness)
                    token = _Tally(typed(1, u32), weight, rate(score, id), id)
                    own.value = _Tally.of(own.value).plus(token).words()
        return self._joined(_Tally.of(own.value))

    def _score(self, id: Value) -> Value:
        return self.draw.scratch[self.draw.scores_at + id]

    @contextmanager
    def _blocks(self) -> Iterator[Value]:
        with loop(self._b.invocation, self._b.param("slices") * LANES, self._invocations) as block:
            yield block

    def _joined(self, own: _Tally) -> _Tally:
        """Each level is read before the barrier after it, so the next call may write the first."""
        me, (_, below) = self._b.invocation, self._levels[0]
        below[me] = own.words()
        barrier()
        for size, level in self._levels[1:]:
            with when(me < size):
                parts = [_Tally.of(below[me + i * size]) for i in range(_FAN_IN)]
                level[me] = reduce(_Tally.plus, parts).words()
            barrier()
            below = level
        return reduce(_Tally.plus, [_Tally.of(below[i]) for i in range(size)])
