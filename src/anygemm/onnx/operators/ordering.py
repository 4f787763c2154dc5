"""Operators that sort: to find the largest, to list what passes a test, or to scatter in order."""

from functools import partial
from math import prod
from typing import Any

import numpy as np

from anygemm.core.op import BOOL, F32, I32, I64, Array, Op, Shape
from anygemm.core.ops.ordering import Merge, Scatter, Suppress
from anygemm.graph.builder import Builder, foldable
from anygemm.graph.steps import Specs
from anygemm.graph.values import Lazy, Value
from anygemm.onnx.graph import Node
from anygemm.onnx.operators.base import Operator, any_value, axis_of, integers, one_of
from anygemm.onnx.operators.formulas import Formula, in_f32
from anygemm.onnx.operators.indexing import (
    check_indices,
    counting,
    flat_indices,
    gather,
    gather_elements,
)
from anygemm.onnx.operators.reductions import reduced
from anygemm.onnx.operators.shapes import concatenate

_JOINS = {"none": None, "add": "add", "mul": "multiply", "max": "maximum", "min": "minimum"}
_JOINS_OF_TRUTHS = {"add": "or", "multiply": "and", "maximum": "or", "minimum": "and"}


def _made(kind: type[Merge | Scatter | Suppress], settings: tuple[Any, ...], specs: Specs) -> Op:
    return kind(specs["y"], tuple(it for name, it in specs.items() if name != "y"), *settings)


def argsort(g: Builder, x: Value, descending: bool = False) -> Value:
    """Along the last axis. Ties keep their order, and NaN is the largest."""
    if x.shape[-1] < 2 or not x.size:
        return np.broadcast_to(np.zeros((), I64), x.shape)
    if not isinstance(x, Lazy):
        ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
        return np.argsort(-ranks if descending else ranks, kind="stable")
    rows = g.reshape(x, (prod(x.shape[:-1]), x.shape[-1]))
    given = {"x0": rows}
    for level in range((x.shape[-1] - 1).bit_length()):
        make = partial(_made, Merge, (1 << level, descending))
        (given["x1"],) = g.apply(make, {"y": (rows.shape, I32)}, **given)
    return g.reshape(Lazy(rows.shape, I64, g.lazy(given["x1"]).term), x.shape)


def _top_k(g: Builder, node: Node, x: Value, k: Array) -> list[Value]:
    axis, (count,) = axis_of(node.get("axis", -1), x.ndim), integers(k)
    if not 0 <= count <= x.shape[axis]:
        raise ValueError(f"it cannot pick {count} from an axis of {x.shape[axis]}")
    swap = [{axis: x.ndim - 1, x.ndim - 1: axis}.get(it, it) for it in range(x.ndim)]
    if isinstance(x, Lazy):
        g.place(x)  # for the sort and for the gather
    order = argsort(g, g.transpose(x, swap), bool(node.get("largest", 1)))
    places = g.slice(g.transpose(order, swap), axis, slice(count))
    return [gather_elements(g, x, places, axis), places]


def _listed(g: Builder, x: Value) -> tuple[Formula, Value]:
    """The flat places of all elements, those that are not zero first, and how many those are."""
    flags = Formula(g, g.reshape(x, (x.size,))).to(BOOL).kept()
    count = reduced(g, "sum", flags.to(I64).value, [0])
    return Formula(g, argsort(g, flags.value, descending=True)), count


def _unravelled(places: Formula, shape: Shape) -> list[Formula]:
    sizes = [max(it, 1) for it in shape]
    return [places / prod(sizes[at + 1 :]) % size for at, size in enumerate(sizes)]


def _stacked(g: Builder, vectors: list[Formula]) -> Value:
    return concatenate(g, [g.reshape(it.value, (1, it.value.size)) for it in vectors], 0)


def _non_zero(g: Builder, node: Node, x: Value) -> list[Value]:
    places, count = _listed(g, x)
    return [_stacked(g, _unravelled(places, x.shape or (1,))), count]


