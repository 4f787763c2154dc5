"""Programs as SPIR-V 1.5, for Vulkan 1.2."""

from anygemm.lang.ir import Program
from anygemm.lang.spirv.addressed import AddressedPrinter
from anygemm.lang.spirv.floats import FloatControls
from anygemm.lang.spirv.printer import Printer, pushed_words

__all__ = ["FloatControls", "pushed_words", "to_spirv"]


def to_spirv(
    program: Program, floats: FloatControls | None = None, addressed: bool = False
) -> bytes:
    """A compute shader whose entry point is `main`.

    The parameters are consecutive u32 push constants. Buffer i is binding i of set 0, unless
    buffers are `addressed`.
    """
    return (AddressedPrinter if addressed else Printer)(program, floats or FloatControls()).print()
