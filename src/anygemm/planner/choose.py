"""Choosing the kernel for a problem."""

from collections.abc import Mapping

from anygemm.core.caps import Caps
from anygemm.core.errors import KernelError, SizeError
from anygemm.core.plan import Plan
from anygemm.core.problem import Problem
from anygemm.kernels import KERNELS
from anygemm.kernels.base import MatrixKernel
from anygemm.planner.rules import CANDIDATES, Choice, ranking
from anygemm.planner.schedule import Schedule


def plan(problem: Problem, caps: Caps) -> Plan:
    """The best plan that fits the device. Pure: equal arguments give an equal plan."""
    uses = ranking(problem, caps)
    found = {name: _first_fit(name, problem, caps) for name in uses}
    name = problem.kernel or next((n for n in uses if isinstance(found[n], Choice)), "matvec")
    choice = found[name]
    if isinstance(choice, SizeError) and not problem.kernel:
        raise choice
    if not isinstance(choice, Choice):
        others = [other for other in uses if isinstance(found[other], Choice)]
        remedy = f" These can: {', '.join(others)}." if others else ""
        raise KernelError(f"The kernel {name!r} cannot run here: {choice}.{remedy}")
    lost = "another was asked for" if problem.kernel else f"ranks below {name} at M = {problem.m}"
    passed_over = {
        other: f"{lost}; it {uses[other]}" if isinstance(fit, Choice) else f"cannot run: {fit}"
        for other, fit in found.items()
        if other != name
    }
    reason = "asked for by name" if problem.kernel else uses[name]
    return plan_choice(problem, caps, choice, reason, passed_over)


def plan_choice(
    problem: Problem, caps: Caps, choice: Choice, reason: str, passed_over: Mapping[str, str]
) -> Plan:
    """The plan for one given config."""
    schedule, kernel = Schedule(problem, caps, choice), choice.kernel
    return Plan(
        problem,
        caps.name,
        kernel.name,
        kernel.describe(),
        schedule.splits,
        reason,
        passed_over,
        tuple(schedule.dispatches()),
        schedule.scratch_bytes,
    )


def _first_fit(name: str, problem: Problem, caps: Caps) -> Choice | str | SizeError:
    """A kernel's first candidate that can run, or why its last cannot."""
    if not problem.w.k and name != "matvec":
        return "K is 0"
    if issubclass(KERNELS[name], MatrixKernel):
        if not caps.tiles:
            return "the device has no cooperative matrices, or they are disabled"
        if problem.precision == "f32":
            return "it rounds operands to f16, and the precision is f32"
    why: str | SizeError = "no config suits this device"
    for choice in CANDIDATES[name](problem, caps):
        if refusal := choice.kernel.refusal(caps):
            why = refusal
            continue
        try:
            Schedule(problem, caps, choice)
        except SizeError as error:
            why = error
        else:
            return choice
    return why
