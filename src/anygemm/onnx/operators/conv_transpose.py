"""ConvTranspose, as one convolution of stride 1 and a copy.

Outputs whose places leave one remainder by the stride, a *phase*, meet the same taps. So each phase
is a filter of its own, and the copy interleaves their results. No zeros are put into the image.
"""

from dataclasses import replace
from math import prod

from anygemm.graph.builder import MOST_FOLDED, Builder
from anygemm.graph.values import Value
from anygemm.onnx.graph import Node
from anygemm.onnx.limits import check_shape
from anygemm.onnx.operators.base import Operator, any_value
from anygemm.onnx.operators.shapes import padded, repeated
from anygemm.onnx.operators.windows import WINDOW, conv


def _cut(node: Node, axis: int, size: int, reach: int, stride: int, axes: int) -> range:
    """Which places of the full result are the output, along one axis."""
    extra, mode = node.get("output_padding", [0] * axes)[axis], node.get("auto_pad", "NOTSET")
    full, pads = (size - 1) * stride + reach + extra, node.get("pads", [0] * 2 * axes)
    if shape := node.get("output_shape"):
        wanted = shape[axis - axes]
    elif mode.startswith("SAME"):
        wanted = min(size * stride, full)
    elif len(pads) != 2 * axes or min(pads) < 0 or (mode == "VALID" and any(pads)):
        raise ValueError("its pads are out of range")
    else:
        return range(pads[axis], full - pads[axes + axis])
    total = max(full - wanted, 0)
    before = total // 2 if mode == "SAME_UPPER" else total - total // 2
    return range(before, before + wanted)


def _phases(g: Builder, w: Value, axis: int, stride: int, dilation: int) -> Value:
    """With an axis of taps as two: the taps of each phase, reversed, and the phases."""
    before, taps, after = w.shape[:axis], w.shape[axis], w.shape[axis + 1 :]
    reach = (taps - 1) * dilation + 1
    if dilation > 1:
        spaced = padded(g, g.reshape(w, (*before, taps, 1, *after)), axis + 1, 0, dilation - 1, 0)
        w = g.slice(g.reshape(spaced, (*before, taps * dilation, *after)), axis, slice(reach))
    w = padded(g, w, axis, 0, -reach % stride, 0)
    w = g.reshape(w, (*before, w.shape[axis] // stride, stride, *after))
    return g.slice(w, axis, slice(None, None, -1))


def _conv_transpose(g: Builder, node: Node, x: Value, w: Value, bias: Value | None = None) -> Value:
    axes, groups, (channels, each, *taps) = x.ndim - 2, node.get("group", 1), w.shape
    strides, dilations = (node.get(name, [1] * axes) for name in ("strides", "dilations"))
    if (
        groups < 1
        or channels % groups
        or x.shape[1] != channels
        or node.get("kernel_shape", taps) != taps
    ):
        raise ValueError(
            f"the channels or the kernel_shape do not fit the filters, in {groups} groups"
        )
    if min(*taps, *strides, *dilations) < 1:
        raise ValueError("its window, strides or dilations are out of range")
    settings = list(enumerate(zip(x.shape[2:], taps, strides, dilations, strict=True)))
    cuts = [_cut(node, at, size, (k - 1) * d + 1, s, axes) for at, (size, k, s, d) in settings]
    if not all(0 < len(it) <= MOST_FOLDED for it in cuts):
        raise ValueError(f"the sizes of its result are not all from 1 to {MOST_FOLDED:,}")
    spread = (channels, each, *(k * d + s for _, (_, k, s, d) in settings))
    check_shape(spread, prod(spread))

    w = g.reshape(w, (groups, channels // groups, each, *taps))
    for at, (_, _, stride, dilation) in settings:
        w = _phases(g, w, 3 + 2 * at, stride, dilation)
    window = w.shape[3::2]
    w = g.transpose(w, [0, 2, *range(4, w.ndim, 2), 1, *range(3, w.ndim, 2)])
    w = g.reshape(w, (groups * each * prod(strides), channels // groups, *window))
    bias = None if bias is None else repeated(g, bias, [prod(strides)], each_element=True)

    skipped = [min(it.start // s, k - 1) for it, s, k in zip(cuts, strides, window, strict=True)]
    pads = [k - 1 - it for k, it in zip(window, skipped, strict=True)]
    for cut, stride, size, k, pad in zip(cuts, strides, x.shape[2:], window, pads[:], strict=True):
        pads.append(max(-(-cut.stop // stride) - size, k - size - pad, 0))
    y = conv(g, replace(node, attributes={"group": groups, "pads": pads}), x, w, bias)

    outer, sizes = (x.shape[0], groups * each), y.shape[2:]
    y = g.reshape(y, (*outer, *strides, *sizes))
    y = g.transpose(y, [0, 1, *(it for at in range(2, 2 + axes) for it in (at + axes, at))])
    y = g.reshape(y, (*outer, *(a * b for a, b in zip(sizes, strides, strict=True))))
    for axis, (cut, stride, first) in enumerate(zip(cuts, strides, skipped, strict=True), 2):
        y = g.slice(y, axis, slice(cut.start - first * stride, cut.stop - first * stride))
    return y


OPERATORS = {
    "ConvTranspose": Operator(
        _conv_transpose, WINDOW | any_value("group", "output_padding", "output_shape"), "f"
    )
}
