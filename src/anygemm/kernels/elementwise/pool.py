"""`pool`: the maximum or mean of a window that slides over the last two axes."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from anygemm.core.ops.elementwise import Slide
from anygemm.kernels.elementwise.access import (
    INVOCATIONS,
    Access,
    Halves,
    Port,
    unravel,
    workgroup_number,
)
from anygemm.kernels.elementwise.functions import INFINITY, from_bits, larger
from anygemm.lang import Builder, Program, Value, Var, f32, loop, maximum, select, typed, when

_MOST_UNROLLED = 7  # taps of a window's row, whose loads are then in flight together


@dataclass(frozen=True)
class PoolKernel:
    """An invocation computes one element of y [batch, channels, height, width]."""

    name = "pool"
    averages: bool
    counts_padding: bool
    slides: tuple[Slide, ...]
    input: Access
    output: Access
    halves: Halves

    def program(self) -> Program:
        with Builder(self.name, INVOCATIONS, f16_subnormals=self.halves.subnormals) as b:
            x = Port(b, "x0", self.input, self.halves)
            y = Port(b, "y", self.output, self.halves, writable=True)
            number = workgroup_number(b) * INVOCATIONS + b.invocation
            with when(number < b.param("count")):
                *indices, column = unravel(b, b.param("first") + number, 4)
                y.write(y.row(indices), column, [self._window(b, x, [*indices, column])])
        return b.program

    def _window(self, b: Builder, x: Port, indices: list[Value]) -> Value:
        neutral = typed(0.0, f32) if self.averages else -from_bits(INFINITY)
        total, counted = Var(neutral), Var(typed(0.0, f32))
        with loop(0, self.slides[0].taps) as down, _taps(self.slides[1].taps) as taps:
            row, row_inside, row_counts = self._place(b, 0, indices[2], down)
            start = x.row([*indices[:2], row])
            for across in taps:
                column, inside, counts = self._place(b, 1, indices[3], across)
                value = select(row_inside & inside, x.read(start, column, 1)[0], neutral)
                if self.averages:
                    total.value += value
                    counted.value += select(row_counts & counts, typed(1.0, f32), 0.0)
                else:
                    total.value = larger(total.value, value)
        # A dilated window may cover only padding.
        return total.value / maximum(counted.value, 1.0) if self.averages else total.value

    def _place(self, b: Builder, axis: int, index: Value, tap: Value | int) -> tuple[Value, ...]:
        """A safe index in x, whether the tap is inside x, and whether a mean counts it."""
        slide, size = self.slides[axis], b.param(f"x_size{axis}")
        padded = index * slide.stride + tap * slide.dilation
        inside = padded - slide.before < size  # a place before the start wraps round
        counts = padded < size + (slide.before + slide.after) if self.counts_padding else inside
        return select(inside, padded - slide.before, 0), inside, counts


@contextmanager
def _taps(count: int) -> Iterator[list[Value | int]]:
    if count <= _MOST_UNROLLED:
        yield list(range(count))
    else:
        with loop(0, count) as tap:
            yield [tap]
