"""Attention over given keys and values as one step, also where a model writes it out."""

from dataclasses import dataclass, replace
from math import prod

import numpy as np

from anygemm.core.op import BOOL, F32, Op, Shape
from anygemm.core.ops.attention import (
    MOST_HEAD_SIZE,
    Attention,
    Causal,
    Contiguous,
    MaskTensor,
    Window,
)
from anygemm.core.ops.elementwise import RESULT
from anygemm.core.terms import Call, Number, Read, Term, sources
from anygemm.core.views import View
from anygemm.graph.builder import Builder
from anygemm.graph.fusion import scale_of
from anygemm.graph.steps import MatmulStep, OpStep, RowsStep, Specs
from anygemm.graph.values import Lazy, Placed, Step, Value
from anygemm.planner.attention_rules import MOST_SLICED_WORK

_MOST_RECOGNISED_SIZE = 128
_ABSORBING = -1e30  # a score that is added to this or less leaves no trace in f32


@dataclass(eq=False)
class AttentionStep(OpStep):
    kind = "attention"


@dataclass(frozen=True)
class Scoring:
    """How queries and keys become the inputs of the softmax."""

    scale: float | None = None
    softcap: float | None = None
    mask: Value | None = None  # true where a key is seen, or floats to add; it may broadcast
    band: Causal | Window | None = None
    start: int = 0  # the first query's position
    sinks: Value | None = None


def fits(q: Value, k: Value, v: Value) -> bool:
    return 0 not in (*q.shape, *v.shape) and max(k.shape[-1], v.shape[-1]) <= MOST_HEAD_SIZE


def attention(g: Builder, q: Value, k: Value, v: Value, how: Scoring) -> Value:
    """Operands are [batch, heads, tokens, size].

    In memory a token's results lie together, unless the queries lie along the tokens.
    """
    (batch, heads, tokens, _), size = q.shape, v.shape[-1]
    placed = {name: g.place(it, narrow=True) for name, it in {"q": q, "k": k, "v": v}.items()}
    if how.mask is not None:
        shape = batch, heads, tokens, k.shape[2]
        mask = g.place(_distinct(g, g.broadcast(how.mask, shape)))
        placed["mask"] = mask.viewed(mask.view.broadcast(shape))
    operands = {name: it.viewed(it.view.permuted(0, 2, 1, 3)) for name, it in placed.items()}
    operands["y"] = Placed.fresh(g.held(q.dtype, narrow=True), (batch, tokens, heads, size))
    if _along_tokens(placed["q"].view):
        turned = View.contiguous((heads, size, batch, tokens)).permuted(2, 3, 0, 1)
        operands["y"] = operands["y"].viewed(turned)
    if how.sinks is not None:
        operands["sinks"] = g.place(how.sinks)

    def make(specs: Specs) -> Op:
        mask = MaskTensor(specs["mask"], how.band) if "mask" in specs else how.band
        q, k, v, y = (specs[name] for name in "qkvy")
        kv, sinks = Contiguous(how.start), specs.get("sinks")
        return Attention(q, k, v, y, kv, mask, how.scale, how.softcap, sinks)

    y = g.emit(AttentionStep(operands["y"], make, operands, ("y",)), q.dtype)
    return g.transpose(y, [0, 2, 1, 3])


def both_masks(g: Builder, first: Value | None, second: Value | None) -> Value | None:
    if first is None or second is None:
        return second if first is None else first
    if first.dtype != BOOL and second.dtype != BOOL:
        return g.elementwise("add", first, second, dtype=F32)
    if first.dtype == second.dtype:
        return g.elementwise("and", first, second)
    seen, added = (first, second) if first.dtype == BOOL else (second, first)
    return g.elementwise("where", seen, added, np.array(-np.inf, F32), dtype=F32)


def recognised(g: Builder, a: Value, b: Value) -> Value | None:
    """a @ b as one step, if one is a softmax of a product and that is faster."""
    if (y := _weighted(g, a, b)) is not None or not isinstance(b, Lazy) or min(a.ndim, b.ndim) < 2:
        return y
    y = _weighted(g, g.rearranged(b, View.transposed), g.rearranged(a, View.transposed))
    return None if y is None else g.rearranged(y, View.transposed)


