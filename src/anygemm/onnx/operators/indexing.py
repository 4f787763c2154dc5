"""Operators that pick elements by index."""

from math import prod

import numpy as np

from anygemm.core.op import I64, Array, Shape
from anygemm.core.terms import Read
from anygemm.core.views import View
from anygemm.graph.builder import MOST_FOLDED, Builder, foldable
from anygemm.graph.steps import GatherStep
from anygemm.graph.values import Lazy, Placed, Value
from anygemm.onnx.graph import TYPES, Node
from anygemm.onnx.operators.base import (
    Operator,
    any_value,
    axis_of,
    integers,
    one_of,
    require_integers,
)
from anygemm.onnx.operators.formulas import Formula
from anygemm.onnx.operators.shapes import padded
from anygemm.planner.cutting import is_contiguous


def check_indices(g: Builder, indices: Value, entries: int) -> None:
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
    check_indices(g, indices, entries)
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
    check_indices(g, indices, x.shape[axis])
    table, picks = g.place(x), g.place(indices)
    strides = table.view.strides
    first = View(indices.shape, (*strides[:axis], 0, *strides[axis + 1 :]), table.view.offset)
    out = Placed.fresh(g.held_like(x.dtype, Read(table)), indices.shape)
    step = GatherStep(out, table.viewed(first), picks, x.shape[axis], strides[axis])
    return g.emit(step, x.dtype)


def flat_indices(g: Builder, starts: Array, indices: Value, sizes: Shape, outside: int) -> Value:
    """One number for the indices along the last axis, as digits that follow those of `starts`."""
    require_integers(indices, "indices")
    flat, valid = Formula(g, starts), Formula(g, np.array(True))
    for at, size in enumerate(sizes):
        index = Formula(g, g.slice(indices, indices.ndim - 1, at)).to(I64)
        flat = flat * size + (index + size).where(index < 0, index)
        valid &= (index >= -size) & (index < size)
    return flat.where(valid, outside).value


def _gather_nd(g: Builder, node: Node, x: Value, indices: Value) -> Value:
    """The axes that are indexed become one, and the indices along them one number."""
    batch, count = node.get("batch_dims", 0), indices.shape[-1]
    if not 0 <= batch < indices.ndim or x.shape[:batch] != indices.shape[:batch] or not count:
        raise ValueError(f"the data and the indices do not fit, with {batch} batch axes")
    if batch + count > x.ndim:
        raise ValueError("it has more indices than the data has axes")
    entries = prod(x.shape[: batch + count])
    if prod(x.shape[:batch]) > MOST_FOLDED:
        raise ValueError(f"it has more than {MOST_FOLDED:,} batches")
    starts = np.arange(prod(x.shape[:batch]), dtype=I64)
    starts = starts.reshape(x.shape[:batch] + (1,) * (indices.ndim - 1 - batch))
    flat = flat_indices(g, starts, indices, x.shape[batch : batch + count], entries)
    return gather(g, g.reshape(x, (entries, *x.shape[batch + count :])), flat, 0)


def counting(g: Builder, size: int, axes_after: int = 0) -> Formula:
    """0, 1 and on, along one axis."""
    if size > MOST_FOLDED:
        raise ValueError(f"an axis of {size:,} passes the limit of {MOST_FOLDED:,}")
    return Formula(g, np.arange(size, dtype=I64).reshape(size, *[1] * axes_after))


def _diagonals(g: Builder, shape: Shape) -> Formula:
    """On which one each element of a matrix lies; those above the main one are positive."""
    rows, columns = shape
    return counting(g, columns) - counting(g, rows, 1)


def _trilu(g: Builder, node: Node, x: Value, k: Value | None = None) -> Value:
    own, edge = _diagonals(g, x.shape[-2:]), 0 if k is None else Formula(g, g.reshape(k, ()))
    return Formula(g, x).where(own >= edge if node.get("upper", 1) else own <= edge, 0).value


def _eye_like(g: Builder, node: Node, x: Value) -> Value:
    return (
        _diagonals(g, x.shape)
        .equals(node.get("k", 0))
        .to(TYPES.get(node.get("dtype"), x.dtype))
        .value
    )


def _one_hot(g: Builder, node: Node, indices: Value, depth: Array, values: Value) -> Value:
    axis, size = axis_of(node.get("axis", -1), indices.ndim + 1), int(depth.item())
    index = Formula(g, g.reshape(indices, (*indices.shape[:axis], 1, *indices.shape[axis:]))).to(
        I64
    )
    is_hot = (index + size).where(index < 0, index).equals(counting(g, size, indices.ndim - axis))
    off, on = (Formula(g, g.slice(g.reshape(values, (2,)), 0, at)) for at in (0, 1))
    return on.where(is_hot, off).value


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
    "Trilu": Operator(_trilu, any_value("upper"), folds=True),
    "EyeLike": Operator(_eye_like, {"k": None, "dtype": one_of(*TYPES)}, reads_values=False),
    "OneHot": Operator(_one_hot, any_value("axis"), "fi", on_host=[1]),
    "Pad": Operator(
        _pad, {"mode": one_of("constant", "reflect", "edge", "wrap")}, on_host=[1, 3], folds=True
    ),
}
