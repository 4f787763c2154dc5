"""Activations as bytes, and how their dot products with codes become sums.

A *slice* is four octets of a run, 32 activations, under one scale: their largest magnitude. Slices
lie as [token block][run][slice][token], two vectors each, and their scales follow in that order.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from anygemm.core.caps import Caps
from anygemm.formats.base import Format, Quantised
from anygemm.formats.quads import EACH_BYTE, Scale, Scaled
from anygemm.kernels.matmul.base import Kernel
from anygemm.kernels.matmul.parts.weights import Decoder
from anygemm.lang import Builder, Index, Value, dot4, f32, fma, minimum, typed, u32, u32x4

LARGEST_BYTE = 127
_LOG_HEADROOM = 12  # 32 bytes add up to less than this, so a slice's sum is within its weights
GAIN = 2.0**_LOG_HEADROOM / LARGEST_BYTE
"""What a finished sum is still to be multiplied by."""


@dataclass(frozen=True)
class SliceOrder:
    format: Format
    tokens: int  # in a token block
    lanes: int

    @cached_property
    def octets(self) -> list[list[int]]:
        """Of each slice of a run: the nearest in K, which also keeps those of a scale together."""
        ordered = sorted(range(len(self.format.octets)), key=self.format.octets.__getitem__)
        return [ordered[first : first + 4] for first in range(0, len(ordered), 4)]

    @property
    def in_a_k_tile(self) -> int:
        return self.lanes * len(self.octets)

    def place(self, block: Value, k_tiles: Value, number: Index, token: Index) -> Value:
        """Of a token's slice, counted along its row."""
        return (block * k_tiles * self.in_a_k_tile + number) * self.tokens + token

    def scales_at(self, m: int, k_tiles: int) -> int:
        """In words."""
        return -(-m // self.tokens) * self.tokens * k_tiles * self.in_a_k_tile * 8

    def nbytes(self, m: int, k_tiles: int) -> int:
        return self.scales_at(m, k_tiles) // 8 * 36


class SliceReader:
    """The buffer `prepared`, for the grid's token block. Tokens past M read as the last."""

    def __init__(self, b: Builder, order: SliceOrder) -> None:
        self._b, self._order, self._vectors = b, order, b.buffer("prepared", u32x4)
        self._last = b.param("m") - 1 - b.workgroup[0] * order.tokens

    def load(self, run: Value, which: int, token: Index) -> list[Value]:
        """Eight words of bytes, and then the bits of their scale."""
        b, number = self._b, run * len(self._order.octets) + which
        at = self._order.place(
            b.workgroup[0], b.param("k_tiles"), number, minimum(self._last, token)
        )
        scale = self._vectors.view(u32)[b.param("x_scales") + at]
        return [*self._vectors[2 * at], *self._vectors[2 * at + 1], scale]


class Group(NamedTuple):
    """The quads of a slice that share a scale: byte − `less`, times `step`, plus `offset`."""

    quads: list[int]
    less: int
    step: Value
    offset: Value | None

    def term(self, dot: Value, x_sum: Value | None) -> Value:
        """From the dot product with centred codes, and the sum of x's bytes as f32."""
        if self.offset is None or x_sum is None:
            return dot.to(f32) * self.step
        return fma(dot.to(f32), self.step, self.offset * x_sum)


def decode_slice(decoder: Decoder, octets: Sequence[int]) -> tuple[list[Value], list[Group]]:
    """A slice of weights as eight words of signed bytes, and its groups."""
    words: list[Value] = []
    groups: dict[Scale, Group] = {}
    for quad in (quad for octet in octets for quad in decoder.quads(octet)):
        assert isinstance(quad, Scaled)
        (word, less), scale, unit = quad.signed_bytes(), quad.scale, 2.0**-_LOG_HEADROOM
        if scale not in groups:
            step = scale.add_steps(typed(unit, f32), 0, typed(0.0, f32))
            groups[scale] = Group(
                [], less, step, None if scale.offset is None else scale.offset * unit
            )
        groups[scale].quads.append(len(words))
        words.append(word)
    return words, list(groups.values())


def dot(
    xs: Sequence[Value], ws: Sequence[Value], group: Group, start: Value | None = None
) -> Value:
    """Over a group's words, in 32 bits, where 32 products of bytes always fit."""
    products = [dot4(xs[quad], ws[quad]) for quad in group.quads]
    return sum(products[1:], products[0]) if start is None else sum(products, start)


def byte_sum(xs: Sequence[Value], group: Group) -> Value:
    return dot(xs, [typed(EACH_BYTE, u32)] * len(xs), group)


@dataclass(frozen=True)
class Int8Kernel(Kernel):
    precision = "int8"
    is_plain = False

    def prepared(self, format: Format) -> SliceOrder:
        return SliceOrder(format, self.block_m, self.lanes)

    def refusal(self, caps: Caps) -> str | None:
        if not caps.int8_dot:
            return "the device has no packed dot products, or they are disabled"
        return super().refusal(caps)

    def refusal_for(self, format: Format, caps: Caps) -> str | None:
        if not isinstance(format, Quantised):
            return f"{format.name} weights are not integers"
        return super().refusal_for(format, caps)
