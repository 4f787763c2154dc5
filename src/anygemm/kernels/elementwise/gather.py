"""`gather`: reads a table at indices that are on the device."""

from dataclasses import dataclass

from anygemm.kernels.elementwise.access import (
    INVOCATIONS,
    Access,
    Halves,
    Port,
    unravel,
    workgroup_number,
)
from anygemm.kernels.elementwise.functions import NAN, from_bits
from anygemm.lang import Builder, Program, select, u32, when


@dataclass(frozen=True)
class GatherKernel:
    """The table `x0` and the indices `x1` both come with y's axes.

    Each index moves the table's element by `pitch`. One outside the table gives NaN, or zero.
    The binding holds `held` entries from `first` on; the others are for other dispatches.
    """

    name = "gather"
    table: Access
    indices: Access
    output: Access
    axes: int
    width: int  # 1, unless the indices stand still along the last axis
    halves: Halves

    def program(self) -> Program:
        with Builder(self.name, INVOCATIONS, f16_subnormals=self.halves.subnormals) as b:
            table = Port(b, "x0", self.table, self.halves)
            indices = Port(b, "x1", self.indices, self.halves)
            y = Port(b, "y", self.output, self.halves, writable=True)
            number = workgroup_number(b) * INVOCATIONS + b.invocation
            with when(number < b.param("count")):
                *place, last = unravel(b, number, self.axes)
                column, entries = last * self.width, b.param("entries")
                (signed,) = indices.read(indices.row(place), column, 1)
                index = signed.bitcast(u32) + select(signed < 0, entries, 0)
                is_held = index - b.param("first") < b.param("held")
                row = table.row(place) + select(is_held, index - b.param("first"), 0) * b.param(
                    "pitch"
                )
                values = table.read(row, column, self.width)
                missing = from_bits(NAN) if values[0].type.is_float else 0
                with when(is_held | (index >= entries)):
                    y.write(y.row(place), column, [select(is_held, x, missing) for x in values])
        return b.program
