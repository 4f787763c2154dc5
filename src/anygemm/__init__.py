"""Fast matrix multiplication on any GPU, straight from quantised GGUF weights."""

from anygemm.core.errors import Error
from anygemm.gguf_file import open_gguf
from anygemm.ops.attention import attention
from anygemm.ops.conv import conv2d
from anygemm.ops.creation import concatenate, empty, zeros
from anygemm.ops.elements import exp, gelu, relu, sigmoid, silu, tanh, where
from anygemm.ops.embedding import embedding
from anygemm.ops.explain import explain
from anygemm.ops.linear import linear
from anygemm.ops.matmul import gemm, matmul
from anygemm.ops.quantize import quantize
from anygemm.ops.rows import layer_norm, rms_norm, softmax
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
    "attention",
    "concatenate",
    "conv2d",
    "device",
    "devices",
    "embedding",
    "empty",
    "exp",
    "explain",
    "gelu",
    "gemm",
    "layer_norm",
    "linear",
    "matmul",
    "open_gguf",
    "quantize",
    "relu",
    "rms_norm",
    "sigmoid",
    "silu",
    "softmax",
    "tanh",
    "tune",
    "weight",
    "where",
    "zeros",
]
