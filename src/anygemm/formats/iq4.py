"""IQ4_NL and IQ4_XS: nibbles that pick one of 16 unevenly spaced int8.

They lie as Q4_0's do, 32 weights in 16 bytes. IQ4_NL gives those an f16 scale. IQ4_XS has eight
such sub-blocks, each with a signed 6-bit scale, under one f16; a run is two of them.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from anygemm.formats.base import Field, Quantised, Run
from anygemm.formats.codebooks import Codebook, LookUp, gguf_table
from anygemm.formats.quads import Scale, Scaled, bit_field, select_bits, times_power_of_two
from anygemm.lang import Value, f16x2, f32, u32

_HALVES, _BYTES, _FLOATS = 0, 256, 512  # where each form of the values starts in the codebook


def _entries() -> NDArray[np.uint32]:
    """Every two values as f16, then as bytes 0 and 2 of a word; then each one as an f32."""
    values = gguf_table("IQ4_NL")
    pairs = values[np.stack(np.divmod(np.arange(256), 16), axis=1)]
    fractions = values * 2.0**Scaled.log_fraction
    forms = pairs.astype("<f2"), pairs.view("u1").astype("<u2"), fractions.astype("<f4")
    return np.concatenate([form.ravel().view("<u4") for form in forms])


@dataclass(frozen=True, eq=False)
class Listed(Scaled):
    """Indices into the 16 values, at bit `shift` of each byte."""

    word: Value
    shift: int
    scale: Scale
    look_up: LookUp

    def _two_at_a_time(self, form: int) -> list[Value]:
        # The product puts the indices in bytes 0 and 1 above those in bytes 2 and 3.
        both = (self.word >> self.shift & 0x0F0F0F0F) * 0x00100001
        return [self.look_up(index + form) for index in (both >> 16 & 0xFF, both >> 24)]

    def signed_bytes(self) -> tuple[Value, int]:
        even, odd = self._two_at_a_time(_BYTES)
        return odd * 256 + even, 0

    def centred(self, log_unit: int = 0) -> list[Value]:
        indices = [self.word >> 8 * i + self.shift & 15 for i in range(4)]
        fractions = [self.look_up(index + _FLOATS).bitcast(f32) for index in indices]
        return times_power_of_two(fractions, log_unit - self.log_fraction)

    def pairs(self) -> list[Value]:
        return [self.scale.times(pair.bitcast(f16x2)) for pair in self._two_at_a_time(_HALVES)]


class _NonLinear(Quantised):
    codebook = Codebook(_FLOATS + 16, u32, _entries)

    def quad(self, run: Run, scales: Sequence[Scale], octet: int, half: int) -> Listed:
        word = run.words[f"codes{octet // 4}"][(octet & 2) + half]
        return Listed(word, octet % 2 * 4, scales[octet // 4], run.look_up)


class IQ4_NL(_NonLinear):
    name = "IQ4_NL"
    octets = (0, 16, 8, 24)
    fields = (Field("scale", 2, (0,)), Field("codes0", 16, (2,)))
    typical_scales = ((0, 3e-4),)

    def scales(self, run: Run) -> Sequence[Scale]:
        return [Scale(run.halves(run.words["scale"][0])[0])]


class IQ4_XS(_NonLinear):
    name = "IQ4_XS"
    run_starts = (0, 64, 128, 192)
    octets = (0, 16, 8, 24, 32, 48, 40, 56)
    fields = (
        Field("head", 8, (0,)),
        Field("codes0", 16, (8, 40, 72, 104)),
        Field("codes1", 16, (24, 56, 88, 120), 4),
    )
    typical_scales = ((0, 1.6e-5),)

    def scales(self, run: Run) -> Sequence[Scale]:
        first, nibbles = run.words["head"]  # the f16 and two high bits a scale; their low four
        unit, low, high = run.halves(first)[0], nibbles >> run.part * 8, first >> run.part * 4 + 12
        return [
            Scale(bit_field(select_bits(15 << 4 * i, low, high << 2 * i), 6, 4 * i, 32) * unit)
            for i in range(2)
        ]
