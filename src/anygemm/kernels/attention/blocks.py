"""What `attend_staged` and `attend_packed` share: a block of rows under a running softmax.

A *row* is one query head of one token, and a workgroup's rows share a key head. Heads are cut
into *slices*, so that a worker's queries and sums stay in registers at any size. Each slice's
share of the scores passes through shared memory, and the weights come back that way. A turn's
keys are stored a turn before its values, so that two barriers order everything.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Any, ClassVar

from anygemm.kernels.attention.operands import Form, Ports, RunInfo
from anygemm.kernels.attention.softmax import LOWEST, UNSEEN, Result, adjusted
from anygemm.kernels.attention.staging import Stager
from anygemm.lang import (
    Builder,
    Index,
    Program,
    Value,
    Var,
    barrier,
    exp2,
    f32,
    loop,
    maximum,
    minimum,
    select,
    typed,
    when,
)

Join = Callable[[Value, Value], Value]


@dataclass(frozen=True)
class BlockKernel(ABC):
    """The grid is (key heads × splits, blocks of rows, runs); rows count [token][head]."""

    name: ClassVar[str]
    least_own: ClassVar[int]  # the scores of a row that one invocation weighs
    form: Form
    config: Any

    @property
    def operands(self) -> tuple[str, ...]:
        return self.form.attending_operands

    @property
    def width(self) -> int:
        return self.form.kv_heads

    @property
    def team(self) -> int:
        """The invocations that weigh one row."""
        config = self.config
        most: int = min(config.invocations // config.rows, config.turn // self.least_own)
        return 1 << most.bit_length() - 1

    def slice(self, name: str) -> int:
        """The elements of "k" or "v" in one. The last may pass the end of a head."""
        size, grain = self.form.size if name == "k" else self.form.value_size, self.config.grain
        elements: int = -(-size // (self.config.slices * grain)) * grain
        return elements

    def octets(self, name: str) -> int:
        count: int = self.slice(name) * self.config.slices // 8
        return count

    @property
    def staged_registers(self) -> int:
        share = (-(-self.config.turn * self.octets(it) // self.config.invocations) for it in "kv")
        count: int = sum(share) * (4 if self.form.packed else 8)
        return count

    def workgroups(self, tokens: int) -> int:
        count: int = -(-tokens * self.form.group // self.config.rows)
        return count

    def tokens_of(self, workgroups: range) -> range:
        rows, group = self.config.rows, self.form.group
        return range(workgroups.start * rows // group, -(-workgroups.stop * rows // group))

    @abstractmethod
    def products(self, rows: "Rows") -> "Products": ...

    def program(self) -> Program:
        form, config = self.form, self.config
        with Builder(
            self.name,
            config.invocations,
            subgroup_size=config.subgroup_size or None,
            f16_subnormals=form.halves.subnormals,
        ) as b:
            io = Ports(b, form, ["y", "parts"])
            run = RunInfo(io, b.workgroup[2] + b.param("first_run"))
            # The last tokens have the most to do, so they start first.
            first = (b.param("last_workgroup") - b.workgroup[1]) * config.rows
            with when(first // form.group < run.count):
                self._attend(Rows(io, run, first))
        return b.program

    def _attend(self, rows: "Rows") -> None:
        io, turn = rows.io, self.config.turn
        low, stop = rows.seen(0)[0], rows.seen(self.config.rows - 1)[1]
        begin, stride = (low // turn + rows.split) * turn, io.b.param("splits") * turn
        octets = {name: self.octets(name) for name in "kv"}
        stager = Stager(io, rows.run, rows.kv_head, turn, (low, stop), begin, octets)
        for name in "kv":
            stager.fetch(begin, stride, name)
        products = self.products(rows)
        softmax = RowSoftmax(self, rows, products)

        def advance(name: str, coming: Value) -> None:
            for held in stager.held(name):
                products.stage(*held)
            stager.fetch(coming, stride, name)

        advance("k", begin + stride)
        barrier()
        with loop(begin, stop, stride) as first:
            products.score()
            barrier()
            advance("v", first + stride)
            advance("k", first + 2 * stride)
            softmax.weigh(first)
            barrier()
            products.add_values()
        products.write(softmax)


class Rows:
    """Those past the end of the run repeat its last token."""

    def __init__(self, io: Ports, run: RunInfo, first: Value) -> None:
        self.io, self.run, self._first = io, run, first
        self.split, self.kv_head = divmod(io.b.workgroup[0], io.form.kv_heads)

    def exists(self, row: Value) -> Value:
        return (self._first + row) // self.io.form.group < self.run.count

    def head(self, row: Value) -> list[Value]:
        """Its indices in q and y."""
        group = self.io.form.group
        own = self.kv_head * group + (self._first + row) % group
        return [*self.run.indices(self._token(row)), own]

    def position(self, row: Index) -> Value:
        return self.run.position(self._token(row))

    def seen(self, row: Index) -> tuple[Value, Value]:
        return self.run.seen(self.position(row))

    def result(self, row: Value, *statistics: Value) -> Result:
        *batch, seat, _ = head = self.head(row)
        seat = batch[0] * self.run.count + seat if batch else seat
        return Result(self.io, head, seat, self.split, *statistics)

    def _token(self, row: Index) -> Value:
        return minimum((self._first + row) // self.io.form.group, self.run.count - 1)


class Products(ABC):
    """The two products, and the shared memory around them. Making one loads the queries."""

    row: Value  # that this invocation weighs; past the last if it has none
    member: Value  # of that row's team

    @abstractmethod
    def stage(self, name: str, line: Value, octet: Value, loaded: Sequence[Value]) -> None: ...

    @abstractmethod
    def score(self) -> None: ...

    @abstractmethod
    def scores(self, quad: Value) -> Value:
        """Four of this invocation's row, summed over the slices."""

    @abstractmethod
    def along_row(self, join: Join, value: Value) -> Value:
        """Joined over the team. Every invocation must call it."""

    @abstractmethod
    def give(self, column: Value, weights: Sequence[Value], shrink: Value) -> None:
        """A row's weights from `column`, and the factor for its earlier sums."""

    @abstractmethod
    def add_values(self) -> None: ...

    @abstractmethod
    def write(self, softmax: "RowSoftmax") -> None: ...


