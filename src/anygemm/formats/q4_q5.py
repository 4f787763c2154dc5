"""Q4_0, Q4_1, Q5_0 and Q5_1: 32 weights with an f16 scale, and in the `_1` kinds an f16 minimum.

Byte i of the codes holds weight i in its low nibble and weight 16 + i in its high one. The Q5
kinds add a word whose bit i is the fifth bit of weight i.
"""

from collections.abc import Sequence

from anygemm.formats.base import Field, Quantised, Run
from anygemm.formats.quads import Codes, Scale, merge_bits
from anygemm.lang import fma


class Nibbles(Quantised):
    octets = (0, 16, 8, 24)

    def __init__(self, bits: int, has_minimum: bool) -> None:
        self.name = f"Q{bits}_{int(has_minimum)}"
        self.bits, self.has_minimum = bits, has_minimum
        head = 4 if has_minimum else 2
        fifth_bits = (Field("fifth", 4, (head,)),) if bits == 5 else ()
        codes = Field("codes", 16, (head + 4 * len(fifth_bits),))
        self.fields = (Field("scale", head, (0,)), *fifth_bits, codes)
        step = 0.07 / 2**bits
        self.typical_scales = ((0, step), (2, -0.035)) if has_minimum else ((0, step),)

    def scales(self, run: Run) -> Sequence[Scale]:
        step, least = run.halves(run.words["scale"][0])
        return [Scale(step, fma(step, 2.0 ** (self.bits - 1), least) if self.has_minimum else None)]

    def quad(self, run: Run, scales: Sequence[Scale], octet: int, half: int) -> Codes:
        word, shift = run.words["codes"][octet // 2 * 2 + half], octet % 2 * 4
        if self.bits == 4:
            return Codes(word, 4, scales[0], shift)
        four_bits = run.words["fifth"][0] >> self.octets[octet] + 4 * half & 0xF
        # The product repeats them 7 bits apart, which lands bit i on bit 4 of byte i.
        return Codes(merge_bits(word >> shift, four_bits * 0x02040810), 5, scales[0])
