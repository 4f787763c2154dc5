"""Softmax, norms and reductions, as `Rowwise` ops on views with their axis last."""

from functools import lru_cache
from math import nan, prod
from typing import Any

from numpy.typing import ArrayLike

from anygemm.core.bfloat16 import is_float
from anygemm.core.errors import ArgumentError
from anygemm.core.op import F32, I32, DType, TensorSpec
from anygemm.core.ops.elementwise import RESULT, RowKind, Rowwise
from anygemm.core.terms import Call, Read, Term
from anygemm.core.views import View
from anygemm.ops.eager import Place, copy_into, room, run, spread, viewed
from anygemm.ops.elements import apply
from anygemm.ops.matmul import checked_scale
from anygemm.ops.shapes import checked_axes, checked_axis, reshape, transpose
from anygemm.ops.types import cast, promoted
from anygemm.runtime.internals import spec_of
from anygemm.runtime.tensor import BaseTensor

_LONGEST_ROW = 1 << 16  # one workgroup takes a row, so a longer one is reduced in stretches first
_STRETCH = 1 << 12


def softmax(t: ArrayLike | BaseTensor, axis: int = -1) -> Any:
    """exp(t) over its sum along an axis."""
    return _normalised("softmax", t, axis, {}, 0.0)


def rms_norm(
    t: ArrayLike | BaseTensor, weight: ArrayLike | BaseTensor | None = None, eps: float = 1e-6
) -> Any:
    """t / √(mean(t²) + eps) × weight, along the last axis."""
    return _normalised("rms", t, -1, {"weight": weight}, eps)


def layer_norm(
    t: ArrayLike | BaseTensor,
    weight: ArrayLike | BaseTensor | None = None,
    bias: ArrayLike | BaseTensor | None = None,
    eps: float = 1e-5,
) -> Any:
    """(t − mean) / √(variance + eps) × weight + bias, along the last axis."""
    return _normalised("norm", t, -1, {"weight": weight, "bias": bias}, eps)


def _normalised(kind: RowKind, t: Any, axis: Any, others: dict[str, Any], eps: Any) -> Any:
    if (eps := checked_scale("eps", eps)) < 0:
        raise ArgumentError(f"eps must not be negative, and it is {eps}.")
    named = [("t", t), *(it for it in others.items() if it[1] is not None)]
    place = Place(named)
    xs = [place.tensor(it, what) for what, it in named]
    names, axis = tuple([what for what, _ in named]), checked_axis(axis, xs[0].ndim)
    y, op = _described(kind, names, tuple(map(spec_of, xs)), axis, eps)
    run(op, result := place.allocated(y), xs)
    return place.result(result)


@lru_cache(maxsize=2048)
def _described(
    kind: RowKind, names: tuple[str, ...], xs: tuple[TensorSpec, ...], axis: int, eps: float
) -> tuple[TensorSpec, Rowwise]:
    shape = xs[0].view.shape
    y = TensorSpec(View.contiguous(shape), promoted([x.dtype for x in xs], floats=True))
    reads = [cast(Read(i), x.dtype, F32) for i, x in enumerate(xs)]
    after: Term = Read(RESULT)
    for name, x, read in zip(names[1:], xs[1:], reads[1:], strict=True):
        if x.view.shape != shape[-1:]:
            raise ArgumentError(
                f"{name} has shape {x.view.shape}, and t {shape}. It must be {shape[-1:]}."
            )
        after = Call("multiply" if name == "weight" else "add", (after, read))
    order = [*(it for it in range(len(shape)) if it != axis), axis]
    out, *inputs = (it._replace(view=it.view.broadcast(shape).permuted(*order)) for it in (y, *xs))
    return y, Rowwise(out, tuple(inputs), kind, reads[0], after, eps)


def reduced(kind: RowKind, t: BaseTensor, axis: Any, keepdims: bool) -> BaseTensor:
    is_place = kind in ("argmax", "argmin")
    if axis is None:
        axes = tuple(range(t.ndim))
    else:
        axes = (checked_axis(axis, t.ndim),) if is_place else checked_axes(axis, t.ndim)
    if not is_place:  # in the order of memory, so that they merge without a copy
        axes = tuple(sorted(axes, key=lambda it: -abs(spec_of(t).view.strides[it])))
    kept = [it for it in range(t.ndim) if it not in axes]
    shape, length = tuple([t.shape[it] for it in kept]), prod(t.shape[it] for it in axes)
    dtype = promoted([t.dtype], floats=kind == "mean")
    y = room(t, shape, I32 if is_place or (kind == "sum" and not is_float(dtype)) else dtype)
    if length:
        _reduce(kind, y, reshape(transpose(t, (*kept, *axes)), (*shape, length)))
    elif kind in ("sum", "mean"):
        copy_into(y, Place((("t", t),)).number(0 if kind == "sum" else nan, y.dtype))
    else:
        raise ArgumentError(f"There is no {kind} along an empty axis. The shape is {t.shape}.")
    ones = [1 if it in axes else size for it, size in enumerate(t.shape)]
    return reshape(y, ones) if keepdims else y


def _reduce(kind: RowKind, y: BaseTensor, x: BaseTensor) -> None:
    *rows, length = x.shape
    if length <= _LONGEST_ROW or kind in ("argmax", "argmin"):
        run(_reduction(kind, spec_of(y), spec_of(x)), y, (x,))
        return
    wide: DType = F32 if is_float(y.dtype) else I32
    whole, rest = divmod(length, _STRETCH)
    parts, each = room(x, (*rows, whole + bool(rest)), wide), "sum" if kind == "mean" else kind
    stretches = spec_of(x[..., : length - rest]).view.split(len(rows), whole)
    _reduce(each, parts[..., :whole], viewed(x, stretches))
    if rest:
        _reduce(each, parts[..., whole], x[..., length - rest :])
    if kind == "mean":
        parts = apply("divide", parts, length)
    _reduce(each, y, parts)


@lru_cache(maxsize=2048)
def _reduction(kind: RowKind, y: TensorSpec, x: TensorSpec) -> Rowwise:
    still = spread(y._replace(view=y.view.indexed((..., None))), x.view.shape)
    before = cast(Read(0), x.dtype, F32) if kind == "mean" else Read(0)
    return Rowwise(still, (x,), kind, before, Read(RESULT))
