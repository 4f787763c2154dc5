"""Q6_K: 256 weights of 6 bits, a signed byte of scale for each 16, and an f16 over those.

Each half of a block is four rows of 32 weights. Rows 0 and 2 are the nibbles of 32 bytes, rows 1
and 3 those of the next 32, and row r takes bits 2r and 2r + 1 of 32 more. A run is 16 columns of
one half, so it reads each of its bytes whole.
"""

from collections.abc import Sequence

from anygemm.formats.base import Field, Quantised, Run
from anygemm.formats.quads import Codes, Scale, byte_fields, merge_bits


class Q6_K(Quantised):
    name = "Q6_K"
    run_starts = (0, 16, 128, 144)
    octets = (0, 8, 64, 72, 32, 40, 96, 104)
    fields = (
        Field("unit", 2, (208,)),
        Field("scales", 8, (192, 200)),
        Field("high", 16, (128, 144, 160, 176)),
        Field("low0", 16, (0, 16, 64, 80)),
        Field("low1", 16, (32, 48, 96, 112), 4),
    )
    typical_scales = ((208, 1.5e-5),)  # subnormal, as in real files

    def scales(self, run: Run) -> Sequence[Scale]:
        unit = run.halves(run.words["unit"][0])[0]
        by_row = [
            number
            for word in run.words["scales"]
            for number in byte_fields((word ^ 0x80808080) >> (run.part & 1) * 8, 8, less=128)[::2]
        ]
        return [Scale(number * unit) for number in by_row]

    def quad(self, run: Run, scales: Sequence[Scale], octet: int, half: int) -> Codes:
        row, at = self.octets[octet] // 32, octet % 2 * 2 + half
        low, high = run.words[f"low{row % 2}"][at] >> row // 2 * 4, run.words["high"][at]
        return Codes(
            merge_bits(low, high >> 2 if row == 3 else high << 4 - 2 * row), 6, scales[row]
        )
