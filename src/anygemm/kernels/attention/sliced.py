"""`attend_sliced`: attention over keys and values that lie along their positions, as in images.

Teams of a workgroup take four positions each in a turn, which waits in registers while the last is
read from shared memory. An invocation holds a few queries whole. The teams' softmaxes are joined at
the end. It needs nothing optional.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import ClassVar

from anygemm.core.caps import Caps
from anygemm.kernels.attention.operands import Form, Ports, RunInfo
from anygemm.kernels.attention.softmax import LOG2_E, Result, Softmax, adjusted, joined
from anygemm.kernels.base import Config
from anygemm.kernels.elementwise.access import Access, Port
from anygemm.lang import (
    Builder,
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
    typed,
    vector,
    when,
)


@dataclass(frozen=True)
class AttendSliced(Config):
    name = "attend_sliced"
    subgroup_size: ClassVar[int] = 0
    row_groups: int = 8  # the invocations of a team
    teams: int = 16
    height: int = 2  # the queries of an invocation

    @property
    def rows(self) -> int:
        return self.row_groups * self.height

    @property
    def turn(self) -> int:
        return 4 * self.teams

    @property
    def invocations(self) -> int:
        return self.row_groups * self.teams

    def refusal(self, caps: Caps) -> str | None:
        if not 0 < self.invocations <= caps.max_invocations or not 0 < self.height <= 4:
            return "the device allows no workgroup of that size, or the height is not 1 to 4"
        return None


@dataclass(frozen=True)
class SlicedKernel:
    """The grid is (heads × splits, blocks of tokens, batch)."""

    name: ClassVar[str] = AttendSliced.name
    form: Form
    config: AttendSliced

    @property
    def operands(self) -> tuple[str, ...]:
        return self.form.attending_operands

    @property
    def width(self) -> int:
        return self.form.heads

    @property
    def shared_bytes(self) -> int:
        parts = (self._quads + 1) * self.config.invocations
        return 16 * max(parts, (self.form.size + self.form.value_size) * self.config.teams)

    @property
    def registers(self) -> int:
        lines = self.form.size + self.form.value_size
        return self.config.height * (lines + 6) + 4 * -(-lines // self.config.row_groups)

    @property
    def _quads(self) -> int:
        return -(-self.form.value_size // 4)

    def workgroups(self, tokens: int) -> int:
        return -(-tokens // self.config.rows)

    def tokens_of(self, workgroups: range) -> range:
        return range(workgroups.start * self.config.rows, workgroups.stop * self.config.rows)

    def program(self) -> Program:
        form, config = self.form, self.config
        with Builder(self.name, config.invocations, f16_subnormals=form.halves.subnormals) as b:
            io, batch = Ports(b, form, ["y", "parts"]), b.workgroup[2] + b.param("first_run")
            run, (split, head) = RunInfo(io, batch), divmod(b.workgroup[0], form.heads)
            team, member = divmod(b.invocation, config.row_groups)
            first = (b.workgroup[1] + b.param("first_token")) * config.rows + member
            tokens = [first + at for at in range(0, config.rows, config.row_groups)]
            rows = [[batch, minimum(token, run.count - 1), head] for token in tokens]
            shared, count = b.shared("fours", f32x4, self.shared_bytes // 16), config.invocations
            softmaxes = self._attended(io, run, rows, split * config.turn, team, shared)
            for token, row, softmax in zip(tokens, rows, softmaxes, strict=True):
                totals = [it.value for it in softmax.totals] + [typed(0.0, f32)] * 3
                barrier()
                for quad in range(self._quads):
                    shared[b.invocation + (quad + 1) * count] = vector(totals[4 * quad :][:4])
                shared[b.invocation] = vector([softmax.row_max.value, softmax.row_sum.value] * 2)
                barrier()
                with when(token < run.count), loop(team, self._quads, config.teams) as own:
                    places = [member + at for at in range(0, count, config.row_groups)]
                    parts = [(list(shared[at + (own + 1) * count]), shared[at]) for at in places]
                    sums, *statistics = joined([(it, two[0], two[1]) for it, two in parts])
                    result = Result(io, row, batch * run.count + token, split, *statistics)
                    result.write_quad(own * 4, vector(sums))
                    result.finish(own.eq(0))
        return b.program

    def _attended(
        self,
        io: Ports,
        run: RunInfo,
        rows: Sequence[list[Value]],
        begin: Value,
        team: Value,
        shared: Memory,
    ) -> list[Softmax]:
        form, (batch, _, head) = self.form, rows[0]
        queries = [
            [
                io.element("q", row, typed(i, head.type)) * (form.factor * LOG2_E)
                for i in range(form.size)
            ]
            for row in rows
        ]

        teams, stride = self.config.teams, io.b.param("splits") * self.config.turn
        line, column = divmod(io.b.invocation, teams)
        sizes = {"k": form.size, "v": form.value_size}
        lines = [
            (name, line + at)
            for name, size in sizes.items()
            for at in range(0, size, self.config.row_groups)
        ]

        def fetch(name: str, own: Value, first: Value) -> Value:
            wide = Access(io.access(name).dtype, "wide")
            port = Port(io.b, name, wide, form.halves, words=io.words(name))
            start = port.row([batch, typed(0, head.type), head // form.group])
            start += minimum(own, sizes[name] - 1) * io.b.param(f"{name}_step")
            return vector(port.read(start, minimum(first + column * 4, run.length - 4), 4))

        held = [Var(fetch(*it, begin)) for it in lines]
        softmaxes = [Softmax(form.value_size) for _ in rows]
        with loop(begin, run.length, stride) as first:
            barrier()
            for (name, own), four in zip(lines, held, strict=True):
                with when(own < sizes[name]):
                    shared[(own + form.size * (name == "v")) * teams + column] = four.value
                four.value = fetch(name, own, first + stride)
            barrier()
            position = first + team * 4
            with when(position < run.length):
                dots = [[typed(0.0, f32)] * 4 for _ in rows]
                for i in range(form.size):
                    keys = shared[team + i * teams]
                    for sums, query in zip(dots, queries, strict=True):
                        sums[:] = (fma(query[i], *it) for it in zip(keys, sums, strict=True))
                values = [shared[team + (form.size + i) * teams] for i in range(form.value_size)]
                for row, sums, softmax in zip(rows, dots, softmaxes, strict=True):
                    scores = [adjusted(io, dot, row, position + i) for i, dot in enumerate(sums)]
                    softmax.add(scores, reduce(maximum, scores), list(zip(*values, strict=True)))
        return softmaxes
