"""The norms, activations and products that ONNX Runtime's optimisers fuse.

They are traced part by part, and the builder fuses them again.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from anygemm.core.op import F32, I32
from anygemm.core.ops.elementwise import RowKind
from anygemm.core.views import View
from anygemm.graph.builder import Builder
from anygemm.graph.values import Lazy, Value
from anygemm.onnx.graph import Node
from anygemm.onnx.operators import elementwise, products, reductions, windows
from anygemm.onnx.operators.base import Operator, any_value, axis_of, one_of
from anygemm.onnx.operators.elementwise import cast, compute, shared
from anygemm.onnx.operators.indexing import gather

_EPSILON = 1e-12
_UNUSED = np.zeros(0, F32)
_ACTIVATIONS = {
    "Relu": (),
    "Sigmoid": (),
    "Tanh": (),
    "HardSwish": (),
    "LeakyRelu": ("alpha",),
    "HardSigmoid": ("alpha", "beta"),
    "Clip": (),
}


def _plus(g: Builder, x: Value, other: Value | None) -> Value:
    return x if other is None else compute(g, "add", x, cast(g, other, x.dtype))


def _normed(g: Builder, node: Node, x: Value, gain: Value, shift: Value | None) -> Value:
    how: RowKind = "rms" if "Simplified" in node.operator else "norm"
    y = g.along_rows(how, x, x.ndim - 1, node.get("epsilon", _EPSILON))
    return _plus(g, g.multiply(y, gain), shift)


def _skip_norm(
    g: Builder,
    node: Node,
    x: Value,
    skip: Value,
    gain: Value,
    shift: Value | None = None,
    bias: Value | None = None,
) -> list[Value]:
    if any(node.outputs[1:3]):
        raise ValueError("its mean and deviation are wanted, which only training has")
    total = _plus(g, _plus(g, x, bias), skip)
    if any(node.outputs[3:]) and isinstance(total, Lazy):
        g.place(total)
    return [_normed(g, node, total, gain, shift), _UNUSED, _UNUSED, total]


def _skip_rms(
    g: Builder, node: Node, x: Value, skip: Value, gain: Value, bias: Value | None = None
) -> list[Value]:
    return _skip_norm(g, node, x, skip, gain, None, bias)


def _rms(g: Builder, node: Node, x: Value, gain: Value) -> Value:
    axis = axis_of(node.get("axis", -1), x.ndim)
    y = reductions.over_last_axes(g, "rms", x, axis, node.get("epsilon", 1e-5))
    return compute(g, "multiply", cast(g, y, gain.dtype), gain)


def _embed_norm(
    g: Builder,
    node: Node,
    ids: Value,
    segments: Value | None,
    words: Value,
    places: Value,
    kinds: Value | None,
    gain: Value,
    shift: Value,
    mask: Value | None = None,
    positions: Value | None = None,
) -> list[Value]:
    batch, tokens = ids.shape
    if positions is None:
        total = g.add(
            gather(g, words, ids, 0),
            g.broadcast(g.slice(places, 0, slice(tokens)), (tokens, words.shape[1])),
        )
    else:
        total = g.add(gather(g, words, ids, 0), gather(g, places, positions, 0))
    if segments is not None and kinds is not None:
        total = g.add(total, gather(g, kinds, segments, 0))
    lengths: Value = np.zeros(batch, I32)
    if mask is not None:
        lengths = g.reshape(reductions.reduced(g, "sum", mask, [1]), (batch,))
    return [_normed(g, node, total, gain, shift), lengths, total]


def _gelu(function: str) -> Operator:
    def trace(g: Builder, node: Node, x: Value, bias: Value | None = None) -> Value:
        return g.elementwise(function, _plus(g, x, bias))

    return Operator(trace, kinds="f")


def _quick_gelu(g: Builder, node: Node, x: Value) -> Value:
    if (alpha := node.get("alpha", 1.702)) == 1:
        return g.elementwise("silu", x)
    return g.multiply(x, g.elementwise("sigmoid", g.multiply(shared(x), np.array(alpha, F32))))


def _split_gelu(g: Builder, node: Node, x: Value, bias: Value) -> Value:
    x, half = _plus(g, x, bias), x.shape[-1] // 2
    value, gate = (g.slice(x, x.ndim - 1, it) for it in (slice(half), slice(half, None)))
    return g.multiply(value, g.elementwise("gelu", gate))


def _matmul(g: Builder, node: Node, *factors: Value) -> Value:
    turned = []
    for name, x in zip("AB", factors, strict=True):
        if node.get(f"transBatch{name}") and x.ndim > 2:
            x = g.transpose(x, [*range(1, x.ndim - 1), 0, x.ndim - 1])
        turned.append(
            g.rearranged(x, View.transposed) if node.get(f"trans{name}") and x.ndim > 1 else x
        )
    return products.product(g, turned[0], turned[1], alpha=node.get("alpha", 1.0))


def _activated(g: Builder, node: Node, x: Value, numbers: Sequence[float | None]) -> Value:
    if not (name := node.get("activation")):
        return x
    named = {
        key: it for key, it in zip(_ACTIVATIONS[name], numbers, strict=False) if it is not None
    }
    bounds = [np.array(it, x.dtype) for it in numbers] if name == "Clip" else []
    y = elementwise.OPERATORS[name].trace(g, replace(node, attributes=named), x, *bounds)
    assert not isinstance(y, list)
    return y


def _gemm(g: Builder, node: Node, a: Value, b: Value, c: Value | None = None) -> Value:
    numbers = node.get("activation_alpha"), node.get("activation_beta")
    return _activated(g, node, products.gemm(g, node, a, b, c), numbers)


def _conv(
    g: Builder,
    node: Node,
    x: Value,
    w: Value,
    bias: Value | None = None,
    added: Value | None = None,
) -> Value:
    y = _plus(g, windows.conv(g, node, x, w, bias), added)
    return _activated(g, node, y, node.get("activation_params", ()))


_NORM, _ACTIVATION = any_value("epsilon"), {"activation": one_of(*_ACTIVATIONS)}
_GEMM = any_value("alpha", "beta", "transA", "transB", "activation_alpha", "activation_beta")
_OWN = {
    "SkipLayerNormalization": Operator(_skip_norm, _NORM, "f", outputs=4),
    "SkipSimplifiedLayerNormalization": Operator(_skip_rms, _NORM, "f", outputs=4),
    "EmbedLayerNormalization": Operator(
        _embed_norm, any_value("epsilon", "mask_index_type"), "i", outputs=3
    ),
    "Gelu": _gelu("gelu"),
    "BiasGelu": _gelu("gelu"),
    "FastGelu": _gelu("gelu_tanh"),
    "QuickGelu": Operator(_quick_gelu, any_value("alpha"), "f"),
    "BiasSplitGelu": Operator(_split_gelu, kinds="f"),
    "BiasAdd": Operator(
        lambda g, node, x, bias, skip: _plus(g, _plus(g, x, bias), skip), kinds="f"
    ),
    "FusedMatMul": Operator(
        _matmul, any_value("alpha", "transA", "transB", "transBatchA", "transBatchB"), "f"
    ),
    "FusedGemm": Operator(_gemm, _GEMM | _ACTIVATION, "f"),
    "FusedConv": Operator(
        _conv, windows.WINDOW | _ACTIVATION | any_value("group", "activation_params"), "f"
    ),
}

OPERATORS = {
    "SimplifiedLayerNormalization": Operator(_rms, any_value("axis", "epsilon", "stash_type"), "f"),
    **{f"com.microsoft.{name}": operator for name, operator in _OWN.items()},
}
