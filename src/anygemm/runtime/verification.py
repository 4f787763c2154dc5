"""A shader must be right once on a driver before any of the user's data goes through it."""

from dataclasses import replace
from typing import Any

from anygemm.core.caps import Caps
from anygemm.core.errors import DeviceError, DeviceLostError
from anygemm.core.op import Precision
from anygemm.core.ops.matmul import QuantizedMatmul, Strided
from anygemm.core.plan import Plan, Shader
from anygemm.planner.choose import plan_choice
from anygemm.planner.families import family_of
from anygemm.planner.family import Choice
from anygemm.runtime import self_test
from anygemm.runtime.binder import Binder


def main_shader(plan: Plan[Any]) -> Shader | None:
    """The kernel's own, as against those of the passes around it."""
    return next((it.shader for it in plan.dispatches if it.shader.name == plan.kernel), None)


def is_alone(plan: Plan[Any]) -> bool:
    """Whether its op has no other kernel."""
    return len(family_of(plan.problem).kernels) == 1


def first_use_fault(binder: Binder, plan: Plan[Any]) -> str | None:
    """A false alarm must not cost the last resort, so a plain kernel gets more room.

    A kernel that is alone need only be seen to run, since a formula may be ill-conditioned.
    """
    if is_alone(plan):
        return _fault(binder, plan, None)
    return _fault(binder, plan, "f16") if plan.chosen.is_plain else fault(binder, plan)


def fault(binder: Binder, plan: Plan[Any]) -> str | None:
    """What is wrong with a plan's kernel on a miniature of its op, if anything."""
    return _fault(binder, plan, plan.chosen.precision)


def _twin(plan: Plan[Any], caps: Caps) -> Plan[Any]:
    op, choice = plan.problem, Choice(plan.chosen, plan.splits)
    twin = plan_choice(op.miniature(plan.chosen), caps, choice, "a self-test", {})
    if isinstance(op, QuantizedMatmul) and op.prologue and main_shader(twin) != main_shader(plan):
        # At full size its prologue is a pass of its own, which leaves x as f32.
        bare = op._replace(prologue=None, post_norm=None, x=Strided("f32", 0, op.w.k, 1))
        return _twin(replace(plan, problem=bare), caps)
    return twin


def _fault(binder: Binder, plan: Plan[Any], precision: Precision | None) -> str | None:
    try:
        return self_test.fault(binder, _twin(plan, binder.caps), precision)
    except DeviceLostError:
        raise
    except DeviceError as error:
        return f"the driver refused it ({' '.join(str(error).split()).rstrip('.')[:200]})"
