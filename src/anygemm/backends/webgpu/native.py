"""The C interface of wgpu-native, as the `wgpu` package loads it.

The package's own classes cost several times more for each dispatch, start a polling thread, and
cannot turn a shader's run-time checks off.
"""

import logging
from importlib import import_module
from typing import Any

from anygemm.core.errors import DeviceError

Handle = Any
"""A pointer to an object of wgpu-native."""

_RELEASE = 29  # each changes the C interface, and a wrong call ends the process
_REMEDY = "Install the version that anygemm uses: pip install 'wgpu==0.33.*'."


def _load() -> tuple[Any, Any]:
    try:
        module = import_module("wgpu.backends.wgpu_native")
    except (ImportError, OSError, RuntimeError) as error:
        raise DeviceError(f"The package wgpu did not load: {error}. {_REMEDY}") from error
    if (release := module.lib_version_info[0]) != _RELEASE:
        raise DeviceError(f"wgpu holds wgpu-native {release}, not {_RELEASE}. {_REMEDY}")
    # With no handler at all, Python prints what wgpu says of each driver that it tries.
    logging.getLogger("wgpu").addHandler(logging.NullHandler())
    return module.ffi, module.lib


ffi, lib = _load()


def new(struct: str, **fields: object) -> Any:
    """A pointer to a zeroed `WGPU<struct>`. It does not keep alive what its fields point to."""
    return ffi.new(f"WGPU{struct} *", fields)


def text(view: Any) -> str:
    data: bytes = ffi.string(view.data, view.length) if view.data else b""
    return data.decode(errors="replace")
