"""What a module asks of a driver's floating-point arithmetic."""

from dataclasses import dataclass


@dataclass(frozen=True)
class FloatControls:
    """Kernels count on all of these, and Vulkan promises none unasked. Widths are in bits."""

    nearest: tuple[int, ...] = ()
    """The widths that round to nearest, ties to even. Others may round either way."""
    non_finite: tuple[int, ...] = ()
    """The widths that keep infinity, NaN and zero's sign. Others may be taken to have none."""
    ordered_products: bool = False
    """f32 factors apply in the order written. Regrouped, two scales may overflow together."""
    subnormal: tuple[int, ...] = (16,)
    """The widths that keep subnormals in a program that asks it of f16."""
