"""Choosing the kernel for a problem."""

from collections.abc import Mapping
from typing import get_args

from anygemm.core.caps import Caps
from anygemm.core.errors import KernelError, SizeError
from anygemm.core.ops.matmul import Dense, Matmul, Precision
from anygemm.core.plan import Plan
from anygemm.formats import FORMATS
from anygemm.kernels import CONVOLUTION_KERNELS, KERNELS
from anygemm.kernels.matmul.base import Config, Kernel, OnMatrixCores
from anygemm.planner.matmul import dense_rules
from anygemm.planner.matmul import quantized_rules as rules
from anygemm.planner.matmul.dense_schedule import DenseSchedule
from anygemm.planner.matmul.quantized_rules import Choice
from anygemm.planner.matmul.quantized_schedule import Schedule
from anygemm.planner.table import Entry, Table

_PRECISIONS = get_args(Precision)  # tightest first


def plan(problem: Matmul, caps: Caps, table: Table | None = None) -> Plan:
    """The best plan that fits the device. Pure: equal arguments give an equal plan."""
    uses = (dense_rules if isinstance(problem.w, Dense) else rules).ranking(problem, caps)
    found = {name: _first_fit(name, problem, caps) for name in uses}
    fitting = [name for name in uses if isinstance(found[name], Choice)]
    unused = {}
    for title, entry in table.entries_for(problem) if table else ():
        if problem.kernel not in (None, entry.kernel):
            continue
        tuned = entry_choice(entry, problem, caps)
        if isinstance(tuned, str):
            unused[title] = f"its entry cannot run: {tuned}"
            continue
        asked = "asked for by name; config " if problem.kernel else ""
        lost = "another was asked for" if problem.kernel else f"the table prefers {entry.kernel}"
        others = _passed_over(entry.kernel, lost, found, uses)
        return plan_choice(problem, caps, tuned, f"{asked}from {title}", unused | others)
    name = problem.kernel or next(iter(fitting), "matvec" if "matvec" in uses else "packed")
    choice = found[name]
    if isinstance(choice, SizeError) and not problem.kernel:
        raise choice
    if not isinstance(choice, Choice):
        why = str(choice).removesuffix(".")
        remedy = f" These can: {', '.join(fitting)}." if fitting else ""
        raise KernelError(f"The kernel {name!r} cannot run here: {why}.{remedy}")
    lost = "another was asked for" if problem.kernel else f"ranks below {name} at M = {problem.m}"
    reason = "asked for by name" if problem.kernel else uses[name]
    return plan_choice(
        problem, caps, choice, reason, unused | _passed_over(name, lost, found, uses)
    )


def _passed_over(
    name: str, lost: str, found: Mapping[str, object], uses: Mapping[str, str]
) -> dict[str, str]:
    return {
        other: f"{lost}; it {uses[other]}" if isinstance(fit, Choice) else f"cannot run: {fit}"
        for other, fit in found.items()
        if other != name
    }


def entry_choice(entry: Entry, problem: Matmul, caps: Caps) -> Choice | str:
    """The choice that a table's entry names, or why it cannot run this problem."""
    choice = entry.choice(isinstance(problem.w, Dense), caps)
    return choice if isinstance(choice, str) else choice_refusal(choice, problem, caps) or choice


def choice_refusal(choice: Choice, problem: Matmul, caps: Caps) -> str | None:
    """Why a choice that no rule made cannot run, if it cannot."""
    kernel = choice.kernel
    try:
        if why := kernel_refusal(kernel.name, problem, caps) or _refusal(kernel, problem, caps):
            return why
        if min(kernel.block_m, kernel.invocations) < 1 or kernel.block_n < rules.LEAST_BLOCK_N:
            return "its block is too small"
        _schedule(problem, caps, choice)
    except ZeroDivisionError:
        return "a field that must be positive is 0"
    except SizeError as error:
        return str(error)
    return None


def plan_choice(
    problem: Matmul, caps: Caps, choice: Choice, reason: str, passed_over: Mapping[str, str]
) -> Plan:
    """The plan for one given config."""
    schedule, kernel = _schedule(problem, caps, choice), choice.kernel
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


def _schedule(problem: Matmul, caps: Caps, choice: Choice) -> Schedule | DenseSchedule:
    return (DenseSchedule if isinstance(problem.w, Dense) else Schedule)(problem, caps, choice)


def _refusal(kernel: Config, problem: Matmul, caps: Caps) -> str | None:
    if isinstance(kernel, Kernel):
        return kernel.refusal_for(FORMATS[problem.w.format], caps)
    return kernel.refusal(caps)


def kernel_refusal(name: str, problem: Matmul, caps: Caps) -> str | None:
    """Why no config of a kernel can run a problem, if none can."""
    dense = isinstance(problem.w, Dense)
    if not problem.w.k and not dense and name != "matvec":
        return "K is 0"
    kernel = (CONVOLUTION_KERNELS if dense else KERNELS)[name]
    if fault := dict(caps.set_aside).get(kernel.title()):
        return f"it is set aside, since in its check on this driver {fault}"
    if issubclass(kernel, OnMatrixCores) and not caps.tiles:
        return "the device has no cooperative matrices, or they are disabled"
    if _PRECISIONS.index(kernel.precision) > _PRECISIONS.index(problem.precision):
        return f"it rounds operands to {kernel.precision}, and the precision is {problem.precision}"
    if (
        dense
        and kernel.precision == "f16"
        and (problem.x.dtype, problem.w.format) != ("f16", "F16")
    ):
        return "it takes only f16 operands"
    return None


def _first_fit(name: str, problem: Matmul, caps: Caps) -> Choice | str | SizeError:
    """A kernel's first candidate that can run, or why its last cannot."""
    if refusal := kernel_refusal(name, problem, caps):
        return refusal
    dense = isinstance(problem.w, Dense)
    why: str | SizeError = "no config suits this device"
    for choice in (dense_rules.CANDIDATES if dense else rules.CANDIDATES)[name](problem, caps):
        if refusal := _refusal(choice.kernel, problem, caps):
            why = refusal
            continue
        try:
            _schedule(problem, caps, choice)
        except SizeError as error:
            why = error
        else:
            return choice
    return why
