"""`packed_f16`: a register-tiled product on pairs of f16, two to an instruction.

Only a slice is summed in f16, as four chains of eight, which keeps the error near 6e-4. It serves
many tokens where there are no matrix cores and int8 is not allowed.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from anygemm.core.caps import Caps
from anygemm.formats.base import Format
from anygemm.kernels.matmul.parts.weights import Decoder
from anygemm.kernels.matmul.quantized.slice_tiles import SliceAdder, SliceTiles
from anygemm.kernels.matmul.quantized.slices import LARGEST_HALF, SliceOrder, largest_of, to_halves
from anygemm.lang import Value, f16x2, f32, f32x2, fma, u32

_LARGEST_SUM = 1 << 15  # of a slice
_CHAIN = 8


@dataclass(frozen=True)
class PackedF16(SliceTiles):
    name, precision, gain, vectors = "packed_f16", "f16", 32.0, (5, 5)
    use = "multiplies f16 two at a time, in tiles of many tokens"

    def prepared(self, format: Format) -> SliceOrder:
        return SliceOrder(format, self.block_m, self.lanes, halves=True)

    def refusal(self, caps: Caps) -> str | None:
        if not caps.f16_subnormals:
            return "the device has no f16 arithmetic that keeps subnormals, or it is disabled"
        return super().refusal(caps)

    def decoded(self, decoder: Decoder, octets: Sequence[int]) -> tuple[list[Value], SliceAdder]:
        quads = [quad for octet in octets for quad in decoder.quads(octet)]
        values = [value for quad in quads for value in quad.floats()]
        largest = largest_of(values)
        words = to_halves(values, largest, _LARGEST_SUM // (32 * LARGEST_HALF))
        count = len(words)

        def add(xs: Sequence[Value], ws: Sequence[Value], total: Value) -> Value:
            first, *others = (_chain(xs, ws, at) for at in range(0, count, _CHAIN))
            even, odd = sum(others, first).to(f32x2)
            return fma((even + odd) * ws[count].bitcast(f32), xs[count].bitcast(f32), total)

        # Under this scale a slice's sum is within its weights, and so cannot overflow.
        return [*words, (largest.bitcast(f32) * (1 / _LARGEST_SUM)).bitcast(u32)], add


def _chain(xs: Sequence[Value], ws: Sequence[Value], first: int) -> Value:
    total = xs[first].bitcast(f16x2) * ws[first].bitcast(f16x2)
    for at in range(first + 1, first + _CHAIN):
        total = fma(xs[at].bitcast(f16x2), ws[at].bitcast(f16x2), total)
    return total
