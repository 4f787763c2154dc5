"""`attend_step`: a decoding step's norms, rope, append and attention, in one dispatch.

Such a step is all latency, so only two loads ever wait for each other: the page table, and then
keys, values, queries and rope's table together. A subgroup takes a few neighbouring positions at a
time, each of them shared by a team of lanes, and meets the others only at the start and the end.
The new key and value come through shared memory, so no workgroup reads what another writes.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add

from anygemm.core.caps import Caps
from anygemm.core.ops.attention import PAGE
from anygemm.kernels.attention.operands import Form, Ports, Token, token_of
from anygemm.kernels.attention.prologue import packed, place_in_cache, turned, within_f16
from anygemm.kernels.attention.softmax import (
    LOG2_E,
    UNSEEN,
    Result,
    Softmax,
    across,
    adjusted,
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
    subgroup_add,
    typed,
    u32x2,
    u32x4,
    vector,
    when,
)


@dataclass(frozen=True)
class AttendStep(Config):
    name = "attend_step"
    subgroup_size: int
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
        if self.subgroup_size not in caps.pinnable_sizes:
            return f"the device cannot promise subgroups of {self.subgroup_size}"
        if (
            not 0
            < self.subgroups
            <= min(caps.max_subgroups, caps.max_invocations // self.subgroup_size)
        ):
            return "the device allows no workgroup of that size"
        if self.subgroup_size % self.team or PAGE % self.stretch or not 1 <= self.block <= 8:
            return "teams must fill a subgroup, their positions a page, and heads be 1 to 8"
        return None


@dataclass(frozen=True)
class StepKernel:
    """The grid is (blocks of query heads × splits, tokens, 1)."""

    name = AttendStep.name
    form: Form
    config: AttendStep

    @property
    def operands(self) -> tuple[str, ...]:
        return *self.form.attending_operands, *self.form.among("k", "v", "k_norm")

    @property
    def width(self) -> int:
        return self.form.kv_heads * -(-self.form.group // self.config.block)

    @property
    def pitch(self) -> int:
        """Between the elements of an octet in the shared sums; the excess spreads the banks."""
        return self.form.size // 8 + 4

    @property
    def shared_bytes(self) -> int:
        config = self.config
        sums = config.block * config.subgroups * (8 * self.pitch + 2)
        return 4 * (sums + (config.block + 1) * self.form.size)

    def program(self) -> Program:
        form, config, lanes = self.form, self.config, self.config.subgroup_size
        with Builder(
            self.name,
            config.subgroups * lanes,
            subgroup_size=lanes,
            f16_subnormals=form.halves.subnormals,
        ) as b:
            work = _Workgroup(self, Ports(b, form, ["y", "parts", "cache"]))
            stride = b.param("splits") * config.turn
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
                work.add_values(scores, [[it.value for it in own] for own in work.held["v"]])
                work.fetch("v", page, first + stride)
            work.write()
        return b.program


class _Workgroup:
    def __init__(self, kernel: StepKernel, io: Ports) -> None:
        b, form, config = io.b, kernel.form, kernel.config
        self._io, self._b, self._form, self._config, self._pitch = io, b, form, config, kernel.pitch
        self._token: Token = token_of(io)
        self._split, number = divmod(b.workgroup[0], kernel.width)
        self._kv_head, block = divmod(number, kernel.width // form.kv_heads)
        self._first_member = block * config.block
        self._team, member = divmod(b.lane, config.team)
        self._octets = [member + at for at in range(0, form.size // 8, config.team)]
        within = config.team.bit_length() - 1
        self._team_bits = range(within)
        self._other_bits = range(within, config.subgroup_size.bit_length() - 1)

        self._low, self.stop = self._token.run.seen(self._token.position)[0], self._token.position
        own = self._low // config.stretch + self._split * config.subgroups + b.subgroup
        self.begin = own * config.stretch
        self.held = {
            name: [[Var(typed(0, u32x4)) for _ in self._octets] for _ in range(config.unroll)]
            for name in "kv"
        }
        self._sums = [Softmax(8 * len(self._octets)) for _ in range(config.block)]
        self._queries = b.shared("queries", f32x4, config.block * form.size // 4)
        self._new = b.shared("new", u32x2, 2 * form.size // 4)

    def page(self, first: Value) -> list[Value]:
        return self._token.run.pages(first, self._config.stretch)

    def fetch(self, name: str, page: Sequence[Value], first: Value) -> None:
        """Positions past the last repeat it, being unwritten."""
        run = self._token.run
        with when(first < self.stop):
            for offset, held in zip(self._offsets(), self.held[name], strict=True):
                line = run.line(page, first, minimum(offset, self.stop - 1 - first), self._kv_head)
                for octet, words in zip(self._octets, held, strict=True):
                    (words.value,) = run.load(name, line, self._inside(octet))

    def share_new_token(self) -> None:
        """A subgroup for each head, from the last, which are the likeliest to have no positions."""
        b, config, quads = self._b, self._config, self._form.size // 4
        own = [b.lane + at for at in range(0, quads, config.subgroup_size)]
        for job, name in enumerate("kv" + "q" * config.block):
            with when(b.subgroup.eq((-1 - job) % config.subgroups)):
                head = self._head(job - 2) if name == "q" else self._kv_head
                if name != "q":
                    start = place_in_cache(self._io, self._token, name, head)
                for quad, four in zip(own, self._prepared(name, head, own), strict=True):
                    with when(quad < quads):
                        if name == "q":
                            scaled = vector(four) * (self._form.factor * LOG2_E)
                            self._queries[quad + (job - 2) * quads] = scaled
                            continue
                        self._new[quad + job * quads] = words = packed(self._form, four)
                        with when(self._takes_new_token() & self._first_member.eq(0)):
                            self._io.words("cache").view(u32x2)[start + quad] = words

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
        quads = self._form.size // 4
        with when(self._takes_new_token() & self._b.subgroup.eq(self._config.subgroups - 1)):
            key, value = (
                [
                    vector([*self._new[at], *self._new[at + 1]])
                    for at in (self._inside(octet) * 2 + first for octet in self._octets)
                ]
                for first in (0, quads)
            )
            scores = self._scores(queries, key, self._token.position, self._team.eq(0))
            self.add_values([scores], [value])

    def cached_scores(self, queries: Sequence[Sequence[Value]], first: Value) -> list[list[Value]]:
        found = []
        for offset, held in zip(self._offsets(), self.held["k"], strict=True):
            at = first + offset
            seen = (at < self.stop) & (at >= self._low) if self._form.window else at < self.stop
            key = [words.value for words in held]
            found.append(self._scores(queries, key, minimum(at, self.stop), seen))
        return found

    def add_values(
        self, scores: Sequence[Sequence[Value]], values: Sequence[Sequence[Value]]
    ) -> None:
        """Both are by position. A subgroup keeps one row max, so that its teams' sums just add."""
        wide = [self._widened(octets) for octets in values]
        for softmax, own in zip(self._sums, zip(*scores, strict=True), strict=True):
            highest = across(maximum, reduce(maximum, own), self._b.lane, *self._other_bits)
            softmax.add(own, highest, wide)

    def write(self) -> None:
        """The subgroups' sums meet in shared memory."""
        b, form, config, pitch = self._b, self._form, self._config, self._pitch
        totals = b.shared("totals", f32, config.block * config.subgroups * 8 * pitch)
        rows = b.shared("rows", f32x2, config.block * config.subgroups)
        for i, softmax in enumerate(self._sums):
            own = b.subgroup + i * config.subgroups
            row_sum, *sums = (
                across(add, it.value, b.lane, *self._other_bits)
                for it in (softmax.row_sum, *softmax.totals)
            )
            for j, octet in enumerate(self._octets):
                with when(self._team.eq(0) & (octet < form.size // 8)):
                    for element, total in enumerate(sums[8 * j : 8 * j + 8]):
                        totals[(own * 8 + element) * pitch + octet] = total
            with when(b.lane.eq(0)):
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

    def _takes_new_token(self) -> Value:
        return self._split.eq(0) & self._token.run.length.ne(0)

    def _prepared(self, name: str, head: Value, quads: Sequence[Value]) -> list[list[Value]]:
        io, form, indices = self._io, self._form, [*self._token.indices, head]
        if name == "v":
            return [within_f16(io.quad(name, indices, it * 4, form.size)) for it in quads]
        own = [turned(io, name, indices, it * 4, self._token.position) for it in quads]
        normed = form.epsilon is not None
        squares = subgroup_add(reduce(add, (it.squares for it in own))) if normed else None
        return [it.scaled(form, squares) for it in own]

    def _widened(self, octets: Sequence[Value]) -> list[Value]:
        return [x for words in octets for x in self._token.run.widened([words])]

    def _scores(
        self, queries: Sequence[Sequence[Value]], key: Sequence[Value], position: Value, seen: Value
    ) -> list[Value]:
        """Of one position for each head, in every lane of its team."""
        wide, scores = self._widened(key), []
        for member, query in enumerate(queries):
            dot = query[0] * wide[0]
            for x, y in zip(query[1:], wide[1:], strict=True):
                dot = fma(x, y, dot)
            score = across(add, dot, self._b.lane, *self._team_bits)
            head = [*self._token.indices, self._head(member)]
            scores.append(select(seen, adjusted(self._io, score, head, position), UNSEEN))
        return scores
