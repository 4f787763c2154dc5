"""A mixture of experts as steps of a graph."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from anygemm.core.op import F32, I32, Array, Op, Stored, TensorSpec
from anygemm.core.ops.matmul import Glu, RmsNorm, Strided
from anygemm.core.terms import Read
from anygemm.graph import fusion
from anygemm.graph.builder import Builder
from anygemm.graph.steps import OpStep, Specs, precision_for
from anygemm.graph.values import Lazy, Placed, Value
from anygemm.ops import linear
from anygemm.ops.operands import FLOAT_TYPES
from anygemm.runtime.internals import stored_of
from anygemm.runtime.weight import Weight

_CLAMP, _SHARPNESS = 7.0, 1.702  # of gpt-oss's activation


class Stack(NamedTuple):
    weight: Weight  # [experts, N, K]
    bias: Array | None = None  # [experts, N]
    scale: Array | None = None  # before the bias: [experts, 1], or for gate and up [experts, N]


def routed_feed_forward(
    g: Builder,
    x: Value,
    logits: Value,
    slots: int,
    gate_up: Sequence[Stack],
    down: Stack,
    activation: str = "silu",
    scales: Array | None = None,
    residual: Value | None = None,
) -> Lazy:
    """The gated feed-forwards of each token's `slots` best experts, weighted by their softmax.

    `gate_up` is two stacks, or one with each expert's gate above its up. `activation` may also be
    "clamped_swiglu". `scales` multiply each expert's share.
    """
    pairs, hidden = (x.shape[0], slots), down.weight.shape[-1]
    ids, shares = Placed.fresh(I32, pairs), Placed.fresh(F32, pairs)
    routing = {"logits": g.place(logits), "shares": shares}  # the first product does that too
    if scales is not None:
        routing["scales"] = g.place(np.ascontiguousarray(scales, F32))

    fused = fusion.prologue(x) if isinstance(x, Lazy) else None
    source, prologue, norm = fused or (g.place(x), None, None)
    both = Placed.fresh(source.storage.dtype, (*pairs, 2 * hidden))
    halves = [both.viewed(both.view.split(2, 2).indexed((..., i, slice(None)))) for i in range(2)]
    given = {"x": source, "ids": ids, **({"norm": norm} if norm else {})}
    chosen, results = Lazy(pairs, I32, Read(ids)), list[Value]()
    for stack, y in zip(gate_up, halves if len(gate_up) > 1 else [both], strict=True):
        bare = stack if stack.scale is None else Stack(stack.weight)
        result: Value = _product(g, bare, prologue, given | routing | {"y": y})
        if stack.scale is not None:
            result = g.multiply(result, g.take(stack.scale, chosen, 0))
            result = result if stack.bias is None else g.add(result, g.take(stack.bias, chosen, 0))
        results += (
            g.slice(result, 2, slice(at, at + hidden)) for at in range(0, y.view.shape[2], hidden)
        )
        routing = {}

    given = {"ids": ids, "shares": shares}
    given["y"] = Placed.fresh(both.storage.dtype, (x.shape[0], down.weight.shape[-2]))
    if residual is not None:
        given["residual"] = g.place(residual)
    if activation != "clamped_swiglu" and all(it.scale is None for it in (*gate_up, down)):
        return _product(g, down, Glu(activation, hidden), given | {"x": halves[0]})
    gated = _gated(g, activation, *results)
    if down.scale is not None:
        gated = g.multiply(gated, g.take(down.scale, chosen, 0))
    return _product(g, down, None, given | {"x": g.place(gated)})


def _gated(g: Builder, activation: str, gate: Value, up: Value) -> Value:
    if activation != "clamped_swiglu":
        return g.multiply(g.elementwise(activation, gate), up)
    clamp, sharpness, one = (np.array(it, F32) for it in (_CLAMP, _SHARPNESS, 1))
    gate = g.elementwise("minimum", gate, clamp)
    up = g.elementwise("maximum", g.elementwise("minimum", up, clamp), np.array(-clamp))
    gated = g.multiply(gate, g.elementwise("sigmoid", g.multiply(gate, sharpness)))
    return g.multiply(gated, g.add(up, one))


def _product(
    g: Builder, stack: Stack, prologue: RmsNorm | Glu | None, operands: dict[str, Placed]
) -> Lazy:
    def make(specs: Specs) -> Op:
        return _routed(stored_of(stack.weight), prologue, g.precision, **specs)

    if stack.bias is not None:
        operands["bias"] = g.place(stack.bias)
    y, written = operands["y"], ("y", "ids", "shares") if "logits" in operands else ("y",)
    g.emit(OpStep(y, make, operands, written, stack.weight), F32)
    return Lazy(y.view.shape, F32, Read(y))


@lru_cache(maxsize=2048)  # a model's layers repeat their ops
def _routed(
    w: Stored, prologue: RmsNorm | Glu | None, precision: str | None, **specs: TensorSpec
) -> Op:
    ids, y, logits = specs["ids"].view, specs["y"], _strided(specs.get("logits"))
    summed = "shares" in specs and not logits
    if summed:  # all slots have the one row
        y = y._replace(view=y.view.indexed((slice(None), None)).broadcast((*ids.shape, w.n)))
    given = specs["x"], w, (), specs.get("bias"), y, None, precision_for(w, precision), None, ids
    ((_, op),) = linear.describe(*given).problems
    assert op.experts
    routing = op.experts._replace(summed=summed, logits=logits, scaled="scales" in specs)
    return op._replace(prologue=prologue, experts=routing, residual=_strided(specs.get("residual")))


def _strided(matrix: TensorSpec | None) -> Strided | None:
    return matrix and Strided(FLOAT_TYPES[matrix.dtype], matrix.view.offset, *matrix.view.strides)
