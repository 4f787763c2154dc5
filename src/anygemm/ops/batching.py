"""Broadcasting beside a weight: batch axes fold into M, and the host loops over the rest."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from anygemm.core.errors import ArgumentError
from anygemm.core.ops.matmul import FloatType, Strided
from anygemm.core.views import View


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
    rank = max(len(first), len(second))
    pairs = list(zip(_padded(first, rank, 1), _padded(second, rank, 1), strict=True))
    if any(1 not in pair and pair[0] != pair[1] for pair in pairs):
        return None
    return tuple(b if a == 1 else a for a, b in pairs)


def _padded(values: tuple[int, ...], rank: int, fill: int) -> tuple[int, ...]:
    return (fill,) * (rank - len(values)) + values


def pieces(
    x: View, x_dtype: FloatType, y: View, y_dtype: FloatType, stack: tuple[int, ...]
) -> Iterator[Piece]:
    sizes, rank = y.shape[:-1], len(y.shape) - 1
    own = zip(x.shape[:-1], x.strides, strict=False)
    x_strides = _padded(tuple(0 if size == 1 else stride for size, stride in own), rank, 0)
    stacked = _padded(stack + (1,) * (len(x.shape) > 1), rank, 1)

    m, x_step, y_step, looped = 1, 0, 0, []
    for axis in reversed(range(rank)):
        if sizes[axis] == 1:
            continue
        if stacked[axis] == 1 and m == 1:
            m, x_step, y_step = sizes[axis], x_strides[axis], y.strides[axis]
        elif stacked[axis] == 1 and (x_strides[axis], y.strides[axis]) == (m * x_step, m * y_step):
            m *= sizes[axis]
        else:
            looped.append(axis)

    first_stack_axis = rank - len(stack) - (len(x.shape) > 1)
    for index in product(*(range(sizes[axis]) for axis in looped)):
        at = dict(zip(looped, index, strict=True))
        matrix = tuple(at.get(first_stack_axis + i, 0) % size for i, size in enumerate(stack))
        x_offset = x.offset + sum(i * x_strides[axis] for axis, i in at.items())
        y_offset = y.offset + sum(i * y.strides[axis] for axis, i in at.items())
        yield Piece(
            matrix,
            m,
            Strided(x_dtype, x_offset, x_step, x.strides[-1]),
            Strided(y_dtype, y_offset, y_step, y.strides[-1]),
        )
