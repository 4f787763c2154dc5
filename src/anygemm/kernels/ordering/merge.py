"""`merge`: one pass of a stable merge sort, on the places of a row's elements.

Each invocation finds by bisection how many elements of the neighbouring run come before its own.
"""

from collections.abc import Callable
from dataclasses import dataclass

from anygemm.kernels.elementwise.access import (
    INVOCATIONS,
    Access,
    Halves,
    Port,
    unravel,
    workgroup_number,
)
from anygemm.kernels.elementwise.functions import is_nan
from anygemm.lang import Builder, Program, Value, Var, i32, loop, minimum, select, typed, u32, when


def leading(b: Builder, length: Value, holds: Callable[[Value], Value]) -> Value:
    """For how many places something holds, if those come first. `length` is under 2^`bits`."""
    count, bits = Var(typed(0, u32)), b.param("bits")
    with loop(0, bits) as bit:
        more = count.value + (typed(1, u32) << bits - 1 - bit)
        with when(more <= length):
            count.value = select(holds(more - 1), more, count.value)
    return count.value


def _key(x: Value) -> Value:
    """Integers in the order of the numbers. The zeros are equal, and NaN is the largest."""
    if not x.type.is_float:
        return x
    size = x.bitcast(i32) & 0x7FFFFFFF
    return select(is_nan(x), 0x7FFFFFFF, select(x.bitcast(i32) < 0, 0 - size, size))


@dataclass(frozen=True)
class MergeKernel:
    name = "merge"
    values: Access
    is_first: bool  # so that there is no order `x1` yet
    descending: bool
    halves: Halves

    def program(self) -> Program:
        with Builder(self.name, INVOCATIONS, f16_subnormals=self.halves.subnormals) as b:
            values = Port(b, "x0", self.values, self.halves)
            order = None if self.is_first else Port(b, "x1", Access("i32"), self.halves)
            y = Port(b, "y", Access("i32"), self.halves, writable=True)
            number = workgroup_number(b) * INVOCATIONS + b.invocation
            with when(number < b.param("count")):
                *row, column = unravel(b, number, 2)

                def place(at: Value) -> Value:
                    return order.read(order.row(row), at, 1)[0].bitcast(u32) if order else at

                def key(at: Value) -> Value:
                    found = _key(values.read(values.row(row), place(at), 1)[0])
                    return -1 - found if self.descending else found

                run, length, own = b.param("run"), b.param("size1"), key(column)
                other = minimum(column & 0 - run ^ run, length)
                is_right = (column & run).ne(0)

                def is_before(at: Value) -> Value:
                    theirs = key(other + at)
                    return (theirs < own) | is_right & theirs.eq(own)

                before = leading(b, minimum(run, length - other), is_before)
                y.write(y.row(row), column - (column & run) + before, [place(column)])
        return b.program
