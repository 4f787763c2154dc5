"""From a graph and the shapes of its inputs to an executable."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from anygemm.core.errors import ArgumentError
from anygemm.core.op import F16, F32, I32, Array, Shape
from anygemm.core.terms import Call, Number, Read, Term
from anygemm.graph.builder import Builder
from anygemm.graph.executable import Executable
from anygemm.graph.fusion import scale_of
from anygemm.graph.memory import Workspace
from anygemm.graph.values import Lazy, Value
from anygemm.onnx.graph import TYPES, Graph, Node, needed
from anygemm.onnx.limits import HostBudget, check_shape
from anygemm.onnx.operators import FUSED, OPERATORS

_TABLE = OPERATORS | FUSED


_JUMPING = (
    *("Floor", "Ceil", "Cast", "CastLike"),
    *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"),
)
_FORGIVING = ("Softmax", "LogSoftmax", "Shape", "Size")  # inexact anyway, or blind to values


class Traced(NamedTuple):
    executable: Executable
    index_bounds: dict[str, int]
    """For an input that picks entries of a table, how many those are."""


def trace(
    graph: Graph,
    outputs: Sequence[str],
    feeds: Mapping[str, Shape | Array],
    workspace: Workspace,
    precision: str,
) -> Traced:
    """`feeds` has the values of the inputs that decide shapes, and the shapes of the others."""
    g = Builder(workspace, precision == "f16", precision if precision == "split" else None)
    values = dict[str, Value](graph.constants)
    for it in graph.inputs:
        feed = feeds[it.name]
        values[it.name] = g.input(it.name, feed, it.dtype) if isinstance(feed, tuple) else feed

    budget = HostBudget(graph.constants.values())
    nodes = needed(graph.nodes, outputs)
    readers, dividends = Counter(outputs), _exact_dividends(nodes)
    readers.update(it for node in nodes if _TABLE[node.operator].reads_values for it in node.inputs)
    for node in nodes:
        for name, value in zip(
            node.outputs, _traced(g, node, values, budget, outputs), strict=False
        ):
            if isinstance(value, Lazy) and readers[name] > 1:
                value.producer = None
                if not _is_free(value.term):
                    g.place(value)
            elif isinstance(value, Lazy) and name in dividends:
                value.producer = None
            values[name] = value

    bounds = {
        name: g.index_bounds[it.storage]
        for name, it in g.inputs.items()
        if it.storage in g.index_bounds
    }
    return Traced(g.compile({name: values[name] for name in outputs}), bounds)


def _is_free(term: Term) -> bool:
    """Whether each reader may as well compute it again."""
    if isinstance(term, Call) and term.function == "multiply":
        return isinstance(term.arguments[0], Read) and bool(scale_of(term.arguments[1]))
    return isinstance(term, Read | Number)


def _traced(
    g: Builder, node: Node, values: Mapping[str, Value], budget: HostBudget, outputs: Sequence[str]
) -> Sequence[Value]:
    g.label = node.name
    given = [values[name] if name else None for name in node.inputs]
    operator = _TABLE[node.operator]
    try:
        if any(isinstance(it, Lazy) for at, it in enumerate(given) if at in operator.on_host):
            raise ValueError("an input that decides its shape is too large to compute on the host")
        with np.errstate(all="ignore"):
            result = operator.trace(g, node, *given)
        results = [
            it if isinstance(it, Lazy) else np.asarray(it)
            for it in (result if isinstance(result, list) else [result])
        ]
        for name, value in zip(node.outputs, results, strict=False):
            check_shape(value.shape, value.size)
            if not isinstance(value, Lazy):
                budget.count(value)
                budget.spend(value.nbytes if name in outputs else 0)  # a run returns a full copy
    except (ValueError, IndexError, TypeError, KeyError, ArithmeticError) as error:
        shapes = ", ".join(str(list(value.shape)) for value in given if value is not None)
        raise ArgumentError(
            f"The {node.operator} node {node.name!r} cannot run on shapes {shapes}: "
            f"{str(error).rstrip('. ')}. Check the feeds against what the model was exported for."
        ) from error
    if any(node.outputs[len(results) :]):
        raise ArgumentError(f"The node {node.name!r} names more outputs than it has. Export again.")
    return results


def _exact_dividends(nodes: Sequence[Node]) -> set[str]:
    """The values whose Div must stay a division, since a rounding or a comparison follows.

    As an alpha it would multiply, and 41 × (1 / 41) falls short of 1.
    """
    exact: set[str] = set()
    for node in reversed(nodes):
        jumps = node.operator in _JUMPING and TYPES.get(node.get("to"), I32) not in (F32, F16)
        if jumps or (node.operator not in _FORGIVING and exact.intersection(node.outputs)):
            exact.update(filter(None, node.inputs))
    return {it.inputs[0] for it in nodes if it.operator == "Div" and it.outputs[0] in exact}
