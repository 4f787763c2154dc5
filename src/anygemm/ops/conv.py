"""`conv2d` with 1×1 filters: a product of the filters and a view of the image."""

import operator
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from anygemm.core.errors import ArgumentError
from anygemm.ops.dense import Call, Operands, describe, result
from anygemm.ops.operands import Array, Described
from anygemm.runtime.device import Device
from anygemm.runtime.tensor import Tensor
from anygemm.runtime.views import View


def conv2d(
    x: ArrayLike | Tensor,
    w: ArrayLike | Tensor,
    bias: ArrayLike | Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    *,
    out: Array | Tensor | None = None,
    device: Device | str | None = None,
    precision: str | None = None,
    kernel: str | None = None,
) -> Any:
    """Convolve x [batch, channels, height, width] with w [filters, channels / groups, 1, 1].

    Arrays give an array. Any Tensor gives a Tensor, at once, and the work follows on its device.
    """
    steps, margins = _pair("stride", stride, 1), _pair("padding", padding, 0)
    _pair("dilation", dilation, 1)  # a 1×1 filter has no gaps to widen
    named = (("w", w), ("x", x)) if bias is None else (("w", w), ("x", x), ("bias", bias))
    operands = Operands(named, out, device, precision, kernel)
    settings = steps, margins, _whole("groups", groups, 1)
    return operands.run(
        _describe(*operands.factors, operands.addend, operands.out, *settings, precision, kernel)
    )


def _whole(what: str, value: Any, least: int) -> int:
    try:
        if (number := operator.index(value)) >= least:
            return number
    except TypeError:
        pass
    raise ArgumentError(f"{what} takes whole numbers from {least} up, not {value!r}.")


def _pair(what: str, value: Any, least: int) -> tuple[int, int]:
    values = value if isinstance(value, tuple | list) else (value, value)
    if len(values) != 2:
        raise ArgumentError(f"{what} is one number, or two for height and width, not {value!r}.")
    return _whole(what, values[0], least), _whole(what, values[1], least)


@lru_cache(maxsize=2048)
def _describe(
    w: Described,
    x: Described,
    bias: Described | None,
    out: Described | None,
    stride: tuple[int, int],
    padding: tuple[int, int],
    groups: int,
    precision: str | None,
    kernel: str | None,
) -> Call:
    _check_shapes(x[0].shape, w[0].shape, padding, groups)
    filters = w[0].shape[0]
    if bias and bias[0].shape != (filters,):
        raise ArgumentError(
            f"bias must have shape ({filters},), one for each filter, not {bias[0].shape}."
        )
    image = x[0].indexed(np.s_[..., :: stride[0], :: stride[1]])
    dtype = np.result_type(*(operand[1] for operand in (x, w, bias) if operand))
    y = result((image.shape[0], filters, *image.shape[2:]), dtype, out)

    # The axes are batch, group, filter of the group, height and width; then channel of the group.
    y_axes = y[0].split(1, groups)
    terms = (*y_axes.shape, w[0].shape[1])
    pixels = image.split(1, groups).permuted(0, 1, 3, 4, 2).indexed(np.s_[:, :, None])
    taps = w[0].split(0, groups).permuted(0, 1, 3, 4, 2)
    shifts = (_for_each_pixel(bias[0], y_axes), bias[1]) if bias else None
    factors = (taps.broadcast(terms), w[1]), (pixels.broadcast(terms), x[1])
    return describe(y, *factors, shifts, precision, kernel, y_axes=y_axes)


def _for_each_pixel(bias: View, y_axes: View) -> View:
    grouped = bias.split(0, y_axes.shape[1])
    return grouped.indexed(np.s_[..., None, None]).broadcast(y_axes.shape)


def _check_shapes(
    x: tuple[int, ...], w: tuple[int, ...], padding: tuple[int, int], groups: int
) -> None:
    both = f"x has shape {x} and w {w}"
    if len(x) != 4 or len(w) != 4:
        raise ArgumentError(
            f"{both}: they must be [batch, channels, height, width] and "
            "[filters, channels / groups, 1, 1]."
        )
    if w[2:] != (1, 1):
        raise ArgumentError(f"{both}: conv2d takes only 1×1 filters, not {w[2]}×{w[3]}.")
    if any(padding):
        raise ArgumentError(f"conv2d takes only padding 0, not {padding}. Pad x beforehand.")
    if x[1] != w[1] * groups:
        raise ArgumentError(f"{both}: with groups={groups}, x needs {w[1] * groups} channels.")
    if w[0] % groups:
        raise ArgumentError(f"{both}: {w[0]} filters do not divide into {groups} groups.")
