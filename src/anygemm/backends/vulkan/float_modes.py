"""The floating-point modes that a driver lets a module set, and for which widths."""

from anygemm.backends.vulkan import _generated as vk
from anygemm.lang.spirv import FloatControls

Reported = vk.PhysicalDeviceVulkan12Properties

# Widths that a module must give the same mode, whether it uses them or not.
_TIED = {
    vk.SHADER_FLOAT_CONTROLS_INDEPENDENCE_ALL: ((16,), (32,)),
    vk.SHADER_FLOAT_CONTROLS_INDEPENDENCE_32_BIT_ONLY: ((16, 64), (32,)),
    vk.SHADER_FLOAT_CONTROLS_INDEPENDENCE_NONE: ((16, 32, 64),),
}


def controls(reported: Reported) -> FloatControls:
    return FloatControls(
        nearest=_widths(reported, "RoundingModeRTE", reported.roundingModeIndependence),
        non_finite=_widths(
            reported, "SignedZeroInfNanPreserve", vk.SHADER_FLOAT_CONTROLS_INDEPENDENCE_ALL
        ),
        subnormal=_TIED[reported.denormBehaviorIndependence][0],
        ordered_products=True,
    )


def keeps_f16_subnormals(reported: Reported) -> bool:
    """Not where f32 would have to keep its own too, which may slow every product."""
    widths = _TIED[reported.denormBehaviorIndependence][0]
    return 32 not in widths and _offers(reported, "DenormPreserve", widths)


def _widths(reported: Reported, mode: str, independence: int) -> tuple[int, ...]:
    groups = (widths for widths in _TIED[independence] if _offers(reported, mode, widths))
    return tuple(sorted(bits for widths in groups for bits in widths))


def _offers(reported: Reported, mode: str, widths: tuple[int, ...]) -> bool:
    return all(getattr(reported, f"shader{mode}Float{bits}") for bits in widths)
