"""`attend`: attention for one token at a time, split over its context. It needs nothing optional.

A workgroup takes some query heads of one key head. In each turn, every invocation scores one
position; then they regroup, each weighing one octet of the values at some of those positions.
Softmax runs along, so no more than a turn's scores ever exist.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import ClassVar

from anygemm.core.caps import Caps
from anygemm.kernels.attention.operands import Form, Ports, Token, token_of
from anygemm.kernels.attention.prologue import head_sums, turned
from anygemm.kernels.attention.softmax import (
    LOG2_E,
    UNSEEN,
    Result,
    Softmax,
    adjusted,
    if_exists,
    joined,
)
from anygemm.kernels.attention.staging import rounds
from anygemm.kernels.base import Config
from anygemm.lang import (
    Builder,
    Index,
    Memory,
    Program,
    Value,
    Var,
    barrier,
    f32,
    f32x4,
    fma,
    loop,
    maximum,
    minimum,
    select,
    typed,
    u32,
    vector,
    when,
)

TURN = 128  # positions, and invocations


@dataclass(frozen=True)
class Attend(Config):
    name = "attend"
    is_plain = True
    turn: ClassVar[int] = TURN
    invocations: ClassVar[int] = TURN
    block: int = 1  # the query heads of a workgroup
    loads: int = 64  # registers of keys, and again of values

    def refusal(self, caps: Caps) -> str | None:
        if self.loads not in (8, 16, 32, 64):
            return "it loads 8, 16, 32 or 64 registers at once"
        return None if 1 <= self.block <= 8 else "a workgroup takes 1 to 8 heads"


@dataclass(frozen=True)
class AttendKernel:
    """The grid is (blocks of query heads × splits, tokens, batch)."""

    name = Attend.name
    form: Form
    config: Attend

    @property
    def operands(self) -> tuple[str, ...]:
        return self.form.attending_operands

    @property
    def width(self) -> int:
        return self.form.head_blocks(self.config.block)

    @property
    def shared_bytes(self) -> int:
        return 4 * (self.config.block * (2 * TURN + 4 * self._quads) + 10 * TURN)

    @property
    def registers(self) -> int:
        return 2 * self.config.loads + 16 * self.config.block

    @property
    def _together(self) -> int:
        """The octets that an invocation loads at once."""
        return self.config.loads // (4 if self.form.packed else 8)

    @property
    def _quads(self) -> int:
        """Of a query in shared memory, with zeros up to a whole round of octets."""
        octets = -(-self.form.size // 8)
        return 2 * (octets if octets <= self._together else octets + -octets % self._together)

    def program(self) -> Program:
        form, block = self.form, self.config.block
        with Builder(self.name, TURN, f16_subnormals=form.halves.subnormals) as b:
            io = Ports(b, form, ["y", "parts"])
            token, (split, number) = token_of(io), divmod(b.workgroup[0], self.width)
            run, (kv_head, own_block) = token.run, divmod(number, self.width // form.kv_heads)
            members = [own_block * block + i for i in range(block)]
            heads = [kv_head * form.group + minimum(it, form.group - 1) for it in members]
            (low, stop), stride = run.seen(token.position), b.param("splits") * TURN
            begin = (low // TURN + split) * TURN
            coming = [Var(page) for page in run.pages(begin, TURN)]
            queries = self._share_queries(io, token, heads)
            scores = b.shared("scores", f32, block * TURN)

            octets, together = -(-form.size // 8), self._together
            team, octet = divmod(b.invocation, -(-form.value_size // 8))
            teams = TURN // -(-form.value_size // 8)
            shares = -(-TURN // teams)  # a team's positions in a turn
            sums = [Softmax(8) for _ in members]
            with loop(begin, stop, stride) as first:
                pages = [page.value for page in coming]
                for page, later in zip(coming, run.pages(first + stride, TURN), strict=True):
                    page.value = later
                last = minimum(stop - 1 - first, TURN - 1)  # later ones repeat it, being unwritten

                def load(name: str, offset: Value, octet: Index) -> list[Value]:
                    if form.window:  # the page before it may be gone
                        offset = maximum(offset + first, low) - first
                    line = run.line(pages, first, minimum(offset, last), kv_head)
                    return run.load(name, line, octet)

                early = form.packed and max(octets, shares) <= together
                key = [load("k", b.invocation, i) for i in range(octets * early)]
                held = [load("v", team + i * teams, octet) for i in range(shares * early)]
                barrier()
                dots = [Var(typed(0.0, f32x4)) for _ in members]
                with rounds(octets, together) as own:
                    within = (minimum(typed(i, u32), octets - 1) for i in own)
                    key = key or [load("k", b.invocation, i) for i in within]
                    self._add_products(dots, queries, own, [run.widened(it) for it in key])
                position = first + minimum(b.invocation, last)
                seen = (b.invocation <= last) & (position >= low)
                for i, (dot, head) in enumerate(zip(dots, heads, strict=True)):
                    x, y, z, w = dot.value
                    score = adjusted(io, (x + y) + (z + w), [*token.indices, head], position)
                    scores[b.invocation + i * TURN] = select(seen, score, UNSEEN)
                barrier()
                with rounds(shares, together) as own:
                    offsets = [team + i * teams for i in own]
                    held = held or [load("v", offset, octet) for offset in offsets]
                    self._add_values(sums, scores, offsets, [run.widened(it) for it in held], teams)
            self._write(io, token, split, sums, list(zip(heads, members, strict=True)))
        return b.program

    def _share_queries(self, io: Ports, token: Token, heads: Sequence[Value]) -> Memory:
        b, form, quads = io.b, self.form, self._quads
        shared = b.shared("queries", f32x4, len(heads) * quads)
        own = [
            turned(io, "q", [*token.indices, head], b.invocation * 4, token.position)
            for head in heads
        ]
        squares: Sequence[Value | None] = [None] * len(own)
        if form.epsilon is not None:
            squares = head_sums(b, [it.squares for it in own], typed(0, u32), form.size // 4)
        with when(b.invocation < quads):
            for i, quad in enumerate(own):
                four = vector(quad.scaled(form, squares[i]))
                shared[b.invocation + i * quads] = four * (form.factor * LOG2_E)
        return shared

    def _add_products(
        self,
        dots: Sequence[Var[Value]],
        queries: Memory,
        octets: Sequence[Index],
        key: Sequence[Sequence[Value]],
    ) -> None:
        totals = [dot.value for dot in dots]
        for octet, eight in zip(octets, key, strict=True):
            for half, four in enumerate((vector(eight[:4]), vector(eight[4:]))):
                for i, total in enumerate(totals):
                    totals[i] = fma(queries[octet * 2 + (i * self._quads + half)], four, total)
        for dot, total in zip(dots, totals, strict=True):
            dot.value = total

    def _add_values(
        self,
        sums: Sequence[Softmax],
        scores: Memory,
        offsets: Sequence[Value],
        values: Sequence[Sequence[Value]],
        teams: int,
    ) -> None:
        for i, softmax in enumerate(sums):
            if TURN % (teams * len(offsets)):
                own = [scores[minimum(at, TURN - 1) + i * TURN] for at in offsets]
                own = [select(at < TURN, it, UNSEEN) for at, it in zip(offsets, own, strict=True)]
            else:  # only a last, idle team can pass the end
                own = [scores[minimum(at, TURN - 1) + i * TURN] for at in offsets[-1:]]
                own[:0] = [scores[at + i * TURN] for at in offsets[:-1]]
            softmax.add(own, reduce(maximum, own), values)

    def _write(
        self,
        io: Ports,
        token: Token,
        split: Value,
        sums: Sequence[Softmax],
        heads: Sequence[tuple[Value, Value]],
    ) -> None:
        """The teams' sums meet in shared memory, a head at a time."""
        b, size, octets = io.b, self.form.value_size, -(-self.form.value_size // 8)
        shared = b.shared("sums", f32, 10 * TURN)
        for softmax, (head, member) in zip(sums, heads, strict=True):
            barrier()
            for i, number in enumerate((*softmax.totals, softmax.row_max, softmax.row_sum)):
                shared[b.invocation + i * TURN] = number.value
            barrier()
            with (
                if_exists(token),
                when(member < self.form.group),
                loop(b.invocation, size, TURN) as column,
            ):
                holders = [column // 8 + at for at in range(0, TURN // octets * octets, octets)]
                own = column % 8 * TURN
                totals, *row = joined(
                    [
                        ([shared[it + own]], shared[it + 8 * TURN], shared[it + 9 * TURN])
                        for it in holders
                    ]
                )
                result = Result(io, [*token.indices, head], token.seat, split, *row)
                result.write(column, totals)
                result.finish(column.eq(0))
