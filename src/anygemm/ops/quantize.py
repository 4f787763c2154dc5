"""`quantize`: from a matrix of floats to the bytes a GGUF file would hold."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from anygemm.core.errors import ArgumentError, FormatError
from anygemm.core.progress import Progress
from anygemm.encoders import ENCODERS
from anygemm.encoders.chunks import for_each_chunk
from anygemm.formats import FORMATS
from anygemm.formats.base import Format
from anygemm.ops.arrays import real_array
from anygemm.runtime.tensor import BaseTensor


def quantize(
    matrix: ArrayLike | BaseTensor, format: str, *, progress: bool = True
) -> NDArray[np.uint8]:
    """Encode [..., k] values as [..., row bytes], for `weight` or for a GGUF file.

    It runs on the host. Work that passes two seconds reports on stderr, unless `progress` is off.
    """
    found, array = _encodable(format), real_array(matrix, "The matrix")
    _check_rows(array, found)
    encoder = ENCODERS[found.name]
    raw = np.empty((*array.shape[:-1], found.row_bytes(array.shape[-1])), np.uint8)

    @np.errstate(under="ignore", invalid="ignore")  # tiny values, and signalling NaNs
    def encode(start: int, chunk: NDArray[Any]) -> None:
        values = np.ascontiguousarray(chunk, np.promote_types(chunk.dtype, np.float32)).ravel()
        fits = abs(values) <= encoder.largest
        if not fits.all():
            at = int(fits.argmin())
            raise _refusal(values[at], np.unravel_index(start + at, array.shape), found.name)
        data = encoder.encode(values).ravel()
        raw.reshape(-1)[found.row_bytes(start) : found.row_bytes(start + chunk.size)] = data

    task = f"anygemm: quantising {list(array.shape)} to {found.name}"
    with Progress(task, array.size, progress) as report:
        for_each_chunk(array, encode, report.update)
    return raw


def _encodable(name: Any) -> Format:
    if not isinstance(name, str) or name.upper() not in ENCODERS:
        raise FormatError(
            f"anygemm cannot encode the format {name!r}. It encodes {', '.join(ENCODERS)}; "
            "llama-quantize makes the other formats, and mixtures such as Q4_K_M."
        )
    return FORMATS[name.upper()]


def _check_rows(array: NDArray[Any], format: Format) -> None:
    if not array.ndim:
        raise ArgumentError("The matrix is a single number. Give an array of shape (n, k).")
    if array.dtype == np.uint8:
        raise ArgumentError(
            "The matrix is uint8, like bytes that are already encoded. Give their values, as "
            "`anygemm.weight(raw, format, shape).dequantize()`, or convert it to float32."
        )
    k = array.shape[-1]
    if not _divides(format, k):
        others = ", ".join(name for name in ENCODERS if _divides(FORMATS[name], k))
        raise ArgumentError(
            f"{format.name} rows hold whole blocks of {format.block}, and the matrix has shape "
            f"{array.shape}. Pad its rows, and x, with zeros to "
            f"{format.blocks(k) * format.block}, or use one of {others}."
        )


def _divides(format: Format, k: int) -> bool:
    return bool(format.element_bytes) or k % format.block == 0


def _refusal(value: np.floating[Any], index: tuple[Any, ...], format: str) -> ArgumentError:
    where = f"The matrix holds {value!s} at {[int(i) for i in index]}"
    if not np.isfinite(value):
        return ArgumentError(
            f"{where}, and only finite values can be encoded. Find what produced it, or replace "
            "it with `numpy.nan_to_num(matrix, posinf=0, neginf=0)`."
        )
    holder = format if FORMATS[format].element_bytes else f"{format}, whose scales are f16,"
    wider = ", ".join(name for name, other in ENCODERS.items() if abs(value) <= other.largest)
    return ArgumentError(
        f"{where}, and {holder} takes magnitudes up to {ENCODERS[format].largest:.7g}. "
        f"Scale the matrix down{f', or use one of {wider}' if wider else ''}."
    )
