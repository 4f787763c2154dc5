"""Operators that only rearrange elements. They are views wherever strides can say it."""

from collections.abc import Sequence
from itertools import accumulate, groupby
from math import prod

import numpy as np

from anygemm.core.op import Array
from anygemm.core.terms import Read
from anygemm.graph.builder import Builder, foldable
from anygemm.graph.values import Lazy, Placed, Value
from anygemm.onnx.graph import Node
from anygemm.onnx.operators.base import Operator, any_value, axis_of, integers, one_of
from anygemm.planner.cutting import is_contiguous

_ALIGNMENT = 16  # bytes; a part that started elsewhere would lose its wide loads
_NO_LIMIT = 2**31 - 1, 2**63 - 1  # as the end of a slice, in either direction


def _reshape(g: Builder, node: Node, x: Value, shape: Array) -> Value:
    sizes = integers(shape)
    if not node.get("allowzero"):
        sizes = [size or x.shape[axis] for axis, size in enumerate(sizes)]
    if sizes.count(-1) == 1:
        sizes[sizes.index(-1)] = x.size // -prod(sizes)
    return g.reshape(x, tuple(sizes))


def _flatten(g: Builder, node: Node, x: Value) -> Value:
    axis = node.get("axis", 1)
    axis = axis if axis == x.ndim else axis_of(axis, x.ndim)
    return g.reshape(x, (prod(x.shape[:axis]), prod(x.shape[axis:])))


def _squeeze(g: Builder, node: Node, x: Value, axes: Array | None = None) -> Value:
    named = [axis_of(axis, x.ndim) for axis in node.get("axes") or integers(axes)]
    dropped = named or [axis for axis, size in enumerate(x.shape) if size == 1]
    return g.reshape(x, tuple(size for axis, size in enumerate(x.shape) if axis not in dropped))


def _unsqueeze(g: Builder, node: Node, x: Value, axes: Array | None = None) -> Value:
    named, sizes = node.get("axes") or integers(axes), list(x.shape)
    for axis in sorted(axis_of(axis, x.ndim + len(named)) for axis in named):
        sizes.insert(axis, 1)
    return g.reshape(x, tuple(sizes))


def _transpose(g: Builder, node: Node, x: Value) -> Value:
    return g.transpose(x, node.get("perm", list(range(x.ndim))[::-1]))


def _depth_to_space(g: Builder, node: Node, x: Value) -> Value:
    (batch, depth, height, width), side = x.shape, node.get("blocksize")
    channels = depth // side**2
    if node.get("mode") == "CRD":
        y = g.transpose(
            g.reshape(x, (batch, channels, side, side, height, width)), [0, 1, 4, 2, 5, 3]
        )
    else:
        y = g.transpose(
            g.reshape(x, (batch, side, side, channels, height, width)), [0, 3, 4, 1, 5, 2]
        )
    return g.reshape(y, (batch, channels, height * side, width * side))


