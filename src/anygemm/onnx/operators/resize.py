"""Resize. Where each output comes from is worked out on the host, one axis at a time."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from anygemm.core.op import F32, I64, Array
from anygemm.graph.builder import MOST_FOLDED, Builder
from anygemm.graph.values import Lazy, Value
from anygemm.onnx.graph import Node
from anygemm.onnx.operators.base import Operator, any_value, axis_of, integers, one_of
from anygemm.onnx.operators.elementwise import compute
from anygemm.onnx.operators.indexing import gather
from anygemm.onnx.operators.reductions import reduced
from anygemm.onnx.operators.shapes import repeated

# From the indices of the output, the input's size and the scale, to places in the input.
_PLACES: dict[str, Callable[[Array, int, float], Any]] = {
    "asymmetric": lambda at, size, scale: at / scale,
    "half_pixel": lambda at, size, scale: (at + 0.5) / scale - 0.5,
    "tf_half_pixel_for_nn": lambda at, size, scale: (at + 0.5) / scale,
    "pytorch_half_pixel": lambda at, size, scale: ((at + 0.5) / scale - 0.5) * (len(at) > 1),
    "half_pixel_symmetric": lambda at, size, scale: (
        (at + 0.5 - len(at) / 2) / scale + size / 2 - 0.5
    ),
    "align_corners": lambda at, size, scale: at * (size - 1) / max(len(at) - 1, 1),
}
_CROP = "tf_crop_and_resize"
_ROUNDINGS: dict[str, Callable[[Array], Any]] = {
    "round_prefer_floor": lambda place: np.ceil(place - 0.5),
    "round_prefer_ceil": lambda place: np.floor(place + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
_POLICIES = {"not_larger": min, "not_smaller": max}
_FEW_TAPS = 4  # each of which is a gather of its own; more are one gather and a sum


def _new_sizes(
    node: Node, old: Sequence[int], scales: Array | None, sizes: Array | None
) -> tuple[list[int], list[float]]:
    if new := integers(sizes):
        factors = [after / max(before, 1) for after, before in zip(new, old, strict=True)]
        if policy := _POLICIES.get(node.get("keep_aspect_ratio_policy")):
            factors = [policy(factors)] * len(old)
            new = [int(size * factors[0] + 0.5) for size in old]
    else:
        factors = [] if scales is None else scales.tolist()
        new = [
            int(np.float32(size) * np.float32(it)) for size, it in zip(old, factors, strict=True)
        ]
    if not all(0 < b <= MOST_FOLDED if a else not b for a, b in zip(old, new, strict=True)):
        raise ValueError(
            f"the new sizes {new} are not all from 1 to {MOST_FOLDED:,}, or 0 for an empty axis"
        )
    return new, factors


def _resize(
    g: Builder,
    node: Node,
    x: Value,
    region: Array | None = None,
    scales: Array | None = None,
    sizes: Array | None = None,
) -> Value:
    axes = [axis_of(axis, x.ndim) for axis in node.get("axes", range(x.ndim))]
    old = [x.shape[axis] for axis in axes]
    new, factors = _new_sizes(node, old, scales, sizes)
    if not x.size:
        resized = dict(enumerate(x.shape)) | dict(zip(axes, new, strict=True))
        return np.empty(tuple(resized.values()), x.dtype)

    way, mode = (
        node.get("coordinate_transformation_mode", "half_pixel"),
        node.get("mode", "nearest"),
    )
    # A scale of 0.8 is a little more in f32, and 4 divided by it is 5 only in f32 too.
    dtype = F32 if mode == "nearest" and not integers(sizes) else np.dtype(float)
    repeats, insides = [1] * x.ndim, {}
    for at, (axis, size, count, factor) in enumerate(zip(axes, old, new, factors, strict=True)):
        if way == _CROP:
            start, end = np.reshape(np.asarray(region, float), (2, len(axes)))[:, at] * (size - 1)
            places = np.linspace(start, end, count) if count > 1 else np.array([(start + end) / 2])
        elif factor == 1:
            continue
        else:
            places = _PLACES[way](np.arange(count, dtype=dtype), size, factor)
        # Rounded, or a place that is exactly 7 could come out as 6.999… and pick 6.
        places = places.astype(float).round(9)
        if way == _CROP:
            insides[axis] = (places >= 0) & (places <= size - 1)
        if mode != "nearest" and not np.array_equal(places, np.arange(size)):
            x = _interpolated(g, x, *_taps(node, places, size, factor), axis)
            continue
        rounding = node.get("nearest_mode", "round_prefer_floor")
        if rounding == "simple":  # opset 10's, as ONNX Runtime has it
            rounding = "ceil" if factor < 1 else "floor"
        picks = _ROUNDINGS[rounding](places).clip(0, size - 1).astype(I64)
        if np.array_equal(picks, np.repeat(np.arange(size), count // size)):
            repeats[axis] = count // size  # all such axes together are one strided copy
        else:
            x = gather(g, x, picks, axis)
    x, filler = repeated(g, x, repeats, each_element=True), node.get("extrapolation_value", 0.0)
    for axis, inside in insides.items():
        if not inside.all():
            x = compute(g, "where", _along(inside, x, axis), x, np.array(filler, x.dtype))
    return x


def _taps(node: Node, places: Array, size: int, factor: float) -> tuple[Array, Array]:
    """The indices and weights of the neighbours of each place, with a row for each neighbour."""
    is_cubic, a = node.get("mode") == "cubic", node.get("cubic_coeff_a", -0.75)
    stretch = max(1 / factor, 1) if node.get("antialias") else 1
    reach = math.ceil(stretch * (1 + is_cubic))
    if reach * places.size > MOST_FOLDED:
        raise ValueError(f"its filter has more than {MOST_FOLDED:,} weights")
    places = places if is_cubic or stretch > 1 else places.clip(0, size - 1)
    picks = np.floor(places) + np.arange(1 - reach, 1 + reach)[:, None]
    d = abs(picks - places) / stretch
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)
    weights = np.select([d <= 1, d < 2], [near, far]) if is_cubic else np.maximum(1 - d, 0)
    if node.get("exclude_outside"):
        weights *= (picks >= 0) & (picks < size)
    picks = np.where(weights == 0, np.floor(places), picks)  # so that no other NaN spreads
    return picks.clip(0, size - 1).astype(I64), weights / weights.sum(0)


def _along(numbers: Array, x: Value, axis: int) -> Array:
    return numbers.reshape(*numbers.shape, *[1] * (x.ndim - 1 - axis))


def _interpolated(g: Builder, x: Value, picks: Array, weights: Array, axis: int) -> Value:
    weights = _along(weights, x, axis).astype(x.dtype)
    if isinstance(x, Lazy):
        g.place(x)
    if len(picks) > _FEW_TAPS:
        terms = compute(g, "multiply", gather(g, x, picks, axis), weights)
        return g.slice(reduced(g, "sum", terms, [axis]), axis, 0)
    each = (
        compute(g, "multiply", gather(g, x, at, axis), weight)
        for at, weight in zip(picks, weights, strict=True)
    )
    return reduce(lambda a, b: compute(g, "add", a, b), each)


OPERATORS = {
    "Resize": Operator(
        _resize,
        {
            "mode": one_of("nearest", "linear", "cubic"),
            "coordinate_transformation_mode": one_of(*_PLACES, _CROP),
            "nearest_mode": one_of(*_ROUNDINGS),
            "keep_aspect_ratio_policy": one_of("stretch", *_POLICIES),
            **any_value("axes", "antialias", "exclude_outside"),
            **any_value("cubic_coeff_a", "extrapolation_value"),
        },
        "f",
        on_host=[1, 2, 3],
    )
}