def _weighted(g: Builder, weights: Value, v: Value) -> Value | None:
    if not isinstance(weights, Lazy) or not 2 <= v.ndim <= weights.ndim <= 4:
        return None
    rows, shape = _writer(g, _bare(weights.term), weights.shape), weights.shape
    if not isinstance(rows, RowsStep) or (rows.how, rows.axis) != ("softmax", len(shape) - 1):
        return None
    found = _scores(g, rows.before, shape) if _bare(rows.after) == Read(RESULT) else None
    if not found or np.broadcast_shapes(shape[:-2], v.shape[:-2]) != shape[:-2]:
        return None
    product, how = found
    if min(len(it.view.shape) for it in (product.x, product.w)) < 2:
        return None
    q, k = (
        Lazy(it.view.shape, weights.dtype, Read(it))
        for it in (product.x, product.w.viewed(product.w.view.transposed()))
    )
    if not fits(q, k, v) or not _is_faster(g, q, k, v):
        return None
    batch = (1, 1, *shape[:-2])[-2:]
    queries, keys, values = (g.broadcast(it, (*batch, *it.shape[-2:])) for it in (q, k, v))
    y = attention(g, queries, keys, values, how)
    return g.reshape(y, (*shape[:-1], v.shape[-1]))


def _is_faster(g: Builder, q: Lazy, k: Lazy, v: Value) -> bool:
    """On an H200, attention over heads of 128 matches dense products' rate in f32, and stores no
    scores. Larger heads were not compared, and a CPU driver attends one token at a time.
    """
    views = [it.view for value in (q, k, v) for it in sources(g.lazy(value).term)]
    sizes = k.shape[-1], v.shape[-1]
    by_heads = max(sizes) <= _MOST_RECOGNISED_SIZE and all(it.strides[-1] == 1 for it in views)
    work = prod(q.shape[:-1]) * k.shape[-2] * sum(sizes)
    is_small = sum(sizes) <= _MOST_RECOGNISED_SIZE and work <= MOST_SLICED_WORK
    by_tokens = is_small and all(map(_along_tokens, views))
    return g.caps.kind != "cpu" and (by_heads or by_tokens)


def _along_tokens(view: View) -> bool:
    """Whether heads lie as an image's channels do, in aligned fours of tokens."""
    *outer, token, element = view.strides
    return token == 1 and not any(it % 4 for it in (view.shape[-2], view.offset, element, *outer))


def _bare(term: Term) -> Term:
    """Without casts among floats, and without a guard against rows that see nothing."""
    while isinstance(term, Call) and term.function in ("to_f32", "to_f16", "nan_to_zero"):
        (term,) = term.arguments
    return term


def _writer(g: Builder, term: Term, shape: Shape) -> Step | None:
    """The step whose whole result the term reads, as that lies."""
    if isinstance(term, Read) and (step := g.writers.get(term.source.storage)):
        alike = step.out.view.shape == shape
        if alike and step.out.view.broadcast(shape) == term.source.view.broadcast(shape):
            return step
    return None


def _scores(g: Builder, term: Term, shape: Shape) -> tuple[MatmulStep, Scoring] | None:
    """The product in a formula of scores, and what the formula does to it."""
    term = _bare(term)
    if not isinstance(term, Call):
        step = _writer(g, term, shape)
        if not isinstance(step, MatmulStep) or step.activation or (step.bias and step.beta != 1):
            return None
        bias, residual = (it and Lazy(shape, F32, Read(it)) for it in (step.bias, step.residual))
        return step, Scoring(step.alpha, mask=both_masks(g, bias, residual))
    for at, argument in enumerate(term.arguments):
        if not (found := _scores(g, argument, shape)):
            continue
        (step, how), others = found, term.arguments[:at] + term.arguments[at + 1 :]
        if term.function == "add":
            return step, replace(how, mask=both_masks(g, how.mask, Lazy(shape, F32, others[0])))
        if term.function == "multiply" and how.mask is None and (number := scale_of(others[0])):
            return step, replace(how, scale=number if how.scale is None else how.scale * number)
        if term.function == "where" and at and _absorbs(others[1]):
            parts: list[Value] = [Lazy(shape, F32, it) for it in term.arguments]
            parts[at] = np.zeros((), F32) if how.mask is None else how.mask
            return step, replace(how, mask=g.elementwise("where", *parts, dtype=F32))
    return None


def _absorbs(term: Term) -> bool:
    return isinstance(term, Number) and bool(np.uint32(term.bits).view(F32) <= _ABSORBING)


def _distinct(g: Builder, value: Value) -> Value:
    """With a size of one on the axes along which it only repeats."""
    if isinstance(value, Lazy):
        views = [it.view for it in sources(value.term)]
        for axis in range(value.ndim):
            if not any(view.strides[axis] for view in views):
                value = g.slice(value, axis, slice(1))
    return value
