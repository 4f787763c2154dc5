"""What a model's function is written with: a graph's ops, on tensors named as in its file."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from anygemm.core.op import F32, I32, Array
from anygemm.core.ops.attention import PassShape
from anygemm.core.terms import Read
from anygemm.graph.builder import Builder
from anygemm.graph.values import Lazy, Value
from anygemm.llm.architecture import Keys
from anygemm.llm.kv_cache import Layer
from anygemm.llm.weights import Joined, Part, Source

Caches = Callable[[int, Layer], tuple[Value, Value]]
"""From a layer's number and what it keeps, to that memory and the pass's table for it."""


@dataclass(frozen=True)
class Pass:
    """The tokens that go through the model together."""

    shape: PassShape
    ids: Value
    page_table: Value
    wanted: Value | None  # the tokens that get logits, if not all do
    positions: Value | None = None  # an encoder's


@dataclass(frozen=True)
class Blocks:
    """The whole model, or one layer. Values are f32, with a row for each token.

    A tensor's name lacks its layer, and its ".weight" if it ends so.
    """

    g: Builder
    keys: Keys
    weights: Source
    caches: Caches
    context: int
    tokens: Pass
    shared_layers: int = 0
    places: Value | None = None  # of each token among the wanted, if there are shared layers

    @cached_property
    def width(self) -> int:
        return self.keys.count("embedding_length")

    @cached_property
    def depth(self) -> int:
        """Without the layers that only draft further tokens."""
        return max(self.keys.count("block_count") - self.keys.count("nextn_predict_layers", 0), 1)

    @cached_property
    def epsilon(self) -> float:
        return self.keys.real("attention.layer_norm_rms_epsilon")

    @property
    def number(self) -> int:
        assert self.keys.layer is not None
        return self.keys.layer

    @property
    def whole(self) -> "Blocks":
        return self._at(None)

    @property
    def is_shared(self) -> bool:
        return self.number > self._last_to_keep

    def sharing(self, layers: int) -> "Blocks":
        """With so many last layers that read the caches of others, and keep nothing."""
        g, rows, places = self.g, self.tokens.wanted, None
        if layers and rows is not None:
            tokens = np.arange(self.tokens.shape.tokens, dtype=I32)[:, None]
            matches = g.elementwise("equal", rows, tokens)
            places = g.reduced("max", g.multiply(matches, np.arange(rows.size, dtype=I32)))
        return replace(self, shared_layers=layers, places=places)

    def layers(self) -> Iterator["Blocks"]:
        yield from map(self._at, range(self.depth))
        for number in range(self.depth, self.keys.count("block_count"))[: self.depth]:
            self.weights.ignore(f"blk.{number}.")

    def has(self, name: str) -> bool:
        return self._tensor(name) in self.weights.tensors

    def ignore(self, *names: str) -> None:
        for name in names:
            self.weights.ignore(f"{self._full(name)}.")

    def rows_of(self, name: str) -> int:
        return next(iter(self.weights.info(self._tensor(name)).shape), 0)

    def vector(self, name: str, *shape: int, times: float = 1.0) -> Array:
        array = self.weights.array(tensor := self._tensor(name), shape)
        if times == 1:
            return array
        return self.weights.constant((tensor, times), shape, lambda: array * times)

    def scalar(self, name: str) -> Value:
        """In memory, since each layer's differs and a constant would make a shader of each."""
        return Lazy((1,), F32, Read(self.g.place(self.vector(name, 1))))

    def filled(self, number: float, size: int) -> Array:
        return self.weights.constant((number, size), (size,), lambda: np.full(size, number))

    def scaled(self, x: Value, times: float) -> Value:
        return x if times == 1 else self.g.multiply(x, np.array(times, F32))

    def embedding(self, name: str, width: int, ids: Value | None = None, rows: int = 0) -> Value:
        """By default the table has a row for each token id."""
        self.g.label, parts = name, ((name, rows or self.rows_of("token_embd")),)
        (table,) = self.weights.matrices(parts, width, "table")
        return self.g.embedding(self.tokens.ids if ids is None else ids, table.weight)

    def rms_norm(self, x: Value, name: str, times: float = 1.0) -> Value:
        self.g.label = name
        return self.g.rms_norm(x, self.vector(name, x.shape[-1], times=times), self.epsilon)

    def layer_norm(self, x: Value, name: str) -> Value:
        g, epsilon = self.g, self.keys.real("attention.layer_norm_epsilon")
        g.label, size = name, x.shape[-1]
        normed = g.multiply(g.along_rows("norm", x, x.ndim - 1, epsilon), self.vector(name, size))
        return g.add(normed, self.vector(f"{name}.bias", size))

    def linear(self, x: Value, name: str, rows: int) -> Value:
        return self.linears(x, {name: rows})[0]

    def linears(self, x: Value, rows: Mapping[str, int]) -> list[Value]:
        """x times several matrices, in one product as far as their formats are equal."""
        g, results, heights = self.g, [], iter(rows.values())
        g.label = ", ".join(rows)
        for weight, bias, scale in self.weights.matrices(self._parts(rows), x.shape[1], "matrix"):
            y, start = g.linear(x, weight, bias if scale is None else None), 0
            if scale is not None:
                y = g.multiply(y, scale)
                g.place(y := y if bias is None else g.add(y, bias))
            while start < y.shape[1]:
                part = slice(start, start := start + next(heights))
                results.append(y if part == slice(0, y.shape[1]) else g.slice(y, 1, part))
        return results

    def stacks(self, rows: Mapping[str, int], k: int, experts: int) -> list[Joined]:
        return self.weights.matrices(self._parts(rows), k, "stack", experts)

    def wanted(self, y: Value) -> Value:
        """After the last layer that keeps anything, only the tokens that get logits go on."""
        rows = self.tokens.wanted
        return y if rows is None or self.number < self._last_to_keep else self.g.take(y, rows, 0)

    def residual(self, h: Value) -> Value:
        """A value from before this layer's attention, with the rows of those after it."""
        return h if self.is_shared else self.wanted(h)

    def spread(self, x: Value) -> Value:
        """Undoes `wanted`: every token has a row again, which for the others is any row."""
        return x if self.places is None else self.g.take(x, self.places, 0)

    @property
    def _last_to_keep(self) -> int:
        return self.depth - self.shared_layers - 1

    def _at(self, number: int | None) -> "Blocks":
        return replace(self, keys=Keys(self.keys.metadata, self.keys.architecture, number))

    def _parts(self, rows: Mapping[str, int]) -> tuple[Part, ...]:
        return tuple((self._full(name), count) for name, count in rows.items())

    def _full(self, name: str) -> str:
        return name if self.keys.layer is None else f"blk.{self.keys.layer}.{name}"

    def _tensor(self, name: str) -> str:
        full = self._full(name)
        return full if "." in name or full in self.weights.tensors else f"{full}.weight"
