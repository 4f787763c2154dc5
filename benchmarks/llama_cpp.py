"""llama.cpp's Vulkan back end through ctypes: the peer that anygemm is timed against.

The libraries are conda-forge's (`micromamba create -p PREFIX -c conda-forge llama.cpp`), and
`fair_peer` takes PREFIX/lib. On a software driver, set GGML_VK_VISIBLE_DEVICES=0.

A product is set up as llama.cpp sets up a model's: weights and activations already on the device,
and many nodes in one graph, so that the host records commands while the device works.
"""

import ctypes
import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_uint8, c_void_p
from pathlib import Path
from typing import Self

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from numpy.typing import NDArray

import anygemm as ag
from anygemm.runtime.settings import disabled_features

LLAMA = "llama.cpp"
# What takes from llama.cpp each feature that ANYGEMM_DISABLE takes from us.
SWITCHES = {
    "coopmat": ("COOPMAT", "COOPMAT2"),
    "fragments": ("COOPMAT2",),
    "subgroups": ("COOPMAT", "COOPMAT2"),  # it has no switch for the rest
    "f16": ("F16", "COOPMAT", "COOPMAT2"),
    "int8": ("INTEGER_DOT_PRODUCT",),
}
PRECISION_F32 = 10  # GGML_PREC_F32
USAGE_WEIGHTS, USAGE_COMPUTE = 1, 2  # GGML_BACKEND_BUFFER_USAGE_*
ROWS_PER_CHUNK = 64


class _InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


_LogCallback = ctypes.CFUNCTYPE(None, c_int, c_char_p, c_void_p)

# Each function's result, then its arguments.
_SIGNATURES = {
    "ggml_version": (c_char_p,),
    "ggml_commit": (c_char_p,),
    "ggml_log_set": (None, c_void_p, c_void_p),
    "ggml_init": (c_void_p, _InitParams),
    "ggml_free": (None, c_void_p),
    "ggml_tensor_overhead": (c_size_t,),
    "ggml_graph_overhead_custom": (c_size_t, c_size_t, c_bool),
    "ggml_new_graph_custom": (c_void_p, c_void_p, c_size_t, c_bool),
    "ggml_build_forward_expand": (None, c_void_p, c_void_p),
    "ggml_new_tensor_2d": (c_void_p, c_void_p, c_int, c_int64, c_int64),
    "ggml_mul_mat": (c_void_p, c_void_p, c_void_p, c_void_p),
    "ggml_mul_mat_set_prec": (None, c_void_p, c_int),
    "ggml_quantize_requires_imatrix": (c_bool, c_int),
    "ggml_quantize_chunk": (c_size_t, c_int, *[c_void_p] * 2, *[c_int64] * 3, c_void_p),
    "ggml_backend_vk_get_device_count": (c_int,),
    "ggml_backend_vk_get_device_description": (None, c_int, c_char_p, c_size_t),
    "ggml_backend_vk_init": (c_void_p, c_size_t),
    "ggml_backend_free": (None, c_void_p),
    "ggml_backend_supports_op": (c_bool, c_void_p, c_void_p),
    "ggml_backend_alloc_ctx_tensors": (c_void_p, c_void_p, c_void_p),
    "ggml_backend_alloc_buffer": (c_void_p, c_void_p, c_size_t),
    "ggml_backend_buffer_free": (None, c_void_p),
    "ggml_backend_buffer_get_base": (c_void_p, c_void_p),
    "ggml_backend_buffer_set_usage": (None, c_void_p, c_int),
    "ggml_backend_buffer_clear": (None, c_void_p, c_uint8),
    "ggml_backend_tensor_alloc": (c_int, c_void_p, c_void_p, c_void_p),
    "ggml_backend_tensor_set": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    "ggml_backend_tensor_get": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    "ggml_backend_graph_compute": (c_int, c_void_p, c_void_p),
}


def _load(folder: Path) -> ctypes.CDLL:
    ggml = ctypes.CDLL(str(folder / "libggml-vulkan.so.0"))  # brings libggml-base's symbols too
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(ggml, name)
        function.restype, function.argtypes = result, arguments
    return ggml


def _row_bytes(format: str, k: int) -> int:
    block_size, block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType[format]]
    if k % block_size:
        raise ValueError(f"{format} needs K to be a multiple of {block_size}, and K is {k}")
    return k // block_size * block_bytes


