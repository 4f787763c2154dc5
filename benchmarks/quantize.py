"""Compare `anygemm.quantize` with llama.cpp's encoder on the real weights of a GGUF file.

python -m benchmarks.quantize FILE.gguf PREFIX/lib

The file should be unquantised. Each matrix is reshaped to rows of 256, so that every format takes
it without padding. PREFIX is as in `llama_cpp.py`, but no GPU is needed. Both encoders get float32
and the same number of threads, and llama.cpp no importance matrix.
"""

import argparse
import ctypes
import time
import tracemalloc
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_char_p, c_int, c_int64, c_void_p
from functools import partial
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

import anygemm as ag
from anygemm.encoders import ENCODERS
from anygemm.encoders.chunks import CHUNK_VALUES, thread_count
from anygemm.formats import FORMATS
from benchmarks.scoreboard import tables

K = 256
Floats, Bytes = NDArray[np.float32], NDArray[np.uint8]


class Ggml:
    """llama.cpp's reference encoders and decoders, which run on the host."""

    def __init__(self, folder: Path) -> None:
        self._library = library = ctypes.CDLL(str(folder.resolve() / "libggml-base.so.0"))
        library.ggml_quantize_chunk.argtypes = c_int, *[c_void_p] * 2, *[c_int64] * 3, c_void_p
        library.ggml_version.restype = c_char_p
        self.version = library.ggml_version().decode()

    def quantize(self, matrix: Floats, format: str) -> Bytes:
        raw = np.empty((len(matrix), FORMATS[format].row_bytes(K)), np.uint8)
        kind, step = gguf.GGMLQuantizationType[format], CHUNK_VALUES // K

        def encode(first: int) -> None:
            rows = min(step, len(matrix) - first)
            self._library.ggml_quantize_chunk(
                kind, matrix.ctypes.data, raw.ctypes.data, first * K, rows, K, None
            )

        with ThreadPoolExecutor(thread_count()) as pool:
            list(pool.map(encode, range(0, len(matrix), step)))
        return raw

    def dequantize(self, raw: Bytes, format: str) -> Floats:
        values = np.full((len(raw), K), np.nan, np.float32)
        decode = getattr(self._library, f"dequantize_row_q{format[1:]}")
        decode.argtypes, decode.restype = (c_void_p, c_void_p, c_int64), None
        decode(raw.ctypes.data, values.ctypes.data, values.size)
        return values


def matrices(path: str) -> Iterator[tuple[str, Floats]]:
    with ag.open_gguf(path) as file:
        for name, tensor in file.tensors.items():
            if len(tensor.shape) > 1 and tensor.format in ("F32", "F16", "BF16"):
                kind = gguf.GGMLQuantizationType[tensor.format]
                values = gguf.dequantize(file.raw(name), kind).ravel()
                if values.size >= K:
                    yield name, values[: values.size // K * K].reshape(-1, K)


def timed(encode: Callable[[Floats, str], Bytes], *arguments) -> tuple[Bytes, float]:
    start = time.perf_counter()
    return encode(*arguments), time.perf_counter() - start


def working_bytes(matrix: Floats, format: str) -> int:
    """The most that `quantize` holds beside its argument and its result. Tracing slows it."""
    tracemalloc.start()
    try:
        raw = ag.quantize(matrix, format, progress=False)
        return tracemalloc.get_traced_memory()[1] - raw.nbytes
    finally:
        tracemalloc.stop()


def compare(ggml: Ggml, path: str, format: str) -> list[str]:
    """One row of the table. In each pair, anygemm comes first."""
    encoders = partial(ag.quantize, progress=False), ggml.quantize
    squares, seconds, count, energy, same = [], np.zeros(2), 0, 0.0, True
    largest = np.empty((0, K), np.float32)
    for name, matrix in matrices(path):
        raws, took = zip(*(timed(encode, matrix, format) for encode in encoders), strict=True)
        decoded = [ggml.dequantize(raw, format) for raw in raws]
        by_gguf = gguf.dequantize(raws[0], gguf.GGMLQuantizationType[format])
        if not np.array_equal(decoded[0], by_gguf):
            raise SystemExit(f"llama.cpp and gguf decode {name} differently in {format}")
        squares.append([np.square(values - matrix).sum(dtype=float) for values in decoded])
        energy += np.square(matrix).sum(dtype=float)
        seconds += took
        count += matrix.size
        same &= np.array_equal(*raws)
        largest = max(largest, matrix, key=len)
    if not count:
        raise SystemExit(f"{path} has no matrix in F32, F16 or BF16")
    ours, theirs = np.sqrt(np.sum(squares, axis=0) / energy)
    worst = max((np.sqrt(mine / other) for mine, other in squares if other), default=np.nan)
    speeds = count / seconds / 1e6
    errors = f"{ours:.5f}", f"{theirs:.5f}", f"{ours / theirs:.3f}", f"{worst:.3f}"
    memory = f"{working_bytes(largest, format) / 2**20:.1f}"
    return [format, *errors, "yes" if same else "no", *(f"{it:.0f}" for it in speeds), memory]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file")
    parser.add_argument("lib", type=Path, help="the folder of llama.cpp's libraries")
    quantised = [name for name in ENCODERS if not FORMATS[name].element_bytes]
    parser.add_argument("--formats", nargs="+", choices=quantised, default=quantised)
    args = parser.parse_args()
    ggml = Ggml(args.lib)
    print(f"ggml {ggml.version}, NumPy {np.__version__}, {thread_count()} threads")
    print("Error is RMS, relative to the weights' RMS. Speed is in million weights a second.")
    print("MiB is anygemm's peak on the largest matrix, beside the matrix and the result.\n")
    heading = [
        "Format",
        "Error",
        "llama.cpp",
        "Ratio",
        "Worst",
        "Same bytes",
        "Speed",
        "llama.cpp",
        "MiB",
    ]
    print(tables.table(heading, (compare(ggml, args.file, it) for it in args.formats)))
    print("\nllama.cpp decoded every value of anygemm's bytes exactly as gguf.dequantize did.")


if __name__ == "__main__":
    main()
