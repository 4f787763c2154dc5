"""Powers of two that bring a row into f16's range, and take its sums out again.

An *exponent* is the biased exponent field of the f32 factor, so it fits a byte.
"""

from anygemm.lang import Value, f32, minimum, u32

LARGEST_EXPONENT = 254


def magnitude_bits(value: Value) -> Value:
    """Bits that order like |value|, with inf and NaN above all, so that maxima are defined."""
    return value.bitcast(u32) & 0x7FFFFFFF


def exponent_for(largest_bits: Value) -> Value:
    """The exponent that takes a row's largest magnitude to [2**14, 2**15), or as near as it can."""
    return minimum(127 + 127 + 14 - (largest_bits >> 23), LARGEST_EXPONENT)


def shrink(before: Value, now: Value) -> Value:
    """The factor that carries a sum from one exponent to another that is no larger."""
    return factor_of(127 - minimum(before - now, 127))


def factor_of(exponent: Value) -> Value:
    return (exponent << 23).bitcast(f32)


def unscale(total: Value, exponents: Value) -> Value:
    """Undo two factors, given the sum of their exponents.

    It goes in two equal steps, since either factor alone, or their product, may overflow where
    the result does not.
    """
    both = 4 * 127 - exponents
    return total * factor_of(both >> 1) * factor_of(both + 1 >> 1)


def _roots(exponent: Value) -> tuple[Value, Value]:
    """Two factors that undo one between them."""
    both = 3 * 127 - exponent
    return factor_of(both >> 1), factor_of(both + 1 >> 1)


def unscale_apart(total: Value, w_exponent: Value, x_exponent: Value) -> Value:
    """`unscale` for a grid of sums, in which rows and tokens share the work on their exponents."""
    (w_first, w_second), (x_first, x_second) = _roots(w_exponent), _roots(x_exponent)
    return total * (w_first * x_first) * (w_second * x_second)
