"""ONNX models, run wholly on the device, behind the interface of `onnxruntime`."""

import importlib
import importlib.util
import sys

from anygemm.onnx import options
from anygemm.onnx.binding import IOBinding, OrtValue
from anygemm.onnx.graph import ModelMetadata, NodeArg
from anygemm.onnx.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
    disable_telemetry_events,
    get_available_providers,
    get_device,
    set_default_logger_severity,
)
from anygemm.onnx.session import InferenceSession
from anygemm.runtime.device import Device

__version__ = "1.32.0"  # of ONNX Runtime, whose interface this follows; libraries compare it

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "disable_telemetry_events",
    "get_available_providers",
    "get_device",
    "install",
    "set_default_logger_severity",
]


def install(device: Device | str | None = None, precision: str | None = None) -> None:
    """Serve the libraries that import `onnxruntime` from now on, by default on this device.

    An installed `onnxruntime` keeps its other names, since libraries import its helpers too.
    """
    options.placement(device, precision, None, None)
    options.INSTALLED.update(device=device, precision=precision)
    ours = sys.modules[__name__]
    if importlib.util.find_spec("onnxruntime") is None:
        sys.modules["onnxruntime"] = ours
    theirs = importlib.import_module("onnxruntime")
    for name in set(__all__) - {"install"}:
        setattr(theirs, name, getattr(ours, name))
