"""Reading whatever a caller passes as a NumPy array."""

import sys
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anygemm.core.bfloat16 import bfloat16, is_bfloat16
from anygemm.core.errors import ArgumentError, Error, warn_caller


def host_array(a: Any, what: str, holding: str = "numbers") -> NDArray[Any]:
    """Whatever NumPy can read, through the array protocol or DLPack, and in place if it can."""
    if type(a) is np.ndarray:
        return a
    if getattr(a, "requires_grad", False) is True:
        raise ArgumentError(
            f"{what} requires grad, and this function would cut it off from its graph. "
            "Pass its `.detach()`, or use `anygemm.torch.Linear`, which carries gradients."
        )
    if hasattr(a, "is_cpu") and is_bfloat16(a.dtype) and a.is_cpu and not a.is_sparse:
        bits = a.resolve_neg().view(sys.modules["torch"].int16)  # PyTorch gives NumPy no bfloat16
        return host_array(bits, what).view(bfloat16())
    # The array protocol comes first: PyTorch's DLPack export drops a pending negation.
    only_dlpack = hasattr(a, "__dlpack__") and not hasattr(a, "__array__")
    try:
        return np.from_dlpack(a) if only_dlpack else np.asarray(a)
    except Error:
        raise
    except (TypeError, ValueError, RuntimeError, BufferError) as error:
        problem = f"{what} is not an array of {holding}"
        if hasattr(a, "__dlpack__"):
            problem += (
                " that NumPy can read. It must be dense and on the CPU, and bfloat16 must first "
                "become float32, as by `.float()`, unless it is PyTorch's. The reason given"
            )
        raise ArgumentError(f"{problem}: {error}") from error


def real_array(a: Any, what: str) -> NDArray[Any]:
    array = host_array(a, what)
    if not np.can_cast(array.dtype, np.float32, "same_kind"):
        kind = type(a).__name__ if array.dtype == object else array.dtype
        raise ArgumentError(f"{what} must hold real numbers, not {kind}. Pass float32 or float16.")
    return array


def float_array(a: Any, what: str, warn: bool = True) -> NDArray[Any]:
    """`a` as f32 or f16 in this machine's byte order; other real types become f32."""
    array = real_array(a, what)
    if array.dtype.type in (np.float32, np.float16):
        return array.astype(array.dtype.type, copy=False)
    try:
        with np.errstate(over="raise", under="ignore"):
            narrowed = array.astype(np.float32)
    except FloatingPointError:
        raise ArgumentError(
            f"{what} holds values beyond float32, in which anygemm computes. Scale them down."
        ) from None
    if warn and not is_bfloat16(array.dtype):
        _warn_of_narrowing(array.dtype.name)
    return narrowed


def held_array(a: Any, what: str) -> NDArray[Any]:
    """In a type of Tensors: integers become i32, and floats wider than f32 become that."""
    array = real_array(a, what)
    if array.dtype.kind in "iu":
        limits = np.iinfo(np.int32)
        if array.size and not limits.min <= int(array.min()) <= int(array.max()) <= limits.max:
            raise ArgumentError(
                f"Tensors hold integers as int32, and these run from {array.min()} to "
                f"{array.max()}. Convert them to float32 if they are to be multiplied."
            )
        return array.astype(np.int32, copy=False)
    return (
        array if array.dtype.kind == "b" or is_bfloat16(array.dtype) else float_array(array, what)
    )


@cache
def _warn_of_narrowing(dtype: str) -> None:
    message = f"anygemm computes {dtype} as float32. Pass float32 or float16 to silence this."
    warn_caller(message, UserWarning)
