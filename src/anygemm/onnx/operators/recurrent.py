"""LSTM, GRU and RNN: one product for all of the input, and then one or two for each step."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from anygemm.core.op import F32
from anygemm.core.terms import Read
from anygemm.graph.builder import Builder
from anygemm.graph.values import Lazy, Value
from anygemm.onnx.graph import Node
from anygemm.onnx.limits import MOST_RECURRENT_STEPS
from anygemm.onnx.operators.base import Operator, any_value, one_of
from anygemm.onnx.operators.elementwise import cast
from anygemm.onnx.operators.formulas import Formula
from anygemm.onnx.operators.products import product
from anygemm.onnx.operators.shapes import concatenate

_ACTIVATIONS = {b"sigmoid": "sigmoid", b"tanh": "tanh", b"relu": "relu"}
_DIRECTIONS = {"forward": [1], "reverse": [-1], "bidirectional": [1, -1]}
_KINDS = {  # gates, and the usual activations
    "LSTM": (4, [b"sigmoid", b"tanh", b"tanh"]),
    "GRU": (3, [b"sigmoid", b"tanh"]),
    "RNN": (1, [b"tanh"]),
}


class _Cell:
    """One direction. A step takes the input's share of the gates, and the states."""

    def __init__(
        self, g: Builder, node: Node, direction: int, r: Value, bias: Value, peepholes: Value | None
    ) -> None:
        self._g, self._node, self._size = g, node, r.shape[1]
        usual = _KINDS[node.operator][1]
        named = node.get("activations", usual * 2)[direction * len(usual) :]
        self._functions = [_ACTIVATIONS[named[at].lower()] for at in range(len(usual))]
        self._r = Lazy(r.shape[::-1], F32, Read(g.place(g.transpose(r, [1, 0]), narrow=True)))
        self._peepholes = (
            None if peepholes is None else Lazy(peepholes.shape, F32, Read(g.place(peepholes)))
        )
        outer, inner = (Formula(g, g.slice(bias, 0, at)) for at in (0, 1))
        self._inner_bias: Value | None = None
        if node.get("linear_before_reset"):  # then the reset gate scales the inner bias too
            self._inner_bias = Lazy(inner.value.shape, F32, Read(g.place(inner.value)))
        self.bias = (outer + inner if self._inner_bias is None else outer).value

    def lstm(self, x: Value, h: Formula, c: Formula) -> list[Formula]:
        i, o, f, new = self._gates(product(self._g, h.value, self._r, x))
        peep = None if self._peepholes is None else self._gates(self._peepholes)
        i = self._activated(0, i + peep[0] * c if peep else i)
        f = (
            1 - i
            if self._node.get("input_forget")
            else self._activated(0, f + peep[2] * c if peep else f)
        )
        c = (f * c + i * self._activated(1, new)).kept()
        return [self._activated(0, o + peep[1] * c if peep else o) * c.call(self._functions[2]), c]

    def gru(self, x: Value, h: Formula) -> list[Formula]:
        g, two = self._g, 2 * self._size
        z, r, new = self._gates(x)
        if self._inner_bias is not None:
            inner = self._gates(product(g, h.value, self._r, self._inner_bias))
            new += self._activated(0, r + inner[1]) * inner[2]
        else:
            inner = self._gates(product(g, h.value, g.slice(self._r, 1, slice(two))))
            reset = self._activated(0, r + inner[1]) * h
            new = Formula(
                g, product(g, reset.value, g.slice(self._r, 1, slice(two, None)), new.value)
            )
        z = self._activated(0, z + inner[0])
        return [(1 - z) * self._activated(1, new) + z * h]

    def rnn(self, x: Value, h: Formula) -> list[Formula]:
        return [self._activated(0, Formula(self._g, product(self._g, h.value, self._r, x)))]

    def _gates(self, x: Value) -> list[Formula]:
        parts = (slice(at, at + self._size) for at in range(0, x.shape[-1], self._size))
        return [Formula(self._g, self._g.slice(x, x.ndim - 1, it)) for it in parts]

    def _activated(self, which: int, x: Formula) -> Formula:
        limit = self._node.get("clip")
        return (x if limit is None else x.clip(-limit, limit)).call(self._functions[which])


