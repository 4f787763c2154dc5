"""IQ1_S and IQ1_M: each octet is one of 2048 points of −1, 0 and 1, moved up or down by an eighth.

An index is a byte and three more bits. A scale is an odd number up to 15, times the block's f16.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from anygemm.formats.base import Field, Quantised, Run
from anygemm.formats.codebooks import Codebook, gguf_table
from anygemm.formats.quads import Codes, Scale, bit_field, select_bits
from anygemm.lang import Value, f32, select, typed, u32


def _entries() -> NDArray[np.int8]:
    """Each weight plus one; the first four in the low nibbles of a word, the rest in the high."""
    codes = gguf_table("IQ1_S") + 1
    return np.array(codes[:, :4] | codes[:, 4:] << 4, np.int8)


def _step(word: Value, place: int, unit: Value) -> Value:
    return bit_field(word, 3, place, less=-0.5, log_unit=1) * unit


def _moved(step: Value, word: Value, bit: int) -> Scale:
    """With an offset of an eighth, which the given bit turns downwards."""
    return Scale(step, ((step * 0.125).bitcast(u32) ^ word << 31 - bit & 1 << 31).bitcast(f32))


def _quad(run: Run, scale: Scale, octet: int, half: int, high_bits: Value) -> Codes:
    low = run.words["indices"][octet // 4] >> octet % 4 * 8
    point = run.look_up(select_bits(0xFF, low, high_bits << 8) & 0x7FF)
    return Codes(point, 2, scale, 4 * half, zero=1)


class _Points(Quantised):
    run_starts = (0, 64, 128, 192)
    octets = (0, 8, 16, 24, 32, 40, 48, 56)
    codebook = Codebook(2048, u32, _entries)


class IQ1_S(_Points):
    """Every 32 weights have 16 bits: four indices' high bits, a scale and the direction."""

    name = "IQ1_S"
    fields = (
        Field("unit", 2, (0,)),
        Field("high", 4, (34, 38, 42, 46)),
        Field("indices", 8, (2, 10, 18, 26)),
    )
    typical_scales = ((0, 2.8e-3),)

    def scales(self, run: Run) -> Sequence[Scale]:
        unit, high = run.halves(run.words["unit"][0])[0], run.words["high"][0]
        return [_moved(_step(high, place, unit), high, place + 3) for place in (12, 28)]

    def quad(self, run: Run, scales: Sequence[Scale], octet: int, half: int) -> Codes:
        high_bits = run.words["high"][0] >> octet // 4 * 16 + octet % 4 * 3
        return _quad(run, scales[octet // 4], octet, half, high_bits)


class IQ1_M(_Points):
    """An octet has a nibble: its index's high bits and its direction.

    A run has 16 bits: a scale for each 16 weights, and a nibble of the block's f16.
    """

    name = "IQ1_M"
    fields = (
        Field("scales", 8, (48,)),
        Field("high", 4, (32, 36, 40, 44)),
        Field("indices", 8, (0, 8, 16, 24)),
    )

    def scales(self, run: Run) -> Sequence[Scale]:
        early, late = run.words["scales"]
        nibbles = early >> 12 & 0xF000F | late >> 4 & 0xF000F00
        unit = run.halves(nibbles | nibbles >> 12)[0]
        own = select(typed(run.part, u32) < 2, early, late) >> (run.part & 1) * 16
        steps = [_step(own, 3 * group, unit) for group in range(4)]
        return [_moved(steps[i // 2], run.words["high"][0], 4 * i + 3) for i in range(8)]

    def quad(self, run: Run, scales: Sequence[Scale], octet: int, half: int) -> Codes:
        return _quad(run, scales[octet], octet, half, run.words["high"][0] >> 4 * octet)

    def make_typical(self, blocks: NDArray[np.uint8], spread: NDArray[np.float64]) -> None:
        nibbles = (spread * 2.8e-3).astype("<f2").view("<u2") >> np.arange(0, 16, 4) & 15
        blocks[:, 49::2] = blocks[:, 49::2] & 15 | nibbles << 4