def _suppress(
    g: Builder,
    node: Node,
    boxes: Value,
    scores: Value,
    most: Array | None = None,
    overlap: Array | None = None,
    least: Value | None = None,
) -> list[Value]:
    batch, classes, length = scores.shape
    limit = 0.0 if overlap is None else overlap.item()
    if boxes.shape != (batch, length, 4) or not 0 <= limit <= 1:
        raise ValueError("the boxes do not fit the scores, or the threshold is not from 0 to 1")
    kept_at_most = min([*integers(most), 0][0], length)
    if not scores.size or kept_at_most <= 0:
        return [np.empty((0, 3), I64), np.zeros(1, I64)]
    if node.get("center_point_box"):
        centre, size = (in_f32(g, g.slice(boxes, 2, slice(at, at + 2))) for at in (0, 2))
        boxes = concatenate(g, [(centre + half * size).value for half in (-0.5, 0.5)], 2)

    ranked, shape = Formula(g, scores).kept(), (*scores.shape, 4)
    passes = ranked.equals(ranked) if least is None else ranked > Formula(g, g.reshape(least, ()))
    order = argsort(g, ranked.where(passes, -np.inf).value, descending=True)
    each_class = g.broadcast(g.reshape(boxes, (batch, 1, length, 4)), shape)
    picks = g.broadcast(g.reshape(order, (*scores.shape, 1)), shape)
    (kept,) = g.apply(
        partial(_made, Suppress, (kept_at_most, limit)),
        {"y": ((batch * classes, length), I32)},
        x0=g.reshape(gather_elements(g, each_class, picks, 2), (batch * classes, length, 4)),
        x1=g.reshape(reduced(g, "sum", passes.to(I32).value, [2]), (batch * classes,)),
    )
    places, count = _listed(g, kept)
    box = Formula(g, gather(g, g.reshape(order, (order.size,)), places.value, 0))
    return [g.transpose(_stacked(g, [*_unravelled(places, scores.shape)[:2], box]), [1, 0]), count]


def _scattered(g: Builder, node: Node, x: Value, places: Value, updates: Value, axes: int) -> Value:
    """`places` number the entries that the first `axes` of x make."""
    if x.dtype != updates.dtype:
        raise ValueError("the updates have another type")
    if not updates.size:
        return x
    table = g.reshape(x, (prod(x.shape[:axes]), prod(x.shape[axes:])))
    places = Formula(g, g.reshape(places, (places.size,))).kept().value
    check_indices(g, places, table.shape[0])
    order, function = argsort(g, places), _JOINS[node.get("reduction", "none")]
    rows = g.reshape(updates, (places.size, table.shape[1]))
    if not (arrays := foldable(order.size, order)) or (np.diff(arrays[0]) != 1).any():
        places, rows = gather(g, places, order, 0), gather(g, rows, order, 0)
    if function and x.dtype == BOOL:
        function = _JOINS_OF_TRUTHS[function]
    make, held = partial(_made, Scatter, (function,)), g.held(x.dtype)
    (y,) = g.apply(make, {"y": (table.shape, held)}, x0=table, x1=places, x2=rows)
    g.place(y).storage.is_wide = held == F32  # it may be a mask
    return g.reshape(Lazy(table.shape, x.dtype, y.term), x.shape)


def _scatter_nd(g: Builder, node: Node, x: Value, indices: Value, updates: Value) -> Value:
    axes = indices.shape[-1]
    if axes > x.ndim or updates.shape != (*indices.shape[:-1], *x.shape[axes:]):
        raise ValueError("the updates do not fit the indices and the data")
    starts = np.broadcast_to(np.zeros((), I64), indices.shape[:-1])
    return _scattered(
        g,
        node,
        x,
        flat_indices(g, starts, indices, x.shape[:axes], prod(x.shape[:axes])),
        updates,
        axes,
    )


def _scatter_elements(g: Builder, node: Node, x: Value, indices: Value, updates: Value) -> Value:
    axis = axis_of(node.get("axis", 0), x.ndim)
    sizes = enumerate(zip(x.shape, indices.shape, strict=True))
    if updates.shape != indices.shape or any(own > size for at, (size, own) in sizes if at != axis):
        raise ValueError("the indices do not fit the updates and the data")
    check_indices(g, indices, x.shape[axis])
    index, size = Formula(g, indices).to(I64), x.shape[axis]
    places = index % max(size, 1) * prod(x.shape[axis + 1 :])
    for at in (it for it in range(x.ndim) if it != axis):
        places += counting(g, indices.shape[at], x.ndim - 1 - at) * prod(x.shape[at + 1 :])
    places = places.where((index >= -size) & (index < size), x.size)
    return _scattered(g, node, x, places.value, updates, x.ndim)


_REDUCTION = {"reduction": one_of(*_JOINS)}

OPERATORS = {
    "TopK": Operator(_top_k, any_value("axis", "largest", "sorted"), "fi", on_host=[1], outputs=2),
    "NonZero": Operator(_non_zero, counts_along=1),
    "NonMaxSuppression": Operator(
        _suppress, {"center_point_box": one_of(0, 1)}, "f", on_host=[2, 3], counts_along=0
    ),
    "ScatterND": Operator(_scatter_nd, _REDUCTION),
    "ScatterElements": Operator(_scatter_elements, _REDUCTION | any_value("axis")),
}
