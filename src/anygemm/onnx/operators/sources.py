"""Operators whose results are known on the host as soon as the shapes are."""

import math

import numpy as np

from anygemm.core.errors import FormatError
from anygemm.core.op import F32, I64, Array
from anygemm.graph.builder import MOST_FOLDED, Builder
from anygemm.graph.values import Value
from anygemm.onnx.graph import Node
from anygemm.onnx.operators.base import Operator, any_value, integers

_LITERALS = {"value_float": F32, "value_floats": F32, "value_int": I64, "value_ints": I64}


def constant_value(node: Node) -> Array:
    try:
        (name, value), (_,) = *node.attributes.items(), node.outputs
        return np.asarray(value, _LITERALS.get(name))
    except (TypeError, ValueError):
        raise FormatError(
            f"The Constant node {node.name!r} is not one value. Export the model again."
        ) from None


def _shape(g: Builder, node: Node, x: Value) -> Value:
    return np.array(x.shape[node.get("start") : node.get("end")], I64)


def _filled(g: Builder, node: Node, shape: Array) -> Value:
    return np.broadcast_to(node.get("value", np.zeros(1, F32)).reshape(()), integers(shape))


def _range(g: Builder, node: Node, start: Array, limit: Array, delta: Array) -> Value:
    count = max(math.ceil((limit.item() - start.item()) / delta.item()), 0)
    if count > MOST_FOLDED:
        raise ValueError(f"a range of {count:,} numbers passes the limit of {MOST_FOLDED:,}")
    return np.asarray(start.item() + np.arange(count) * delta.item(), start.dtype)


def _if(g: Builder, node: Node, *values: Value) -> Value:
    raise AssertionError("tracing puts the branch that is taken in its place")


OPERATORS = {
    "If": Operator(_if, kinds="b", on_host=[0], folds=True, outputs=None),
    "Constant": Operator(
        lambda g, node: constant_value(node), any_value("value", *_LITERALS), folds=True
    ),
    "ConstantOfShape": Operator(_filled, any_value("value"), on_host=[0], folds=True),
    "Range": Operator(_range, kinds="fi", on_host=[0, 1, 2], folds=True),
    "Shape": Operator(_shape, any_value("start", "end"), reads_values=False),
    "Size": Operator(lambda g, node, x: np.array(x.size, I64), reads_values=False),
}
