"""Tracing a decoder whose past is padded in front, though the model has no inputs to say so.

Such a model works out positions from the length of its past. Padding in front keeps all distances,
so masks and relative biases may see the padded length. What has one size at any length, such as the
new tokens' position embeddings, the host works out for the true length and feeds in each run.
"""

from collections import ChainMap
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from anygemm.core.errors import ArgumentError
from anygemm.core.op import BOOL, Array
from anygemm.graph.builder import Builder
from anygemm.graph.values import Lazy, Value
from anygemm.onnx.graph import Node, needed
from anygemm.onnx.operators import FUSED, OPERATORS

COUNTER = "cache_position"
"""An input that counts the new tokens' places in the past, padding included."""

_TABLE = OPERATORS | FUSED
_SEEN = "\0seen"
_MASK_PLACES = {
    "Softmax": 0,
    "Attention": 3,
    "com.microsoft.Attention": 5,
    "com.microsoft.MultiHeadAttention": 5,
}

Trace = Callable[[Node, Mapping[str, Value]], Sequence[Value]]


class Padding(NamedTuple):
    extra: int  # positions
    total: int  # with those and the new tokens
    axes: Mapping[str, int]  # of the inputs that were widened
    keys: Sequence[str]  # the pasts whose padding no mask of the model hides


class PaddedTrace:
    """Stands between a tracer and the operators, for one padded length."""

    def __init__(self, g: Builder, padding: Padding) -> None:
        self._g, self._dry = g, Builder(g.caps)
        self._seen = g.input(_SEEN, (padding.total,), BOOL)
        self._total, self._axes, self._keyed = padding.total, dict(padding.axes), set(padding.keys)
        self._nodes: list[Node] = []  # that the host computes from the length
        self._padded: dict[str, Array] = {}  # what they read
        self._shorter: dict[str, Array | None] = {}  # what they give with one position less
        self._fed: dict[str, Lazy] = {}
        self._conditions: dict[str, Array] = {}

    def traced(
        self, node: Node, values: MutableMapping[str, Value], trace: Trace
    ) -> Sequence[Value]:
        operator = _TABLE[node.operator]
        if COUNTER in node.inputs and COUNTER not in self._shorter:
            self._padded[COUNTER] = np.asarray(values[COUNTER])
            self._shorter[COUNTER] = self._unpadded(COUNTER, 1)
        if node.operator == "Concat" and (axis := self._axes.get(node.inputs[0])):
            self._axes[node.outputs[0]] = axis
        moves = any(
            it in self._shorter or (it in self._axes and not operator.reads_values)
            for it in node.inputs
        )
        on_device = any(isinstance(values[it], Lazy) for it in node.inputs if it)
        if moves and not (on_device and operator.reads_values):
            results = trace(node, values)
            if not any(isinstance(it, Lazy) for it in results):
                self._follow(node, values)
                return results
        data = [it for at, it in enumerate(node.inputs) if at not in operator.on_host]
        own = {it: self._input(it, values[it]) for it in data if it in self._shorter}
        return trace(*self._hidden(node, ChainMap(own, values)))

    def note_condition(self, name: str, value: Value) -> None:
        if name in self._shorter:
            self._conditions[name] = np.asarray(value)

    def feeds(self, extra: int) -> dict[str, Array]:
        """What a run with so much padding needs beside the model's own inputs."""
        true: dict[str, Array | None] = {}
        for node in needed(self._nodes, [*self._fed, *self._conditions]):
            true |= self._computed(node, true, extra)
        true[COUNTER] = self._unpadded(COUNTER, extra)
        known = {name: it for name, it in true.items() if it is not None}
        if not (
            known.keys() >= {*self._fed, *self._conditions}
            and all(known[name].shape == it.shape for name, it in self._fed.items())
            and all(np.array_equal(known[name], it) for name, it in self._conditions.items())
        ):
            raise ArgumentError("The model's shapes or branches change with its past's length.")
        return {
            _SEEN: np.arange(self._total) >= extra,
            **{_name(it): known[it] for it in self._fed},
        }

    def _follow(self, node: Node, values: Mapping[str, Value]) -> None:
        self._nodes.append(node)
        for name in filter(None, node.inputs):
            value = values[name]
            self._padded[name] = _blank(value.shape) if isinstance(value, Lazy) else value
        self._shorter |= self._computed(node, self._shorter, 1)

    def _computed(
        self, node: Node, known: Mapping[str, Array | None], extra: int
    ) -> dict[str, Array | None]:
        """None for what mixes true and padded sizes, and so cannot be computed."""
        operator, names = _TABLE[node.operator], node.inputs[: _TABLE[node.operator].inputs]
        given = [known[it] if it in known else self._unpadded(it, extra) for it in names]
        if all(value is not None for name, value in zip(names, given, strict=True) if name):
            with suppress(ValueError, IndexError), np.errstate(all="ignore"):
                result = operator.trace(self._dry, node, *given)
                results = result if isinstance(result, list) else [result]
                return dict(zip(node.outputs, map(np.asarray, results), strict=False))
        return dict.fromkeys(node.outputs)

    def _unpadded(self, name: str, extra: int) -> Array | None:
        value = self._padded.get(name)
        if value is not None and (axis := self._axes.get(name)):
            return value[(*[slice(None)] * axis, slice(extra, None))]
        return value - extra if value is not None and name == COUNTER else value

    def _input(self, name: str, value: Value) -> Value:
        shorter = self._shorter[name]
        if shorter is None or shorter.shape != value.shape:
            return value
        if name not in self._fed:
            self._fed[name] = self._g.input(_name(name), value.shape, value.dtype)
        return self._fed[name]

    def _hidden(self, node: Node, values: ChainMap[str, Value]) -> tuple[Node, Mapping[str, Value]]:
        """Where padded keys become scores, with a mask."""
        if self._keyed.isdisjoint(node.inputs) or not _TABLE[node.operator].reads_values:
            return node, values
        if (place := _MASK_PLACES.get(node.operator)) is None:
            self._keyed.update(node.outputs)
            return node, values
        inputs = [*node.inputs, *[""] * (place + 1 - len(node.inputs))]
        own = values.get(inputs[place])
        if own is None or own.dtype == BOOL:
            mask = self._seen if own is None else self._g.elementwise("and", self._seen, own)
        else:
            unseen = np.array(-np.inf, own.dtype)
            mask = self._g.elementwise("where", self._seen, own, unseen, dtype=own.dtype)
        values[_SEEN], inputs[place] = mask, _SEEN
        return replace(node, inputs=tuple(inputs)), values


def _name(value: str) -> str:
    return f"{value}\0true"


def _blank(shape: tuple[int, ...]) -> Array:
    return np.broadcast_to(np.False_, shape)
