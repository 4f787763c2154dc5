"""The standard's attention and rope, and the parts that Microsoft's operators share with them."""

import numpy as np

from anygemm.core.op import BOOL, F32, I64
from anygemm.core.ops.attention import Causal, Window
from anygemm.core.views import View
from anygemm.graph.attention import Scoring, attention, both_masks, fits
from anygemm.graph.builder import Builder
from anygemm.graph.values import Lazy, Value
from anygemm.onnx.graph import Node
from anygemm.onnx.operators.base import Operator, any_value, one_of
from anygemm.onnx.operators.elementwise import cast, compute, shared
from anygemm.onnx.operators.indexing import gather
from anygemm.onnx.operators.products import product
from anygemm.onnx.operators.shapes import concatenate, padded, repeated


def by_head(g: Builder, x: Value, heads: int) -> Value:
    """[batch, tokens, heads × size] as [batch, heads, tokens, size]."""
    if x.ndim == 4:
        return x
    batch, tokens, width = x.shape
    return g.transpose(g.reshape(x, (batch, tokens, heads, width // heads)), [0, 2, 1, 3])


def by_token(g: Builder, x: Value) -> Value:
    batch, heads, tokens, size = x.shape
    return g.reshape(g.transpose(x, [0, 2, 1, 3]), (batch, tokens, heads * size))


def after(g: Builder, past: Value | None, new: Value) -> Value:
    return new if past is None else concatenate(g, [past, new], 2)


def within(
    g: Builder, start: Value, tokens: int, length: int, left: int, right: int
) -> Value | None:
    """Which keys lie at most so far to each side of a query. A negative bound is none."""
    positions = compute(g, "add", start, np.arange(tokens, dtype=I64)[:, None])
    keys, seen = np.arange(length, dtype=I64), None
    for function, bound, sign in (("greater_equal", left, -1), ("less_equal", right, 1)):
        if 0 <= bound < 1 << 30:
            edge = compute(g, "add", positions, np.array(sign * bound, I64))
            seen = both_masks(g, seen, g.elementwise(function, keys, edge, dtype=BOOL))
    return seen


def attend(g: Builder, q: Value, k: Value, v: Value, how: Scoring) -> Value:
    if not q.dtype == k.dtype == v.dtype or k.shape[:3] != v.shape[:3] or q.shape[1] % k.shape[1]:
        raise ValueError("its queries, keys and values do not fit each other")
    if fits(q, k, v):
        return attention(g, q, k, v, how)
    return product(g, _stages(g, q, k, how)[-1], _for_each_head(g, v, q))


def _for_each_head(g: Builder, x: Value, q: Value) -> Value:
    return repeated(g, x, [1, q.shape[1] // x.shape[1], 1, 1], each_element=True)


def _stages(g: Builder, q: Value, k: Value, how: Scoring) -> list[Value]:
    """Written out: the scores, those when capped, those when masked, and the weights."""
    if how.sinks is not None:
        raise ValueError("with sinks, it takes heads of 1 to 512 elements")
    keys, scale = g.rearranged(_for_each_head(g, k, q), View.transposed), how.scale
    scores = shared(product(g, q, keys, alpha=q.shape[-1] ** -0.5 if scale is None else scale))
    masked = capped = cast(g, scores, F32)
    if how.softcap:
        cap = np.array(how.softcap, F32)
        masked = capped = g.multiply(
            g.elementwise("tanh", g.elementwise("divide", capped, cap)), cap
        )
    mask = how.mask
    if how.band:
        left = how.band.size - 1 if isinstance(how.band, Window) else -1
        seen = within(g, np.array(how.start, I64), q.shape[2], k.shape[2], left, 0)
        mask = both_masks(g, mask, seen)
    masked = both_masks(g, mask, masked) or masked
    weights = g.elementwise("nan_to_zero", g.along_rows("softmax", masked, 3))
    return [cast(g, it, q.dtype) for it in (scores, capped, masked, weights)]


def _attention(
    g: Builder,
    node: Node,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    past_k: Value | None = None,
    past_v: Value | None = None,
    lengths: Value | None = None,
) -> list[Value]:
    is_flat, q = q.ndim == 3, by_head(g, q, node.get("q_num_heads"))
    k, v = (
        after(g, past, by_head(g, it, node.get("kv_num_heads")))
        for past, it in ((past_k, k), (past_v, v))
    )
    tokens, length, start = q.shape[2], k.shape[2], 0 if past_k is None else past_k.shape[2]
    if mask is not None:
        mask = mask if mask.dtype.kind in "fb" else cast(g, mask, F32)
        unseen = False if mask.dtype == BOOL else -np.inf
        mask = padded(g, mask, mask.ndim - 1, 0, max(length - mask.shape[-1], 0), unseen)
    left, band = node.get("left_window_size", -1), None
    right = 0 if node.get("is_causal") else node.get("right_window_size", -1)
    if lengths is None and right == 0:
        band = Window(left + 1) if 0 <= left < start + tokens else Causal()
    else:
        first: Value = np.array(start, I64)
        if lengths is not None:
            lengths = g.reshape(lengths, (lengths.size, 1, 1, 1))
            first = compute(g, "subtract", lengths, np.array(tokens, I64))
            filled = compute(g, "less", np.arange(length, dtype=I64), lengths, dtype=BOOL)
            mask = both_masks(g, mask, filled)
        mask = both_masks(g, mask, within(g, first, tokens, length, left, right))
    how = Scoring(node.get("scale"), max(node.get("softcap", 0), 0) or None, mask, band, start)
    y = attend(g, q, k, v, how)
    results = [by_token(g, y) if is_flat else y, k, v]
    if any(node.outputs[3:]):
        results.append(_stages(g, q, k, how)[node.get("qk_matmul_output_mode", 0)])
    return results


def rope(g: Builder, x: Value, cos: Value, sin: Value, interleaved: bool) -> Value:
    """Turns the start of each head of x [batch, heads, tokens, size].

    The cosines and sines are [batch, tokens, pairs].
    """
    if isinstance(x, Lazy):
        g.place(x)
    pairs, axis = cos.shape[-1], 4 if interleaved else 3
    inner = (pairs, 2) if interleaved else (2, pairs)
    own = g.reshape(g.slice(x, 3, slice(2 * pairs)), (*x.shape[:3], *inner))
    cos, sin = (
        g.reshape(it, (it.shape[0], 1, it.shape[1], *(1 if at == axis else pairs for at in (3, 4))))
        for it in (cos, sin)
    )
    signs = np.array([-1, 1], x.dtype).reshape(2, *[1] * (4 - axis))
    other = g.multiply(g.slice(own, axis, slice(None, None, -1)), signs)
    turned = g.add(g.multiply(own, cos), g.multiply(other, sin))
    result = g.reshape(turned, (*x.shape[:3], 2 * pairs))
    if 2 * pairs == x.shape[3]:
        return result
    return concatenate(g, [result, g.slice(x, 3, slice(2 * pairs, None))], 3)


def rotary_embedding(
    g: Builder, node: Node, x: Value, cos: Value, sin: Value, positions: Value | None = None
) -> Value:
    heads = by_head(g, x, node.get("num_heads") or x.shape[-1] // (2 * cos.shape[-1]))
    if positions is not None:
        cos, sin = (gather(g, it, positions, 0) for it in (cos, sin))
    pairs = (node.get("rotary_embedding_dim") or 2 * cos.shape[-1]) // 2
    cos, sin = (g.slice(it, 2, slice(pairs)) for it in (cos, sin))
    y = rope(g, heads, cos, sin, bool(node.get("interleaved")))
    return y if x.ndim == 4 else by_token(g, y)


ROPE = any_value("num_heads", "rotary_embedding_dim", "interleaved")

OPERATORS = {
    "Attention": Operator(
        _attention,
        {
            **any_value("is_causal", "q_num_heads", "kv_num_heads", "scale", "softcap"),
            **any_value("left_window_size", "right_window_size", "softmax_precision"),
            "qk_matmul_output_mode": one_of(0, 1, 2, 3),
        },
        "f",
        outputs=4,
    ),
    "RotaryEmbedding": Operator(rotary_embedding, ROPE, "f"),
}
