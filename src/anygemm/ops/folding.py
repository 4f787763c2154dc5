"""From the axes of a dense product's result to M, N and the few batch axes a dispatch takes.

Each axis of the result has a stride in every operand. Any along which w stands still can
serve as M, and any along which x stands still as N, whichever part it played for the caller.
"""

from collections.abc import Iterable, Iterator
from itertools import permutations, product
from typing import NamedTuple

from anygemm.core.ops.matmul import (
    MOST_BATCH_AXES,
    BatchAxis,
    Dense,
    DenseMatmul,
    FloatType,
    Strided,
)

_NARROW = 16  # a side shorter than this leaves most of any kernel's tile idle


class Origin(NamedTuple):
    """An operand's first element, and its stride along K if it has that axis."""

    dtype: FloatType
    offset: int
    k_stride: int = 0


class Folded(NamedTuple):
    swapped: bool  # the problems compute y.T, so x and w change places
    problems: list[DenseMatmul]


def fold(
    axes: Iterable[BatchAxis],
    k: int,
    x: Origin,
    w: Origin,
    y: Origin,
    bias: Origin | None,
    residual: Origin | None = None,
) -> Folded:
    """Problems that together write each element of the result once; none if it is empty."""
    rest = [axis for axis in axes if axis.size != 1]
    if any(not axis.size for axis in rest):
        return Folded(False, [])
    if not k:  # the strides of an empty operand may point anywhere
        rest = [axis._replace(x=0, w=0) for axis in rest]
        x, w = x._replace(offset=0), w._replace(offset=0)
    if k < 2:
        x, w = x._replace(k_stride=1), w._replace(k_stride=1)

    rest = _merged(rest)
    n = _taken(rest, [axis for axis in rest if not axis.x])
    m = _taken(rest, [axis for axis in rest if not axis.w])
    if swapped := _better_transposed(m, n):
        x, w = w, x
        n, m, *rest = (axis._replace(x=axis.w, w=axis.x) for axis in (m, n, *rest))

    rest.sort(key=lambda axis: axis.size, reverse=True)
    batch = tuple(sorted(rest[:MOST_BATCH_AXES], key=lambda axis: abs(axis.y), reverse=True))
    problems = [
        DenseMatmul(
            m.size,
            Dense(n.size, k, Strided(w.dtype, w.offset + at.w, n.w, w.k_stride)),
            Strided(x.dtype, x.offset + at.x, m.x, x.k_stride),
            Strided(y.dtype, y.offset + at.y, m.y, n.y or 1),
            Strided(bias.dtype, bias.offset + at.bias, m.bias, n.bias) if bias else None,
            batch=batch,
            residual=Strided(residual.dtype, residual.offset + at.residual, m.residual, n.residual)
            if residual
            else None,
        )
        for at in _places(rest[MOST_BATCH_AXES:])
    ]
    return Folded(swapped, problems)


def _merged(axes: list[BatchAxis]) -> list[BatchAxis]:
    """Joins any two axes of which one goes on where the other ends, in every operand."""
    for outer, inner in permutations(range(len(axes)), 2):
        size, *strides = axes[inner]
        if list(axes[outer][1:]) == [size * stride for stride in strides]:
            others = [axis for at, axis in enumerate(axes) if at not in (outer, inner)]
            return _merged([*others, BatchAxis(size * axes[outer].size, *strides)])
    return axes


def _taken(axes: list[BatchAxis], candidates: list[BatchAxis]) -> BatchAxis:
    """Removes the candidate that is widest, or among those wide enough, closest-packed in y."""
    if not candidates:
        return BatchAxis(1, 0, 0, 0)
    best = max(candidates, key=lambda axis: (min(axis.size, _NARROW), -abs(axis.y)))
    axes.remove(best)
    return best


def _better_transposed(m: BatchAxis, n: BatchAxis) -> bool:
    """Kernels spread their lanes along N, so it should be wide, and then contiguous in y."""
    if (m.size < _NARROW) != (n.size < _NARROW):
        return n.size < _NARROW
    return m.y == 1 and n.y != 1


def _places(axes: list[BatchAxis]) -> Iterator[BatchAxis]:
    """Each operand's offset at every index of the axes that the host loops over."""
    for index in product(*(range(axis.size) for axis in axes)):
        steps = list(zip(index, axes, strict=True))
        yield BatchAxis(1, *(sum(i * axis[field] for i, axis in steps) for field in range(1, 6)))
