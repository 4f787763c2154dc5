"""Q4_K and Q5_K: 256 weights in eight sub-blocks, each with a 6-bit scale and minimum.

A 16-byte head holds two f16 that multiply the scales and the minima, then those sixteen 6-bit
numbers. A run is two sub-blocks: the low and the high nibbles of 32 bytes. Q5_K adds 32 bytes in
which bit j of byte i is the fifth bit of weight i of sub-block j.
"""

from collections.abc import Sequence

from anygemm.formats.base import Field, Quantised, Run
from anygemm.formats.quads import Codes, Scale, bit_field, byte_fields, merge_bits
from anygemm.lang import Value, fma, select, typed, u32


class SubBlockNibbles(Quantised):
    run_starts = (0, 64, 128, 192)
    octets = (0, 32, 8, 40, 16, 48, 24, 56)

    def __init__(self, bits: int) -> None:
        self.name, self.bits = f"Q{bits}_K", bits
        fields = [Field("head", 16, (0,))]
        codes_at = 48 if bits == 5 else 16
        for i in range(2):
            if bits == 5:
                fields.append(Field(f"fifth{i}", 16, (16 + 16 * i,), 4 * i))
            offsets = tuple(codes_at + 32 * run + 16 * i for run in range(4))
            fields.append(Field(f"codes{i}", 16, offsets, 4 * i))
        self.fields = tuple(fields)
        self.typical_scales = ((0, 1.2e-3 / 2**bits), (2, 6e-4))

    def scales(self, run: Run) -> Sequence[Scale]:
        if run.feeds_cores:
            centre = 2.0 ** (self.bits - 1)
            return [Scale(step, fma(step, centre, base)) for step, base in _steps_and_bases(run)]
        head, part = run.words["head"], typed(run.part, u32)
        scale_unit, minimum_unit = run.halves(head[0])
        # All four numbers at once, a byte each. Sub-blocks 0 to 3 have a byte to themselves;
        # 4 to 7 have a nibble of the last word, and the top two bits of those bytes.
        scales, minima, nibbles = (word >> (part & 1) * 16 for word in head[1:])
        early = scales & 0xFFFF | minima << 16
        late = merge_bits(nibbles & 0xFFFF | nibbles << 12 & 0xFFFF0000, early >> 2)
        numbers = byte_fields(select(part < 2, early, late), 6)
        steps = [number * scale_unit for number in numbers[:2]]
        return [
            Scale(step, fma(step, 2.0 ** (self.bits - 1), -(least * minimum_unit)))
            for step, least in zip(steps, numbers[2:], strict=True)
        ]

    def scales_from_zero(self, run: Run) -> Sequence[Scale]:
        return [Scale(*it) for it in _steps_and_bases(run)]

    def quad(self, run: Run, scales: Sequence[Scale], octet: int, half: int) -> Codes:
        piece, at, upper = octet // 4, (octet & 2) + half, octet % 2
        word = run.words[f"codes{piece}"][at]
        if self.bits == 4:
            return Codes(word, 4, scales[upper], 4 * upper)
        fifth = run.words[f"fifth{piece}"][at] >> run.part * 2
        return Codes(merge_bits(word >> 4 * upper, fifth << 4 - upper), 5, scales[upper])


def _steps_and_bases(run: Run) -> list[tuple[Value, Value]]:
    """A run's two, in few logic instructions."""
    head, part = run.words["head"], typed(run.part, u32)
    scale_unit, minimum_unit = run.halves(head[0])
    # Late runs shift two bits further, and take their low nibbles from the last word.
    half, late = (part & 1) * 16, (part >> 1) * 0x0F0F
    own, nibbles = (word >> half + (part & 2) for word in head[1:3]), (half, half + 4)
    scales, minima = (it ^ (it ^ head[3] >> at) & late for it, at in zip(own, nibbles, strict=True))
    return [
        (bit_field(scales, 6, at) * scale_unit, bit_field(minima, 6, at) * -minimum_unit)
        for at in (0, 8)
    ]
