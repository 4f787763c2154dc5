"""`embedding`: rows of a weight, by their numbers."""

from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from anygemm.core.errors import ArgumentError, IndexingError
from anygemm.core.op import F32, Array, Stored, TensorSpec
from anygemm.core.ops.embedding import Embedding
from anygemm.core.views import View
from anygemm.ops.arrays import host_array
from anygemm.ops.batching import pieces
from anygemm.ops.operands import (
    FLOAT_TYPES,
    allocated,
    described,
    downloaded,
    require_together,
    require_writable,
    resident,
)
from anygemm.runtime.internals import engine_of, memory_of, slabs_of, stack_of, stored_of
from anygemm.runtime.tensor import BaseTensor
from anygemm.runtime.weight import Weight


def embedding(
    ids: ArrayLike | BaseTensor, w: Weight, *, out: Array | BaseTensor | None = None
) -> Any:
    """The rows of `w` that `ids` name, as float32 [..., k]; `out` may also be float16.

    An array gives an array, and an id out of range raises. A Tensor gives a Tensor at once, so
    there such an id gives a row of NaN.
    """
    ids = _checked(ids, w, out)
    target = None if out is None else described(out)
    spec, lookups = describe(described(ids).view, stored_of(w), target)
    engine, to_host = engine_of(w), not isinstance(ids if out is None else out, BaseTensor)
    if to_host or not isinstance(ids, BaseTensor):
        engine.refuse_while_recording("A look-up on NumPy arrays")

    source = resident(ids, engine)
    y = out if isinstance(out, BaseTensor) else allocated(w.device, engine, spec, like=ids)
    for lookup in lookups:
        engine.run(lookup, {"ids": source, "y": memory_of(y), **slabs_of(w)})
    return downloaded(y, out) if to_host else y


def _checked(ids: Any, w: Any, out: Any) -> Array | BaseTensor:
    """The ids as int32, once everything is known to be in one place."""
    if not isinstance(w, Weight):
        raise ArgumentError(
            f"w must be a Weight, not {type(w).__name__}. The ids come first; make the table with "
            "`anygemm.weight`, or with a GGUF file's `weight`."
        )
    if stack_of(w):
        raise ArgumentError(f"w is a stack of shape {w.shape}. Upload the table by itself.")
    require_together(w, "the weight", (("ids", ids), ("out", out)), None)
    if out is not None:
        require_writable(out, ())
    found = ids if isinstance(ids, BaseTensor) else host_array(ids, "ids", "integers")
    if 0 not in found.shape:  # an empty list comes as float64
        if found.dtype.kind not in "iu":
            raise ArgumentError(
                f"ids must be integers, not {found.dtype}. Give the numbers of rows, as int32."
            )
        _require_rows(found, w.shape[0])
    return found if isinstance(found, BaseTensor) else found.astype(np.int32, copy=False)


def _require_rows(ids: Array | BaseTensor, n: int) -> None:
    if not n:
        raise IndexingError("The table has no rows, so no id is in range.")
    if not isinstance(ids, BaseTensor) and (outside := (ids < 0) | (ids >= n)).any():
        index = [int(i) for i in np.unravel_index(outside.argmax(), ids.shape)]
        raise IndexingError(
            f"ids{index or ''} is {ids[tuple(index)]}, and the table's rows are 0 to {n - 1}. "
            "Check that the ids come from this model's tokeniser."
        )


@lru_cache(maxsize=2048)
def describe(ids: View, w: Stored, out: TensorSpec | None) -> tuple[TensorSpec, list[Embedding]]:
    shape = (*ids.shape, w.k)
    y, dtype = spec = out or TensorSpec(View.contiguous(shape), F32)
    if y.shape != shape or dtype not in FLOAT_TYPES:
        raise ArgumentError(f"out must be float32 or float16 {shape}, and it is {dtype} {y.shape}.")
    if 0 in shape:
        return spec, []
    found = pieces(ids.indexed((..., None)), "f32", y, FLOAT_TYPES[dtype], ())
    return spec, [Embedding(piece.m, w, piece.x, piece.y) for piece in found]
