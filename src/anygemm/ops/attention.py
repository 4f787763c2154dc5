"""`attention`: the fused kernel, with the meaning of PyTorch's `scaled_dot_product_attention`."""

from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from anygemm.core.bfloat16 import is_float
from anygemm.core.errors import ArgumentError
from anygemm.core.op import BOOL, TensorSpec
from anygemm.core.ops.attention import Attention, Causal, MaskTensor
from anygemm.core.plan import Plan
from anygemm.core.views import View
from anygemm.ops.arrays import held_array
from anygemm.ops.batching import broadcast_shape
from anygemm.ops.compact import compacted
from anygemm.ops.eager import Place, copy_into
from anygemm.ops.matmul import checked_flag, checked_scale
from anygemm.ops.operands import require_writable
from anygemm.ops.types import promoted
from anygemm.planner.cutting import merged
from anygemm.runtime.device import Device
from anygemm.runtime.internals import memory_of, spec_of
from anygemm.runtime.tensor import BaseTensor


def attention(
    q: ArrayLike | BaseTensor,
    k: ArrayLike | BaseTensor,
    v: ArrayLike | BaseTensor,
    mask: ArrayLike | BaseTensor | None = None,
    causal: bool = False,
    scale: float | None = None,
    *,
    out: BaseTensor | None = None,
    device: Device | str | None = None,
) -> Any:
    """softmax(scale × q @ k.mT + mask) @ v, for operands [..., heads, tokens, size].

    Neighbouring heads of q may share a head of k and v. A mask of bool is true where a key is
    seen. With `causal`, token i sees keys 0 to i. A token that sees nothing gives zeros.
    """
    named = _named(q, k, v, mask)
    place, settings = _place(named, out, device), _settings(causal, scale, out)
    operands = {name: place.tensor(it, name) for name, it in named}
    spec, ops = _described(*settings, *map(spec_of, operands.values()))
    y = place.allocated(spec) if out is None else out
    memory = {"y": memory_of(y), **{name: memory_of(it) for name, it in operands.items()}}
    for op in ops:
        place.engine.run(op, memory)
    if not ops:
        copy_into(y, place.number(0, y.dtype))
    return place.result(y)


def explain(
    q: Any, k: Any, v: Any, mask: Any, causal: Any, scale: Any, out: Any, device: Any
) -> Plan[Attention]:
    named = _named(q, k, v, mask)
    place, settings = _place(named, out, device), _settings(causal, scale, out)
    y, ops = _described(*settings, *(_spec(it, name) for name, it in named))
    if not ops:
        raise ArgumentError(f"An operand is empty, so there is nothing to plan for {y.view.shape}.")
    return place.engine.plan(ops[0])


def _named(q: Any, k: Any, v: Any, mask: Any) -> list[tuple[str, Any]]:
    return [("q", q), ("k", k), ("v", v), *([] if mask is None else [("mask", mask)])]


def _place(named: list[tuple[str, Any]], out: Any, device: Any) -> Place:
    if out is not None:
        if not isinstance(out, BaseTensor):
            raise ArgumentError(f"out must be a Tensor, not {type(out).__name__}.")
        require_writable(out, named)
    return Place([*named, ("out", out)], device)


def _settings(causal: Any, scale: Any, out: Any) -> tuple[bool, float | None, TensorSpec | None]:
    factor = None if scale is None else checked_scale("scale", scale)
    return checked_flag("causal", causal), factor, None if out is None else spec_of(out)


def _spec(operand: Any, what: str) -> TensorSpec:
    if isinstance(operand, BaseTensor):
        return spec_of(operand)
    distinct, view = compacted(held_array(operand, what))
    return TensorSpec(view, distinct.dtype)


@lru_cache(maxsize=2048)
def _described(
    causal: bool, scale: float | None, out: TensorSpec | None, *operands: TensorSpec
) -> tuple[TensorSpec, list[Attention]]:
    """An op has one batch axis. The host repeats it over any others that do not merge."""
    q, k, v, *masks = operands
    if not all(is_float(it.dtype) for it in (q, k, v)):
        raise ArgumentError(
            f"q, k and v are {q.dtype}, {k.dtype} and {v.dtype}. Convert them to floats."
        )
    shapes = _shapes(q.view.shape, k.view.shape, v.view.shape)
    shown = shapes[0][-max(len(it.view.shape) for it in (q, k, v)) :]
    y = out or TensorSpec(View.contiguous(shown), promoted([q.dtype, k.dtype, v.dtype]))
    if y.view.shape != shown or not is_float(y.dtype):
        raise ArgumentError(f"out must be floats {shown}, and it is {y.dtype} {y.view.shape}.")
    for mask in masks:
        _check_mask(mask, (*shown[:-1], k.view.shape[-2]))
    if 0 in (*shown, k.view.shape[-2]):
        return y, []
    specs = y, *operands
    views = [it.view.broadcast(shape) for it, shape in zip(specs, shapes, strict=False)]
    batches = merged([View(it.shape[:-3], it.strides[:-3], it.offset) for it in views])
    band, ops = Causal() if causal else None, []
    for index in np.ndindex(batches[0].shape[:-1]):
        own = []
        for spec, view, batch in zip(specs, views, batches, strict=True):
            size, step, offset = batch.indexed(index)
            whole = View(size + view.shape[-3:], step + view.strides[-3:], offset)
            own.append(TensorSpec(whole.permuted(0, 2, 1, 3), spec.dtype))
        seen = MaskTensor(own[4], band) if masks else band
        ops.append(Attention(own[1], own[2], own[3], own[0], mask=seen, scale=scale))
    return y, ops


def _shapes(q: tuple[int, ...], k: tuple[int, ...], v: tuple[int, ...]) -> list[tuple[int, ...]]:
    """Of y, q, k, v and a mask, with the same batch axes, and each with an axis of heads."""
    found = f"q has shape {q}, k {k} and v {v}"
    if min(len(q), len(k), len(v)) < 2 or q[-1] != k[-1] or k[-2] != v[-2]:
        raise ArgumentError(
            f"{found}. Each is [..., heads, tokens, size]: q and k share a size, and k and v "
            "their tokens."
        )
    try:
        batch = np.broadcast_shapes(q[:-3], k[:-3], v[:-3])
        (kv_heads,) = np.broadcast_shapes(k[-3:-2], v[-3:-2], (1,))
    except ValueError:
        raise ArgumentError(f"{found}: their batch axes or heads do not broadcast.") from None
    heads = kv_heads if q[-3:-2] in ((), (1,)) else q[-3]
    if heads % kv_heads if kv_heads else heads:
        raise ArgumentError(f"{found}: {heads} heads cannot share {kv_heads} evenly.")
    queries, keys = (*batch, heads, q[-2]), (*batch, kv_heads, k[-2])
    return [(*queries, v[-1]), (*queries, q[-1]), (*keys, k[-1]), (*keys, v[-1]), (*queries, k[-2])]


def _check_mask(mask: TensorSpec, scores: tuple[int, ...]) -> None:
    if mask.dtype != BOOL and not is_float(mask.dtype):
        raise ArgumentError(
            f"mask is {mask.dtype}. Give bool, true where a key is seen, or floats to add."
        )
    if broadcast_shape(mask.view.shape, scores) != scores:
        raise ArgumentError(
            f"mask has shape {mask.view.shape}, which does not broadcast to the scores' {scores}."
        )
