"""Programs as WGSL, for WebGPU."""

from anygemm.lang.wgsl.printer import to_wgsl

__all__ = ["to_wgsl"]
