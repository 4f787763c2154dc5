"""Operators that pick elements by index."""

from math import prod

import numpy as np

from anygemm.core.op import BOOL, I64, Array
from anygemm.core.terms import Read
from anygemm.core.views import View
from anygemm.graph.builder import MOST_FOLDED, Builder, foldable
from anygemm.graph.steps import GatherStep
from anygemm.graph.values import Lazy, Placed, Value
from anygemm.onnx.graph import Node
from anygemm.onnx.operators.base import (
    Operator,
    any_value,
    axis_of,
    integers,
    one_of,
    require_integers,
)
from anygemm.onnx.operators.elementwise import cast, compute
from anygemm.onnx.operators.shapes import padded
from anygemm.planner.cutting import is_contiguous


def _check_indices(g: Builder, indices: Value, entries: int) -> None:
    """Now if they are known, and at each run if they are an input of the model."""
    require_integers(indices, "indices")
    if not indices.size:
        return
    if not entries:
        raise ValueError("it picks from an empty axis")
    if not isinstance(indices, Lazy):
        if not -entries <= indices.min() <= indices.max() < entries:
            raise ValueError(f"an index is outside an axis of size {entries}")
    elif (it := indices.placed) and is_contiguous(it.view) and indices.size == it.storage.size:
        g.index_bounds[it.storage] = min(entries, g.index_bounds.get(it.storage, entries))


def gather(g: Builder, x: Value, indices: Value, axis: int) -> Value:
    entries, before, after = x.shape[axis], x.shape[:axis], x.shape[axis + 1 :]
    shape = (*before, *indices.shape, *after)
    _check_indices(g, indices, entries)
    if not isinstance(indices, Lazy) and indices.size == 1:
        return g.reshape(g.slice(x, axis, int(indices.item())), shape)
    if arrays := foldable(prod(shape), x, indices):
        return np.asarray(np.take(arrays[0], arrays[1], axis))
    return g.take(x, indices, axis)


def _gather(g: Builder, node: Node, x: Value, indices: Value) -> Value:
    return gather(g, x, indices, axis_of(node.get("axis", 0), x.ndim))


def _gather_elements(g: Builder, node: Node, x: Value, indices: Value) -> Value:
    return gather_elements(g, x, indices, axis_of(node.get("axis", 0), x.ndim))


def gather_elements(g: Builder, x: Value, indices: Value, axis: int) -> Value:
    sizes = enumerate(zip(x.shape, indices.shape, strict=True))
    if any(wanted > size for at, (size, wanted) in sizes if at != axis):
        raise ValueError("the indices are larger than the data on another axis")
    _check_indices(g, indices, x.shape[axis])
    table, picks = g.place(x), g.place(indices)
    strides = table.view.strides
    first = View(indices.shape, (*strides[:axis], 0, *strides[axis + 1 :]), table.view.offset)
    out = Placed.fresh(g.held_like(x.dtype, Read(table)), indices.shape)
    step = GatherStep(out, table.viewed(first), picks, x.shape[axis], strides[axis])
    return g.emit(step, x.dtype)


def _gather_nd(g: Builder, node: Node, x: Value, indices: Value) -> Value:
    """The axes that are indexed become one, and the indices along them one number."""
    require_integers(indices, "indices")
    batch, count = node.get("batch_dims", 0), indices.shape[-1]
    if not 0 <= batch < indices.ndim or x.shape[:batch] != indices.shape[:batch] or not count:
        raise ValueError(f"the data and the indices do not fit, with {batch} batch axes")
    entries = prod(x.shape[: batch + count])
    if prod(x.shape[:batch]) > MOST_FOLDED:
        raise ValueError(f"it has more than {MOST_FOLDED:,} batches")
    starts = np.arange(prod(x.shape[:batch]), dtype=I64)
    flat: Value = starts.reshape(x.shape[:batch] + (1,) * (indices.ndim - 1 - batch))
    valid: Value = np.array(True)
    zero, indices = np.array(0, I64), cast(g, indices, I64)
    for at in range(count):
        index, size = g.slice(indices, indices.ndim - 1, at), np.array(x.shape[batch + at], I64)
        negative = compute(g, "less", index, zero, dtype=BOOL)
        index = compute(g, "where", negative, compute(g, "add", index, size), index)
        flat = compute(g, "add", compute(g, "multiply", flat, size), index)
        valid = compute(g, "and", valid, compute(g, "greater_equal", index, zero, dtype=BOOL))
        valid = compute(g, "and", valid, compute(g, "less", index, size, dtype=BOOL))
    flat = compute(g, "where", valid, flat, np.array(entries, I64))  # outside stays outside
    return gather(g, g.reshape(x, (entries, *x.shape[batch + count :])), flat, 0)


def _pad(
    g: Builder,
    node: Node,
    x: Value,
    pads: Array,
    filler: Value | None = None,
    axes: Array | None = None,
) -> Value:
    named, amounts = integers(axes) or range(x.ndim), integers(pads)
    mode = node.get("mode", "constant")
    filler = np.zeros((), x.dtype) if filler is None else g.reshape(filler, ())
    for axis, *ends in zip(named, amounts[: len(named)], amounts[len(named) :], strict=True):
        axis = axis_of(axis, x.ndim)
        size = x.shape[axis] + sum(ends)
        if not 0 <= size <= MOST_FOLDED:
            raise ValueError(f"a padded size of {size:,} is not from 0 to {MOST_FOLDED:,}")
        x = g.slice(x, axis, slice(max(-ends[0], 0), ends[1] if ends[1] < 0 else None))
        before = min(max(ends[0], 0), size)  # a cut may take some of the other end's padding
        after = size - before - x.shape[axis]
        if mode != "constant" and (before or after):
            x = gather(g, x, np.pad(np.arange(x.shape[axis]), (before, after), mode), axis)
        else:
            x = padded(g, x, axis, before, after, filler)
    return x


OPERATORS = {
    "Gather": Operator(_gather, any_value("axis"), folds=True),
    "GatherElements": Operator(_gather_elements, any_value("axis")),
    "GatherND": Operator(_gather_nd, any_value("batch_dims"), folds=True),
    "Pad": Operator(
        _pad, {"mode": one_of("constant", "reflect", "edge", "wrap")}, on_host=[1, 3], folds=True
    ),
}
