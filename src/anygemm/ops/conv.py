"""`conv2d`: checking its arguments, and running the products that `patches` describes."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from anygemm.core.errors import ArgumentError
from anygemm.core.op import Array, TensorSpec
from anygemm.core.ops.matmul import DenseMatmul
from anygemm.core.plan import Plan
from anygemm.core.views import View
from anygemm.ops.arrays import real_array
from anygemm.ops.dense import DenseArguments, DenseCall
from anygemm.ops.matmul import gemm
from anygemm.ops.operands import FLOAT_TYPES, allocated
from anygemm.ops.patches import Sliding, describe_convolution
from anygemm.ops.widening import takes_bfloat16
from anygemm.planner.cutting import binding_room, single_stride
from anygemm.runtime.device import Device
from anygemm.runtime.internals import engine_of, spec_of
from anygemm.runtime.tensor import BaseTensor


@takes_bfloat16("x", "w", "bias")
def conv2d(
    x: ArrayLike | BaseTensor,
    w: ArrayLike | BaseTensor,
    bias: ArrayLike | BaseTensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    *,
    out: Array | BaseTensor | None = None,
    device: Device | str | None = None,
    precision: str | None = None,
    kernel: str | None = None,
) -> Any:
    """Convolve x [batch, channels, height, width] with w [filters, channels / groups, kh, kw].

    Arrays give an array. Any Tensor gives a Tensor, at once, and the work follows on its device.
    """
    sliding = _symmetric(stride, padding, dilation, groups)
    operands = convolution_operands(x, w, bias, out, device, precision, kernel)
    return operands.run(_described(operands, sliding, precision, kernel))


@takes_bfloat16("x", "w", "bias", plans=True)
def explain(
    x: Any,
    w: Any,
    bias: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: Any,
    out: Any,
    device: Any,
    precision: Any,
    kernel: Any,
) -> Plan[DenseMatmul]:
    """The plan that `conv2d` would run, given all of its arguments."""
    if _is_uneven(w):
        w = _room_for(w)
    operands = convolution_operands(x, w, bias, out, device, precision, kernel)
    sliding = _symmetric(stride, padding, dilation, groups)
    return operands.plan(_described(operands, sliding, precision, kernel))


def _described(
    operands: DenseArguments, sliding: Sliding, precision: str | None, kernel: str | None
) -> DenseCall:
    settings = sliding, binding_room(operands.caps), precision, kernel
    return describe_convolution(*operands.factors, operands.addend, operands.out, *settings)


def _symmetric(stride: Any, padding: Any, dilation: Any, groups: Any) -> Sliding:
    return checked_sliding(stride, _wholes("padding", padding, 0, 2) * 2, dilation, groups)


def checked_sliding(stride: Any, pads: Any, dilation: Any, groups: Any) -> Sliding:
    down, across = _wholes("stride", stride, 1, 2)
    top, left, bottom, right = _wholes("pads", pads, 0, 4)
    gap_down, gap_across = _wholes("dilation", dilation, 1, 2)
    return Sliding(
        (down, across),
        (top, left),
        (bottom, right),
        (gap_down, gap_across),
        _whole("groups", groups, 1),
    )


def convolution_operands(
    x: ArrayLike | BaseTensor,
    w: ArrayLike | BaseTensor,
    bias: ArrayLike | BaseTensor | None,
    out: Array | BaseTensor | None,
    device: Device | str | None,
    precision: str | None,
    kernel: str | None,
) -> DenseArguments:
    named = [("w", _evenly_spaced(w)), ("x", x), *([] if bias is None else [("bias", bias)])]
    return DenseArguments(named, out, device, precision, kernel)


def _evenly_spaced(w: ArrayLike | BaseTensor) -> Array | BaseTensor:
    """The filters, copied if one stride does not step through each filter's elements."""
    if not isinstance(w, BaseTensor) or w.dtype not in FLOAT_TYPES:
        return np.asarray(real_array(w, "w"), order="C")
    if not _is_uneven(w):
        return w
    copy = _room_for(w)
    gemm(w[..., :0], w[..., :0, :], w, out=copy)  # an empty product leaves only its addend
    return copy


def _is_uneven(w: Any) -> bool:
    filters = isinstance(w, BaseTensor) and w.dtype in FLOAT_TYPES and w.ndim == 4
    return filters and 0 not in w.shape and single_stride(spec_of(w).view, 1) is None


def _room_for(w: BaseTensor) -> BaseTensor:
    return allocated(w.device, engine_of(w), TensorSpec(View.contiguous(w.shape), w.dtype), like=w)


def _whole(what: str, value: Any, least: int) -> int:
    try:
        if (number := operator.index(value)) >= least:
            return number
    except TypeError:
        pass
    raise ArgumentError(f"{what} takes whole numbers from {least} up, not {value!r}.")


def _wholes(what: str, value: Any, least: int, count: int) -> tuple[int, ...]:
    values = value if isinstance(value, tuple | list) else (value,) * count
    if len(values) != count:
        each = "two for height and width" if count == 2 else "four for top, left, bottom and right"
        raise ArgumentError(f"{what} is one number, or {each}, not {value!r}.")
    return tuple(_whole(what, number, least) for number in values)
