"""`prepare_int8`: the pre-pass that rounds each slice of x to bytes, in the order they are read."""

from dataclasses import dataclass
from functools import reduce

from anygemm.kernels.matmul.parts.activations import Input, InputReader
from anygemm.kernels.matmul.parts.scaling import factor_of, magnitude_bits
from anygemm.kernels.matmul.parts.weights import RunPlace
from anygemm.kernels.matmul.quantized.slices import LARGEST_BYTE, SliceOrder
from anygemm.lang import (
    Builder,
    Program,
    Value,
    barrier,
    f32,
    fma,
    maximum,
    typed,
    u32,
    u32x4,
    vector,
    when,
)
from anygemm.lang.tables import lookup

_INVOCATIONS = 64
_ROUNDER = 1.5 * 2.0**23  # added to a small number, it leaves the nearest integer in the low bits


@dataclass(frozen=True)
class PrepareInt8:
    """An invocation takes a slice. For a norm, every workgroup sums its whole row's squares."""

    name = "prepare_int8"
    x: Input
    order: SliceOrder
    f16_subnormals: bool

    def grid(self, tokens: int, k_tiles: int) -> tuple[int, int, int]:
        return tokens, -(-k_tiles * self.order.in_a_k_tile // _INVOCATIONS), 1

    def program(self) -> Program:
        order, format = self.order, self.order.format
        with Builder(self.name, _INVOCATIONS, f16_subnormals=self.f16_subnormals) as b:
            x, prepared = InputReader(b, self.x), b.buffer("prepared", u32x4, writable=True)
            token, k_tiles = b.workgroup[0], b.param("k_tiles")
            number = b.workgroup[1] * _INVOCATIONS + b.invocation
            run, which = divmod(number, len(order.octets))
            first_k = RunPlace.of(format, run, 1, 0).first_k(format)
            values: list[Value] = []
            for alike in zip(*order.octets, strict=True):
                row, k = x.row(token), first_k + lookup([format.octets[at] for at in alike], which)
                values += x.weighted(x.octet(row, k), k) if x.has_norm else x.octet(row, k)
            if x.has_norm:
                scale = x.norm_scale(_workgroup_sum(b, x.share_of_squares(row, 4)))
                values = [value * scale for value in values]
            largest = reduce(maximum, map(magnitude_bits, values))
            words = _rounded(values, largest)
            at = order.place(token // order.tokens, k_tiles, number, token % order.tokens)
            with when(number < k_tiles * order.in_a_k_tile):
                prepared[2 * at], prepared[2 * at + 1] = vector(words[:4]), vector(words[4:])
                prepared.view(u32)[b.param("x_scales") + at] = largest
        return b.program


def _workgroup_sum(b: Builder, own: Value) -> Value:
    """In two rounds of eight, with no use of subgroups."""
    for spacing in (1, 8):
        shared = b.shared(f"sums{spacing}", f32, _INVOCATIONS)
        shared[b.invocation] = own
        barrier()
        first, *others = (shared[(b.invocation & ~(7 * spacing)) + i * spacing] for i in range(8))
        own = sum(others, first)
    return own


def _rounded(values: list[Value], largest: Value) -> list[Value]:
    """Words of four bytes. A power of two comes first, since a far divisor's inverse may flush."""
    near = factor_of(256 - maximum(largest >> 23, 2))
    gain = typed(float(LARGEST_BYTE), f32) / maximum(largest.bitcast(f32) * near, 2.0**-64)
    codes = [fma(value * near, gain, _ROUNDER).bitcast(u32) & 0xFF for value in values]
    return [
        codes[i] | codes[i + 1] << 8 | codes[i + 2] << 16 | codes[i + 3] << 24
        for i in range(0, len(codes), 4)
    ]
