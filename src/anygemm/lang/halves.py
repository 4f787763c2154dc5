"""Conversions between f16 bits and f32 that are exact on every driver.

A driver's own may flush subnormals, which real scales often are, and may round toward zero.
"""

from anygemm.lang.types import f32, u32
from anygemm.lang.values import Value, minimum, pack_half, select, unpack_half, vector


def widen(word: Value, keeps_subnormals: bool) -> list[Value]:
    """The two f16 of a word as f32, low half first."""
    pair = list(unpack_half(word))
    if keeps_subnormals:
        return pair
    return [_mend_subnormal(word, pair[0]), _mend_subnormal(word >> 16, pair[1])]


def _mend_subnormal(bits: Value, widened: Value) -> Value:
    magnitude = (bits & 0x3FF).to(f32) * 2.0**-24
    signed = (magnitude.bitcast(u32) | (bits & 0x8000) << 16).bitcast(f32)
    return select((bits & 0x7C00).eq(0), signed, widened)


def narrow(value: Value) -> Value:
    """The bits of the nearest f16, ties to even, in the low half of a word."""
    bits = value.bitcast(u32)
    magnitude = bits & 0x7FFFFFFF
    # The last place of 0.5 is worth 2**-24, as is a subnormal f16's: the sum does the rounding.
    subnormal = (magnitude.bitcast(f32) + 0.5).bitcast(u32) - 0x3F000000
    normal = minimum(magnitude - (112 << 23) + 0xFFF + (magnitude >> 13 & 1) >> 13, 0x7C00)
    number = select(magnitude < 113 << 23, subnormal, normal)
    return select(magnitude > 0x7F800000, 0x7E00, number) | bits >> 16 & 0x8000


def narrow_bfloat16(value: Value) -> Value:
    """The bits of the nearest bfloat16, ties to even, in the low half of a word."""
    bits = value.bitcast(u32)
    return select(bits & 0x7FFFFFFF > 0x7F800000, 0x7FC0, bits + 0x7FFF + (bits >> 16 & 1) >> 16)


def narrow_pair(low: Value, high: Value, keeps_subnormals: bool) -> Value:
    """Two f32 as a word of f16; in one instruction, rounded as the driver likes, where it can."""
    return pack_half(vector([low, high])) if keeps_subnormals else narrow(low) | narrow(high) << 16
