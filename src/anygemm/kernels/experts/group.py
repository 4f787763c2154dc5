"""`group`: sorts pairs by expert, into blocks that each have one expert. It needs no atomics.

A workgroup serves an expert, and one more the ids outside the stack. It counts the pairs of all
earlier experts, which bounds the blocks that they fill, and so it knows where its own begin without
waiting for another. Blocks in the gaps are marked as empty.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from anygemm.core.ops.experts import MOST_CHOOSING
from anygemm.kernels.experts.route import RouteKernel
from anygemm.lang import (
    Builder,
    Index,
    Program,
    Value,
    Var,
    barrier,
    loop,
    minimum,
    select,
    typed,
    u32,
    u32x2,
    vector,
    when,
)

EMPTY = 0xFFFFFFFF
MOST_PAIRS = 0xFFFF  # two counts share a word
_TOGETHER = 8  # ids that an invocation loads at once
_TEAM = 16


class Groups(NamedTuple):
    """The buffer `groups`, in words. A *seat* is a place in a block, counted through all blocks.

    It holds each block's expert and the seat after its last; the pair in each seat; and each
    pair's seat.
    """

    pairs: int
    experts: int
    block: int

    @property
    def blocks(self) -> int:
        return min(self.pairs, self.pairs // self.block + self.experts + 1)

    @property
    def params(self) -> dict[str, int]:
        return {"pairs_at": 2 * self.blocks, "seats_at": (2 + self.block) * self.blocks}

    @property
    def nbytes(self) -> int:
        return 4 * (self.params["seats_at"] + self.pairs)


def place_of(b: Builder, name: str, pair: Value, slots: int) -> Value:
    """How far a pair lies into an operand. Pairs are counted as [token][slot]."""
    token, slot = divmod(pair, slots)
    return token * b.param(f"{name}_token_stride") + slot * b.param(f"{name}_slot_stride")


def expert_of(b: Builder, pair: Value, slots: int) -> Value:
    """The number of experts, for any id outside the stack; as u32, a negative one is too."""
    wanted = b.buffer("ids", u32)[b.param("ids_offset") + place_of(b, "ids", pair, slots)]
    return minimum(wanted, b.param("experts"))


@dataclass(frozen=True)
class Group:
    """The grid is (experts + 1, 1, 1)."""

    name = "group"
    slots: int
    block: int
    invocations: int
    route: RouteKernel | None = None  # which each workgroup then does first, for a few tokens
    subgroup_size: int | None = None

    def program(self) -> Program:
        with Builder(
            self.name,
            self.invocations,
            subgroup_size=self.subgroup_size,
            f16_subnormals=bool(self.route and self.route.f16_subnormals),
        ) as b:
            groups, own = b.buffer("groups", u32, writable=True), b.workgroup[0]
            ids = self._chosen(b) if self.route else partial(expert_of, b, slots=self.slots)
            counts = Var(typed(0, u32))  # of its own pairs, and of earlier ones in the high half
            with self._each(b, ids) as found:
                for _, expert in found:
                    earlier = select(expert < own, typed(1 << 16, u32), 0)
                    counts.value += select(expert.eq(own), 1, earlier)
            ahead, total = self._running_sum(b, counts.value)
            before, count = total >> 16, total & 0xFFFF
            first, stop = self._first_block(before, own), self._first_block(before + count, own + 1)
            with loop(first + b.invocation, stop, self.invocations) as block:
                end = minimum(first * self.block + count, (block + 1) * self.block)
                expert = select(block * self.block < end, own, EMPTY)
                groups.view(u32x2)[block] = vector([expert, end])
            seat = Var(first * self.block + (ahead & 0xFFFF))
            with when((counts.value & 0xFFFF).ne(0)), self._each(b, ids) as found:
                for pair, expert in found:
                    with when(expert.eq(own)):
                        groups[b.param("pairs_at") + seat.value] = pair
                        groups[b.param("seats_at") + pair] = seat.value
                        seat.value += 1
        return b.program

    def _chosen(self, b: Builder) -> Callable[[Value], Value]:
        assert self.route and self.subgroup_size
        ids = b.shared("chosen", u32, MOST_CHOOSING * self.slots)
        tokens, subgroups = b.param("pairs") // self.slots, self.invocations // self.subgroup_size
        with loop(b.subgroup, tokens, subgroups) as token:
            expert = self.route.in_a_subgroup(b, token, self.slots, b.workgroup[0].eq(0))
            with when(b.lane < self.slots):
                ids[token * self.slots + b.lane] = expert
        barrier()
        return ids.__getitem__

    def _first_block(self, pairs_before: Value, expert: Value) -> Value:
        return minimum(pairs_before, pairs_before // self.block + expert)

    @contextmanager
    def _each(
        self, b: Builder, ids: Callable[[Value], Value]
    ) -> Iterator[list[tuple[Value, Value]]]:
        """An invocation's pairs with their experts, a few at a time."""
        step, count = self.invocations, b.param("pairs")
        together = 1 if self.route else _TOGETHER
        with loop(b.invocation, count, together * step) as first:
            pairs = [first + i * step for i in range(together)]
            experts = [ids(minimum(pair, count - 1)) for pair in pairs]
            yield [
                (at, select(at < count, it, EMPTY)) for at, it in zip(pairs, experts, strict=True)
            ]

    def _running_sum(self, b: Builder, own: Value) -> tuple[Value, Value]:
        """Over the invocations before this one, and over all: first in teams, then of teams."""
        team, member = divmod(b.invocation, _TEAM)

        def sums(name: str, size: int, at: Value, value: Value, first: Index) -> list[Value]:
            shared = b.shared(name, u32, self.invocations)
            shared[at] = value
            barrier()
            return [shared[first + i] for i in range(size)]

        teams = self.invocations // _TEAM
        members = sums("members", _TEAM, b.invocation, own, team * _TEAM)
        totals = sums("teams", teams, member * teams + team, sum(members[1:], members[0]), 0)
        ahead = [select(member > i, it, 0) for i, it in enumerate(members)]
        ahead += [select(team > i, it, 0) for i, it in enumerate(totals)]
        return sum(ahead[1:], ahead[0]), sum(totals[1:], totals[0])