def _space_to_depth(g: Builder, node: Node, x: Value) -> Value:
    (batch, channels, height, width), side = x.shape, node.get("blocksize")
    y = g.reshape(x, (batch, channels, height // side, side, width // side, side))
    y = g.transpose(y, [0, 1, 3, 5, 2, 4] if node.get("mode") == "CRD" else [0, 3, 5, 1, 2, 4])
    return g.reshape(y, (batch, channels * side**2, height // side, width // side))


def _expand(g: Builder, node: Node, x: Value, shape: Array) -> Value:
    return g.broadcast(x, np.broadcast_shapes(x.shape, tuple(integers(shape))))


def repeated(g: Builder, x: Value, counts: Sequence[int], each_element: bool) -> Value:
    """Along every axis, either the whole or each element so many times."""
    order = 1 if each_element else -1
    pairs = list(zip(x.shape, counts, strict=True))
    spaced = g.reshape(x, tuple(it for size, _ in pairs for it in (size, 1)[::order]))
    spread = g.broadcast(spaced, tuple(it for pair in pairs for it in pair[::order]))
    return g.reshape(spread, tuple(size * count for size, count in pairs))


def _slice(
    g: Builder,
    node: Node,
    x: Value,
    starts: Array,
    ends: Array,
    axes: Array | None = None,
    steps: Array | None = None,
) -> Value:
    count = starts.size
    ranges = zip(integers(starts), integers(ends), integers(steps) or [1] * count, strict=True)
    for axis, (start, end, step) in zip(integers(axes) or range(count), ranges, strict=True):
        axis = axis_of(axis, x.ndim)
        size = x.shape[axis]
        step = min(max(step, -size - 1), size + 1)
        # Going backwards from before the start, Python takes nothing and ONNX the first element.
        x = g.slice(x, axis, slice(max(start, -size), None if end in _NO_LIMIT else end, step))
    return x


def _split(g: Builder, node: Node, x: Value, split: Array | None = None) -> list[Value]:
    axis = axis_of(node.get("axis", 0), x.ndim)
    sizes, total = node.get("split") or integers(split), x.shape[axis]
    if not sizes:
        each = -(-total // len(node.outputs))
        sizes = [min(max(total - i * each, 0), each) for i in range(len(node.outputs))]
    if sum(sizes) != total or min(sizes) < 0:
        raise ValueError(f"parts of {sizes} do not make up {total}")
    ends = accumulate(sizes)
    return [g.slice(x, axis, slice(end - size, end)) for size, end in zip(sizes, ends, strict=True)]


def concatenate(g: Builder, parts: Sequence[Value], axis: int) -> Value:
    """Whatever writes a part writes it straight into the whole, if it is contiguous there."""
    first = parts[0]
    before, after = first.shape[:axis], first.shape[axis + 1 :]
    for part in parts:
        if (part.dtype, part.shape) != (first.dtype, (*before, part.shape[axis], *after)):
            raise ValueError("the parts differ in type, or in size on another axis")
    shape = (*before, sum(part.shape[axis] for part in parts), *after)
    if arrays := foldable(prod(shape), *parts):
        return np.concatenate(arrays, axis)
    lazies = [g.lazy(part) for part in parts if part.size]
    whole = Placed.fresh(g.held_like(first.dtype, *(it.term for it in lazies)), shape)
    start = 0
    # The parts of a split often come back side by side, and then move as one.
    for _, group in groupby(lazies, lambda it: it.placed.storage if it.placed else it):
        neighbours = list(group)
        moved = prod(before) == 1 and _moved_into(whole, start * prod(after), neighbours)
        for part in neighbours:
            key = (*[slice(None)] * axis, slice(start, start + part.shape[axis]))
            if not moved:
                g.write(part, whole.viewed(whole.view.indexed(key)))
            start += part.shape[axis]
    return Lazy(shape, first.dtype, Read(whole))


def padded(
    g: Builder, x: Value, axis: int, before: int, after: int, filler: Value | float
) -> Value:
    if not before and not after:
        return x
    one = filler if isinstance(filler, Lazy) else np.asarray(filler, x.dtype)
    low, high = (
        g.broadcast(one, (*x.shape[:axis], width, *x.shape[axis + 1 :]))
        for width in (before, after)
    )
    return concatenate(g, [low, x, high], axis)


def _moved_into(whole: Placed, offset: int, parts: Sequence[Lazy]) -> bool:
    covered = 0
    for part in parts:
        placed = part.placed
        if not placed or not is_contiguous(placed.view) or placed.view.offset != covered:
            return False
        storage, covered = placed.storage, covered + part.size
    aligned = not offset * storage.dtype.itemsize % _ALIGNMENT
    alike = storage.size == covered and storage.dtype == whole.storage.dtype
    if storage.is_movable and aligned and alike:
        storage.inside = whole.storage, offset
        return True
    return False


def _concat(g: Builder, node: Node, *parts: Value) -> Value:
    return concatenate(g, parts, axis_of(node.get("axis"), parts[0].ndim))


_BLOCKS = {"blocksize": None, "mode": one_of("DCR", "CRD")}

OPERATORS = {
    "DepthToSpace": Operator(_depth_to_space, _BLOCKS),
    "SpaceToDepth": Operator(_space_to_depth, _BLOCKS),
    "Reshape": Operator(_reshape, any_value("allowzero"), on_host=[1], folds=True),
    "Flatten": Operator(_flatten, any_value("axis"), folds=True),
    "Squeeze": Operator(_squeeze, any_value("axes"), on_host=[1], folds=True),
    "Unsqueeze": Operator(_unsqueeze, any_value("axes"), on_host=[1], folds=True),
    "Transpose": Operator(_transpose, any_value("perm"), folds=True),
    "Expand": Operator(_expand, on_host=[1], folds=True),
    "Tile": Operator(
        lambda g, node, x, counts: repeated(g, x, integers(counts), each_element=False),
        on_host=[1],
        folds=True,
    ),
    "Slice": Operator(_slice, on_host=[1, 2, 3, 4], folds=True),
    "Split": Operator(
        _split, any_value("axis", "split", "num_outputs"), on_host=[1], folds=True, outputs=None
    ),
    "Concat": Operator(_concat, any_value("axis"), folds=True),
}
