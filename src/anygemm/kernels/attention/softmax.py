"""The running softmax, in powers of two, and `join_attention`, which ends one that was split."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import reduce
from math import e, log2

from anygemm.kernels.attention.operands import Form, Ports, Token, token_of
from anygemm.kernels.elementwise.functions import tanh
from anygemm.kernels.matmul.parts.functions import GATES
from anygemm.lang import (
    Builder,
    Program,
    Type,
    Value,
    Var,
    exp2,
    f32,
    f32x2,
    fma,
    maximum,
    minimum,
    select,
    subgroup_shuffle,
    typed,
    u32,
    vector,
    when,
)

LOG2_E = log2(e)
LOWEST = -1e30  # of any score that is seen; finite, so that the difference of two is no NaN
UNSEEN = 2 * LOWEST  # has no weight, even in a row that sees nothing else
_MINUS_INFINITY = 0xFF800000
_INVOCATIONS = 128

Part = tuple[Sequence[Value], Value, Value]
"""Some weighted sums of values, their row max and their row sum."""


def adjusted(io: Ports, score: Value, head: Sequence[Value], position: Value) -> Value:
    """After soft-capping and the mask tensor."""
    if io.form.softcap:
        cap = io.form.softcap * LOG2_E
        score = tanh(score * (1 / cap)) * cap
    if not io.form.among("mask"):
        return score
    mask = io.element("mask", head, position)
    if mask.type != f32:
        return select(mask.ne(0), score, UNSEEN)
    score = fma(select(mask < LOWEST, LOWEST, mask), LOG2_E, score)
    return select(
        mask.bitcast(u32).eq(_MINUS_INFINITY), UNSEEN, select(score < LOWEST, LOWEST, score)
    )


def across(join: Callable[[Value, Value], Value], value: Value, lane: Value, *bits: int) -> Value:
    """Joined over the lanes whose ids differ only in these bits."""
    for bit in bits:
        value = join(value, subgroup_shuffle(value, lane ^ 1 << bit))
    return value


class Softmax:
    """Some columns of one head's weighted values, and their weights' sum, under a row max."""

    def __init__(self, columns: int) -> None:
        self.row_max, self.row_sum = Var(typed(LOWEST, f32)), Var(typed(0.0, f32))
        self.totals = [Var(typed(0.0, f32)) for _ in range(columns)]

    def add(
        self, scores: Sequence[Value], highest: Value, values: Sequence[Sequence[Value]]
    ) -> None:
        before = self.row_max.value
        self.row_max.value = row_max = maximum(before, highest)
        shrink, weights = exp2(before - row_max), [exp2(score - row_max) for score in scores]
        self.row_sum.value = sum(weights, self.row_sum.value * shrink)
        for total, column in zip(self.totals, zip(*values, strict=True), strict=True):
            result = total.value * shrink
            for weight, value in zip(weights, column, strict=True):
                result = fma(weight, value, result)
            total.value = result


def joined(parts: Sequence[Part]) -> Part:
    row_max = reduce(maximum, (own_max for _, own_max, _ in parts))
    row_sum = typed(0.0, f32)
    totals = [row_sum] * len(parts[0][0])
    for own_totals, own_max, own_sum in parts:
        weight = exp2(own_max - row_max)
        totals = [fma(own, weight, total) for own, total in zip(own_totals, totals, strict=True)]
        row_sum = fma(own_sum, weight, row_sum)
    return totals, row_max, row_sum


def part_length(form: Form) -> int:
    """In the parts, which are [seat][head][split]: the sums, and then a quad for the row's two."""
    return -(-form.value_size // 4) * 4 + 4


def if_exists(token: Token) -> AbstractContextManager[None]:
    return nullcontext() if token.exists is None else when(token.exists)


class Result:
    """Where one head of one token goes: to y, or as it is to the parts."""

    def __init__(
        self, io: Ports, head: Sequence[Value], seat: Value, split: Value, *row: Value
    ) -> None:
        form, (row_max, row_sum) = io.form, row
        self._io, self._row, self._head = io, row, head
        if form.split:
            part = (seat * form.heads + head[-1]) * io.b.param("splits") + split
            self._start = part * part_length(form)
            return
        if form.among("sinks"):
            above = fma(io.element("sinks", [], head[-1]), LOG2_E, -row_max)
            row_sum += exp2(minimum(above, 120.0))
        self._start = io["y"].row(head)
        self._factor = select(row_sum.eq(0.0), 0.0, typed(1.0, f32) / row_sum)

    def write(self, column: Value, totals: Sequence[Value]) -> None:
        """One, two or four neighbours, from a multiple of their count."""
        io, count, at = self._io, len(totals), self._start + column
        if io.form.split:
            io.words("parts").view(Type("f32", count))[at // count] = vector(totals)
            return
        values, y = [total * self._factor for total in totals], io.access("y")
        if io.form.among("gate"):
            gates = [io.element("gate", self._head, column + i) for i in range(count)]
            values = [x * GATES["sigmoid"](it) for x, it in zip(values, gates, strict=True)]
        if y.along_row != "wide" or count == 4:
            io["y"].write(self._start, column, values)
        elif y.dtype == "f32":
            io.words("y").view(Type("f32", count))[at // count] = vector(values)
        else:
            for i, value in enumerate(values):
                io["y"].store(at + i, value)

    def write_quad(self, column: Value, totals: Value) -> None:
        """As much of it as lies within the head."""
        size = self._io.form.value_size
        count = 1 if size % 4 else 4
        for at in range(0, 4, count):
            with when(column + at < size):
                self.write(column + at, list(totals)[at : at + count])

    def finish(self, is_first: Value) -> None:
        """Of the invocations that share the row, one `is_first`."""
        if self._io.form.split:
            at = (self._start + (part_length(self._io.form) - 4)) // 2
            with when(is_first):
                self._io.words("parts").view(f32x2)[at] = vector(self._row)


@dataclass(frozen=True)
class Join:
    """An invocation takes `columns` of one head. The grid is (blocks, tokens, batch)."""

    name = "join_attention"
    form: Form
    splits: int
    columns: int

    @property
    def operands(self) -> tuple[str, ...]:
        return "parts", *self.form.among("y", "sinks", "gate", "page_table")

    @property
    def width(self) -> int:
        return -(-self.form.heads * self.form.value_size // (self.columns * _INVOCATIONS))

    def program(self) -> Program:
        form, length = self.form, part_length(self.form)
        with Builder(self.name, _INVOCATIONS, f16_subnormals=form.halves.subnormals) as b:
            io = Ports(b, form, ["y"])
            token, number = token_of(io), b.workgroup[0] * _INVOCATIONS + b.invocation
            head, column = divmod(number * self.columns, form.value_size)
            sums, rows = (io.words("parts").view(Type("f32", it)) for it in (self.columns, 2))
            with if_exists(token), when(head < form.heads):
                first, parts = (token.seat * form.heads + head) * (self.splits * length), []
                for at in range(0, self.splits * length, length):
                    row_max, row_sum = rows[first // 2 + (at + length - 4) // 2]
                    own = sums[(first + column) // self.columns + at // self.columns]
                    parts.append((list(own), row_max, row_sum))
                totals, *row = joined(parts)
                result = Result(io, [*token.indices, head], token.seat, typed(0, u32), *row)
                result.write(column, totals)
        return b.program
