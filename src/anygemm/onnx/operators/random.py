"""Random numbers: a hash of a seed, the number of the run and an element's place."""

import math
import secrets
from collections.abc import Callable

import numpy as np

from anygemm.core.op import F32, I32, Shape
from anygemm.core.terms import Read
from anygemm.graph.builder import Builder
from anygemm.graph.values import Lazy, Value
from anygemm.onnx.graph import TYPES, Node
from anygemm.onnx.limits import check_shape
from anygemm.onnx.operators.base import RUN_NUMBER, Operator, any_value, one_of
from anygemm.onnx.operators.formulas import Formula

_ROW = 1 << 12  # places are rows of so many, so that the host need not list them all
_BITS = 23
Draw = Callable[[int], Formula]


def _uniform(node: Node, draw: Draw) -> Formula:
    low, high = float(node.get("low", 0)), float(node.get("high", 1))
    return draw(0) * (high - low) + low


def _normal(node: Node, draw: Draw) -> Formula:
    """By Box and Muller."""
    unit = (-2 * draw(0).call("log")).call("sqrt") * (2 * math.pi * draw(1)).call("cos")
    return unit * float(node.get("scale", 1)) + float(node.get("mean", 0))


def _random(distribution: Callable[[Node, Draw], Formula], *names: str) -> Operator:
    def trace(g: Builder, node: Node, like: Value | None = None) -> Value:
        shape: Shape = tuple(node.get("shape")) if like is None else like.shape
        dtype = TYPES.get(node.get("dtype"), F32 if like is None else like.dtype)
        size, seed = math.prod(shape), node.get("seed")
        check_shape(shape, size)
        if dtype.kind != "f":
            raise ValueError(f"it draws floats, not {dtype}")
        seed = secrets.randbits(31) if seed is None else np.float32(seed).view(I32).item()
        key = Formula(g, Lazy((), I32, Read(g.inputs[RUN_NUMBER]))).call("hash", seed)
        rows, columns = (np.arange(0, *it).astype(I32) for it in ((size, _ROW), (_ROW,)))
        places = Formula(g, g.lazy(rows[:, None])) + Formula(g, columns)

        def draw(stream: int) -> Formula:
            """Between 0 and 1, and never either."""
            bits = places.call("hash", key.call("hash", stream)) & (1 << _BITS) - 1
            return (bits.to(F32) + 0.5) * 2.0**-_BITS

        numbers = distribution(node, draw).to(dtype).kept().value
        return g.reshape(g.slice(g.reshape(numbers, (numbers.size,)), 0, slice(size)), shape)

    attributes = any_value("seed", *names) | {"dtype": one_of(1, 10)}
    return Operator(trace, attributes, reads_values=False)


OPERATORS = {
    "RandomUniform": _random(_uniform, "low", "high", "shape"),
    "RandomUniformLike": _random(_uniform, "low", "high"),
    "RandomNormal": _random(_normal, "mean", "scale", "shape"),
    "RandomNormalLike": _random(_normal, "mean", "scale"),
}
