"""A fast shader must be right once on a driver before any of the user's data goes through it."""

from typing import Any

from anygemm.core.errors import DeviceError, DeviceLostError
from anygemm.core.plan import Plan
from anygemm.planner.choose import plan_choice
from anygemm.planner.family import Choice
from anygemm.runtime import self_test
from anygemm.runtime.binder import Binder


def fault(binder: Binder, plan: Plan[Any]) -> str | None:
    """What is wrong with a plan's kernel on a miniature of its op, if anything."""
    kernel = plan.chosen
    choice, small = Choice(kernel, plan.splits), plan.problem.miniature(kernel)
    try:
        twin = plan_choice(small, binder.caps, choice, "a self-test", {})
        return self_test.fault(binder, twin, kernel.precision)
    except DeviceLostError:
        raise
    except DeviceError as error:
        return f"the driver refused it ({' '.join(str(error).split()).rstrip('.')[:200]})"
