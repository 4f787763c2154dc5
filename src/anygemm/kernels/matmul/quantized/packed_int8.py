"""`packed_int8`: a register-tiled product on bytes, four to an instruction."""

from collections.abc import Sequence
from dataclasses import dataclass

from anygemm.formats.base import Format
from anygemm.formats.quads import EACH_BYTE
from anygemm.kernels.matmul.parts.weights import Decoder
from anygemm.kernels.matmul.quantized.slice_tiles import SliceAdder, SliceTiles
from anygemm.kernels.matmul.quantized.slices import (
    GAIN,
    Group,
    Int8Kernel,
    SliceOrder,
    add_slice,
    decode_slice,
)
from anygemm.lang import Value, f32, u32

_SIGNS = 0x80 * EACH_BYTE


@dataclass(frozen=True)
class PackedInt8(Int8Kernel, SliceTiles):
    name, gain, vectors = "packed_int8", GAIN, (3, 4)
    use = "multiplies bytes four at a time, in tiles of many tokens"

    def prepared(self, format: Format) -> SliceOrder:
        return SliceOrder(format, self.block_m, self.lanes)

    def decoded(self, decoder: Decoder, octets: Sequence[int]) -> tuple[list[Value], SliceAdder]:
        """Centred bytes, then each group's step, then any offsets."""
        words, groups = decode_slice(decoder, octets)
        for group in groups:
            for quad in group.quads if group.less else ():
                words[quad] = words[quad] + (0x80 - group.less) * EACH_BYTE ^ _SIGNS
        offsets = [it.offset for it in groups if it.offset is not None]

        def add(xs: Sequence[Value], ws: Sequence[Value], total: Value) -> Value:
            numbers = [word.bitcast(f32) for word in ws[8:]]
            stored = [
                Group(it.quads, 0, numbers[i], numbers[len(groups) + i] if offsets else None)
                for i, it in enumerate(groups)
            ]
            return add_slice(xs, ws, stored, total)

        return words + [it.bitcast(u32) for it in [it.step for it in groups] + offsets], add
