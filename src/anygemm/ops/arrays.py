"""Bringing host arrays to a device."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from anygemm.core.errors import ArgumentError, Error, warn_caller
from anygemm.core.views import View
from anygemm.runtime import discovery
from anygemm.runtime.device import Device
from anygemm.runtime.engine import Engine
from anygemm.runtime.tensor import Tensor


def asarray(a: ArrayLike | Tensor, device: Device | str | None = None) -> Tensor:
    """Copy an array to a device. A Tensor that is already there is returned as it is.

    f32, f16 and bool keep their type, integers become i32, and wider floats become f32.
    """
    if isinstance(a, Tensor) and (device is None or discovery.device(device) is a.device):
        return a
    array, target = real_array(a, "The array"), discovery.device(device)
    if array.dtype.kind in "iu":
        limits = np.iinfo(np.int32)
        if array.size and not limits.min <= int(array.min()) <= int(array.max()) <= limits.max:
            raise ArgumentError(
                f"Tensors hold integers as int32, and these run from {array.min()} to "
                f"{array.max()}. Convert them to float32 if they are to be multiplied."
            )
        array = array.astype(np.int32, copy=False)
    elif array.dtype.kind != "b":
        array = float_array(array, "The array")
    return upload(array, target, target._engine())


def host_array(a: Any, what: str, holding: str = "numbers") -> NDArray[Any]:
    """Whatever NumPy can read, through the array protocol or DLPack, and in place if it can."""
    if type(a) is np.ndarray:
        return a
    if getattr(a, "requires_grad", False) is True:
        raise ArgumentError(
            f"{what} requires grad, and this function would cut it off from its graph. "
            "Pass its `.detach()`, or use `anygemm.torch.Linear`, which carries gradients."
        )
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
                "become float32, as by `.float()`. The reason given"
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
    if warn:
        _warn_of_narrowing(array.dtype.name)
    return narrowed


@cache
def _warn_of_narrowing(dtype: str) -> None:
    message = f"anygemm computes {dtype} as float32. Pass float32 or float16 to silence this."
    warn_caller(message, UserWarning)


def upload(array: NDArray[Any], device: Device, engine: Engine) -> Tensor:
    memory = engine.upload(np.ascontiguousarray(array).ravel().view(np.uint8))
    return Tensor(device, engine, memory, array.dtype, View.contiguous(array.shape))
