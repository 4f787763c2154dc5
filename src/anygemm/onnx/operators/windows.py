"""Convolution and pooling, over one or two axes."""

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np

from anygemm.core.op import F16, Shape
from anygemm.core.ops.elementwise import Slide
from anygemm.core.terms import Read
from anygemm.graph.builder import Builder
from anygemm.graph.steps import ConvStep, PoolStep
from anygemm.graph.values import Lazy, Placed, Value
from anygemm.onnx.graph import Node
from anygemm.onnx.limits import MOST_POOL_TAPS
from anygemm.onnx.operators.base import Operator, any_value, one_of
from anygemm.planner.cutting import single_stride

_STILL = Slide(1, 1, 1, 0, 0)
_MOST_REACH = 1 << 24  # keeps every place in a padded image far inside 32 bits


def slides_of(node: Node, image: Shape, taps: Sequence[int]) -> tuple[tuple[Slide, ...], Shape]:
    """How the window moves along two axes, and the size of the result on those that x has."""
    count, mode = len(image), node.get("auto_pad", "NOTSET")
    if count not in (1, 2):
        raise ValueError("anygemm slides windows over one or two axes only")
    pads, ones = node.get("pads", [0] * 2 * count), [1] * count
    if mode != "NOTSET" and any(pads):
        raise ValueError(f"it has both auto_pad={mode} and pads")
    if node.get("kernel_shape", list(taps)) != list(taps):
        raise ValueError(f"its kernel_shape is not that of its filters, {list(taps)}")
    settings = taps, node.get("strides", ones), node.get("dilations", ones)
    slides, sizes = [], []
    for size, *numbers in zip(image, *settings, pads[:count], pads[count:], strict=True):
        slide = Slide(*numbers)
        reach = (slide.taps - 1) * slide.dilation + 1
        if min(slide[:3]) < 1 or min(slide[3:]) < 0 or max(reach, *slide) > _MOST_REACH:
            raise ValueError("its window, strides, dilations or pads are out of range")
        if mode.startswith("SAME"):
            total = max((-(-size // slide.stride) - 1) * slide.stride + reach - size, 0)
            before = total // 2 if mode == "SAME_UPPER" else total - total // 2
            slide = slide._replace(before=before, after=total - before)
        room = size + slide.before + slide.after - reach
        steps = room // slide.stride
        # One more window may hang over the end, if it starts before the padding there.
        hangs = node.get("ceil_mode") and mode == "NOTSET" and room % slide.stride
        if hangs and (steps + 1) * slide.stride < size + slide.before:
            steps += 1
        if steps < 0 or not size:
            raise ValueError("the window is larger than the padded image")
        slides.append(slide)
        sizes.append(steps + 1)
    return (_STILL, *slides)[-2:], tuple(sizes)


def as_images(shape: Shape) -> Shape:
    return *shape[:2], *(1, *shape[2:])[-2:]


def conv(g: Builder, node: Node, x: Value, w: Value, bias: Value | None = None) -> Value:
    groups = node.get("group", 1)
    slides, sizes = slides_of(node, x.shape[2:], w.shape[2:])
    if groups < 1 or x.shape[1] != w.shape[1] * groups or w.shape[0] % groups:
        raise ValueError(f"the channels do not fit the filters, in {groups} groups")
    if x.dtype != w.dtype or (bias is not None and bias.shape != w.shape[:1]):
        raise ValueError("the filters have another type, or the bias is not one number for each")
    shape = (x.shape[0], w.shape[0], *sizes)
    if not (isinstance(w, Lazy) or g.held(w.dtype, narrow=True) == F16 or w.shape[0] // groups % 4):
        turned = partial(np.ascontiguousarray, np.moveaxis(w, 0, -1))  # `sliced` loads four filters
        w = np.moveaxis(g.derived("filters last", w, turned), -1, 0)
    images, filters = (g.place(g.reshape(it, as_images(it.shape)), narrow=True) for it in (x, w))
    if w.size and single_stride(filters.view, 1) is None:
        filters = g.copy(Lazy(filters.view.shape, w.dtype, Read(filters)), filters.storage.dtype)
    out = Placed.fresh(g.held(x.dtype, narrow=True), as_images(shape))
    added = None if bias is None else g.place(bias)
    step = ConvStep(out, images, added, filters, slides, groups, precision=g.precision)
    return g.reshape(g.emit(step, x.dtype), shape)


def _pool(g: Builder, node: Node, x: Value) -> Value:
    slides, sizes = slides_of(node, x.shape[2:], node.get("kernel_shape"))
    if prod(slide.taps for slide in slides) > max(prod(x.shape[2:]), MOST_POOL_TAPS):
        raise ValueError(f"its window is larger than the image, and than {MOST_POOL_TAPS:,} places")
    shape, images = (*x.shape[:2], *sizes), g.place(g.reshape(x, as_images(x.shape)))
    out = Placed.fresh(g.held_like(x.dtype, Read(images)), as_images(shape))
    averages, counts_padding = node.operator == "AveragePool", bool(node.get("count_include_pad"))
    step = PoolStep(out, images, slides, averages, counts_padding)
    return g.reshape(g.emit(step, x.dtype), shape)


def _is_flat(sizes: Any) -> bool:
    return isinstance(sizes, list) and len(sizes) <= 2


WINDOW = {
    "auto_pad": one_of("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"),
    "kernel_shape": _is_flat,
    **any_value("strides", "dilations", "pads"),
}

OPERATORS = {
    "Conv": Operator(conv, WINDOW | any_value("group"), "f"),
    "MaxPool": Operator(_pool, WINDOW | any_value("ceil_mode", "storage_order"), "f"),
    "AveragePool": Operator(_pool, WINDOW | any_value("ceil_mode", "count_include_pad"), "f"),
}
