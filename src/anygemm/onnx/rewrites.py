"""Putting back together the operators that exporters take apart. Done once, at load."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from anygemm.core.op import F16, Array
from anygemm.onnx.graph import Graph, Node, needed
from anygemm.onnx.operators.sources import constant_value

Pattern = str | float | tuple[Any, ...]
"""A name for any value, a scalar constant, or an operator and the patterns of its inputs."""

_ERF = ("Add", ("Erf", ("Div", "x", math.sqrt(2))), 1.0)
_CENTRED = ("Sub", "x", ("LastMean", "x"))
_ROOTS = [
    ("Sqrt", ("Add", ("LastMean", square), "epsilon"))
    for square in (("Pow", "x", 2.0), ("Mul", "x", "x"))
]
_CUBIC = ("Add", "x", ("Mul", ("Pow", "x", 3.0), 0.044715))
_TANH = ("Add", ("Tanh", ("Mul", _CUBIC, math.sqrt(2 / math.pi))), 1.0)
_PATTERNS: list[tuple[str, Pattern]] = [
    ("anygemm.Silu", ("Mul", "x", ("Sigmoid", "x"))),
    ("anygemm.NanToZero", ("Where", ("IsNaN", "x"), 0.0, "x")),  # PyTorch's, after a softmax
    ("Gelu", ("Mul", ("Mul", "x", _ERF), 0.5)),
    ("Gelu", ("Mul", ("Mul", "x", 0.5), _ERF)),
    ("Gelu", ("Mul", "x", ("Mul", _ERF, 0.5))),
    ("anygemm.GeluTanh", ("Mul", ("Mul", "x", 0.5), _TANH)),
    (
        "anygemm.Normalize",
        ("Div", _CENTRED, ("Sqrt", ("Add", ("LastMean", ("Pow", _CENTRED, 2.0)), "epsilon"))),
    ),
    # After layer norm, which is one of these too.
    *(("anygemm.RmsNormalize", ("Div", "x", root)) for root in _ROOTS),
    *(("anygemm.RmsNormalize", ("Mul", "x", ("Reciprocal", root))) for root in _ROOTS),
    *(("anygemm.RmsNormalize", ("Mul", "x", ("Div", 1.0, root))) for root in _ROOTS),
]


def rewritten(graph: Graph) -> Graph:
    rewriter = _Rewriter(graph.constants)
    nodes = [new for node in graph.nodes if (new := rewriter.visit(node))]
    nodes = needed(nodes, [it.name for it in graph.outputs])
    used = {name for node in nodes for name in node.inputs} | {it.name for it in graph.outputs}
    constants = {name: array for name, array in rewriter.constants.items() if name in used}
    return replace(graph, nodes=nodes, constants=constants)


class _Rewriter:
    """Replaces only the last node of a pattern. The others go if nothing else reads them."""

    def __init__(self, constants: Mapping[str, Array]) -> None:
        self.constants = dict(constants)
        self._writers: dict[str, Node] = {}
        self._folded: set[int] = set()  # filters; once each, or every norm would cost a copy

    def visit(self, node: Node) -> Node | None:
        if node.operator == "Constant":
            self.constants[node.outputs[0]] = constant_value(node)
            return None
        if node.operator == "Identity" and node.inputs[0] in self.constants:
            self.constants[node.outputs[0]] = self.constants[node.inputs[0]]
            return None
        self._writers |= dict.fromkeys(node.outputs, node)
        return self._fused(node) or self._folded_into_filters(node) or node

    def _fused(self, node: Node) -> Node | None:
        for operator, pattern in _PATTERNS:
            if found := self._match(pattern, node.outputs[0], {}):
                x = found.pop("x")
                numbers = {key: self._scalar(name) for key, name in found.items()}
                if None not in numbers.values():
                    return replace(node, operator=operator, inputs=(x,), attributes=numbers)
        return None

    def _scalar(self, name: str) -> float | None:
        array = self.constants.get(name)
        return float(array) if array is not None and not array.ndim else None

    def _match(self, pattern: Pattern, name: str, found: dict[str, str]) -> dict[str, str] | None:
        if isinstance(pattern, str):
            return {**found, pattern: name} if found.get(pattern, name) == name else None
        if not isinstance(pattern, tuple):
            if (number := self._scalar(name)) is None:
                return None
            wanted = float(np.float16(pattern)) if self.constants[name].dtype == F16 else pattern
            return found if math.isclose(number, wanted, rel_tol=1e-6) else None
        node, (operator, *inputs) = self._writers.get(name), pattern
        if node is None or operator != ("LastMean" if self._is_last_mean(node) else node.operator):
            return None
        for names in (node.inputs, node.inputs[::-1])[: 2 if operator in ("Add", "Mul") else 1]:
            trial: dict[str, str] | None = found
            for inner, given in zip(inputs, names, strict=False):
                trial = None if trial is None else self._match(inner, given, trial)
            if trial is not None:
                return trial
        return None

    def _is_last_mean(self, node: Node) -> bool:
        if node.operator != "ReduceMean" or not node.get("keepdims", 1):
            return False
        axes = self.constants.get(node.inputs[1]) if node.inputs[1:] else node.get("axes")
        return axes is not None and np.array_equal(axes, [-1])

    def _folded_into_filters(self, norm: Node) -> Node | None:
        conv = self._writers.get(norm.inputs[0]) if norm.operator == "BatchNormalization" else None
        if conv is None or conv.operator != "Conv":
            return None
        names = [*norm.inputs[1:], *filter(None, conv.inputs[1:])]
        if not all(name in self.constants for name in names):
            return None
        gain, shift, mean, variance, filters, *bias = (self.constants[name] for name in names)
        if any(it.shape != filters.shape[:1] for it in (gain, shift, mean, variance, *bias)):
            return None
        if id(filters) in self._folded:
            return None
        self._folded.add(id(filters))
        with np.errstate(all="ignore"):
            scale = gain / np.sqrt(variance.astype(np.float64) + norm.get("epsilon", 1e-5))
            folded = (filters.T * scale).T, ((bias[0] if bias else 0.0) - mean) * scale + shift
            # No name that a model gives is likely to hold a NUL.
            made = [f"{norm.outputs[0]}\0{part}" for part in ("filters", "bias")]
            for name, array in zip(made, folded, strict=True):
                self.constants[name] = array.astype(filters.dtype, order="C")
        return replace(conv, inputs=(conv.inputs[0], *made), outputs=norm.outputs[:1])
