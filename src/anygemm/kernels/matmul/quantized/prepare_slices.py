"""`prepare_int8` and `prepare_f16`: the pre-passes that round x to slices."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from anygemm.kernels.matmul.parts.activations import Input, InputReader
from anygemm.kernels.matmul.parts.weights import RunPlace
from anygemm.kernels.matmul.quantized.slices import (
    LARGEST_HALF,
    SliceOrder,
    byte_sum,
    largest_of,
    to_bytes,
    to_halves,
)
from anygemm.lang import (
    Builder,
    Program,
    Value,
    barrier,
    f32,
    maximum,
    u32,
    u32x2,
    u32x4,
    vector,
    when,
)
from anygemm.lang.tables import lookup

_INVOCATIONS = 128


@dataclass(frozen=True)
class PrepareSlices:
    """An invocation takes an octet. For a norm, every workgroup sums its whole row's squares."""

    x: Input
    order: SliceOrder
    f16_subnormals: bool

    @property
    def name(self) -> str:
        return "prepare_f16" if self.order.halves else "prepare_int8"

    def grid(self, tokens: int, k_tiles: int) -> tuple[int, int, int]:
        octets = k_tiles * self.order.lanes * len(self.order.format.octets)
        return tokens, -(-octets // _INVOCATIONS), 1

    def program(self) -> Program:
        order, format, size = self.order, self.order.format, len(self.order.octets[0])
        with Builder(self.name, _INVOCATIONS, f16_subnormals=self.f16_subnormals) as b:
            x, prepared = InputReader(b, self.x), b.buffer("prepared", u32x4, writable=True)
            token, k_tiles = b.workgroup[0], b.param("k_tiles")
            run, octet = divmod(b.workgroup[1] * _INVOCATIONS + b.invocation, len(format.octets))
            row, k = x.row(token), RunPlace.of(format, run, 1, 0).first_k(format)
            k += lookup([format.octets[it] for own in order.octets for it in own], octet)
            values = x.weighted(x.octet(row, k), k) if x.has_norm else x.octet(row, k)
            squares = x.share_of_squares(row, 4) if x.has_norm else None

            maxima, squares = _exchanged(b, largest_of(values), size, squares, range(8))
            largest = reduce(maximum, maxima)
            if order.halves:
                words, sums = to_halves(values, largest, LARGEST_HALF), largest
            else:
                words = to_bytes(values, largest)
                sums = byte_sum(words, (0, 1)).to(f32).bitcast(u32)
            by_octet, squares = _exchanged(b, sums, size, squares, range(0, _INVOCATIONS, 8))
            scale = largest.bitcast(f32)
            scale = scale if squares is None else scale * x.norm_scale(squares)

            (k_tile, lane), (which, own) = divmod(run, order.lanes), divmod(octet, size)
            at = order.start(token // order.tokens, k_tiles, k_tile, which)
            at += token % order.tokens * order.lanes + lane
            with when(k_tile < k_tiles):
                if order.halves:
                    prepared[at + own * order.vector_stride] = vector(words)
                else:
                    prepared.view(u32x2)[(at + own // 2 * order.vector_stride) * 2 + own % 2] = (
                        vector(words)
                    )
                with when(own.eq(0)):
                    last = [scale] * 4 if order.halves else [scale, *_sums(by_octet)]
                    prepared[at + (order.vectors - 1) * order.vector_stride] = vector(last).bitcast(
                        u32x4
                    )
        return b.program


def _exchanged(
    b: Builder, word: Value, size: int, squares: Value | None, addends: range
) -> tuple[list[Value], Value | None]:
    """The words of a slice's invocations, and one round of the sum of squares, on one barrier."""
    words = b.shared(f"words{addends.step}", u32, _INVOCATIONS)
    words[b.invocation] = word
    if squares is not None:
        shared = b.shared(f"squares{addends.step}", f32, _INVOCATIONS)
        shared[b.invocation] = squares
    barrier()
    if squares is not None:
        first, *others = (
            shared[b.invocation // addends.stop * addends.stop + it] for it in addends
        )
        squares = sum(others, first)
    return [words[b.invocation // size * size + i] for i in range(size)], squares


def _sums(by_octet: Sequence[Value]) -> list[Value]:
    """Of a slice's bytes: all, the first half and the second."""
    low, high = (by_octet[i].bitcast(f32) + by_octet[i + 1].bitcast(f32) for i in (0, 2))
    return [low + high, low, high]
