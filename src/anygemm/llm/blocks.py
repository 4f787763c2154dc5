"""What a model's function is written with: a graph's ops, on tensors named as in its file."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from anygemm.core.op import F32, Array
from anygemm.core.ops.attention import Attention, Causal, HeadNorm, Paged, PassShape, Rope
from anygemm.graph.builder import Builder
from anygemm.graph.steps import Specs
from anygemm.graph.values import Value
from anygemm.llm.architecture import Architecture
from anygemm.llm.kv_cache import KvCache
from anygemm.llm.weights import Weights


@dataclass(frozen=True)
class Pass:
    """The tokens that go through the model together."""

    shape: PassShape
    ids: Value
    page_table: Value
    wanted: Value | None  # the tokens that get logits, if not all do


@dataclass(frozen=True)
class Blocks:
    """Values are f32, with a row for each token."""

    g: Builder
    model: Architecture
    weights: Weights
    cache: KvCache
    rope: Array
    tokens: Pass
    number: int | None = None  # of the layer whose tensors these are

    def layers(self) -> Iterator["Blocks"]:
        return (replace(self, number=number) for number in range(self.model.layers))

    def has(self, name: str) -> bool:
        return f"{self._full(name)}.weight" in self.weights.names

    def vector(self, name: str) -> Array:
        return self.weights.vector(f"{self._full(name)}.weight")

    def embedding(self, name: str) -> Value:
        self.g.label = name
        (table,) = self.weights.matrices(self._full(name))
        return self.g.embedding(self.tokens.ids, table.weight)

    def rms_norm(self, x: Value, name: str) -> Value:
        self.g.label = name
        return self.g.rms_norm(x, self.vector(name), self.model.epsilon)

    def linear(self, x: Value, name: str) -> Value:
        return self.linears(x, name)[0]

    def linears(self, x: Value, *names: str) -> list[Value]:
        """x times several matrices, in one product as far as their formats are equal."""
        self.g.label, results = ", ".join(names), []
        for weight, bias, heights in self.weights.matrices(*map(self._full, names)):
            y, start = self.g.linear(x, weight, bias), 0
            for height in heights:
                part = slice(start, start := start + height)
                results.append(self.g.slice(y, 1, part) if len(heights) > 1 else y)
        return results

    def attention(self, q: Value, k: Value, v: Value) -> Value:
        """Causal, over the cache. q and k are first normed, if the layer has weights for that."""
        assert self.number is not None
        g, count = self.g, q.shape[0]
        g.label = "attention"
        q, k, v = (
            g.reshape(it, (count, it.shape[1] // self.model.head_size, self.model.head_size))
            for it in (q, k, v)
        )
        given = {
            "cache": g.state(*self.cache.layer(self.number)),
            "page_table": self.tokens.page_table,
            "rope": self.rope,
        }
        if self.has("attn_q_norm"):
            given |= {"q_norm": self.vector("attn_q_norm"), "k_norm": self.vector("attn_k_norm")}
        make = partial(attention_op, self.model, self.tokens.shape)
        (y,) = g.apply(make, {"y": (q.shape, F32)}, q=q, k=k, v=v, **given)
        return g.reshape(y, (count, y.size // count))

    def wanted(self, *values: Value) -> list[Value]:
        """Once the last layer has cached its keys, only the tokens that get logits go on."""
        rows = self.tokens.wanted
        if rows is None or self.number != self.model.layers - 1:
            return list(values)
        return [self.g.take(value, rows, 0) for value in values]

    def _full(self, name: str) -> str:
        return name if self.number is None else f"blk.{self.number}.{name}"


def attention_op(model: Architecture, shape: PassShape, specs: Specs) -> Attention:
    norms = "q_norm" in specs
    return Attention(
        specs["q"],
        specs["k"],
        specs["v"],
        specs["y"],
        Paged(specs["cache"], specs["page_table"], shape),
        Causal(),
        norm=HeadNorm(specs["q_norm"], specs["k_norm"], model.epsilon) if norms else None,
        rope=Rope(specs["rope"], model.adjacent),
    )
