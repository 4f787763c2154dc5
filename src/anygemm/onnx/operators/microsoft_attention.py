"""Attention as ONNX Runtime's optimisers and model builder write it."""

from dataclasses import replace

import numpy as np

from anygemm.core.op import BOOL, F32, I64
from anygemm.core.ops.attention import Causal, Window
from anygemm.graph.attention import Scoring, both_masks
from anygemm.graph.builder import Builder
from anygemm.graph.values import Value
from anygemm.onnx.graph import Node
from anygemm.onnx.operators.attention import (
    ROPE,
    after,
    attend,
    by_head,
    by_token,
    rope,
    rotary_embedding,
    within,
)
from anygemm.onnx.operators.base import Operator, any_value, integers, one_of
from anygemm.onnx.operators.elementwise import cast, compute
from anygemm.onnx.operators.indexing import gather, gather_elements
from anygemm.onnx.operators.products import product
from anygemm.onnx.operators.shapes import concatenate, padded


def _parts(g: Builder, x: Value, sizes: list[int]) -> list[Value]:
    ends = np.cumsum(sizes).tolist()
    if ends[-1] != x.shape[-1]:
        raise ValueError(f"parts of {sizes} do not make up {x.shape[-1]}")
    return [
        g.slice(x, x.ndim - 1, slice(end - it, end)) for it, end in zip(sizes, ends, strict=True)
    ]


