"""`rows`: softmax, a norm, a scan or a reduction along the last axis, between two formulas.

A team of invocations takes each row and holds it in registers, so that it is read once. A row too
long for that is read again for each pass.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

from anygemm.core.ops.elementwise import PLACES, REDUCTIONS, RESULT, SCANS, RowKind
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
    is_nan,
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
    "prod": operator.mul,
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
            elif self.kind in PLACES:
                row.write_one(row.place_of(row.joined(self.kind.removeprefix("arg"))))
            elif self.kind in SCANS:
                row.scan(self.kind.removeprefix("cum"))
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
        """The sum, product, maximum or minimum over the whole row, in every member of the team."""
        total, join = Var(self._neutral(how)), _JOINS[how]

        def add(_column: Value, values: list[Value]) -> None:
            total.value = join(total.value, reduce(join, map(change, values)))

        self._visit(add)
        return self._gathered(total.value, join)

    def place_of(self, extreme: Value) -> Value:
        """The first column that holds it. It is NaN if any is."""
        first = Var(self._length - 1)

        def look(column: Value, values: list[Value]) -> None:
            for i, x in enumerate(values):
                found = x.eq(extreme)
                if x.type.is_float:  # a driver may take any number to equal NaN
                    found = found & (extreme.bitcast(u32) << 1 <= INFINITY << 1) | is_nan(x)
                first.value = select(found, minimum(first.value, column + i), first.value)

        self._visit(look)
        return self._gathered(first.value, minimum)

    def scan(self, how: str) -> None:
        """Each member takes a stretch of the row, and starts from the totals of those before."""
        b, team, join = self._b, self._spec.team, _JOINS[how]
        each = (self._length + team - 1) // team
        start = minimum(self._member * each, self._length)
        stop, total = minimum(start + each, self._length), Var(self._neutral(how))
        with loop(start, stop) as column:
            total.value = join(total.value, self._read(column)[0])
        totals = b.shared("totals", total.value.type, INVOCATIONS)
        totals[b.invocation] = total.value
        barrier()
        total.value = self._neutral(how)
        with loop(b.invocation - self._member, b.invocation) as earlier:
            total.value = join(total.value, totals[earlier])
        with when(self._exists), loop(start, stop) as column:
            total.value = join(total.value, self._read(column)[0])
            results = self._formulas.at(self._spec.after, column, 1, {RESULT: [total.value]})
            self._y.write(self._start, column, results)

    def _gathered(self, result: Value, join: Callable[[Value, Value], Value]) -> Value:
        b, spacing = self._b, 1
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
        kind = (self._held[0][1] if self._held else self._read(typed(0, u32)))[0].type
        if how in ("sum", "prod"):
            return typed(int(how == "prod"), kind)
        if kind.is_float:
            return from_bits(INFINITY | 1 << 31 if how == "max" else INFINITY)
        return typed(1 << 31 if how == "max" else (1 << 31) - 1, u32).bitcast(i32)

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
