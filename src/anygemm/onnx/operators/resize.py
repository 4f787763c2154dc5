"""Resize. Where each output comes from is worked out on the host, one axis at a time."""

from collections.abc import Callable
from typing import Any

import numpy as np

from anygemm.core.op import I64, Array
from anygemm.graph.builder import MOST_FOLDED, Builder
from anygemm.graph.values import Value
from anygemm.onnx.graph import Node
from anygemm.onnx.operators.base import Operator, any_value, axis_of, integers, one_of
from anygemm.onnx.operators.elementwise import compute, shared
from anygemm.onnx.operators.indexing import gather
from anygemm.onnx.operators.shapes import repeated

# From the indices of the output, the input's size and the scale, to places in the input.
_PLACES: dict[str, Callable[[Array, int, float], Any]] = {
    "asymmetric": lambda at, size, scale: at / scale,
    "half_pixel": lambda at, size, scale: (at + 0.5) / scale - 0.5,
    "pytorch_half_pixel": lambda at, size, scale: ((at + 0.5) / scale - 0.5) * (len(at) > 1),
    "half_pixel_symmetric": lambda at, size, scale: (
        (at + 0.5 - len(at) / 2) / scale + size / 2 - 0.5
    ),
    "align_corners": lambda at, size, scale: at * (size - 1) / max(len(at) - 1, 1),
}
_ROUNDINGS: dict[str, Callable[[Array], Any]] = {
    "round_prefer_floor": lambda place: np.ceil(place - 0.5),
    "round_prefer_ceil": lambda place: np.floor(place + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _resize(
    g: Builder,
    node: Node,
    x: Value,
    region: Value | None = None,
    scales: Array | None = None,
    sizes: Array | None = None,
) -> Value:
    axes = [axis_of(axis, x.ndim) for axis in node.get("axes", range(x.ndim))]
    old = [x.shape[axis] for axis in axes]
    if new := integers(sizes):
        factors = [after / max(before, 1) for after, before in zip(new, old, strict=True)]
    else:
        factors = [] if scales is None else scales.tolist()
        new = [
            int(np.float32(size) * np.float32(it)) for size, it in zip(old, factors, strict=True)
        ]
    if not all(0 < b <= MOST_FOLDED if a else not b for a, b in zip(old, new, strict=True)):
        raise ValueError(
            f"the new sizes {new} are not all from 1 to {MOST_FOLDED:,}, or 0 for an empty axis"
        )
    if not x.size:
        resized = dict(enumerate(x.shape)) | dict(zip(axes, new, strict=True))
        return np.empty(tuple(resized.values()), x.dtype)

    find = _PLACES[node.get("coordinate_transformation_mode", "half_pixel")]
    repeats = [1] * x.ndim
    for axis, size, count, factor in zip(axes, old, new, factors, strict=True):
        # Rounded, or a place that is exactly 7 could come out as 6.999… and pick 6.
        places = np.clip(find(np.arange(count), size, factor).round(9), 0, size - 1)
        if node.get("mode") == "linear" and not np.array_equal(places, np.arange(size)):
            x = _interpolated(g, x, places, axis)
            continue
        rounding = node.get("nearest_mode", "round_prefer_floor")
        if rounding == "simple":  # opset 10's, as ONNX Runtime has it
            rounding = "ceil" if factor < 1 else "floor"
        picks = _ROUNDINGS[rounding](places).astype(I64)
        if np.array_equal(picks, np.repeat(np.arange(size), count // size)):
            repeats[axis] = count // size  # all such axes together are one strided copy
        else:
            x = gather(g, x, picks, axis)
    return repeated(g, x, repeats, each_element=True)


def _interpolated(g: Builder, x: Value, places: Array, axis: int) -> Value:
    x, share = shared(x), (places % 1).reshape(-1, *[1] * (x.ndim - 1 - axis))
    low, high = (
        compute(g, "multiply", gather(g, x, picks.astype(I64), axis), weights.astype(x.dtype))
        for picks, weights in ((np.floor(places), 1 - share), (np.ceil(places), share))
    )
    return compute(g, "add", low, high)


OPERATORS = {
    "Resize": Operator(
        _resize,
        {
            "mode": one_of("nearest", "linear"),
            "coordinate_transformation_mode": one_of(*_PLACES),
            "nearest_mode": one_of(*_ROUNDINGS),
            "keep_aspect_ratio_policy": one_of("stretch"),
            "antialias": one_of(0),
            "exclude_outside": one_of(0),
            **any_value("axes", "cubic_coeff_a", "extrapolation_value"),
        },
        "f",
        on_host=[2, 3],
    )
}