def _padding(g: Builder, node: Node, mask: Value | None, batch: int, length: int) -> Value | None:
    """As floats to add. It is given by key, or as each sequence's end and then maybe its start."""
    if mask is None:
        return None
    if mask.ndim == 1 and mask.size in (batch, 2 * batch):
        keys, edges = (
            np.arange(length, dtype=mask.dtype),
            g.reshape(mask, (mask.size // batch, batch, 1, 1, 1)),
        )
        seen = compute(g, "less", keys, g.slice(edges, 0, 0), dtype=BOOL)
        if edges.shape[0] > 1:
            seen = compute(
                g, "and", seen, compute(g, "greater_equal", keys, g.slice(edges, 0, 1), dtype=BOOL)
            )
    elif mask.ndim in (2, 3):
        seen = compute(g, "greater", mask, np.zeros((), mask.dtype), dtype=BOOL)
        seen = g.reshape(seen, (mask.shape[0], 1, *(1, *mask.shape[1:])[-2:]))
    else:
        raise ValueError("its mask is not [batch], [2 × batch], or of two or three axes")
    return compute(
        g, "where", seen, np.zeros((), F32), np.array(node.get("mask_filter_value", -1e4), F32)
    )


def _attended(
    g: Builder,
    node: Node,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None,
    bias: Value | None,
    start: int,
) -> Value:
    mask = both_masks(g, _padding(g, node, mask, q.shape[0], k.shape[2]), bias)
    band = Causal() if node.get("unidirectional") and q.shape[2] > 1 else None
    return by_token(
        g, attend(g, q, k, v, Scoring(node.get("scale") or None, None, mask, band, start))
    )


def _attention(
    g: Builder,
    node: Node,
    x: Value,
    w: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    added: Value | None = None,
) -> list[Value]:
    sizes = node.get("qkv_hidden_sizes") or [w.shape[1] // 3] * 3
    q, k, v = (
        by_head(g, it, node.get("num_heads")) for it in _parts(g, product(g, x, w, bias), sizes)
    )
    start = 0 if past is None else past.shape[3]
    if past is not None:
        k, v = (after(g, g.slice(past, 0, at), it) for at, it in enumerate((k, v)))
    results = [_attended(g, node, q, k, v, mask, added, start)]
    if any(node.outputs[1:]):
        results.append(concatenate(g, [g.reshape(it, (1, *it.shape)) for it in (k, v)], 0))
    return results


def _multi_head(
    g: Builder,
    node: Node,
    q: Value,
    k: Value | None = None,
    v: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    added: Value | None = None,
    past_k: Value | None = None,
    past_v: Value | None = None,
) -> list[Value]:
    heads, given = node.get("num_heads"), [it for it in (q, k, v) if it is not None]
    own = []
    for it in given:  # five axes are [batch, tokens, heads, which, size]
        packed = [g.slice(it, 3, at) for at in range(it.shape[3])] if it.ndim == 5 else []
        own += [g.transpose(part, [0, 2, 1, 3]) for part in packed] or [by_head(g, it, heads)]
    if bias is not None:
        biases = _parts(g, bias, [heads * it.shape[3] for it in own])
        for at in range(1 if given[-1].ndim == 4 else 3):  # keys that come by head have theirs
            own[at] = g.add(own[at], g.reshape(biases[at], (heads, 1, own[at].shape[3])))
    q, k, v = own
    k, v, start = after(g, past_k, k), after(g, past_v, v), 0 if past_k is None else past_k.shape[2]
    return [_attended(g, node, q, k, v, mask, added, start), k, v]


def _appended(g: Builder, past: Value | None, new: Value, start: Value, length: int) -> Value:
    """Each sequence's new lines go at its own start, and zeros come after them."""
    if past is None:
        past = g.slice(new, 2, slice(0))
    held, tokens, places = past.shape[2], new.shape[2], np.arange(length, dtype=I64)[:, None]
    nth = compute(g, "subtract", places, start)
    is_old = compute(g, "less", nth, np.zeros((), I64), dtype=BOOL)
    picks = compute(g, "where", is_old, places, compute(g, "add", nth, np.array(held, I64)))
    picks = compute(g, "minimum", picks, np.array(held + tokens, I64))
    zeros = np.broadcast_to(np.zeros((), new.dtype), (*new.shape[:2], 1, new.shape[3]))
    lines = concatenate(g, [past, new, zeros], 2)
    g.place(picks := g.lazy(picks))
    return gather_elements(g, lines, g.broadcast(picks, (*new.shape[:2], length, new.shape[3])), 2)


def _group_query(
    g: Builder,
    node: Node,
    q: Value,
    k: Value | None,
    v: Value | None,
    past_k: Value | None,
    past_v: Value | None,
    last: Value,
    total: Value,
    cos: Value | None = None,
    sin: Value | None = None,
    positions: Value | None = None,
    added: Value | None = None,
    sinks: Value | None = None,
) -> list[Value]:
    """`last` is each sequence's last position. Padding lies after it, also in the past."""
    counts = node.get("num_heads"), node.get("kv_num_heads"), node.get("kv_num_heads")
    given = [q, k, v]
    if k is None:
        given = [*_parts(g, q, [it * q.shape[-1] // sum(counts) for it in counts])]
    q, k, v = (
        by_head(g, it, heads) for it, heads in zip(given, counts, strict=True) if it is not None
    )
    (batch, _, tokens, _), (length,) = q.shape, integers(total)
    window = node.get("local_window_size", -1)
    start: Value = np.zeros((1, 1, 1, 1), I64)
    if length != tokens:
        start = compute(g, "subtract", cast(g, last, I64), np.array(tokens - 1, I64))
        start = g.reshape(start, (batch, 1, 1, 1))
    if node.get("do_rotary"):
        if cos is None or sin is None:
            raise ValueError("it has do_rotary, and no cosines and sines")
        first = g.reshape(start, (start.shape[0], 1))
        if positions is None:
            positions = compute(g, "add", first, np.arange(tokens, dtype=I64))
        cos, sin = (gather(g, it, positions, 0) for it in (cos, sin))
        q, k = (rope(g, it, cos, sin, bool(node.get("rotary_interleaved"))) for it in (q, k))

    room = max(length, 0 if past_k is None else past_k.shape[2])
    if sinks is None and node.get("smooth_softmax", 0) == 1:
        sinks = np.zeros(counts[0], F32)
    how = Scoring(node.get("scale") or None, node.get("softcap") or None, added, sinks=sinks)
    if length == tokens:  # a first prompt
        how = replace(how, band=Window(window) if window > 0 else Causal())
        y = attend(g, q, k, v, how)
        return [by_token(g, y), *(padded(g, it, 2, 0, room - tokens, 0) for it in (k, v))]
    k, v = _appended(g, past_k, k, start, room), _appended(g, past_v, v, start, room)
    seen = within(g, start, tokens, length, window - 1 if window > 0 else -1, 0)
    keys, values = (g.slice(it, 2, slice(length)) for it in (k, v))
    return [
        by_token(g, attend(g, q, keys, values, replace(how, mask=both_masks(g, added, seen)))),
        k,
        v,
    ]


def _rotary(g: Builder, node: Node, x: Value, positions: Value, cos: Value, sin: Value) -> Value:
    if positions.size == 1:  # the first
        steps = np.arange(x.shape[-2], dtype=positions.dtype)[None]
        positions = compute(g, "add", g.reshape(positions, ()), steps)
    return rotary_embedding(g, node, x, cos, sin, positions)


_HEADS = any_value("num_heads", "scale", "mask_filter_value", "unidirectional")

OPERATORS = {
    "com.microsoft.Attention": Operator(
        _attention,
        {
            **_HEADS,
            **any_value("qkv_hidden_sizes", "rotary_embedding_dim"),
            **dict.fromkeys(("do_rotary", "past_present_share_buffer"), one_of(0)),
        },
        "f",
        outputs=2,
        inputs=6,
    ),
    "com.microsoft.MultiHeadAttention": Operator(_multi_head, _HEADS, "f", outputs=3, inputs=8),
    "com.microsoft.GroupQueryAttention": Operator(
        _group_query,
        {
            **any_value("num_heads", "kv_num_heads", "scale", "softcap", "local_window_size"),
            **any_value("do_rotary", "rotary_interleaved", "smooth_softmax"),
            **any_value("q_norm_epsilon", "k_norm_epsilon", "qk_norm_epsilon"),
            **dict.fromkeys(("qk_output", "sliding_window_cache"), one_of(0)),
            **dict.fromkeys(("k_quant_type", "v_quant_type"), one_of("NONE")),
            "causal": one_of(1),
        },
        "f",
        on_host=[6],
        outputs=3,
        inputs=12,
    ),
    "com.microsoft.RotaryEmbedding": Operator(
        _rotary, {**ROPE, "scale": one_of(1.0), "is_packed_batching": one_of(0)}, "f"
    ),
}
