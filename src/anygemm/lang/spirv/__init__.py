"""Programs as SPIR-V 1.5, for Vulkan 1.2."""

from anygemm.lang.spirv.printer import to_spirv

__all__ = ["to_spirv"]
