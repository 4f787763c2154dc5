"""Fast matrix multiplication on any GPU, straight from quantised GGUF weights."""

from anygemm.core.errors import Error
from anygemm.gguf_file import open_gguf
from anygemm.ops.conv import conv2d
from anygemm.ops.embedding import embedding
from anygemm.ops.explain import explain
from anygemm.ops.linear import linear
from anygemm.ops.matmul import gemm, matmul
from anygemm.ops.quantize import quantize
from anygemm.ops.tensor import Tensor, asarray
from anygemm.ops.weights import weight
from anygemm.runtime.device import Device
from anygemm.runtime.discovery import device, devices
from anygemm.runtime.weight import Weight
from anygemm.tuner.interface import tune

__all__ = [
    "Device",
    "Error",
    "Tensor",
    "Weight",
    "asarray",
    "conv2d",
    "device",
    "devices",
    "embedding",
    "explain",
    "gemm",
    "linear",
    "matmul",
    "open_gguf",
    "quantize",
    "tune",
    "weight",
]