def _stacked(g: Builder, parts: Sequence[Value], axis: int = 0) -> Value:
    shape = parts[0].shape
    return concatenate(g, [g.reshape(it, (*shape[:axis], 1, *shape[axis:])) for it in parts], axis)


def _recurrent(g: Builder, node: Node, x: Value, *given: Value | None) -> list[Value]:
    """It computes in f32. Past the end of a sequence, its states stay and its outputs are zero."""
    dtype, batch_first = x.dtype, node.get("layout", 0)
    x = g.transpose(x, [1, 0, 2]) if batch_first else x
    w, r, bias, lengths, *initial, peepholes = list(given) + [None] * (7 - len(given))
    assert w is not None and r is not None
    (steps, batch, width), size = x.shape, r.shape[-1]
    ways, gates = _DIRECTIONS[node.get("direction", "forward")], _KINDS[node.operator][0] * size
    if not 0 < steps <= MOST_RECURRENT_STEPS:
        raise ValueError(f"it takes from 1 to {MOST_RECURRENT_STEPS:,} steps")

    def checked(value: Value | None, *shape: int) -> Value:
        """For all directions, and zeros if it is left out."""
        if value is not None and value.shape != (len(ways), *shape):
            raise ValueError(f"an input of shape {value.shape} should be {(len(ways), *shape)}")
        return (
            np.broadcast_to(np.zeros((), F32), (len(ways), *shape))
            if value is None
            else cast(g, value, F32)
        )

    w, r = checked(w, gates, width), checked(r, gates, node.get("hidden_size", size))
    bias = g.reshape(checked(bias, 2 * gates), (len(ways), 2, gates))
    starts = [
        checked(g.transpose(it, [1, 0, 2]) if batch_first and it is not None else it, batch, size)
        for it in initial[: 2 if node.operator == "LSTM" else 1]
    ]
    peepholes = None if peepholes is None else checked(peepholes, 3 * size)
    if lengths is not None and not isinstance(lengths, Lazy) and (lengths == steps).all():
        lengths = None
    ends = None if lengths is None else Formula(g, g.reshape(lengths, (batch, 1))).kept()
    rows = g.reshape(cast(g, x, F32), (steps * batch, width))

    results = []
    for at, way in enumerate(ways):
        own = None if peepholes is None else g.slice(peepholes, 0, at)
        cell = _Cell(g, node, at, g.slice(r, 0, at), g.slice(bias, 0, at), own)
        step: Callable[..., list[Formula]] = getattr(cell, node.operator.lower())
        shares = product(g, rows, g.transpose(g.slice(w, 0, at), [1, 0]), cell.bias)
        shares = g.reshape(shares, (steps, batch, gates))
        states, outputs = [Formula(g, g.slice(it, 0, at)) for it in starts], []
        for t in range(steps)[::way]:
            new = step(g.slice(shares, 0, t), *states)
            if ends:
                new = [a.where(ends > t, b).kept() for a, b in zip(new, states, strict=True)]
            g.place((states := new)[0].value, narrow=True)
            outputs.append((states[0].where(ends > t, 0) if ends else states[0]).value)
        results.append([_stacked(g, outputs[::way]), *(it.value for it in states)])

    y, *last = zip(*results, strict=True)
    whole = _stacked(g, y, 1)
    whole = g.transpose(whole, [2, 0, 1, 3]) if batch_first else whole
    return [cast(g, it, dtype) for it in (whole, *(_stacked(g, it, batch_first) for it in last))]


def _are_known(names: Any) -> bool:
    return isinstance(names, list) and all(
        isinstance(it, bytes) and it.lower() in _ACTIVATIONS for it in names
    )


_COMMON = {
    **any_value("hidden_size", "clip", "activation_alpha", "activation_beta"),
    "activations": _are_known,
    "direction": one_of(*_DIRECTIONS),
    "layout": one_of(0, 1),
}

OPERATORS = {
    "LSTM": Operator(_recurrent, _COMMON | any_value("input_forget"), "f", outputs=3),
    "GRU": Operator(_recurrent, _COMMON | any_value("linear_before_reset"), "f", outputs=2),
    "RNN": Operator(_recurrent, _COMMON, "f", outputs=2),
}