class LlamaCpp:
    """The first Vulkan device, as llama.cpp sees it. Open one for each process."""

    def __init__(self, lib_folder: str | os.PathLike[str]) -> None:
        self._ggml = ggml = _load(Path(lib_folder).resolve())
        log: list[bytes] = []
        callback = _LogCallback(lambda _level, text, _user: log.append(text))
        ggml.ggml_log_set(callback, None)
        try:
            device_count = ggml.ggml_backend_vk_get_device_count()  # logs the start-up lines
        finally:
            ggml.ggml_log_set(None, None)  # later warnings belong on stderr
        if device_count == 0:
            raise RuntimeError(
                "llama.cpp found no GPU. For a software driver, set GGML_VK_VISIBLE_DEVICES=0."
            )
        name = ctypes.create_string_buffer(256)
        ggml.ggml_backend_vk_get_device_description(0, name, len(name))
        _, found, rest = b"".join(log).decode().partition("matrix cores: ")
        # On NVIDIA, a build that does not say NV_coopmat2 is much slower, and no fair peer.
        self.matrix_cores = rest.split()[0] if found else "unknown"
        build = f"ggml {ggml.ggml_version().decode()}, commit {ggml.ggml_commit().decode()}"
        self.device_name = name.value.decode()
        self.version = f"{LLAMA} Vulkan ({build}, matrix cores: {self.matrix_cores})"

    def quantize(self, matrix: NDArray[np.floating], format: str) -> NDArray[np.uint8]:
        """The bytes that llama-quantize would write for `matrix`, as [n, row_bytes].

        A format that needs an importance matrix gets an even one.
        """
        type_number = GGMLQuantizationType[format]
        source = np.ascontiguousarray(matrix, np.float32)
        n, k = source.shape
        even = np.ones(k, np.float32)
        needed = self._ggml.ggml_quantize_requires_imatrix(type_number)
        importance = even.ctypes.data if needed else None
        raw = np.empty((n, _row_bytes(format, k)), np.uint8)

        def quantize_rows(first: int) -> None:
            rows = min(ROWS_PER_CHUNK, n - first)
            self._ggml.ggml_quantize_chunk(
                type_number, source.ctypes.data, raw.ctypes.data, first * k, rows, k, importance
            )

        with ThreadPoolExecutor(os.cpu_count()) as pool:  # ctypes releases the GIL
            list(pool.map(quantize_rows, range(0, n, ROWS_PER_CHUNK)))
        return raw

    def product(
        self,
        raw: NDArray[np.uint8],
        format: str,
        shape: tuple[int, int],
        xs: Sequence[NDArray[np.float32]],
        *,
        f32_sums: bool,
        copies: int,
        count: int,
        beside: "Product | None" = None,
    ) -> "Product":
        """A graph of `count` products: node i multiplies xs[i % 2] by weight copy i % copies.

        Copies keep the weight out of the cache, and two activations keep llama.cpp from reusing
        a converted one. `f32_sums` asks for GGML_PREC_F32 in place of llama.cpp's default.
        It shares the copies of a product that it is `beside`, which must then outlive it.
        """
        n, k = shape
        weight = np.ascontiguousarray(raw)
        activations = [np.ascontiguousarray(x, np.float32) for x in xs]
        # ggml answers a mistake by aborting the process, so these are checked here.
        if weight.nbytes != n * _row_bytes(format, k):
            raise ValueError(f"{weight.nbytes} bytes are not a {format} weight of shape {shape}")
        if len(activations) != 2 or any(x.shape != (len(xs[0]), k) for x in activations):
            raise ValueError(f"xs must be two arrays of one shape [m, {k}]")
        if copies < 1 or count < 1:
            raise ValueError("copies and count must be at least 1")
        return Product(
            self._ggml, weight, format, shape, activations, f32_sums, copies, count, beside
        )


def fair_peer(lib_folder: Path, device: ag.Device) -> LlamaCpp:
    """On our device and held to our features, as are the programs that this process starts."""
    for feature in disabled_features():
        os.environ.update({f"GGML_VK_DISABLE_{it}": "1" for it in SWITCHES[feature]})
    peer = LlamaCpp(lib_folder)
    if device.name not in peer.device_name:
        raise SystemExit(
            f"anygemm is on {device.name}, and {LLAMA} on {peer.device_name}. Choose one with "
            "ANYGEMM_DEVICE or GGML_VK_VISIBLE_DEVICES."
        )
    held = "GGML_VK_DISABLE_COOPMAT2" in os.environ
    if "NVIDIA" in device.name and not held and peer.matrix_cores != "NV_coopmat2":
        raise SystemExit(f"{peer.version} is no fair peer. Use a build that says NV_coopmat2.")
    return peer


