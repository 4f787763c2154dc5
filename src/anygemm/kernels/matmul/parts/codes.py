"""Multiplying a format's codes as they are, and scaling only the sums.

A code masked out of its word is a subnormal f16, which the matrix cores take at full speed. They
sum over the four lanes of a row, whose runs have different scales. So each run's x gets two
columns of B to itself, which are zero in the other lanes: those whose sums its own lane holds.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

from anygemm.formats.base import Format, Run
from anygemm.formats.quads import Bytes, Codes
from anygemm.kernels.matmul.parts.fragments import Fragments, matrix_types
from anygemm.lang import Matrix, Value, f16x2, fma, muladd

UNIT = 2.0**-24
"""The last place of a subnormal f16."""


class Groups(NamedTuple):
    """Which octets of a run share a scale: those whose numbers differ only in the bits `within`."""

    octets: int
    within: int

    @property
    def firsts(self) -> list[int]:
        return [octet for octet in range(self.octets) if not octet & self.within]

    @property
    def apart(self) -> int:
        """Between the octets in a run's two columns. Being of two groups, they never meet."""
        return self.firsts[1] if self.firsts[1:] else 0


@cache
def groups_of(format: Format) -> Groups | None:
    """None for a format whose weights are not bit fields under a scale."""
    if format.codebook:
        return None
    quads = format.blank_quads()
    scales = [{it.scale if isinstance(it, Codes | Bytes) else None for it in own} for own in quads]
    if any(len(own) > 1 or None in own for own in scales):
        return None
    bits = [1 << bit for bit in range(len(scales).bit_length() - 1)]
    same = (bit for bit in bits if all(own == scales[i ^ bit] for i, own in enumerate(scales)))
    return Groups(len(scales), sum(same))


class _Row:
    """One run's codes, unsigned. Those of a group are all taken from the same bits of a byte."""

    def __init__(self, format: Format, groups: Groups, run: Run) -> None:
        from_zero = format.scales_from_zero(run)
        scales, self._is_centred = from_zero or format.scales(run), not from_zero
        self._quads = [
            [_unsigned(format.quad(run, scales, octet, half)) for half in range(2)]
            for octet in range(groups.octets)
        ]
        self._shifts = []
        for octet in range(groups.octets):
            group = (own for i, own in enumerate(self._quads) if not (i ^ octet) & ~groups.within)
            self._shifts.append(min(it.shift for own in group for it in own))

    def pairs(self, octet: int) -> list[Value]:
        shift, pairs = self._shifts[octet], []
        for quad in self._quads[octet]:
            word, mask = quad.word >> quad.shift - shift, ((1 << quad.bits) - 1 << shift) * 0x10001
            pairs += [(it & mask).bitcast(f16x2) for it in (word, word >> 8)]
        return pairs

    def add(self, octet: int, of_codes: Value, of_x: Value, total: Value | None) -> Value:
        """A group's product with x, from the sums of x with and without its codes."""
        quad, gain = self._quads[octet][0], 2.0 ** self._shifts[octet]
        if self._is_centred:
            of_codes = fma(of_x, -quad.centre * gain, of_codes)
        step = quad.scale.step if gain == 1 else quad.scale.step * (1 / gain)
        total = of_codes * step if total is None else fma(of_codes, step, total)
        return total if quad.scale.offset is None else fma(of_x, quad.scale.offset, total)


def _unsigned(quad: object) -> Codes:
    if isinstance(quad, Bytes):
        return Codes(quad.word ^ 0x80808080, 8, quad.scale)
    assert isinstance(quad, Codes)
    return quad


def multiply_codes(
    fragments: Fragments,
    format: Format,
    runs: Sequence[Run],
    x: Callable[[int], Value],
    sums: Sequence[Value],
    lane: Value,
) -> list[Value]:
    """The product of each of a lane's two runs with x, times `UNIT`.

    `x` gives the lane's share of B by the first of its two octets, and `sums` has each group's sum
    of x, times `UNIT`.
    """
    groups, zero = groups_of(format), Matrix.splat(matrix_types(fragments.tile)[2], 0.0)
    assert groups
    rows, chains = [_Row(format, groups, run) for run in runs], dict.fromkeys(groups.firsts, zero)
    tiles: dict[int, list[Matrix]] = {}
    for octet in range(groups.octets):
        if not octet & groups.apart:
            tiles[octet] = fragments.b_tiles(lambda at, *_: x(at), [octet], 0, lane)
        (codes,) = fragments.a_tiles([row.pairs(octet) for row in rows])
        first = octet & ~groups.within
        for a, b in zip(codes, tiles[octet & ~groups.apart], strict=True):
            chains[first] = muladd(a, b, chains[first])
    products = []
    for i, row in enumerate(rows):
        total = None
        for first, of_x in zip(groups.firsts, sums, strict=True):
            total = row.add(first, chains[first][2 * i + bool(first & groups.apart)], of_x, total)
        assert total is not None
        products.append(total)
    return products
