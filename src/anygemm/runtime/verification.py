"""A fast shader must be right once on a driver before any of the user's data goes through it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from anygemm.core.errors import DeviceError, DeviceLostError, warn_caller
from anygemm.core.plan import Plan, Shader
from anygemm.kernels.matmul.base import Config, Product
from anygemm.planner.choose import plan_choice
from anygemm.planner.matmul.quantized_rules import Choice
from anygemm.planner.miniature import miniature
from anygemm.runtime import verdicts
from anygemm.runtime.self_test import product_fault

if TYPE_CHECKING:
    from anygemm.runtime.engine import Engine


def is_sound(engine: Engine, plan: Plan) -> bool:
    """False if its kernel is set aside, now or earlier. The product must then be planned again."""
    for shader in (dispatch.shader for dispatch in plan.dispatches):
        if isinstance(shader, Product) and not shader.kernel.is_plain:
            break
    else:
        return True
    kernel: Config = shader.kernel

    def fault() -> str | None:
        choice = Choice(kernel, plan.splits)
        small = plan_choice(miniature(plan.problem, kernel), engine.caps, choice, "a trial", {})
        return product_fault(engine, small, kernel.precision)

    return passes(engine, kernel.title(), shader, fault)


def passes(engine: Engine, title: str, shader: Shader, fault: Callable[[], str | None]) -> bool:
    """Try a shader once. If `fault` finds one, every shader of the kernel `title` is set aside."""
    with engine:
        if title in dict(engine.caps.set_aside):
            return False
        if shader in engine.sound or engine.caps.kind == "simulated":  # which has no driver
            return True
        try:
            why = fault()
        except DeviceLostError:
            raise
        except DeviceError as error:
            why = f"the driver refused it ({' '.join(str(error).split()).rstrip('.')[:200]})"
        if why is None:
            engine.sound.add(shader)
            return True
        engine.set_aside(title, why)
        path = verdicts.remember(engine.caps, title, why)
    again = f" To try it again, delete {path}." if path else ""
    warn_caller(
        f"The kernel {title!r} failed its check on {engine.caps.name} and is set aside: {why}. "
        f"A slower one takes its place; a newer driver may mend it.{again}",
        RuntimeWarning,
    )
    return False
