"""From the axes of a dense product's result to M, N and the few batch axes a dispatch takes.

Each axis of the result has a stride in every operand. Any along which w stands still can
serve as M, and any along which x stands still as N, whichever part it played for the caller.
"""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from anygemm.core.op import TensorSpec
from anygemm.core.ops.matmul import MOST_BATCH_AXES, BatchAxis, Dense, DenseMatmul, Strided
from anygemm.core.views import View
from anygemm.ops.operands import FLOAT_TYPES
from anygemm.planner.cutting import merged

_NARROW = 16  # a side shorter than this leaves most of any kernel's tile idle


class Folded(NamedTuple):
    swapped: bool  # the problems compute y.T, so x and w change places
    problems: list[DenseMatmul]


def fold(
    x: TensorSpec,
    w: TensorSpec,
    y: TensorSpec,
    bias: TensorSpec | None,
    residual: TensorSpec | None,
) -> Folded:
    """Problems that together write each element of y once. x and w have its axes, and then K."""
    shape, k = y.view.shape, x.view.shape[-1]
    if 0 in shape:
        return Folded(False, [])
    still = View(shape, (0,) * len(shape))
    # The strides of an empty operand may point anywhere.
    factors = [View(shape, it.view.strides[:-1], it.view.offset) if k else still for it in (x, w)]
    added = [it.view if it else still for it in (bias, residual)]
    ys, xs, ws, *added = merged([y.view, *factors, *added], reorder=True)
    axes = map(BatchAxis, ys.shape, *(view.strides for view in (xs, ws, ys, *added)))
    rest = [axis for axis in axes if axis.size > 1]

    n = _taken(rest, [axis for axis in rest if not axis.x])
    m = _taken(rest, [axis for axis in rest if not axis.w])
    if swapped := _better_transposed(m, n):
        x, w, xs, ws = w, x, ws, xs
        n, m, *rest = (axis._replace(x=axis.w, w=axis.x) for axis in (m, n, *rest))

    rest.sort(key=lambda axis: axis.size, reverse=True)
    batch = tuple(sorted(rest[:MOST_BATCH_AXES], key=lambda axis: abs(axis.y), reverse=True))
    x_step, w_step = (it.view.strides[-1] if k > 1 else 1 for it in (x, w))
    origin = BatchAxis(1, *(view.offset for view in (xs, ws, ys, *added)))
    problems = [
        DenseMatmul(
            m.size,
            Dense(n.size, k, Strided(FLOAT_TYPES[w.dtype], at.w, n.w, w_step)),
            Strided(FLOAT_TYPES[x.dtype], at.x, m.x, x_step),
            Strided(FLOAT_TYPES[y.dtype], at.y, m.y, n.y or 1),
            bias and Strided(FLOAT_TYPES[bias.dtype], at.bias, m.bias, n.bias),
            batch=batch,
            residual=residual
            and Strided(FLOAT_TYPES[residual.dtype], at.residual, m.residual, n.residual),
        )
        for at in _places(origin, rest[MOST_BATCH_AXES:])
    ]
    return Folded(swapped, problems)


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


def _places(origin: BatchAxis, axes: list[BatchAxis]) -> Iterator[BatchAxis]:
    """Each operand's offset at every index of the axes that the host loops over."""
    for index in product(*(range(axis.size) for axis in axes)):
        steps = [(1, origin), *zip(index, axes, strict=True)]
        yield BatchAxis(1, *(sum(i * axis[field] for i, axis in steps) for field in range(1, 6)))
