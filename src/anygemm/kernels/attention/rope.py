"""`rotate`: norms and rotates a token's queries and keys, and caches its keys and values.

Queries stay in `qkv`, as f32. Cosines and sines come from a table at the start of `constants`.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from anygemm.kernels.attention.cache import Heads, place_of
from anygemm.lang import (
    Builder,
    Program,
    Value,
    Var,
    barrier,
    f32,
    f32x2,
    f32x4,
    inverse_sqrt,
    minimum,
    opaque,
    select,
    typed,
    u32,
    vector,
    when,
)
from anygemm.lang.halves import narrow_pair


def _within_f16(pair: Value) -> Value:
    """NaN for what f16 cannot hold: an infinite score may vanish in a softmax, and a NaN cannot."""
    nan = opaque(0x7FC00000).bitcast(f32)  # a driver may fold a constant NaN away
    return vector([select(abs(x) > 65504.0, nan, x) for x in pair])


@dataclass(frozen=True)
class Rope:
    """An invocation takes two pairs of neighbours. The grid is (tokens, blocks of heads, 1)."""

    name = "rotate"
    heads: Heads
    adjacent: bool  # neighbours turn together; else an element and the one half a head further
    norms: bool  # the queries' gains lie at `weight_at`, and then the keys'
    f16_subnormals: bool

    @property
    def block(self) -> int:
        """The heads of a workgroup."""
        return 128 // (self.heads.size // 4)

    def program(self) -> Program:
        heads, team = self.heads, self.heads.size // 4
        with Builder(self.name, self.block * team, f16_subnormals=self.f16_subnormals) as b:
            qkv, constants = b.buffer("qkv", f32x2, writable=True), b.buffer("constants", f32x2)
            cache, token = b.buffer("cache", u32, writable=True), b.workgroup[0]
            (slot, position), (own, member) = place_of(b, token), divmod(b.invocation, team)
            head = b.workgroup[1] * self.block + own
            exists, is_query = head < heads.count, head < heads.queries
            pairs = (2 * member, 2 * member + 1) if self.adjacent else (member, member + team)
            row = (token * heads.count + head) * (2 * team)
            held = [Var(typed(0.0, f32x2)) for _ in pairs]
            with when(exists):  # a clamped read would meet another workgroup's write
                for i in (0, 1):
                    held[i].value = qkv[row + pairs[i]]
            given = normed = [it.value for it in held]
            if self.norms:
                scale = self._norm_scale(b, given, own)
                norm_weight = b.param("weight_at") // 2 + select(is_query, 0, typed(2 * team, u32))
                normed = [given[i] * scale * constants[norm_weight + pairs[i]] for i in (0, 1)]
            line = minimum(position, b.param("context") - 1) * team
            turned = self._turned(normed, list(constants.view(f32x4)[line + member]))

            with when(is_query):
                for two, pair in zip(turned, pairs, strict=True):
                    qkv[row + pair] = _within_f16(two)
            with when(exists & (head >= heads.queries) & (position < b.param("context"))):
                start = heads.line(b, slot, head - heads.queries, position) * (2 * team)
                for i in (0, 1):
                    is_key = head < heads.queries + heads.keys
                    low, high = _within_f16(select(is_key, turned[i], given[i]))
                    cache[start + pairs[i]] = narrow_pair(low, high, self.f16_subnormals)
        return b.program

    def _norm_scale(self, b: Builder, pairs: Sequence[Value], own: Value) -> Value:
        team, squares = self.heads.size // 4, b.shared("squares", f32, b.program.invocations)
        both = pairs[0] * pairs[0] + pairs[1] * pairs[1]
        squares[b.invocation] = both[0] + both[1]
        barrier()
        total = sum((squares[own * team + i] for i in range(1, team)), squares[own * team])
        return inverse_sqrt(total * (1 / self.heads.size) + b.param("epsilon").bitcast(f32))

    def _turned(self, pairs: Sequence[Value], turns: Sequence[Value]) -> list[Value]:
        """`turns` are the cosine and sine of two angles."""
        points = [tuple(it) for it in pairs] if self.adjacent else list(zip(*pairs, strict=True))
        moved = [
            [x * cosine - y * sine, x * sine + y * cosine]
            for (x, y), cosine, sine in zip(points, turns[::2], turns[1::2], strict=True)
        ]
        return [vector(two) for two in (moved if self.adjacent else zip(*moved, strict=True))]
