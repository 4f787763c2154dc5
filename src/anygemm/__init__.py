"""Fast matrix multiplication on any GPU, straight from quantised GGUF weights."""

from anygemm.core.errors import Error
from anygemm.gguf_file import open_gguf
from anygemm.ops.arrays import asarray
from anygemm.ops.linear import explain, linear
from anygemm.ops.weights import weight
from anygemm.runtime.device import Device
from anygemm.runtime.discovery import device, devices
from anygemm.runtime.tensor import Tensor
from anygemm.runtime.weight import Weight

__all__ = [
    "Device",
    "Error",
    "Tensor",
    "Weight",
    "asarray",
    "device",
    "devices",
    "explain",
    "linear",
    "open_gguf",
    "weight",
]