class RowSoftmax:
    def __init__(self, kernel: BlockKernel, rows: Rows, products: Products) -> None:
        self._kernel, self._rows, self._products = kernel, rows, products
        self.own: int = kernel.config.turn // kernel.team
        self.column = products.member * self.own
        self._row_max, self._row_sum = Var(typed(LOWEST, f32)), Var(typed(0.0, f32))

    def if_weighing(self) -> AbstractContextManager[None]:
        config = self._kernel.config
        is_full = config.rows * self._kernel.team == config.invocations
        return nullcontext() if is_full else when(self._products.row < config.rows)

    def weigh(self, first: Value) -> None:
        held = [Var(typed(UNSEEN, f32)) for _ in range(self.own)]
        with self.if_weighing():
            for var, score in zip(held, self._masked(first + self.column), strict=True):
                var.value = score
        scores, before = [it.value for it in held], self._row_max.value
        row_max = self._products.along_row(maximum, reduce(maximum, scores, before))
        with self.if_weighing():
            shrink, weights = exp2(before - row_max), [exp2(it - row_max) for it in scores]
            self._row_max.value = row_max
            self._row_sum.value = sum(weights, self._row_sum.value * shrink)
            self._products.give(self.column, weights, shrink)

    def statistics(self) -> tuple[Value, Value]:
        """Every invocation must call it."""
        return self._row_max.value, self._products.along_row(add, self._row_sum.value)

    def _masked(self, first: Value) -> list[Value]:
        rows, row, found = self._rows, self._products.row, []
        (low, stop), head = rows.seen(row), rows.head(row)
        below, count = maximum(low, first) - first, maximum(stop, first) - first
        quads = (self._products.scores(self.column // 4 + i) for i in range(self.own // 4))
        for i, score in enumerate(x for quad in quads for x in quad):
            seen = (count > i) & (below <= i) if rows.io.form.window else count > i
            position = minimum(first + i, rows.run.length - 1)
            found.append(select(seen, adjusted(rows.io, score, head, position), UNSEEN))
        return found
