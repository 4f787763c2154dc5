"""`prepare`: the pre-pass that scales each token into f16's range and reorders it for a kernel.

A workgroup takes one part of a token. It keeps as much in registers as it can between finding the
largest magnitude and converting, since for few tokens the time is all latency.
"""

from dataclasses import dataclass
from functools import reduce

from anygemm.kernels.matmul.parts.activations import Input, InputReader
from anygemm.kernels.matmul.parts.output import ACTIVATIONS
from anygemm.kernels.matmul.parts.prepared import PreparedOrder, narrow_octet
from anygemm.kernels.matmul.parts.scaling import exponent_for, factor_of, magnitude_bits
from anygemm.lang import (
    Builder,
    Program,
    Value,
    Var,
    barrier,
    loop,
    maximum,
    minimum,
    subgroup_max,
    u32,
    u32x4,
    when,
)


@dataclass(frozen=True)
class Prepare:
    name = "prepare"
    x: Input
    order: PreparedOrder
    f16_subnormals: bool
    subgroup_size: int
    subgroups: int  # at most `subgroup_size`
    held: int  # octets for each invocation
    gated: bool = False
    """A row of x is K gates and then K more values, and what counts is silu(gate) × value."""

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

            def read(item: Value) -> list[Value]:
                k = order.first_k(*place(item))
                if not self.gated:
                    return x.octet(row, k)
                pairs = zip(x.octet(row, k), x.octet(x.row(token, b.param("k")), k), strict=True)
                return [ACTIVATIONS["silu"](gate) * up for gate, up in pairs]

            def write(item: Value, values: list[Value]) -> None:
                prepared[order.at(token, k_tiles, *place(item))] = narrow_octet(values, factor)

            items = [b.invocation + i * threads for i in range(self.held)]
            held, rest = [read(item) for item in items], b.invocation + self.held * threads
            largest = Var(_largest([value for values in held for value in values]))
            with loop(rest, count, threads) as item:
                largest.value = maximum(largest.value, _largest(read(item)))
            exponent = exponent_for(self._workgroup_max(b, largest.value))
            factor = factor_of(exponent)

            for item, values in zip(items, held, strict=True):
                with when(item < count):
                    write(item, values)
            with loop(rest, count, threads) as item:
                write(item, read(item))
            with when(b.invocation.eq(0)):
                prepared.view(u32)[b.param("x_scales") + token * order.parts + part] = exponent
        return b.program

    def _workgroup_max(self, b: Builder, own: Value) -> Value:
        of_subgroup = subgroup_max(own)
        if self.subgroups == 1:
            return of_subgroup
        maxima = b.shared("maxima", u32, self.subgroups)
        with when(b.lane.eq(0)):
            maxima[b.subgroup] = of_subgroup
        barrier()
        return subgroup_max(maxima[minimum(b.lane, self.subgroups - 1)])


def _largest(values: list[Value]) -> Value:
    return reduce(maximum, map(magnitude_bits, values))
