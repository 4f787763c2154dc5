"""`rows`: softmax, a norm or a reduction along the last axis, in f32, between two formulas.

A team of invocations takes each row and holds it in registers, so that it is read once. A row too
long for that is read again for each pass.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

from anygemm.core.ops.elementwise import REDUCTIONS, RESULT, RowKind
from anygemm.core.terms import Read, Term, sources
from anygemm.kernels.elementwise.access import (
    INVOCATIONS,
    Access,
    Halves,
    Port,
    unravel,
    workgroup_number,
)
from anygemm.kernels.elementwise.elementwise import Formulas
from anygemm.kernels.elementwise.functions import (
    INFINITY,
    from_bits,
    larger,
    log_of_one_plus,
    smaller,
)
from anygemm.lang import (
    Builder,
    Program,
    Value,
    Var,
    barrier,
    exp,
    f32,
    i32,
    inverse_sqrt,
    loop,
    minimum,
    select,
    typed,
    u32,
    when,
)

_FAN_IN = 16  # the most numbers that one invocation gathers from its team
_MOST_EARLY = 16  # loads held for the formula `after`; more would cost too many registers
_JOINS: dict[str, Callable[[Value, Value], Value]] = {
    "sum": operator.add,
    "max": larger,
    "min": smaller,
}
Change = Callable[[Value], Value]


@dataclass(frozen=True)
class RowsKernel:
    name = "rows"
    kind: RowKind
    before: Term
    after: Term
    inputs: tuple[Access, ...]
    output: Access
    axes: int
    width: int
    team: int  # a power of two
    iterations: int | None  # of `width` elements, that each invocation holds; None if it holds none
    halves: Halves

    def program(self) -> Program:
        with Builder(self.name, INVOCATIONS, f16_subnormals=self.halves.subnormals) as b:
            row = _Row(b, self)
            length = b.param("length").to(f32)
            if self.kind == "mean":
                row.write_one(row.joined("sum") / length)  # 41 × (1 / 41) falls short of 1
            elif self.kind in REDUCTIONS:
                row.write_one(row.joined(self.kind))
            elif self.kind == "norm":
                share = typed(1.0, f32) / length
                mean = row.joined("sum") * share
                variance = row.joined("sum", lambda x: (x - mean) * (x - mean)) * share
                scale = inverse_sqrt(variance + b.param("epsilon").bitcast(f32))
                row.write(lambda x: (x - mean) * scale)
            elif self.kind == "rms":
                square = row.joined("sum", lambda x: x * x) / length
                scale = inverse_sqrt(square + b.param("epsilon").bitcast(f32))
                row.write(lambda x: x * scale)
            elif self.kind == "softmax":
                top = row.joined("max")
                scale = typed(1.0, f32) / row.joined("sum", lambda x: exp(x - top))
                row.write(lambda x: exp(x - top) * scale)
            else:  # the largest term is 1, and would swamp the others if it were summed with them
                top = row.joined("max")
                ties = row.joined("sum", lambda x: select((x - top).eq(0.0), typed(1.0, f32), 0.0))
                rest = row.joined("sum", lambda x: select((x - top).eq(0.0), 0.0, exp(x - top)))
                logarithm = log_of_one_plus(ties - 1.0 + rest)
                row.write(lambda x: x - top - logarithm)
        return b.program


class _Row:
    """One invocation's part of its team's row. Spare teams repeat the last row, and store none."""

    def __init__(self, b: Builder, spec: RowsKernel) -> None:
        self._b, self._spec, self._length = b, spec, b.param("length")
        self._y = Port(b, "y", spec.output, spec.halves, writable=True)
        number = workgroup_number(b) * (INVOCATIONS // spec.team) + b.invocation // spec.team
        self._exists, self._member = number < b.param("count"), b.invocation % spec.team
        indices = unravel(b, minimum(number, b.param("count") - 1), spec.axes - 1)
        self._formulas = Formulas(b, spec.inputs, spec.halves, indices)
        self._start = self._y.row(indices)
        columns = [(self._member + i * spec.team) * spec.width for i in range(spec.iterations or 0)]
        self._held = [(it, self._read(minimum(it, self._length - spec.width))) for it in columns]
        # What `after` reads is loaded now, so that the team waits for memory only once.
        later = [it for it in sources(spec.after) if it != RESULT]
        early = later if len(later) * len(columns) <= _MOST_EARLY else []
        inside = [minimum(it, self._length - spec.width) for it in columns if early]
        self._early = [
            {it: self._formulas.at(Read(it), at, spec.width) for it in early} for at in inside
        ]

    def _read(self, column: Value) -> list[Value]:
        return self._formulas.at(self._spec.before, column, self._spec.width)

    def _visit(self, use: Callable[[Value, list[Value]], None]) -> None:
        spec = self._spec
        for column, values in self._held:
            with when(column < self._length):
                use(column, values)
        if spec.iterations is None:
            with loop(self._member * spec.width, self._length, spec.team * spec.width) as column:
                use(column, self._read(column))

    def joined(self, how: str, change: Change = lambda x: x) -> Value:
        """The sum, maximum or minimum over the whole row, in every member of the team."""
        total, join = Var(self._neutral(how)), _JOINS[how]

        def add(_column: Value, values: list[Value]) -> None:
            total.value = join(total.value, reduce(join, map(change, values)))

        self._visit(add)
        b, result, spacing = self._b, total.value, 1
        while spacing < self._spec.team:
            count = min(self._spec.team // spacing, _FAN_IN)
            shared = b.shared(f"gathered{len(b.program.shared)}", result.type, INVOCATIONS)
            shared[b.invocation] = result
            barrier()
            first = b.invocation & ~(count * spacing - 1)
            result = reduce(join, [shared[first + i * spacing] for i in range(count)])
            spacing *= count
        return result

    def _neutral(self, how: str) -> Value:
        if self._spec.output.dtype in ("f32", "f16"):
            return from_bits({"sum": 0, "max": INFINITY | 1 << 31, "min": INFINITY}[how])
        return typed({"sum": 0, "max": 1 << 31, "min": (1 << 31) - 1}[how], u32).bitcast(i32)

    def write(self, change: Change) -> None:
        early = iter(self._early)

        def store(column: Value, values: list[Value]) -> None:
            given = {RESULT: [change(x) for x in values], **next(early, {})}
            results = self._formulas.at(self._spec.after, column, len(values), given)
            self._y.write(self._start, column, results)

        with when(self._exists):
            self._visit(store)

    def write_one(self, result: Value) -> None:
        with when(self._exists & self._member.eq(0)):
            self._y.store(self._start, result)