class Product:
    """A graph on the device, made by `LlamaCpp.product`. Its first run compiles pipelines."""

    def __init__(
        self,
        ggml: ctypes.CDLL,
        raw: NDArray[np.uint8],
        format: str,
        shape: tuple[int, int],
        xs: Sequence[NDArray[np.float32]],
        f32_sums: bool,
        copies: int,
        count: int,
        beside: "Product | None",
    ) -> None:
        self._ggml, self._count, self._output_shape = ggml, count, (len(xs[0]), shape[0])
        self._resources = ExitStack()
        self._closed = False
        try:
            # A back end sizes its submissions by the graph that it ran last, so each graph gets
            # its own; the device and the compiled pipelines are shared.
            self._backend = self._own(ggml.ggml_backend_vk_init(0), ggml.ggml_backend_free)
            self._weights = (
                beside._weights
                if beside
                else self._upload([raw] * copies, format, shape, USAGE_WEIGHTS)
            )
            activations = self._upload(xs, "F32", xs[0].shape, USAGE_COMPUTE)
            self._build_graph(self._weights, activations, f32_sums)
        except BaseException:
            self.close()
            raise

    def _own(self, handle: int | None, free) -> int:
        if not handle:
            raise MemoryError("llama.cpp could not allocate; try fewer copies of the weight")
        self._resources.callback(free, handle)
        return handle

    def _context(self, tensors: int, extra_bytes: int = 0) -> int:
        size = tensors * self._ggml.ggml_tensor_overhead() + extra_bytes
        return self._own(self._ggml.ggml_init(_InitParams(size, None, True)), self._ggml.ggml_free)

    def _upload(
        self, arrays: Sequence[np.ndarray], format: str, shape: tuple[int, ...], usage: int
    ) -> list[int]:
        ggml, context, (rows, k) = self._ggml, self._context(len(arrays)), shape
        tensors = [
            ggml.ggml_new_tensor_2d(context, GGMLQuantizationType[format], k, rows) for _ in arrays
        ]
        buffer = ggml.ggml_backend_alloc_ctx_tensors(context, self._backend)
        ggml.ggml_backend_buffer_set_usage(self._own(buffer, ggml.ggml_backend_buffer_free), usage)
        for tensor, array in zip(tensors, arrays, strict=True):
            ggml.ggml_backend_tensor_set(tensor, array.ctypes.data, 0, array.nbytes)
        return tensors

    def _build_graph(self, weights: list[int], activations: list[int], f32_sums: bool) -> None:
        ggml, (m, n) = self._ggml, self._output_shape
        output = ggml.ggml_backend_alloc_buffer(self._backend, 4 * m * n)
        self._own(output, ggml.ggml_backend_buffer_free)
        ggml.ggml_backend_buffer_set_usage(output, USAGE_COMPUTE)
        ggml.ggml_backend_buffer_clear(output, 0xFF)  # NaN, so that skipped work shows
        address = ggml.ggml_backend_buffer_get_base(output)

        size = self._count + len(weights) + len(activations)
        context = self._context(self._count, ggml.ggml_graph_overhead_custom(size, False))
        self._graph = ggml.ggml_new_graph_custom(context, size, False)
        for i in range(self._count):
            node = ggml.ggml_mul_mat(context, weights[i % len(weights)], activations[i % 2])
            if f32_sums:
                ggml.ggml_mul_mat_set_prec(node, PRECISION_F32)
            # The back end puts a barrier between nodes whose memory overlaps, so with one
            # address for all, each product runs after the last.
            if ggml.ggml_backend_tensor_alloc(output, node, address) != 0:
                raise RuntimeError("llama.cpp could not place the output")
            ggml.ggml_build_forward_expand(self._graph, node)
        if not ggml.ggml_backend_supports_op(self._backend, node):
            raise ValueError("llama.cpp's Vulkan back end cannot run this product on this device")
        self._last_node = node

    def run(self) -> float:
        """Runs the whole graph and waits for it. Returns the seconds for each product."""
        self._require_open()
        start = time.perf_counter()
        status = self._ggml.ggml_backend_graph_compute(self._backend, self._graph)
        seconds = time.perf_counter() - start
        if status != 0:
            raise RuntimeError(f"llama.cpp failed with ggml status {status}")
        return seconds / self._count

    def output(self) -> NDArray[np.float32]:
        """What the last node wrote: xs[(count - 1) % 2] @ weight.T, as [m, n]."""
        self._require_open()
        result = np.empty(self._output_shape, np.float32)
        self._ggml.ggml_backend_tensor_get(self._last_node, result.ctypes.data, 0, result.nbytes)
        return result

    def _require_open(self) -> None:
        if self._closed:
            raise ValueError("this product is closed")

    def close(self) -> None:
        self._closed = True
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
