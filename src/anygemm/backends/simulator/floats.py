"""Rounding that NumPy does not offer: f16 with or without subnormals, and fused multiply-add."""

import numpy as np

from anygemm.backends.simulator.workgroups import Scalars

_ALL_BITS = np.arange(1 << 16, dtype=np.uint16)
_FLUSHED = np.where(_ALL_BITS & 0x7C00, _ALL_BITS, _ALL_BITS & 0x8000).view(np.float16)
_BELOW_F32, _HALFWAY = np.uint64((1 << 29) - 1), np.uint64(1 << 28)  # f64 has 29 more digits


class Halves:
    """Conversions to and from f16. Widening by table is faster than NumPy's, and flushes free."""

    def __init__(self, subnormals: bool) -> None:
        self._subnormals = subnormals
        with np.errstate(invalid="ignore"):  # signalling NaNs
            self._wide = (_ALL_BITS.view(np.float16) if subnormals else _FLUSHED).astype(np.float32)

    def widen(self, halves: Scalars) -> Scalars:
        """f32 from f16, or from its 16 bits."""
        return self._wide.take(halves.view(np.uint16))

    def narrow(self, numbers: Scalars) -> Scalars:
        halves = numbers.astype(np.float16)
        return halves if self._subnormals else _FLUSHED.take(halves.view(np.uint16))


EXACT_HALVES, FLUSHING_HALVES = Halves(subnormals=True), Halves(subnormals=False)


def fma_in_f64(a: Scalars, b: Scalars, c: Scalars) -> Scalars:
    """`a * b + c` of f16 values: the little that f64 loses cannot change a rounding to f16."""
    total: Scalars = np.multiply(a, b, dtype=np.float64) + c
    return total


def fma_f32(a: Scalars, b: Scalars, c: Scalars) -> Scalars:
    """`a * b + c`, rounded once (unless the result is subnormal, which a GPU may flush anyway)."""
    product = a.astype(np.float64) * b.astype(np.float64)  # exact
    addend = c.astype(np.float64)
    total: Scalars = product + addend
    # Rounding twice errs only where the first lands halfway between two f32. There, recover what
    # it dropped (Knuth's two-sum) and step that way.
    halfway = (total.view(np.uint64) & _BELOW_F32) == _HALFWAY
    if np.count_nonzero(halfway):
        kept = total - product
        dropped = (product - (total - kept)) + (addend - kept)
        inexact = halfway & (dropped != 0)
        if np.count_nonzero(inexact):
            total[inexact] = np.nextafter(total[inexact], dropped[inexact] * np.inf)
    return total.astype(np.float32)
