"""`linear` with `experts`: each token times the matrices of a stack that its ids name."""

from functools import lru_cache
from typing import Any

import numpy as np

from anygemm.core.errors import ArgumentError, IndexingError
from anygemm.core.op import Array, Precision, Shape, Stored, TensorSpec
from anygemm.core.ops.experts import RoutedMatmul
from anygemm.core.ops.matmul import BatchAxis, Routing, Strided
from anygemm.core.views import View
from anygemm.ops.arrays import host_array
from anygemm.ops.operands import float_type
from anygemm.planner.cutting import boxes, merged
from anygemm.runtime.tensor import BaseTensor


def checked_ids(experts: Any, w: Shape) -> Array | BaseTensor:
    """As int32. Those of an array must lie in the stack."""
    if len(w) != 3:
        raise ArgumentError(
            f"`experts` chooses from a stack of shape (experts, n, k), and the weight's is {w}."
        )
    ids = experts if isinstance(experts, BaseTensor) else host_array(experts, "experts", "integers")
    if not ids.shape:
        raise ArgumentError("experts needs a last axis, of each token's ids. For one, give [id].")
    if 0 not in ids.shape:  # an empty list comes as float64
        if ids.dtype.kind not in "iu":
            raise ArgumentError(
                f"experts must be integers, not {ids.dtype}. Give their numbers, as int32."
            )
        if not w[0]:
            raise IndexingError("The stack has no experts, so no id is in range.")
        if not isinstance(ids, BaseTensor) and (outside := (ids < 0) | (ids >= w[0])).any():
            index = [int(i) for i in np.unravel_index(outside.argmax(), ids.shape)]
            raise IndexingError(
                f"experts{index} is {ids[tuple(index)]}, and the stack's are 0 to {w[0] - 1}. "
                "Check that the ids come from this layer's router."
            )
    return ids if isinstance(ids, BaseTensor) else ids.astype(np.int32, copy=False)


def result_shape(x: Shape, ids: Shape, w: Stored) -> Shape:
    if x not in ((*ids[:-1], w.k), (*ids, w.k), (*ids[:-1], 1, w.k)):
        raise ArgumentError(
            f"x has shape {x}. With experts of shape {ids} it must be {(*ids[:-1], w.k)}, or "
            f"{(*ids, w.k)} for a row of its own in each slot."
        )
    return *ids, w.n


def _bias_of(bias: TensorSpec, w: Stored) -> Strided:
    shape = sum(w.banks), w.n
    if bias.view.shape not in (shape, shape[1:]):
        raise ArgumentError(
            f"bias must have shape {shape}, or {shape[1:]} for all experts alike, not "
            f"{bias.view.shape}."
        )
    return Strided(float_type("bias", bias), bias.view.offset, *bias.view.broadcast(shape).strides)


@lru_cache(maxsize=2048)
def products(
    x: TensorSpec,
    ids: View,
    w: Stored,
    bias: TensorSpec | None,
    y: View,
    activation: str | None,
    precision: Precision,
    kernel: str | None,
) -> list[RoutedMatmul]:
    """One, unless the tokens are unevenly spaced. y is [..., slots, n], of the type of x."""
    dtype, options = float_type("x", x), (bias and _bias_of(bias, w), activation, precision, kernel)
    if 0 in y.shape:
        return []
    rows = (
        x.view if len(x.view.shape) > len(ids.shape) else x.view.indexed((..., None, slice(None)))
    )
    starts = [View(it.shape[:-1], it.strides[:-1], it.offset) for it in (y, rows)]
    ys, xs, picks = merged([it.broadcast(ids.shape) for it in (*starts, ids)], kept=1)
    *outer, m, slots = ys.shape
    return [
        RoutedMatmul(
            m,
            w,
            Strided(dtype, xs.part(box).offset, xs.strides[-2], rows.strides[-1]),
            Strided(dtype, ys.part(box).offset, ys.strides[-2], y.strides[-1]),
            *options,
            batch=(BatchAxis(slots, xs.strides[-1], 0, ys.strides[-1]),),
            experts=Routing(picks.part(box).offset, picks.strides[-2], picks.strides[-1]),
        )
        for box in boxes(tuple(outer), (1,) * len(outer))
    ]
