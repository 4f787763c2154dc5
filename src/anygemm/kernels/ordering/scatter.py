"""`scatter`: updates the entries of a table that sorted indices name.

Each invocation looks up the updates of its own element, so they apply in order, with no atomics.
"""

from dataclasses import dataclass

from anygemm.kernels.elementwise.access import (
    INVOCATIONS,
    Access,
    Halves,
    Port,
    unravel,
    workgroup_number,
)
from anygemm.kernels.elementwise.functions import FUNCTIONS
from anygemm.kernels.ordering.merge import leading
from anygemm.lang import Builder, Program, Value, Var, i32, loop, maximum, when


@dataclass(frozen=True)
class ScatterKernel:
    name = "scatter"
    table: Access
    updates: Access
    output: Access
    function: str | None
    halves: Halves

    def program(self) -> Program:
        with Builder(self.name, INVOCATIONS, f16_subnormals=self.halves.subnormals) as b:
            table = Port(b, "x0", self.table, self.halves)
            indices = Port(b, "x1", Access("i32"), self.halves)
            updates = Port(b, "x2", self.updates, self.halves)
            y = Port(b, "y", self.output, self.halves, writable=True)
            number = workgroup_number(b) * INVOCATIONS + b.invocation
            with when(number < b.param("count")):
                *row, column = unravel(b, number, 2)
                entry, count = (row[0] + b.param("first")).bitcast(i32), b.param("updates")

                def index(at: Value) -> Value:
                    return indices.element(indices.row([]) + at * b.param("x1_pitch"))

                start = leading(b, count, lambda at: index(at) < entry)
                stop = leading(b, count, lambda at: index(at) <= entry)
                result = Var(table.read(table.row(row), column, 1)[0])
                with loop(start if self.function else maximum(start + 1, stop) - 1, stop) as at:
                    (new,) = updates.read(updates.row([]) + at * b.param("x2_pitch"), column, 1)
                    result.value = (
                        FUNCTIONS[self.function](result.value, new) if self.function else new
                    )
                y.write(y.row(row), column, [result.value])
        return b.program
