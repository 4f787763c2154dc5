"""A convolution as products: the filters are x, and the image's patches are w."""

from collections.abc import Iterator
from functools import lru_cache
from math import prod
from typing import NamedTuple

import numpy as np

from anygemm.core.errors import ArgumentError, SizeError
from anygemm.core.op import TensorSpec
from anygemm.core.ops.matmul import (
    BatchAxis,
    Convolution,
    Dense,
    DenseMatmul,
    Patches,
    Strided,
    Taps,
)
from anygemm.kernels import CONVOLUTION_KERNELS, DENSE_KERNELS, STORED_KERNELS
from anygemm.ops.dense import NO_EPILOGUE, DenseCall, Epilogue, describe, precision_for, result
from anygemm.ops.operands import FLOAT_TYPES, require_kernel
from anygemm.planner.cutting import single_stride

_MOST_PLACES = 1 << 30  # kernels count pixels and padding in 32 bits


class Sliding(NamedTuple):
    """Pairs are (down, across)."""

    stride: tuple[int, int]
    before: tuple[int, int]  # padding
    after: tuple[int, int]
    dilation: tuple[int, int]
    groups: int


@lru_cache(maxsize=2048)
def describe_convolution(
    w: TensorSpec,
    x: TensorSpec,
    bias: TensorSpec | None,
    out: TensorSpec | None,
    sliding: Sliding,
    room: int,
    precision: str | None,
    kernel: str | None,
    epilogue: Epilogue = NO_EPILOGUE,
) -> DenseCall:
    """`room` is the bytes in one binding. Each filter's elements must be evenly spaced."""
    require_kernel(kernel, CONVOLUTION_KERNELS, STORED_KERNELS, "weights, in `anygemm.linear`")
    shape = _result_shape(x.view.shape, w.view.shape, sliding)
    if bias and bias.view.shape != shape[1:2]:
        raise ArgumentError(
            f"bias must have shape ({shape[1]},), one for each filter, not {bias.view.shape}."
        )
    y = result(shape, np.result_type(*(operand.dtype for operand in (x, w, bias) if operand)), out)
    level, epilogue = precision_for(w, x, precision), epilogue.fitted(shape)
    if 0 in shape:
        return DenseCall(y, False, [])
    if bias:
        bias = bias._replace(view=bias.view.indexed(np.s_[:, None, None]).broadcast(shape))
    written = [y.view, epilogue.residual.view] if epilogue.residual else [y.view]
    flat = all(single_stride(view, 2) is not None for view in written)

    pointwise = w.view.shape[2:] == (1, 1) and sliding.before == sliding.after == (0, 0)
    if pointwise and kernel in (None, *DENSE_KERNELS):
        image = x.view.indexed(np.s_[..., :: sliding.stride[0], :: sliding.stride[1]])
        if not flat or single_stride(image, 2) is not None:
            return _pointwise(
                w, x._replace(view=image), bias, y, sliding.groups, level, kernel, epilogue
            )

    # Where one stride does not step through the result's pixels, each row is a product.
    rows = _most_rows(x, w.view.shape[2], shape[3], sliding, room) if flat else 1
    bands = [range(at, min(at + rows, shape[2])) for at in range(0, shape[2], rows)]
    problems = [
        one._replace(precision=level, kernel=kernel if one.w.k or kernel in DENSE_KERNELS else None)
        for one in _problems(w, x, bias, y, sliding, epilogue, bands)
    ]
    return DenseCall(y, False, problems)


