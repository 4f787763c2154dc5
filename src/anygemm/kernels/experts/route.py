"""`route`: each token's largest logits, and their softmax. It needs nothing of the device.

A workgroup serves a token. Each invocation finds an expert's rank by counting those ahead of it,
so there are two barriers however many are chosen. For a few tokens, a subgroup of a product's own
shaders does the same, which saves this dispatch.
"""

from dataclasses import dataclass
from functools import reduce

from anygemm.core.ops.matmul import FloatType
from anygemm.kernels.matmul.parts.activations import read_element
from anygemm.lang import (
    Builder,
    Index,
    Program,
    Value,
    Var,
    barrier,
    exp,
    f32,
    loop,
    maximum,
    minimum,
    select,
    subgroup_add,
    subgroup_max,
    subgroup_shuffle,
    typed,
    u32,
    when,
)

_INVOCATIONS = 128
_UNROLLED = 32
_ONES = 0xFFFFFFFF


@dataclass(frozen=True)
class RouteKernel:
    """The grid is (tokens, 1, 1)."""

    name = "route"
    experts: int
    slots: int
    dtype: FloatType
    scaled: bool
    f16_subnormals: bool

    @property
    def _padded(self) -> int:
        return -(-self.experts // _UNROLLED) * _UNROLLED

    @property
    def shared_bytes(self) -> int:
        return 4 * (self._padded + 2 * self.slots)

    def program(self) -> Program:
        with Builder(self.name, _INVOCATIONS, f16_subnormals=self.f16_subnormals) as b:
            token, keys = b.workgroup[0], b.shared("keys", u32, self._padded)
            chosen, top = b.shared("chosen", u32, self.slots), b.shared("top", f32, self.slots)
            with loop(b.invocation, self._padded, _INVOCATIONS) as expert:
                keys[expert] = self._key_of(b, token, expert)
            barrier()
            with loop(b.invocation, self.experts, _INVOCATIONS) as expert:
                key, rank = keys[expert], Var(typed(0, u32))
                with loop(0, self._padded, _UNROLLED) as first:
                    for other in (first + i for i in range(_UNROLLED)):
                        is_ahead = keys[other] > select(other < expert, key - 1, key)
                        rank.value += select(is_ahead, typed(1, u32), 0)
                with when(rank.value < self.slots):
                    chosen[rank.value], top[rank.value] = expert, _logit(key)
            barrier()
            with loop(b.invocation, self.slots, _INVOCATIONS) as slot:
                first, *others = (exp(top[i] - top[0]) for i in range(self.slots))
                share = exp(top[slot] - top[0]) / sum(others, first)
                self._write(b, token * self.slots + slot, chosen[slot], share)
        return b.program

    def in_a_subgroup(self, b: Builder, token: Value, wanted: Index, writes: Value) -> Value:
        """Lane j gets the expert of slot j, for the `wanted` first slots. It takes a round each.

        Where `writes`, which must hold for all lanes or none, the ids and shares are written too.
        """
        size, lane = b.program.subgroup_size, b.lane
        assert size
        own = [lane + first for first in range(0, self.experts, size)]
        keys = [Var(self._key_of(b, token, expert)) for expert in own]
        chosen, top = Var(typed(0, u32)), Var(typed(0, u32))
        with loop(0, select(writes, typed(self.slots, u32), wanted)) as slot:
            best = subgroup_max(reduce(maximum, (key.value for key in keys)))
            # Negated, so that the largest of those who tie is the lowest number.
            ties = (
                select(key.value.eq(best), it ^ _ONES, 0) for it, key in zip(own, keys, strict=True)
            )
            expert = subgroup_max(reduce(maximum, ties)) ^ _ONES
            for it, key in zip(own, keys, strict=True):
                key.value = select(it.eq(expert), 0, key.value)
            chosen.value = select(lane.eq(slot), expert, chosen.value)
            top.value = select(lane.eq(slot), best, top.value)
        with when(writes):
            logit = _logit(top.value)
            weight = select(lane < self.slots, exp(logit - subgroup_shuffle(logit, 0)), 0.0)
            share = weight / subgroup_add(weight)
            with when(lane < self.slots):
                self._write(b, token * self.slots + lane, chosen.value, share)
        return chosen.value

    def _key_of(self, b: Builder, token: Value, expert: Value) -> Value:
        """0 past the last expert."""
        at = b.param("logits_offset") + token * b.param("logits_row_stride")
        at += minimum(expert, self.experts - 1) * b.param("logits_column_stride")
        key = _key(read_element(b, b.buffer("logits", u32), self.dtype, at))
        return select(expert < self.experts, key, 0)

    def _write(self, b: Builder, pair: Value, expert: Value, share: Value) -> None:
        if self.scaled:
            share *= b.buffer("scales", f32)[expert]
        b.buffer("ids", u32, writable=True)[b.param("ids_offset") + pair] = expert
        b.buffer("shares", f32, writable=True)[b.param("shares_offset") + pair] = share


@dataclass(frozen=True)
class RouteInSubgroup:
    """The same grid, with workgroups of one subgroup."""

    name = "route"
    route: RouteKernel
    lanes: int

    def program(self) -> Program:
        route, lanes = self.route, self.lanes
        with Builder(
            self.name, lanes, subgroup_size=lanes, f16_subnormals=route.f16_subnormals
        ) as b:
            route.in_a_subgroup(b, b.workgroup[0], route.slots, b.subgroup.eq(0))
        return b.program


def _key(logit: Value) -> Value:
    """Above 0 and ordered as the logits are. NaN comes first, so that it reaches the result."""
    bits = logit.bitcast(u32)
    size = bits & 0x7FFFFFFF
    is_negative = bits.ne(size) & (size <= 0x7F800000)
    return select(is_negative, 0x80000000 - size, size + 0x80000000)


def _logit(key: Value) -> Value:
    return select(key < 0x80000000, 0 - key, key - 0x80000000).bitcast(f32)
