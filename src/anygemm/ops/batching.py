"""Broadcasting beside a weight: batch axes fold into M, and the host loops over the rest."""

from collections.abc import Iterator
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from anygemm.core.errors import ArgumentError
from anygemm.core.ops.matmul import FloatType, Strided
from anygemm.core.views import View
from anygemm.planner.cutting import boxes, merged


class Piece(NamedTuple):
    """Tokens that are evenly spaced in both x and y, and the matrix of the stack they meet."""

    matrix: tuple[int, ...]
    m: int
    x: Strided
    y: Strided


def result_shape(x: tuple[int, ...], w: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of x @ w.mT by NumPy's rules."""
    if not x or x[-1] != w[-1]:
        hint = " It looks transposed." if len(x) > 1 and x[-2] == w[-1] else ""
        raise ArgumentError(
            f"x has shape {x} and the weight {w}: the last axis of x must be {w[-1]}.{hint}"
        )
    batch = broadcast_shape(x[:-2], w[:-2])
    if batch is None:
        raise ArgumentError(
            f"x has shape {x} and the weight {w}: their batch axes do not broadcast."
        )
    return *batch, *x[-2:-1], w[-2]


def broadcast_shape(first: tuple[int, ...], second: tuple[int, ...]) -> tuple[int, ...] | None:
    """None if the two do not broadcast."""
    pairs = list(zip_longest(first[::-1], second[::-1], fillvalue=1))[::-1]
    if any(1 not in pair and pair[0] != pair[1] for pair in pairs):
        return None
    return tuple(b if a == 1 else a for a, b in pairs)


def pieces(
    x: View, x_dtype: FloatType, y: View, y_dtype: FloatType, stack: tuple[int, ...]
) -> Iterator[Piece]:
    tokens, matrices = y.shape[:-1], list(np.ndindex(stack))
    views = [View(it.shape[:-1], it.strides[:-1], it.offset) for it in (y, x)]
    views.append(View.contiguous(stack + (1,) * (len(x.shape) > 1)))  # each token's matrix
    ys, xs, ws = merged([view.broadcast(tokens) for view in views])
    m = max((axis for axis, stride in enumerate(ws.strides) if not stride), default=None)
    size, x_step, y_step = (1, 0, 0) if m is None else (ys.shape[m], xs.strides[m], ys.strides[m])
    looped = tuple(1 if axis == m else count for axis, count in enumerate(ys.shape))
    for box in boxes(looped, (1,) * len(looped)):
        yield Piece(
            matrices[ws.part(box).offset],
            size,
            Strided(x_dtype, xs.part(box).offset, x_step, x.strides[-1]),
            Strided(y_dtype, ys.part(box).offset, y_step, y.strides[-1]),
        )
