"""NumPy's rules for types, among those that a Tensor holds. A Python number has no say."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from anygemm.core.bfloat16 import bfloat16, is_bfloat16, is_float
from anygemm.core.errors import ArgumentError
from anygemm.core.op import BOOL, F16, F32, I8, I32, U8, DType
from anygemm.core.terms import Call, Term

Typed = DType | type
"""An operand's dtype, or the class of a Python number."""

_HELD = F32, F16, I32, I8, U8, BOOL
_CASTS = {I32: "to_i32", I8: "to_i8", U8: "to_u8", BOOL: "to_bool"}


def held_type(dtype: Any) -> DType:
    """Wider types give way to float32 and int32."""
    if isinstance(dtype, Hashable) and is_bfloat16(dtype):
        return bfloat16()
    try:
        found: DType = np.dtype(dtype).newbyteorder("=")
    except (TypeError, ValueError):
        found = np.dtype(object)
    if is_bfloat16(found):
        return bfloat16()
    if found.kind not in "fiub":
        raise ArgumentError(
            f"A Tensor cannot hold {dtype!r}. Use float32, float16, bfloat16, int32, int8, uint8 "
            "or bool."
        )
    return found if found in _HELD else F32 if found.kind == "f" else I32


def promoted(types: Sequence[Typed], floats: bool = False) -> DType:
    """bfloat16 goes as float16 does, and the two together give float32."""
    halves = [it for it in types if not isinstance(it, type) and it.itemsize == 2]
    plain = [it() if isinstance(it, type) else F16 if is_bfloat16(it) else it for it in types]
    found = held_type(np.result_type(*plain))
    if floats and not is_float(found):
        return F32
    return found if found != F16 else halves[0] if len(set(halves)) == 1 else F32


def cast(term: Term, source: DType, target: DType) -> Term:
    """A kernel holds every float as f32, and rounds as it stores."""
    if is_float(target):
        return term if is_float(source) else Call("to_f32", (term,))
    return term if source == target else Call(_CASTS[target], (term,))
