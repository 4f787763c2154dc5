"""`attend_step`: a decoding step's norms, rope, append and attention, in one dispatch.

Such a step is all latency, so only two loads ever wait for each other: the page table, and then
keys, values, queries and rope's table together. A subgroup takes a few neighbouring positions at a
time, each of them shared by a team of lanes, and meets the others only at the start and the end.
The new key and value come through shared memory, so no workgroup reads what another writes.
Where a sequence has several tokens, or nothing is appended, it only attends.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add

from anygemm.core.caps import Caps
from anygemm.core.ops.attention import PAGE
from anygemm.kernels.attention.operands import Form, Ports, Token, token_of, unpacked
from anygemm.kernels.attention.prologue import NewLines, is_normed, turned
from anygemm.kernels.attention.softmax import (
    LOG2_E,
    UNSEEN,
    Result,
    Softmax,
    across,
    adjusted,
    if_exists,
    joined,
)
from anygemm.kernels.base import Config
from anygemm.lang import (
    Builder,
    Program,
    Value,
    Var,
    barrier,
    f32,
    f32x2,
    f32x4,
    fma,
    loop,
    maximum,
    minimum,
    select,
    vector,
    when,
)


@dataclass(frozen=True)
class AttendStep(Config):
    name = "attend_step"
    subgroup_size: int  # where it cannot be pinned, larger subgroups act as several of this size
    subgroups: int = 8
    block: int = 1  # the query heads of a workgroup
    team: int = 16  # the lanes that share a position
    unroll: int = 8  # the positions that a team loads at once

    @property
    def stretch(self) -> int:
        """The positions that a subgroup loads at once."""
        return self.subgroup_size // self.team * self.unroll

    @property
    def turn(self) -> int:
        return self.subgroups * self.stretch

    def refusal(self, caps: Caps) -> str | None:
        most = caps.max_invocations // self.subgroup_size
        if self.subgroup_size in caps.pinnable_sizes:
            most = min(most, caps.max_subgroups)
        elif (caps.subgroup_size or 1) % self.subgroup_size:
            return f"the device has no subgroups of {self.subgroup_size}"
        if not 0 < self.subgroups <= most:
            return "the device allows no workgroup of that size"
        if self.subgroup_size % self.team or PAGE % self.stretch or not 1 <= self.block <= 8:
            return "teams must fill a subgroup, their positions a page, and heads be 1 to 8"
        return None


@dataclass(frozen=True)
class StepKernel:
    """The grid is (blocks of query heads × splits, tokens, batch)."""

    name = AttendStep.name
    form: Form
    config: AttendStep

    @property
    def operands(self) -> tuple[str, ...]:
        return self.form.step_operands

    @property
    def width(self) -> int:
        return self.form.head_blocks(self.config.block)

    @property
    def pitch(self) -> int:
        """Between the elements of an octet in the shared sums; the excess spreads the banks."""
        return self.form.size // 8 + 4

    @property
    def shared_bytes(self) -> int:
        config = self.config
        sums = config.block * config.subgroups * (8 * self.pitch + 2)
        return 4 * (sums + (config.block + 1) * self.form.size)

    @property
    def registers(self) -> int:
        """For queries, sums, scores and what is on its way."""
        config, own = self.config, -(-self.form.size // (8 * self.config.team))
        loaded = config.unroll * {"f16": 8, "q8_0": 10, "any": 16}[self.form.storage]
        return own * (16 * config.block + loaded) + config.block * config.unroll

    def program(self) -> Program:
        form, config, lanes = self.form, self.config, self.config.subgroup_size
        with Builder(
            self.name,
            config.subgroups * lanes,
            subgroup_size=lanes if lanes in form.pinnable else None,
            f16_subnormals=form.halves.subnormals,
        ) as b:
            io = Ports(b, form, ["y", "parts", "cache"] if form.appends else ["y", "parts"])
            token = token_of(io)
            with if_exists(token):
                self._attend(_Workgroup(self, io, token), b.param("splits") * config.turn)
        return b.program

    def _attend(self, work: "_Workgroup", stride: Value) -> None:
        page = work.page(work.begin)
        for name in "kv":
            work.fetch(name, page, work.begin)
        work.share_new_token()
        barrier()
        queries = work.queries()
        work.add_new_token(queries)
        with loop(work.begin, work.stop, stride) as first:
            page = work.page(first + stride)
            scores = work.cached_scores(queries, first)
            work.fetch("k", page, first + stride)
            work.add_values(scores, [work.widened(own) for own in work.held["v"]])
            work.fetch("v", page, first + stride)
        work.write()


class _Workgroup:
    def __init__(self, kernel: StepKernel, io: Ports, token: Token) -> None:
        b, form, config = io.b, kernel.form, kernel.config
        self._io, self._b, self._form, self._config, self._pitch = io, b, form, config, kernel.pitch
        self._token, self._subgroup, self._lane = token, b.subgroup, b.lane
        if b.program.subgroup_size is None:
            seat = b.subgroup * b.subgroup_size + b.lane
            self._subgroup, self._lane = divmod(seat, config.subgroup_size)
        self._split, number = divmod(b.workgroup[0], kernel.width)
        self._kv_head, block = divmod(number, kernel.width // form.kv_heads)
        self._first_member = block * config.block
        self._team, member = divmod(self._lane, config.team)
        self._octets = [member + at for at in range(0, form.size // 8, config.team)]
        within = config.team.bit_length() - 1
        self._team_bits = range(within)
        self._other_bits = range(within, config.subgroup_size.bit_length() - 1)

        self._low, stop = token.run.seen(token.position)
        self.stop = token.position if form.appends else stop
        own = self._low // config.stretch + self._split * config.subgroups + self._subgroup
        self.begin = own * config.stretch
        self.held = {
            name: [
                [[Var(it) for it in token.run.blank()] for _ in self._octets]
                for _ in range(config.unroll)
            ]
            for name in "kv"
        }
        self._sums = [Softmax(8 * len(self._octets)) for _ in range(config.block)]
        self._queries = b.shared("queries", f32x4, config.block * form.size // 4)
        self._new = NewLines(io, token, 1) if form.appends else None

    def page(self, first: Value) -> list[Value]:
        return self._token.run.pages(first, self._config.stretch)

    def fetch(self, name: str, page: Sequence[Value], first: Value) -> None:
        """Positions past the last repeat it, being unwritten."""
        run = self._token.run
        with when(first < self.stop):
            for offset, held in zip(self._offsets(), self.held[name], strict=True):
                line = run.line(page, first, minimum(offset, self.stop - 1 - first), self._kv_head)
                for octet, own in zip(self._octets, held, strict=True):
                    for var, it in zip(own, run.load(name, line, self._inside(octet)), strict=True):
                        var.value = it

    def share_new_token(self) -> None:
        """A subgroup for each head, from the last, which are the likeliest to have no positions."""
        config, quads = self._config, self._form.size // 4
        own = [self._lane + at for at in range(0, quads, config.subgroup_size)]
        jobs = [("k", 0), ("v", 0)] * self._form.appends + [("q", i) for i in range(config.block)]
        for job, (name, member) in enumerate(jobs):
            with when(self._subgroup.eq((-1 - job) % config.subgroups)):
                head = self._head(member) if name == "q" else self._kv_head
                for quad, four in zip(own, self._prepared(name, head, own), strict=True):
                    with when(quad < quads):
                        if self._new and name != "q":
                            self._new.put(name, 0, quad, four)
                        else:
                            scaled = vector(four) * (self._form.factor * LOG2_E)
                            self._queries[quad + member * quads] = scaled

    def queries(self) -> list[list[Value]]:
        """This lane's elements of each; zeros past the end of a head."""
        quads, found = self._form.size // 4, []
        for first in range(0, self._config.block * quads, quads):
            own: list[Value] = []
            for octet in self._octets:
                for half in (0, 1):
                    four = self._queries[self._inside(octet) * 2 + (first + half)]
                    own.extend(select(octet < quads // 2, four, 0.0) if self._is_ragged else four)
            found.append(own)
        return found

    def add_new_token(self, queries: Sequence[Sequence[Value]]) -> None:
        """The last subgroup attends to it, and those before cache it."""
        new, config = self._new, self._config
        if not new:
            return
        with when(self._split.eq(0) & self._token.run.length.ne(0)):
            for job, name in enumerate("kv"):
                is_own = self._subgroup.eq((-2 - job) % config.subgroups)
                with (
                    when(is_own & self._first_member.eq(0)),
                    loop(self._lane, self._form.size // 8, config.subgroup_size) as octet,
                ):
                    new.cache(name, 0, self._kv_head, octet)
            with when(self._subgroup.eq(config.subgroups - 1)):
                key, value = (
                    [
                        x
                        for octet in self._octets
                        for x in unpacked(self._form, new.octet(name, 0, self._inside(octet)))
                    ]
                    for name in "kv"
                )
                scores = self._scores(queries, key, self._token.position, self._team.eq(0))
                self.add_values([scores], [value])

    def cached_scores(self, queries: Sequence[Sequence[Value]], first: Value) -> list[list[Value]]:
        found = []
        for offset, held in zip(self._offsets(), self.held["k"], strict=True):
            at = first + offset
            seen = (at < self.stop) & (at >= self._low) if self._form.window else at < self.stop
            last = minimum(at, self.stop - 1)
            found.append(self._scores(queries, self.widened(held), last, seen))
        return found

    def add_values(
        self, scores: Sequence[Sequence[Value]], values: Sequence[Sequence[Value]]
    ) -> None:
        """Both are by position. A subgroup keeps one row max, so that its teams' sums just add."""
        for softmax, own in zip(self._sums, zip(*scores, strict=True), strict=True):
            highest = across(maximum, reduce(maximum, own), self._b.lane, *self._other_bits)
            softmax.add(own, highest, values)

    def widened(self, octets: Sequence[Sequence[Var[Value]]]) -> list[Value]:
        return [x for own in octets for x in self._token.run.widened([it.value for it in own])]

    def write(self) -> None:
        """The subgroups' sums meet in shared memory."""
        b, form, config, pitch = self._b, self._form, self._config, self._pitch
        totals = b.shared("totals", f32, config.block * config.subgroups * 8 * pitch)
        rows = b.shared("rows", f32x2, config.block * config.subgroups)
        for i, softmax in enumerate(self._sums):
            own = self._subgroup + i * config.subgroups
            row_sum, *sums = (
                across(add, it.value, b.lane, *self._other_bits)
                for it in (softmax.row_sum, *softmax.totals)
            )
            for j, octet in enumerate(self._octets):
                with when(self._team.eq(0) & (octet < form.size // 8)):
                    for element, total in enumerate(sums[8 * j : 8 * j + 8]):
                        totals[(own * 8 + element) * pitch + octet] = total
            with when(self._lane.eq(0)):
                rows[own] = vector([softmax.row_max.value, row_sum])
        barrier()
        members = minimum(form.group - self._first_member, config.block)
        with loop(b.invocation, members * form.size, b.program.invocations) as number:
            member, column = divmod(number, form.size)
            parts = []
            for own in (member * config.subgroups + i for i in range(config.subgroups)):
                row_max, row_sum = rows[own]
                total = totals[(own * 8 + column % 8) * pitch + column // 8]
                parts.append(([total], row_max, row_sum))
            whole, *row = joined(parts)
            head = [*self._token.indices, self._head(member)]
            result = Result(self._io, head, self._token.seat, self._split, *row)
            result.write(column, whole)
            result.finish(column.eq(0))

    @property
    def _is_ragged(self) -> bool:
        return self._form.size // 8 % self._config.team > 0

    def _inside(self, octet: Value) -> Value:
        return minimum(octet, self._form.size // 8 - 1) if self._is_ragged else octet

    def _offsets(self) -> list[Value]:
        config = self._config
        return [self._team + at for at in range(0, config.stretch, config.stretch // config.unroll)]

    def _head(self, member: Value | int) -> Value:
        group = self._form.group
        return self._kv_head * group + minimum(self._first_member + member, group - 1)

    def _prepared(self, name: str, head: Value, quads: Sequence[Value]) -> list[list[Value]]:
        io, form, indices = self._io, self._form, [*self._token.indices, head]
        own = [turned(io, name, indices, it * 4, self._token.position) for it in quads]
        squares = None
        if is_normed(form, name):
            squares = reduce(add, (it.squares for it in own))
            squares = across(add, squares, io.b.lane, *self._team_bits, *self._other_bits)
        return [it.scaled(form, squares) for it in own]

    def _scores(
        self, queries: Sequence[Sequence[Value]], key: Sequence[Value], position: Value, seen: Value
    ) -> list[Value]:
        """Of one position for each head, in every lane of its team."""
        scores = []
        for member, query in enumerate(queries):
            dot = query[0] * key[0]
            for x, y in zip(query[1:], key[1:], strict=True):
                dot = fma(x, y, dot)
            score = across(add, dot, self._b.lane, *self._team_bits)
            head = [*self._token.indices, self._head(member)]
            scores.append(select(seen, adjusted(self._io, score, head, position), UNSEEN))
        return scores
