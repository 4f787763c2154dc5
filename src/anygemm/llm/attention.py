"""The attention block, from a layer's normed input to what joins the residual."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, NamedTuple, Self

from anygemm.core.errors import UnsupportedModelError
from anygemm.core.op import F32
from anygemm.core.ops.attention import (
    MOST_HEAD_SIZE,
    Attention,
    Causal,
    HeadNorm,
    Paged,
    PassShape,
    Rope,
    Temperature,
    Window,
)
from anygemm.graph.steps import Specs
from anygemm.graph.values import Value
from anygemm.llm.blocks import Blocks
from anygemm.llm.kv_cache import LayerShape
from anygemm.llm.rope import Rotation, read_rotation

Norms = Literal["", "qk", "qkv"]
"""Which are normed, head by head. V's norm has no weight."""


class Heads(NamedTuple):
    queries: int
    keys: int
    size: int

    @classmethod
    def read(cls, layer: Blocks, suffix: str = "") -> Self:
        keys = layer.keys
        queries = keys.count("attention.head_count")
        size = keys.count(f"attention.key_length{suffix}", layer.width // queries)
        found = cls(queries, keys.count("attention.head_count_kv", queries), size)
        keys.one_of(f"attention.value_length{suffix}", size)
        for unset in ("attention.clamp_kqv", "attention.max_alibi_bias"):
            keys.one_of(unset, 0)
        if queries % found.keys or size % 8 or not 0 < size <= MOST_HEAD_SIZE:
            raise UnsupportedModelError(
                f"The model has {queries} heads of {size} on {found.keys} key heads. anygemm needs "
                f"equal groups of heads, whose size is a multiple of 8 up to {MOST_HEAD_SIZE}."
            )
        return found


@dataclass(frozen=True)
class Attending:
    """How a layer attends."""

    rotation: Rotation | None = None
    window: int | None = None
    scale: float | None = None  # by default the file's, or else 1 / √size
    norms: Norms = ""
    is_causal: bool = True
    temperature: Temperature | None = None


def attention(
    layer: Blocks,
    x: Value,
    adjacent: bool = False,
    norms: Norms = "",
    temperature: Temperature | None = None,
) -> Value:
    """The usual one."""
    heads = Heads.read(layer)
    rotation = read_rotation(layer, heads.size, adjacent)
    kind = Attending(rotation, window_of(layer), norms=norms, temperature=temperature)
    return attend(layer, kind, *project(layer, x, heads))


def window_of(layer: Blocks, period: int = 0) -> int | None:
    """Unless the file says which, the last layer of each `period` sees all; with none, none do."""
    key, keys = "attention.sliding_window_pattern", layer.keys
    if isinstance(layer.whole.keys.get(key), list):
        slides = keys.one_of(key, False, True)
    else:
        period = keys.count(key, period)
        slides = not period or (layer.number + 1) % period
    return keys.count("attention.sliding_window", 0) or None if slides else None


def project(
    layer: Blocks, x: Value, heads: Heads, parts: str = "qkv", q_size: int | None = None
) -> list[Value]:
    """Each as [token, head, size]."""
    keys = heads.keys, heads.size
    shapes = [(heads.queries, q_size or heads.size) if it == "q" else keys for it in parts]
    rows = {f"attn_{it}": count * size for it, (count, size) in zip(parts, shapes, strict=True)}
    flat = layer.linears(x, rows)
    return [layer.g.reshape(it, (x.shape[0], *to)) for it, to in zip(flat, shapes, strict=True)]


def attend(layer: Blocks, kind: Attending, q: Value, k: Value, v: Value, **more: Value) -> Value:
    """Over the layer's cache, which k and v join. `more` may be "sinks" and "gate"."""
    if kind.norms:
        more["k_norm"] = layer.vector("attn_k_norm", q.shape[2])
    return _attended(layer, kind, layer.number, k.shape[1], {"q": q, "k": k, "v": v, **more})


def attend_to(layer: Blocks, kind: Attending, q: Value, source: int, kv_heads: int) -> Value:
    """Over the cache of the layer `source`. The pass's table has every token, so q must too."""
    return _attended(layer, kind, source, kv_heads, {"q": layer.spread(q)})


def _attended(
    layer: Blocks, kind: Attending, source: int, kv_heads: int, given: dict[str, Value]
) -> Value:
    g, (count, heads, size) = layer.g, (shape := given["q"].shape)
    layer.keys.one_of("attention.causal", kind.is_causal)
    kind = replace(
        kind,
        window=kind.window if kind.window and kind.window < layer.context else None,
        scale=kind.scale or layer.keys.real("attention.scale", 0.0) or None,
    )
    cached = LayerShape(kv_heads, size, kind.window)
    given["cache"], given["page_table"] = layer.caches(source, cached)
    if kind.rotation:
        given["rope"] = _turns(layer.whole, kind.rotation, size)
    if kind.norms:
        given["q_norm"] = layer.vector("attn_q_norm", size)
    make = partial(_op, kind, layer.tokens.shape, layer.epsilon if kind.norms else 0.0)
    g.label = "attention"
    (y,) = g.apply(make, {"y": (shape, F32)}, **given)
    flat = layer.wanted(g.reshape(y, (count, heads * size)))
    return layer.linear(flat, "attn_output", layer.width)


def _turns(net: Blocks, rotation: Rotation, size: int) -> Value:
    if rotation.span % 2 or rotation.span > size:
        raise UnsupportedModelError(
            f"The model's rope turns {rotation.span} elements of a head of {size}, and must turn "
            "whole pairs within it. Convert the model again with llama.cpp's converter."
        )
    divisors = net.vector(rotation.divisors, rotation.span // 2) if rotation.divisors else 1.0
    make = partial(rotation.table, net.context, divisors)
    return net.weights.constant(rotation, (net.context, rotation.span), make)


def _op(kind: Attending, shape: PassShape, epsilon: float, specs: Specs) -> Attention:
    norm = None
    if kind.norms:
        norms_values = "v" in kind.norms and "v" in specs
        norm = HeadNorm(specs["q_norm"], specs.get("k_norm"), epsilon, norms_values)
    return Attention(
        specs["q"],
        specs.get("k"),
        specs.get("v"),
        specs["y"],
        Paged(specs["cache"], specs["page_table"], shape),
        Window(kind.window) if kind.window else Causal() if kind.is_causal else None,
        scale=kind.scale,
        sinks=specs.get("sinks"),
        norm=norm,
        rope=Rope(specs["rope"], kind.rotation.adjacent) if kind.rotation else None,
        gate=specs.get("gate"),
        temperature=kind.temperature,
    )
