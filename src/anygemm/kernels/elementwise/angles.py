"""Sines and the arctangent. A device's own need be accurate only to 2⁻¹¹, and only near zero."""

import math
from collections.abc import Sequence

from anygemm.lang import Value, f32, fma, i32, maximum, minimum, select, typed, u32

_TURN = 0, 0x28BE60DB, 0x9391054A, 0x7F09D5F4, 0x7D4D3770, 0x36D8A566, 0x4F10E410, 0x7F9458EA
"""The binary digits of 1 / 2π; the first word lies before the point."""


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The constant term comes first."""
    total = typed(coefficients[-1], f32)
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def _digits(place: Value) -> Value:
    """The 32 of `_TURN` from a place on."""
    high, low = typed(_TURN[0], u32), typed(_TURN[1], u32)
    for word in range(1, len(_TURN) - 1):
        reached = place >= 32 * word
        high, low = select(reached, _TURN[word], high), select(reached, _TURN[word + 1], low)
    return high << (place & 31) | low >> 1 >> 31 - (place & 31)


def _turns(size: Value) -> tuple[Value, Value]:
    """The word after the point of |x| / 2π, and the next as a float: Payne and Hanek's way."""
    mantissa, place = size & 0x7FFFFF | 0x800000, maximum(size >> 23, 118) - 118
    high, low = _digits(place), _digits(place + 32)
    (a1, a0), (b1, b0) = ((it >> 16, it & 0xFFFF) for it in (mantissa, low))
    middle = a0 * b1 + (a0 * b0 >> 16)
    carry = a1 * b1 + (middle >> 16) + (a1 * b0 + (middle & 0xFFFF) >> 16)
    beyond = mantissa.to(f32) * _digits(place + 64).to(f32)
    return mantissa * high + carry, fma(beyond, 2.0**-32, (mantissa * low).to(f32))


def sine(x: Value, quarter_turns: int = 0) -> Value:
    """Of x and so many quarter turns more, of which there may be one."""
    size = x.bitcast(u32) & 0x7FFFFFFF
    high, low = _turns(size)
    is_small = abs(x) < math.pi / 4
    quarter = select(is_small, 0, high + (1 << 29) >> 30)
    rest = fma(low, 2.0**-32, (high - (quarter << 30)).bitcast(i32).to(f32))
    angle = select(is_small, abs(x), rest * (2 * math.pi / 2**32))
    cos, sin = (
        polynomial(angle * angle, [(-1) ** n / math.factorial(2 * n + odd) for n in range(6)])
        for odd in (0, 1)
    )
    quarter += quarter_turns
    sign = quarter << 30 ^ (0 if quarter_turns else x.bitcast(u32))
    bits = select((quarter & 1).eq(0), angle * sin, cos).bitcast(u32) ^ sign & 0x80000000
    return select(size < 0x7F800000, bits, 0x7FC00000).bitcast(f32)


def arctan(x: Value) -> Value:
    """Taylor's series about 0, π/4 or π/2, whichever is nearest."""
    size = minimum(abs(x), 2.0**40)
    is_low, is_high = size < math.tan(math.pi / 8), size > math.tan(3 * math.pi / 8)
    near = select(is_high, -1.0, size - 1.0) / select(is_high, size, size + 1.0)
    near = select(is_low, size, near)
    start = select(is_low, 0.0, select(is_high, typed(math.pi / 2, f32), math.pi / 4))
    angle = fma(near, polynomial(near * near, [(-1) ** n / (2 * n + 1) for n in range(9)]), start)
    bits = x.bitcast(u32)
    return select(
        bits & 0x7FFFFFFF > 0x7F800000, bits, angle.bitcast(u32) | bits & 1 << 31
    ).bitcast(f32)