def _result_shape(x: tuple[int, ...], w: tuple[int, ...], sliding: Sliding) -> tuple[int, ...]:
    both, groups = f"x has shape {x} and w {w}", sliding.groups
    if len(x) != 4 or len(w) != 4:
        raise ArgumentError(
            f"{both}: they must be [batch, channels, height, width] and "
            "[filters, channels / groups, filter height, filter width]."
        )
    if x[1] != w[1] * groups:
        raise ArgumentError(f"{both}: with groups={groups}, x needs {w[1] * groups} channels.")
    if w[0] % groups:
        raise ArgumentError(f"{both}: {w[0]} filters do not divide into {groups} groups.")
    if 0 in w[2:]:
        raise ArgumentError(f"{both}: a filter needs at least one row and one column.")
    padded = [sliding.before[axis] + x[2 + axis] + sliding.after[axis] for axis in (0, 1)]
    spans = [(w[2 + axis] - 1) * sliding.dilation[axis] + 1 for axis in (0, 1)]
    if max(padded) > _MOST_PLACES:
        raise SizeError(f"{both}: a padded side may be at most {_MOST_PLACES:,}. Pad it less.")
    # An empty image gives an empty result, as long as the filter would fit a single pixel.
    if any(span > max(side, 1) for span, side in zip(spans, padded, strict=True)):
        raise ArgumentError(
            f"{both}: a filter covers {spans[0]}×{spans[1]}, and the padded image is only "
            f"{padded[0]}×{padded[1]}. Pad it more, or check that x is NCHW."
        )
    sides = [(padded[axis] - spans[axis]) // sliding.stride[axis] + 1 for axis in (0, 1)]
    return x[0], w[0], *sides


def _pointwise(
    w: TensorSpec,
    image: TensorSpec,
    bias: TensorSpec | None,
    y: TensorSpec,
    groups: int,
    precision: str,
    kernel: str | None,
    epilogue: Epilogue,
) -> DenseCall:
    """1×1 filters make a plain product, whose loads can be wide."""
    # The axes are batch, group, filter of the group, height and width; then channel of the group.
    y_axes = y.view.split(1, groups)
    terms = (*y_axes.shape, w.view.shape[1])
    pixels = image.view.split(1, groups).permuted(0, 1, 3, 4, 2).indexed(np.s_[:, :, None])
    taps = w.view.split(0, groups).permuted(0, 1, 3, 4, 2)
    shifts, residual = (
        it and it._replace(view=it.view.split(1, groups)) for it in (bias, epilogue.residual)
    )
    factors = w._replace(view=taps.broadcast(terms)), image._replace(view=pixels.broadcast(terms))
    epilogue = epilogue._replace(residual=residual)
    return describe(y, *factors, shifts, precision, kernel, y_axes=y_axes, epilogue=epilogue)


def _most_rows(x: TensorSpec, height: int, out_width: int, sliding: Sliding, room: int) -> int:
    """The rows of the result whose part of one channel fills at most half a binding."""
    (*_, width), (*_, down, across), _ = x.view
    spare = room // 2 // x.dtype.itemsize - (width - 1) * abs(across)
    spare -= (height - 1) * sliding.dilation[0] * abs(down)
    fitting = spare // (abs(down) * sliding.stride[0]) + 1 if down else _MOST_PLACES
    return max(min(fitting, _MOST_PLACES // out_width), 1)


def _problems(
    w: TensorSpec,
    x: TensorSpec,
    bias: TensorSpec | None,
    y: TensorSpec,
    sliding: Sliding,
    epilogue: Epilogue,
    bands: list[range],
) -> Iterator[DenseMatmul]:
    """One for each band of the result's rows."""
    (images, filters, _, out_width), groups = y.view.shape, sliding.groups
    m, channels = filters // groups, w.view.shape[1]
    written = [it.view.strides if it else (0, 0) for it in (y, bias, epilogue.residual)]
    batch = (
        BatchAxis(images, 0, x.view.strides[0], *(strides[0] for strides in written)),
        BatchAxis(
            groups,
            m * w.view.strides[0],
            channels * x.view.strides[1],
            *(m * it[1] for it in written),
        ),
    )
    along_k = single_stride(w.view, 1) if channels else 1
    assert along_k is not None
    for rows in bands:
        image = _patches(x, w.view.shape, sliding, rows, out_width)
        yield (Convolution if image.patches else DenseMatmul)(
            m,
            image,
            Strided(FLOAT_TYPES[w.dtype], w.view.offset, w.view.strides[0], along_k),
            _band(y, rows),
            _band(bias, rows) if bias else None,
            epilogue.activation,
            batch=batch if images * groups > 1 else (),
            residual=_band(epilogue.residual, rows) if epilogue.residual else None,
            residual_first=epilogue.residual_first,
        )


def _band(operand: TensorSpec, rows: range) -> Strided:
    """Some rows of an operand of the result's shape, as filters × pixels."""
    view = operand.view.indexed(np.s_[:, :, rows.start : rows.stop])
    step = single_stride(view, 2)
    assert step is not None
    return Strided(FLOAT_TYPES[operand.dtype], view.offset, view.strides[1], step)


def _patches(
    x: TensorSpec, w: tuple[int, ...], sliding: Sliding, rows: range, out_width: int
) -> Dense:
    """The part of the image under some rows of the result."""
    (*_, height, width), (_, channel, down, across), offset = x.view
    stride, (top, left), _, dilation, _ = sliding
    first = rows.start * stride[0] - top
    stop = first + (len(rows) - 1) * stride[0] + (w[2] - 1) * dilation[0] + 1
    right = (out_width - 1) * stride[1] + (w[3] - 1) * dilation[1] + 1 - left
    inside = range(max(first, 0), min(stop, height))
    n, at = len(rows) * out_width, Strided(FLOAT_TYPES[x.dtype], offset, 0, channel)
    if not (inside and width and w[1]):  # there is only padding, and so nothing to sum
        return Dense(n, 0, at)
    padded = first < 0 or stop > height or left > 0 or right > width
    taps = Taps((w[2], w[3]), stride, dilation, left, padded)
    patches = Patches(taps, len(inside), width, down, across, inside.start - first, out_width)
    return Dense(n, prod(w[1:]), at._replace(offset=offset + inside.start * down), patches)
