"""`suppress`: greedy non-maximum suppression, with a workgroup for each row of sorted boxes.

In each iteration the first undecided box is kept, and those that overlap it are dropped. A box's
state is in y, where only one invocation ever touches it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from anygemm.kernels.elementwise.access import INVOCATIONS, Access, Halves, Port, workgroup_number
from anygemm.lang import (
    Builder,
    Program,
    Value,
    Var,
    barrier,
    f32,
    i32,
    loop,
    maximum,
    minimum,
    select,
    typed,
    u32,
    when,
)

_UNDECIDED = -1
_FAN_IN = 16


def _overlap(own: Sequence[Value], other: Sequence[Value]) -> Value:
    """The intersection over the union, of boxes given by two opposite corners."""
    both, areas = typed(1.0, f32), [typed(1.0, f32)] * 2
    for axis in (0, 1):
        lows, highs = (
            [end(it[axis], it[axis + 2]) for it in (own, other)] for end in (minimum, maximum)
        )
        both *= maximum(minimum(*highs) - maximum(*lows), 0.0)
        areas = [area * (high - low) for area, high, low in zip(areas, highs, lows, strict=True)]
    return select(both > 0.0, both / (areas[0] + areas[1] - both), 0.0)


def _least(b: Builder, own: Value) -> Value:
    """Of the whole workgroup."""
    each, groups = b.shared("each", u32, INVOCATIONS), b.shared("groups", u32, INVOCATIONS)
    each[b.invocation] = own
    barrier()
    first = b.invocation & ~(_FAN_IN - 1)
    groups[b.invocation] = reduce(minimum, [each[first + i] for i in range(_FAN_IN)])
    barrier()
    return reduce(minimum, [groups[i] for i in range(0, INVOCATIONS, _FAN_IN)])


@dataclass(frozen=True)
class SuppressKernel:
    name = "suppress"
    boxes: Access
    halves: Halves

    def program(self) -> Program:
        with Builder(self.name, INVOCATIONS, f16_subnormals=self.halves.subnormals) as b:
            boxes = Port(b, "x0", self.boxes, self.halves)
            counts = Port(b, "x1", Access("i32"), self.halves)
            y = Port(b, "y", Access("i32"), self.halves, writable=True)
            row = [workgroup_number(b)]

            def corners(at: Value) -> list[Value]:
                starts = (boxes.row(row) + b.param("pitch") * i for i in range(4))
                return [boxes.read(start, at, 1)[0] for start in starts]

            with when(row[0] < b.param("count")):
                count, states = counts.element(counts.row(row)).bitcast(u32), y.row(row)
                with loop(b.invocation, b.param("length"), INVOCATIONS) as at:
                    y.write(states, at, [select(at < count, typed(_UNDECIDED, i32), 0)])
                first = Var(b.invocation)  # of this invocation's undecided boxes
                with loop(0, minimum(count, b.param("most"))):
                    kept = _least(b, first.value)
                    best, start = corners(minimum(kept, count - 1)), first.value
                    first.value = count
                    with loop(start, count, INVOCATIONS) as at:  # noqa: SIM117
                        with when(y.read(states, at, 1)[0].eq(_UNDECIDED)):
                            overlaps = _overlap(best, corners(at)) > b.param("limit").bitcast(f32)
                            state = select(overlaps, typed(0, i32), _UNDECIDED)
                            state = select(at.eq(kept), 1, state)
                            y.write(states, at, [state])
                            first.value = minimum(first.value, select(state < 0, at, count))
                with loop(first.value, count, INVOCATIONS) as at:  # none of these is kept
                    y.write(states, at, [typed(0, i32)])
        return b.program
