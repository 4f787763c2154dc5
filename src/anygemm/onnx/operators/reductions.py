"""Operators that look at whole rows: reductions, softmax and layer norm."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numpy as np

from anygemm.core.op import BOOL, F32, I32, Array
from anygemm.core.ops.elementwise import RowKind
from anygemm.graph.builder import Builder, foldable
from anygemm.graph.values import Value
from anygemm.onnx.graph import Node
from anygemm.onnx.operators.base import (
    Operator,
    any_value,
    axis_of,
    integers,
    one_of,
    require_within,
)
from anygemm.onnx.operators.elementwise import cast, compute, shared

# NumPy would sum floats in their own type, in which 2048 + 1 is 2048 for f16.
_ON_HOST: dict[str, Callable[..., Any]] = {
    "sum": lambda x, axes: np.sum(x, axes, np.float64 if x.dtype.kind == "f" else None),
    "mean": lambda x, axes: np.mean(x, axes, np.float64),
    "max": np.max,
    "min": np.min,
}


def over_last_axes(g: Builder, how: RowKind, x: Value, axis: int, epsilon: float = 0.0) -> Value:
    rows = g.reshape(x, (*x.shape[:axis], prod(x.shape[axis:])))
    return g.reshape(g.along_rows(how, rows, axis, epsilon), x.shape)


def reduced(g: Builder, how: RowKind, x: Value, axes: Sequence[int]) -> Value:
    """With the axes kept, at a size of one."""
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    if not x.size:
        return np.broadcast_to(_of_nothing(how, x), shape)
    if arrays := foldable(x.size, x):
        return np.asarray(_ON_HOST[how](arrays[0], tuple(axes))).astype(x.dtype).reshape(shape)
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    outer = tuple(x.shape[axis] for axis in kept)
    moved = g.rearranged(x, lambda view: view.permuted(*kept, *sorted(axes)))
    return g.reshape(g.reduced(how, g.reshape(moved, (*outer, x.size // prod(outer)))), shape)


def _of_nothing(how: RowKind, like: Value) -> Array:
    if how in ("sum", "mean"):
        return np.array(0 if how == "sum" else np.nan, like.dtype)
    if like.dtype.kind in "iu":
        limits = np.iinfo(like.dtype)
        return np.array(limits.min if how == "max" else limits.max, like.dtype)
    if like.dtype == BOOL:
        return np.array(how == "min")
    return np.array(-np.inf if how == "max" else np.inf, like.dtype)


def _reduction(how: RowKind, kinds: str, of_squares: bool = False) -> Operator:
    def trace(g: Builder, node: Node, x: Value, axes: Array | None = None) -> Value:
        named = node.get("axes") or integers(axes)
        everything = [] if node.get("noop_with_empty_axes") else range(x.ndim)
        chosen = sorted({axis_of(axis, x.ndim) for axis in named or everything})
        dtype = x.dtype
        if of_squares:  # in f32, since their sum soon passes the range of f16
            x = cast(g, x, F32)
            x = compute(g, "multiply", x, x)
        elif dtype == BOOL and x.size:
            x = cast(g, x, I32)
        result = reduced(g, how, x, chosen) if chosen else x
        result = cast(g, compute(g, "sqrt", result) if of_squares else result, dtype)
        if node.get("keepdims", 1):
            return result
        return g.reshape(result, tuple(it for at, it in enumerate(x.shape) if at not in chosen))

    attributes = any_value("axes", "keepdims", "noop_with_empty_axes")
    return Operator(trace, attributes, kinds, on_host=[1], folds=True)


def _global_pool(how: RowKind) -> Operator:
    return Operator(lambda g, node, x: reduced(g, how, x, range(2, x.ndim)), kinds="f")


def _softmax(how: RowKind) -> Operator:
    def trace(g: Builder, node: Node, x: Value) -> Value:
        if node.opset < 13:
            return over_last_axes(g, how, x, axis_of(node.get("axis", 1), x.ndim))
        return g.along_rows(how, x, axis_of(node.get("axis", -1), x.ndim))

    return Operator(trace, any_value("axis"), "f")


def _layer_norm(
    g: Builder, node: Node, x: Value, gain: Value, shift: Value | None = None
) -> list[Value]:
    require_within(x, scale=gain, bias=shift)
    axis, epsilon = axis_of(node.get("axis", -1), x.ndim), node.get("epsilon", 1e-5)
    y = compute(g, "multiply", over_last_axes(g, "norm", shared(x), axis, epsilon), gain)
    y = y if shift is None else compute(g, "add", y, shift)
    if not any(node.outputs[1:]):
        return [y]
    wide, axes = cast(g, x, F32), range(axis, x.ndim)
    mean = reduced(g, "mean", wide, axes)
    centred = compute(g, "subtract", wide, mean)
    variance = reduced(g, "mean", compute(g, "multiply", centred, centred), axes)
    deviation = compute(g, "sqrt", compute(g, "add", variance, np.array(epsilon, F32)))
    return [y, mean, compute(g, "reciprocal", deviation)]


OPERATORS = {
    "ReduceSum": _reduction("sum", "fi"),
    "ReduceMean": _reduction("mean", "f"),
    "ReduceMax": _reduction("max", "fib"),
    "ReduceMin": _reduction("min", "fib"),
    "ReduceL2": _reduction("sum", "f", of_squares=True),
    "GlobalAveragePool": _global_pool("mean"),
    "GlobalMaxPool": _global_pool("max"),
    "Softmax": _softmax("softmax"),
    "LogSoftmax": _softmax("log_softmax"),
    "LayerNormalization": Operator(
        _layer_norm, {**any_value("axis", "epsilon"), "stash_type": one_of(1)}, "f", outputs=3
    ),
}
