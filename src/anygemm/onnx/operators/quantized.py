"""Tensors of bytes with scales and zero points, and their exact products."""

from math import prod

import numpy as np

from anygemm.core.op import BOOL, F32, I8, I32, U8, DType
from anygemm.core.ops.elementwise import RowKind
from anygemm.core.ops.integer_matmul import K_GRAIN, IntegerMatmul
from anygemm.core.terms import Read
from anygemm.core.views import View
from anygemm.graph.builder import Builder
from anygemm.graph.steps import OpStep, Specs
from anygemm.graph.values import Lazy, Placed, Value
from anygemm.onnx.graph import TYPES, Node
from anygemm.onnx.operators.base import Operator, any_value, axis_of, one_of
from anygemm.onnx.operators.elementwise import cast, compute
from anygemm.onnx.operators.reductions import reduced
from anygemm.onnx.operators.shapes import padded, repeated
from anygemm.onnx.operators.windows import WINDOW, as_images, slides_of

_MOST_IN_ONE_ROW = 1 << 14
_ENDS: dict[RowKind, str] = {"min": "minimum", "max": "maximum"}


def _spread(g: Builder, node: Node, x: Value, numbers: Value) -> Value:
    """Scales or zero points, of the tensor, of an axis or of blocks, so that they broadcast."""
    if numbers.size == 1:
        return g.reshape(numbers, ())
    axis = axis_of(node.get("axis", 1), x.ndim)
    if not (size := node.get("block_size")):
        return g.reshape(numbers, (x.shape[axis], *[1] * (x.ndim - axis - 1)))
    counts = [min(size, x.shape[axis]) if at == axis else 1 for at in range(x.ndim)]
    return g.slice(repeated(g, numbers, counts, each_element=True), axis, slice(x.shape[axis]))


def _quantized(g: Builder, steps: Value, zero: Value, dtype: DType) -> Value:
    return cast(g, compute(g, "add", compute(g, "rint", steps), cast(g, zero, F32)), dtype)


def _quantize(g: Builder, node: Node, x: Value, scale: Value, zero: Value | None = None) -> Value:
    zero = np.zeros((), TYPES.get(node.get("output_dtype"), U8)) if zero is None else zero
    steps = compute(g, "divide", cast(g, x, F32), cast(g, _spread(g, node, x, scale), F32))
    return _quantized(g, steps, _spread(g, node, x, zero), zero.dtype)


def _dequantize(g: Builder, node: Node, x: Value, scale: Value, zero: Value | None = None) -> Value:
    """A constant matrix or filter is decoded in each run, so that the device holds only bytes."""
    steps = cast(g, g.lazy(x) if x.ndim > 1 else x, F32)
    if zero is not None:
        steps = compute(g, "subtract", steps, cast(g, _spread(g, node, x, zero), F32))
    y = compute(g, "multiply", steps, cast(g, _spread(g, node, x, scale), F32))
    return cast(g, y, TYPES.get(node.get("output_dtype"), scale.dtype))


def _dynamic_quantize(g: Builder, node: Node, x: Value) -> list[Value]:
    if isinstance(x, Lazy):
        g.place(x)
    zero, ends = np.zeros((), F32), []
    for how, function in _ENDS.items():
        # A row is one workgroup's job, so a large tensor goes row by row first.
        rows = reduced(g, how, x, [x.ndim - 1]) if x.size > _MOST_IN_ONE_ROW else x
        end = reduced(g, how, rows, range(x.ndim))
        ends.append(compute(g, function, g.reshape(end, ()), zero))
    span = compute(g, "subtract", ends[1], ends[0])
    step = compute(g, "divide", span, np.array(255, F32))
    scale = compute(g, "where", compute(g, "equal", span, zero, dtype=BOOL), zero + 1, step)
    point = _quantized(g, compute(g, "negative", compute(g, "divide", ends[0], scale)), zero, U8)
    for it in (scale, point):
        if isinstance(it, Lazy):
            g.place(it)
    return [_quantized(g, compute(g, "divide", x, scale), point, U8), scale, point]


def _centre(x: Value) -> int:
    return 128 if x.dtype == U8 else 0


