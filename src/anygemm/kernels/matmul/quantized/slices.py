"""Operands as slices of bytes or of f16, and how their dot products become sums.

A *slice* is up to four octets of a run, 32 numbers, under one scale: their largest magnitude. It
is stored as its packed numbers and then a vector that starts with the scale. Slices of x lie as
[token block][K tile][slice of the run][vector][token][lane].
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import NamedTuple

from anygemm.core.caps import Caps
from anygemm.formats.base import Format, Quantised
from anygemm.formats.quads import EACH_BYTE, Scale, Scaled, narrow_pairs
from anygemm.kernels.matmul.base import Kernel
from anygemm.kernels.matmul.parts.scaling import factor_of, magnitude_bits
from anygemm.kernels.matmul.parts.weights import Decoder
from anygemm.lang import Builder, Index, Value, dot4, f32, fma, maximum, typed, u32, u32x4

LARGEST_BYTE = 127
LARGEST_HALF = 256  # of x
_LOG_HEADROOM = 12  # 32 bytes add up to less than this, so a slice's sum is within its weights
GAIN = 2.0**_LOG_HEADROOM / LARGEST_BYTE
"""What a finished sum of bytes is still to be multiplied by."""
_ROUNDER = 1.5 * 2.0**23  # added to a small number, it leaves the nearest integer in the low bits
_SUMMED = [*range(8)], [*range(4)], [*range(4, 8)]  # the words whose sums follow a scale


@dataclass(frozen=True)
class SliceOrder:
    format: Format
    tokens: int  # in a token block
    lanes: int
    halves: bool = False  # else bytes

    @cached_property
    def octets(self) -> list[list[int]]:
        """Of each slice of a run: the nearest in K, which also keeps those of a scale together."""
        ordered = sorted(range(len(self.format.octets)), key=self.format.octets.__getitem__)
        return [ordered[first : first + 4] for first in range(0, len(ordered), 4)]

    @property
    def vectors(self) -> int:
        return 1 + (len(self.octets[0]) if self.halves else 2)

    @property
    def vector_stride(self) -> int:
        return self.tokens * self.lanes

    def start(self, block: Value, k_tiles: Value, k_tile: Value, which: Index) -> Value:
        """Where one of the run's slices starts, for all tokens and lanes."""
        number = (block * k_tiles + k_tile) * len(self.octets) + which
        return number * (self.vectors * self.vector_stride)

    def scales_at(self, m: int, k_tiles: int) -> int:
        return 0  # they lie among the numbers

    def nbytes(self, m: int, k_tiles: int) -> int:
        block = k_tiles * len(self.octets) * self.vectors * self.vector_stride
        return 16 * -(-m // self.tokens) * block


class SliceReader:
    """The buffer `prepared`, for the grid's token block.

    Tokens past M hold anything. That is harmless: each only reaches its own, unwritten, results.
    """

    def __init__(self, b: Builder, order: SliceOrder) -> None:
        self._b, self._order, self.vectors = b, order, b.buffer("prepared", u32x4)

    def start(self, k_tile: Value, which: int) -> Value:
        return self._order.start(self._b.workgroup[0], self._b.param("k_tiles"), k_tile, which)

    def load(self, start: Value, token: int) -> list[Value]:
        order = self._order
        places = (i * order.vector_stride + token * order.lanes for i in range(order.vectors))
        return [word for at in places for word in self.vectors[start + at]]


def largest_of(values: Sequence[Value]) -> Value:
    """The bits of their largest magnitude."""
    return reduce(maximum, map(magnitude_bits, values))


def _normalised(values: Sequence[Value], largest: Value, top: int) -> tuple[list[Value], Value]:
    """Numbers, and a gain that takes the one for `largest` to `top`.

    A power of two comes first, since a far divisor's inverse may flush.
    """
    near = factor_of(256 - maximum(largest >> 23, 2))
    gain = typed(float(top), f32) / maximum(largest.bitcast(f32) * near, 2.0**-64)
    return [value * near for value in values], gain


def to_bytes(values: Sequence[Value], largest: Value) -> list[Value]:
    """Words of four bytes, in which 127 stands for `largest`."""
    numbers, gain = _normalised(values, largest, LARGEST_BYTE)
    codes = [fma(number, gain, _ROUNDER).bitcast(u32) & 0xFF for number in numbers]
    return [
        codes[i] | codes[i + 1] << 8 | codes[i + 2] << 16 | codes[i + 3] << 24
        for i in range(0, len(codes), 4)
    ]


def to_halves(values: Sequence[Value], largest: Value, top: int) -> list[Value]:
    """Words of two f16, in which `top` stands for `largest`."""
    numbers, gain = _normalised(values, largest, top)
    scaled = [number * gain for number in numbers]
    pairs = [pair for i in range(0, len(scaled), 4) for pair in narrow_pairs(scaled[i : i + 4])]
    return [pair.bitcast(u32) for pair in pairs]


class Group(NamedTuple):
    """The quads of a slice that share a scale: byte − `less`, times `step`, plus `offset`."""

    quads: list[int]
    less: int
    step: Value
    offset: Value | None

    def add(self, xs: Sequence[Value], ws: Sequence[Value], total: Value | None) -> Value:
        """`total` and its share of two slices' product, before the scale of x."""
        product = dot(xs, ws, self.quads).to(f32)
        if self.less:
            product = fma(self._sum(xs), -float(self.less), product)  # whole numbers, so exact
        if self.offset is not None:
            x_sum = self._sum(xs)
            total = x_sum * self.offset if total is None else fma(x_sum, self.offset, total)
        return product * self.step if total is None else fma(product, self.step, total)

    def _sum(self, xs: Sequence[Value]) -> Value:
        if self.quads in _SUMMED:
            return xs[9 + _SUMMED.index(self.quads)].bitcast(f32)
        return byte_sum(xs, self.quads).to(f32)


def decode_slice(decoder: Decoder, octets: Sequence[int]) -> tuple[list[Value], list[Group]]:
    """A slice of weights as eight words of signed bytes, and its groups."""
    words: list[Value] = []
    groups: dict[Scale, Group] = {}
    for quad in (quad for octet in octets for quad in decoder.quads(octet)):
        assert isinstance(quad, Scaled)
        (word, less), scale, unit = quad.signed_bytes(), quad.scale, 2.0**-_LOG_HEADROOM
        if scale not in groups:
            step = scale.add_steps(typed(unit, f32), 0, typed(0.0, f32))
            groups[scale] = (
                Group([], less, step, None)
                if scale.offset is None
                else Group([], 0, step, fma(step, -float(less), scale.offset * unit))
            )
        groups[scale].quads.append(len(words))
        words.append(word)
    return words, list(groups.values())


def add_slice(
    xs: Sequence[Value], ws: Sequence[Value], groups: Sequence[Group], total: Value
) -> Value:
    term = None
    for group in groups:
        term = group.add(xs, ws, term)
    assert term is not None
    return fma(term, xs[8].bitcast(f32), total)


def dot(
    xs: Sequence[Value], ws: Sequence[Value], quads: Sequence[int], start: Value | None = None
) -> Value:
    """Over some words, in 32 bits, where 32 products of bytes always fit."""
    products = [dot4(xs[quad], ws[quad]) for quad in quads]
    return sum(products[1:], products[0]) if start is None else sum(products, start)


def byte_sum(xs: Sequence[Value], quads: Sequence[int]) -> Value:
    return dot(xs, [typed(EACH_BYTE, u32)] * len(xs), quads)


@dataclass(frozen=True)
class Int8Kernel(Kernel):
    precision = "int8"
    is_plain = False

    def refusal(self, caps: Caps) -> str | None:
        if not caps.int8_dot:
            return "the device has no packed dot products, or they are disabled"
        return super().refusal(caps)

    def refusal_for(self, format: Format, caps: Caps) -> str | None:
        if not isinstance(format, Quantised):
            return f"{format.name} weights are not integers"
        return super().refusal_for(format, caps)
