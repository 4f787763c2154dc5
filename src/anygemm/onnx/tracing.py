"""From a graph and the shapes of its inputs to steps."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from anygemm.core.caps import Caps
from anygemm.core.errors import ArgumentError
from anygemm.core.op import Array, Shape
from anygemm.core.terms import Call, Number, Read, Term
from anygemm.core.views import View
from anygemm.onnx.builder import Builder
from anygemm.onnx.fusion import exact_dividends, scale_of
from anygemm.onnx.graph import Graph, Node, needed
from anygemm.onnx.limits import HostBudget, check_shape
from anygemm.onnx.operators import FUSED, OPERATORS
from anygemm.onnx.steps import ProductStep, Step
from anygemm.onnx.values import Lazy, Placed, Storage, Value, is_contiguous

_TABLE = OPERATORS | FUSED


class Trace(NamedTuple):
    steps: list[Step]
    inputs: dict[str, Placed]
    outputs: dict[str, Placed | Array]
    index_bounds: dict[str, int]
    """For an input that picks entries of a table, how many those are."""


def trace(
    graph: Graph,
    outputs: Sequence[str],
    feeds: Mapping[str, Shape | Array],
    caps: Caps,
    halved: bool,
) -> Trace:
    """`feeds` has the values of the inputs that decide shapes, and the shapes of the others."""
    g, values, inputs = Builder(caps, halved), dict[str, Value](graph.constants), {}
    for described in graph.inputs:
        feed = feeds[described.name]
        if isinstance(feed, tuple):
            placed = inputs[described.name] = Placed.fresh(g.held(described.dtype), feed)
            placed.storage.is_input = True
            values[described.name] = Lazy(feed, described.dtype, Read(placed))
        else:
            values[described.name] = feed

    budget = HostBudget(graph.constants.values())
    nodes = needed(graph.nodes, outputs)
    readers, dividends = Counter(outputs), exact_dividends(nodes)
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

    results = {name: _finished(g, name, values[name]) for name in dict.fromkeys(outputs)}
    bounds = {
        name: g.index_bounds[it.storage]
        for name, it in inputs.items()
        if it.storage in g.index_bounds
    }
    return Trace(g.steps, inputs, results, bounds)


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


def _finished(g: Builder, name: str, value: Value) -> Placed | Array:
    """An output, in the model's type, and contiguous so that just its bytes are fetched."""
    if not isinstance(value, Lazy):
        return value
    g.label, dtype, step = name, g.held(value.dtype), value.producer
    if step and not (isinstance(step, ProductStep) and step.residual):
        step.out = Placed(Storage(dtype, value.size), View.contiguous(value.shape))
        return step.out
    placed = value.placed
    if placed and placed.storage.dtype == dtype and is_contiguous(placed.view):
        return placed
    return g.copy(value, dtype)