def _rows(g: Builder, x: Value) -> tuple[Placed, Value]:
    """Rows as the kernel takes them, and their sums as it counts them."""
    k, centre = x.shape[-1], _centre(x)
    if isinstance(x, Lazy):
        x = padded(g, x, x.ndim - 1, 0, -k % K_GRAIN, centre)
        placed = g.place(x)
        if placed.view != View.contiguous(x.shape):
            placed = g.copy(x, x.dtype)
        centred = compute(g, "subtract", cast(g, x, I32), np.array(centre, I32))
        return placed, reduced(g, "sum", centred, [x.ndim - 1])
    array, widths = x, [*[(0, 0)] * (x.ndim - 1), (0, -k % K_GRAIN)]
    rows = g.derived("rows", array, lambda: np.pad(array, widths, constant_values=centre).copy())
    sums = g.derived("sums", array, lambda: array.sum(-1, I32, keepdims=True) - k * centre)
    return g.place(rows), sums


def _integer_product(
    g: Builder, x: Value, w: Value, x_zero: Value | None, w_zero: Value | None
) -> Value:
    """Σ (x − a)(w − b) = Σ xw − a Σ w − b (Σ x − K a), for x [..., M, K] and w [..., N, K].

    The zero points broadcast to the result.
    """
    k, batch = x.shape[-1], np.broadcast_shapes(x.shape[:-2], w.shape[:-2])
    if k != w.shape[-1] or not {x.dtype, w.dtype} <= {I8, U8}:
        raise ValueError("the factors are not bytes, or the axes that are summed over differ")
    shape = (*batch, x.shape[-2], w.shape[-2])
    if not k or not prod(shape):
        return np.broadcast_to(np.zeros((), I32), shape)
    (xs, x_sums), (ws, w_sums) = _rows(g, x), _rows(g, w)
    if prod(ws.view.shape[:-2]) == 1:
        factors = [_stacked(g, xs, (), prod(shape[:-1])), _stacked(g, ws, (), shape[-1])]
    else:
        factors = [_stacked(g, xs, batch, shape[-2]), _stacked(g, ws, batch, shape[-1])]
    out = Placed.fresh(I32, (*factors[0].view.shape[:2], shape[-1]))
    step = OpStep(out, _op, {"y": out, "x0": factors[0], "x1": factors[1]}, ("y",))
    y = g.reshape(g.emit(step, I32), shape)

    a, b = (
        compute(
            g,
            "subtract",
            np.zeros((), I32) if zero is None else cast(g, zero, I32),
            np.array(_centre(it), I32),
        )
        for zero, it in ((x_zero, x), (w_zero, w))
    )
    if isinstance(a, Lazy) or a.any():
        y = compute(
            g, "subtract", y, compute(g, "multiply", a, g.rearranged(w_sums, View.transposed))
        )
    if isinstance(b, Lazy) or b.any():
        x_sums = compute(g, "subtract", x_sums, compute(g, "multiply", a, np.array(k, I32)))
        y = compute(g, "subtract", y, compute(g, "multiply", b, x_sums))
    return y


def _stacked(g: Builder, rows: Placed, batch: tuple[int, ...], count: int) -> Placed:
    """As [batch, count, K]."""
    value: Value = Lazy(rows.view.shape, rows.storage.dtype, Read(rows))
    k = value.shape[-1]
    value = g.broadcast(value, (*batch, count, k)) if batch else value
    return g.place(g.reshape(value, (prod(batch), count, k)))


def _op(specs: Specs) -> IntegerMatmul:
    return IntegerMatmul(specs["y"], (specs["x0"], specs["x1"]))


def _by_row(g: Builder, numbers: Value) -> Value:
    return g.reshape(numbers, (numbers.size, 1)) if numbers.ndim == 1 else numbers


def _matmul(
    g: Builder,
    node: Node,
    a: Value,
    b: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
) -> Value:
    x = a if a.ndim > 1 else g.reshape(a, (1, a.size))
    w = g.rearranged(b, View.transposed) if b.ndim > 1 else g.reshape(b, (1, b.size))
    y = _integer_product(g, x, w, None if a_zero is None else _by_row(g, a_zero), b_zero)
    return g.reshape(y, (*y.shape[:-2], *a.shape[-2:-1], *b.shape[1:][-1:]))


