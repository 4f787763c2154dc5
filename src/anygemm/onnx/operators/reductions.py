"""Operators that look at whole rows: reductions, scans, softmax and layer norm."""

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
from anygemm.onnx.operators.formulas import Formula
from anygemm.onnx.operators.indexing import counting
from anygemm.onnx.operators.shapes import padded

_BACKWARDS = slice(None, None, -1)
# NumPy would sum floats in their own type, in which 2048 + 1 is 2048 for f16.
_ON_HOST: dict[str, Callable[..., Any]] = {
    "sum": lambda x, axes: np.sum(x, axes, np.float64 if x.dtype.kind == "f" else None),
    "mean": lambda x, axes: np.mean(x, axes, np.float64),
    "prod": lambda x, axes: np.prod(x, axes, np.float64 if x.dtype.kind == "f" else None),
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
    if how in ("sum", "prod", "mean"):
        return np.array({"sum": 0, "prod": 1, "mean": np.nan}[how], like.dtype)
    if like.dtype.kind in "iu":
        limits = np.iinfo(like.dtype)
        return np.array(limits.min if how == "max" else limits.max, like.dtype)
    if like.dtype == BOOL:
        return np.array(how == "min")
    return np.array(-np.inf if how == "max" else np.inf, like.dtype)


Whole = Callable[[RowKind, Formula], Formula]
"""Reduces a formula over the chosen axes."""


def _log_sum_exp(whole: Whole, x: Formula) -> Formula:
    top = whole("max", x)
    top = top.where(abs(top) < np.inf, 0)
    return whole("sum", (x - top).call("exp")).call("log") + top


def _reduction(formula: RowKind | Callable[[Whole, Formula], Formula], kinds: str) -> Operator:
    """A formula has floats in f32, since a sum of squares soon passes the range of f16."""

    def trace(g: Builder, node: Node, x: Value, axes: Array | None = None) -> Value:
        named = node.get("axes") or integers(axes)
        everything = [] if node.get("noop_with_empty_axes") else range(x.ndim)
        chosen = sorted({axis_of(axis, x.ndim) for axis in named or everything})

        def whole(how: RowKind, it: Formula) -> Formula:
            return Formula(g, reduced(g, how, it.value, chosen)) if chosen else it

        own = Formula(g, x)
        if isinstance(formula, str):
            result = whole(formula, own.to(I32) if x.dtype == BOOL and x.size else own)
        else:
            result = formula(whole, own.to(F32) if x.dtype.kind == "f" else own)
        return _without(g, node, result.to(x.dtype).value, chosen)

    attributes = any_value("axes", "keepdims", "noop_with_empty_axes")
    return Operator(trace, attributes, kinds, on_host=[1], folds=True)


def _without(g: Builder, node: Node, y: Value, axes: Sequence[int]) -> Value:
    if node.get("keepdims", 1):
        return y
    return g.reshape(y, tuple(it for at, it in enumerate(y.shape) if at not in axes))


def _place_of(g: Builder, how: RowKind, x: Value, axis: int) -> Formula:
    """With the axis kept, at a size of one."""
    if not x.shape[axis]:
        raise ValueError("it picks from an empty axis")
    shape = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    moved = g.transpose(x, [*(it for it in range(x.ndim) if it != axis), axis])
    return Formula(g, g.reshape(g.reduced(how, moved), shape))


def _extreme(how: RowKind) -> Operator:
    def trace(g: Builder, node: Node, x: Value) -> Value:
        axis = axis_of(node.get("axis", 0), x.ndim)
        if node.get("select_last_index"):
            place = x.shape[axis] - 1 - _place_of(g, how, g.slice(x, axis, _BACKWARDS), axis)
        else:
            place = _place_of(g, how, x, axis)
        return _without(g, node, place.value, [axis])

    return Operator(trace, any_value("axis", "keepdims", "select_last_index"), "fi")


def _hardmax(g: Builder, node: Node, x: Value) -> Value:
    axis = axis_of(node.get("axis", 1 if node.opset < 13 else -1), x.ndim)
    rows = g.reshape(x, (*x.shape[:axis], prod(x.shape[axis:]))) if node.opset < 13 else x
    places = counting(g, rows.shape[axis], rows.ndim - 1 - axis)
    return g.reshape(_place_of(g, "argmax", rows, axis).equals(places).to(x.dtype).value, x.shape)


def _scan(how: RowKind, start: int) -> Operator:
    def trace(g: Builder, node: Node, x: Value, along: Array) -> Value:
        (axis,) = (axis_of(it, x.ndim) for it in integers(along))
        way = _BACKWARDS if node.get("reverse") else slice(None)
        x = g.slice(x, axis, way)
        if node.get("exclusive") and x.size:
            x = padded(g, g.slice(x, axis, slice(-1)), axis, 1, 0, start)
        if arrays := foldable(x.size, x):
            wide = np.float64 if x.dtype.kind == "f" else None
            return g.slice(getattr(np, how)(arrays[0], axis, wide).astype(x.dtype), axis, way)
        return g.slice(g.along_rows(how, x, axis), axis, way)

    return Operator(trace, any_value("exclusive", "reverse"), "fi", on_host=[1], folds=True)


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
    "ReduceProd": _reduction("prod", "fi"),
    "ReduceL1": _reduction(lambda whole, x: whole("sum", abs(x)), "fi"),
    "ReduceL2": _reduction(lambda whole, x: whole("sum", x * x).call("sqrt"), "f"),
    "ReduceSumSquare": _reduction(lambda whole, x: whole("sum", x * x), "fi"),
    "ReduceLogSum": _reduction(lambda whole, x: whole("sum", x).call("log"), "f"),
    "ReduceLogSumExp": _reduction(_log_sum_exp, "f"),
    "ArgMax": _extreme("argmax"),
    "ArgMin": _extreme("argmin"),
    "Hardmax": Operator(_hardmax, any_value("axis"), "f"),
    "CumSum": _scan("cumsum", 0),
    "CumProd": _scan("cumprod", 1),
    "GlobalAveragePool": _global_pool("mean"),
    "GlobalMaxPool": _global_pool("max"),
    "Softmax": _softmax("softmax"),
    "LogSoftmax": _softmax("log_softmax"),
    "LayerNormalization": Operator(
        _layer_norm, {**any_value("axis", "epsilon"), "stash_type": one_of(1)}, "f", outputs=3
    ),
}
