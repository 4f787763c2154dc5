"""Making a weight from the bytes a GGUF file would hold."""

import operator
from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from anygemm.core.bfloat16 import bfloat16
from anygemm.core.errors import ArgumentError
from anygemm.formats import find_format
from anygemm.formats.base import Format
from anygemm.layouts import LAYOUTS
from anygemm.ops.arrays import host_array
from anygemm.runtime.device import Device
from anygemm.runtime.weight import Weight, uploaded

_OWN_DTYPES = {"F32": "<f4", "F16": "<f2"}


def weight(
    raw: ArrayLike | bytes | bytearray | memoryview,
    format: str,
    shape: Sequence[int],
    device: Device | str | None = None,
    layout: str | None = None,
) -> Weight:
    """Upload an (n, k) matrix in a GGUF format. It is repacked once and stays quantised.

    `layout` is "rows", "k_major" or "fragment"; by default the tuned one, or the device's best.
    The shape (..., n, k) makes a stack of matrices.
    """
    found = find_format(format)
    *batch, n, k = _checked_shape(shape, found)
    if layout is not None and (not isinstance(layout, str) or layout not in LAYOUTS):
        raise ArgumentError(f"There is no layout {layout!r}. Use {', '.join(LAYOUTS)} or None.")
    return uploaded(_as_rows(raw, found, (*batch, n, k)), found.name, k, device, layout)


def _checked_shape(shape: Sequence[int], format: Format) -> list[int]:
    try:
        sizes = [operator.index(size) for size in shape]
    except TypeError:
        sizes = []
    if len(sizes) < 2 or min(sizes) < 0:
        raise ArgumentError(f"A weight's shape is (n, k), its outputs and inputs, not {shape!r}.")
    if not format.element_bytes and sizes[-1] % format.block:
        raise ArgumentError(
            f"{format.name} rows hold whole blocks of {format.block}, and k is {sizes[-1]}. "
            "Check that the shape is (n, k), not (k, n)."
        )
    return sizes


def _as_rows(raw: Any, format: Format, shape: tuple[int, ...]) -> NDArray[np.uint8]:
    is_bytes = isinstance(raw, bytes)
    array = np.frombuffer(raw, np.uint8) if is_bytes else host_array(raw, "raw", "uint8 bytes")
    own = bfloat16() if format.name == "BF16" else np.dtype(_OWN_DTYPES.get(format.name, "u1"))
    if array.dtype not in (np.uint8, own):
        raise ArgumentError(
            f"A {format.name} weight is made from its bytes as uint8, not from {array.dtype}. "
            "`anygemm.quantize` makes them; arrays of float32, float16 and bfloat16 can also be "
            "given as the formats F32, F16 and BF16."
        )
    wanted = (*shape[:-1], format.row_bytes(shape[-1]))
    if array.nbytes != prod(wanted):
        raise ArgumentError(
            f"A {format.name} weight of shape {shape} takes {prod(wanted):,} bytes, and "
            f"{array.nbytes:,} were given. Check the format and the shape."
        )
    if array.dtype != np.uint8 and array.ndim > 1 and array.shape != shape:
        raise ArgumentError(
            f"The array's shape is {array.shape}, and the weight's {shape}. Transpose the array "
            "if it is (k, n)."
        )
    for other in (shape[::-1], (*shape[:-2], shape[-1], shape[-2])):
        if wanted != array.shape == (*other[:-1], format.row_bytes(other[-1])):
            raise ArgumentError(
                f"raw has shape {array.shape}, which holds the rows of a {format.name} weight of "
                f"shape {other}, not {shape}. Pass {other}: `gguf.GGUFReader` lists axes in "
                f"reverse. If {shape} is right, pass `raw.ravel()`."
            )
    return np.ascontiguousarray(array).ravel().view(np.uint8).reshape(wanted)