def _conv(
    g: Builder,
    node: Node,
    x: Value,
    w: Value,
    x_zero: Value | None = None,
    w_zero: Value | None = None,
) -> Value:
    """The filters times a copy of the image's patches."""
    groups, (slides, sizes) = node.get("group", 1), slides_of(node, x.shape[2:], w.shape[2:])
    if groups < 1 or x.shape[1] != w.shape[1] * groups or w.shape[0] % groups:
        raise ValueError(f"the channels do not fit the filters, in {groups} groups")
    x_zero = np.zeros((), x.dtype) if x_zero is None else g.reshape(x_zero, ())
    x = g.reshape(x, as_images(x.shape))
    for axis, slide in enumerate(slides, 2):
        x = padded(g, x, axis, slide.before, slide.after, x_zero)
    image, (down, across) = g.place(x), slides
    each, channel, row, column = image.view.strides
    taps = channel, row * down.dilation, column * across.dilation
    view = View(
        (x.shape[0], groups, *(1, *sizes)[-2:], w.shape[1], down.taps, across.taps),
        (each, w.shape[1] * channel, row * down.stride, column * across.stride, *taps),
        image.view.offset,
    )
    k, filters = prod(w.shape[1:]), (groups, w.shape[0] // groups)
    patches: Value = Lazy(view.shape, x.dtype, Read(image.viewed(view)))
    patches = g.reshape(patches, (x.shape[0], groups, prod(sizes), k))
    if w_zero is not None:
        w_zero = g.reshape(w_zero, (*filters, 1) if w_zero.size > 1 else ())
    y = _integer_product(g, g.reshape(w, (*filters, k)), patches, w_zero, x_zero)
    return g.reshape(y, (x.shape[0], w.shape[0], *sizes))


def _scaled(g: Builder, sums: Value, first: Value, second: Value) -> Value:
    both = compute(g, "multiply", cast(g, first, F32), cast(g, second, F32))
    if isinstance(both, Lazy):
        g.place(both)
    return compute(g, "multiply", cast(g, sums, F32), both)


def _requantized(g: Builder, y: Value, scale: Value, zero: Value) -> Value:
    return _quantized(g, compute(g, "divide", y, cast(g, scale, F32)), zero, zero.dtype)


def _linear_matmul(g: Builder, node: Node, *given: Value) -> Value:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = given
    a_scale = g.reshape(a_scale, ()) if a_scale.size == 1 else _by_row(g, a_scale)
    y = _scaled(g, _matmul(g, node, a, b, a_zero, b_zero), a_scale, b_scale)
    return _requantized(g, y, scale, zero)


def _linear_conv(g: Builder, node: Node, *given: Value) -> Value:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, *bias = given
    y = _conv(g, node, x, w, x_zero, w_zero)
    if bias and bias[0] is not None:
        y = compute(g, "add", y, _spread(g, node, y, bias[0]))
    return _requantized(g, _scaled(g, y, x_scale, _spread(g, node, y, w_scale)), scale, zero)


def _matmul_to_float(
    g: Builder,
    node: Node,
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    y = cast(g, _scaled(g, _matmul(g, node, a, b, a_zero, b_zero), a_scale, b_scale), a_scale.dtype)
    return y if bias is None else compute(g, "add", y, bias)


def _dynamic_matmul(
    g: Builder, node: Node, x: Value, b: Value, b_scale: Value, *rest: Value
) -> Value:
    a, a_scale, a_zero = _dynamic_quantize(g, node, x)
    return _matmul_to_float(g, node, a, b, a_scale, b_scale, a_zero, *rest)


_BLOCKS = any_value("axis", "block_size", "output_dtype")
_QUANTIZE = Operator(_quantize, {**_BLOCKS, "saturate": None, "precision": one_of(0, 1)}, "fi")
_DEQUANTIZE = Operator(_dequantize, _BLOCKS, "i")

OPERATORS = {
    "QuantizeLinear": _QUANTIZE,
    "DequantizeLinear": _DEQUANTIZE,
    "DynamicQuantizeLinear": Operator(_dynamic_quantize, kinds="f", outputs=3),
    "MatMulInteger": Operator(_matmul, kinds="i"),
    "ConvInteger": Operator(_conv, WINDOW | any_value("group"), "i"),
    "QLinearMatMul": Operator(_linear_matmul, kinds="i"),
    "QLinearConv": Operator(_linear_conv, WINDOW | any_value("group"), "i"),
    "com.microsoft.QuantizeLinear": _QUANTIZE,
    "com.microsoft.DequantizeLinear": _DEQUANTIZE,
    "com.microsoft.MatMulIntegerToFloat": Operator(_matmul_to_float, kinds="i"),
    "com.microsoft.DynamicQuantizeMatMul": Operator(_dynamic_matmul, kinds="f"),
}
