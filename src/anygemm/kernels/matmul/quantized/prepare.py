"""`prepare`: the pre-pass that scales each token into f16's range and reorders it for a kernel.

A workgroup takes one part of a token. It keeps as much in registers as it can between finding the
largest magnitude and converting, since for few tokens the time is all latency. It also applies
the product's prologue.
"""

from dataclasses import dataclass
from functools import reduce

from anygemm.kernels.matmul.parts.activations import Input, InputReader, add_squares
from anygemm.kernels.matmul.parts.prepared import PreparedOrder, narrow_octet
from anygemm.kernels.matmul.parts.scaling import exponent_for, factor_of, magnitude_bits
from anygemm.lang import (
    Builder,
    Program,
    Value,
    Var,
    barrier,
    f32,
    loop,
    maximum,
    minimum,
    select,
    subgroup_add,
    subgroup_max,
    typed,
    u32,
    u32x4,
    when,
)

SQUARED_TOGETHER = 2  # octets for each invocation


@dataclass(frozen=True)
class Prepare:
    name = "prepare"
    x: Input
    order: PreparedOrder
    f16_subnormals: bool
    subgroup_size: int
    subgroups: int  # at most `subgroup_size`
    held: int  # octets for each invocation
    clears: bool = False  # the counters of a product that joins its splits

    def grid(self, tokens: int, k_tiles: int) -> tuple[int, int, int]:
        return tokens, self.order.parts, 1

    def program(self) -> Program:
        order, threads = self.order, self.subgroups * self.subgroup_size
        with Builder(
            self.name, threads, subgroup_size=self.subgroup_size, f16_subnormals=self.f16_subnormals
        ) as b:
            x, prepared = InputReader(b, self.x), b.buffer("prepared", u32x4, writable=True)
            token, k_tiles = b.workgroup[0], b.param("k_tiles")
            part = b.workgroup[1] if order.parts > 1 else 0
            own_k_tiles = (k_tiles + (order.parts - 1) - part) // order.parts
            row, count = x.row(token), own_k_tiles * order.k_tile_octets

            def place(item: Value) -> tuple[Value, Value, Value]:
                k_tile, octet, lane = order.place(item)
                return k_tile * order.parts + part, octet, lane

            def read(item: Value, squares: Var[Value] | None = None) -> list[Value]:
                k = order.first_k(*place(item))
                values = x.octet(row, k)
                if not x.has_norm:
                    return values
                if squares and order.parts == 1:
                    squares.value = add_squares(values, squares.value)
                return x.weighted(values, k)

            def write(item: Value, values: list[Value]) -> None:
                values = values if scale is None else [value * scale for value in values]
                prepared[order.at(token, k_tiles, *place(item))] = narrow_octet(values, factor)

            items = [b.invocation + i * threads for i in range(self.held)]
            squares = Var(typed(0.0, f32)) if x.has_norm else None
            held, rest = [read(item, squares) for item in items], b.invocation + self.held * threads
            if squares and order.parts > 1:  # every part sums the whole row
                squares.value = x.share_of_squares(row, SQUARED_TOGETHER)
            largest = Var(largest_of([value for values in held for value in values]))
            with loop(rest, count, threads) as item:
                largest.value = maximum(largest.value, largest_of(read(item, squares)))
            bound, total = over_workgroup(b, largest.value, squares.value if squares else None)
            scale = None if total is None else x.norm_scale(total)
            if scale is not None:
                bound = magnitude_bits(bound.bitcast(f32) * scale)
            exponent = exponent_for(bound)
            factor = factor_of(exponent)

            for item, values in zip(items, held, strict=True):
                with when(item < count):
                    write(item, values)
            with loop(rest, count, threads) as item:
                write(item, read(item))
            with when(b.invocation.eq(0)):
                prepared.view(u32)[b.param("x_scales") + token * order.parts + part] = exponent
            if self.clears:
                counters = b.buffer("counters", u32, writable=True)
                first = (token * order.parts + part) * threads + b.invocation
                with loop(first, b.param("counters"), b.param("m") * order.parts * threads) as at:
                    counters[at] = 0
        return b.program


def over_workgroup(b: Builder, largest: Value, total: Value | None) -> tuple[Value, Value | None]:
    """The maximum of the one and the sum of the other, behind one barrier."""
    assert b.program.subgroup_size
    subgroups = b.program.invocations // b.program.subgroup_size
    largest, total = subgroup_max(largest), None if total is None else subgroup_add(total)
    if subgroups == 1:
        return largest, total
    maxima = b.shared("maxima", u32, subgroups)
    sums = None if total is None else b.shared("sums", f32, subgroups)
    with when(b.lane.eq(0)):
        maxima[b.subgroup] = largest
        if sums and total is not None:
            sums[b.subgroup] = total
    barrier()
    own = minimum(b.lane, subgroups - 1)
    total = subgroup_add(select(b.lane < subgroups, sums[own], 0.0)) if sums else None
    return subgroup_max(maxima[own]), total


def largest_of(values: list[Value]) -> Value:
    return reduce(maximum, map(magnitude_bits, values))
