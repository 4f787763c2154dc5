"""Choosing the kernel for an op of any family."""

from collections.abc import Mapping
from dataclasses import replace
from math import inf
from typing import NamedTuple

from anygemm.core.caps import Caps, Lead
from anygemm.core.errors import KernelError, SizeError
from anygemm.core.op import Op
from anygemm.core.plan import Plan, Planned
from anygemm.kernels.base import Config
from anygemm.planner.devices import register_budget
from anygemm.planner.families import family_of
from anygemm.planner.family import Choice, Schedule
from anygemm.planner.table import Entry, Table


class _Fit(NamedTuple):
    choice: Choice
    schedule: Schedule


def plan(op: Planned, caps: Caps, table: Table | None = None) -> Plan[Planned]:
    """The best plan that fits the device. Pure: equal arguments give an equal plan."""
    family, lead = family_of(op), _lead_for(op, caps)
    if lead:
        caps = replace(caps, traits=replace(caps.traits, registers=lead.registers)).at(lead.lanes)
    uses, asked = family.ranking(op, caps), family.asked(op)
    ranked = sorted(uses, key=lambda name: family.kernels[name].title() in caps.traits.avoided)
    if lead and lead.kernel in uses:
        ranked = [lead.kernel, *(name for name in ranked if name != lead.kernel)]
        uses = {**uses, lead.kernel: "was the fastest in this GPU's calibration"}
    found = {name: _first_fit(name, op, caps) for name in ranked}
    fitting = [name for name in ranked if isinstance(found[name], _Fit)]
    unused = {}
    for title, entry in table.entries_for(op) if table else ():
        if asked not in (None, entry.kernel):
            continue
        tuned = entry_choice(entry, op, caps)
        if isinstance(tuned, str):
            unused[title] = f"its entry cannot run: {tuned}"
            continue
        reason = f"asked for by name; config from {title}" if asked else f"from {title}"
        lost = "another was asked for" if asked else f"the table prefers {entry.kernel}"
        others = _passed_over(entry.kernel, lost, found, uses)
        return plan_choice(op, caps, tuned, reason, unused | others)

    plain = (name for name, kernel in family.kernels.items() if kernel.is_plain)
    name = asked or (fitting[0] if fitting else next(plain))
    fit = found[name]
    if isinstance(fit, SizeError) and not asked:
        raise fit
    if not isinstance(fit, _Fit):
        why = str(fit).removesuffix(".")
        remedy = f" These can: {', '.join(fitting)}." if fitting else ""
        raise KernelError(f"The kernel {name!r} cannot run here: {why}.{remedy}")
    lost = "another was asked for" if asked else f"ranks below {name} at this size"
    reason = "asked for by name" if asked else uses[name]
    return _planned(op, caps, fit, reason, unused | _passed_over(name, lost, found, uses))


def _lead_for(op: Op, caps: Caps) -> Lead | None:
    own = [it for it in caps.traits.leads if it.op == type(op).__name__]
    if not own or not (bucket := family_of(op).bucket(op)):
        return None
    serving = (it for it in own if it.least <= bucket.m <= it.most)
    return next((it for it in serving if it.precision == bucket.precision), None)


def _passed_over(
    name: str, lost: str, found: Mapping[str, object], uses: Mapping[str, str]
) -> dict[str, str]:
    return {
        other: f"{lost}; it {uses[other]}" if isinstance(fit, _Fit) else f"cannot run: {fit}"
        for other, fit in found.items()
        if other != name
    }


def entry_choice(entry: Entry, op: Op, caps: Caps) -> Choice | str:
    """The choice that a table's entry names, or why it cannot run this op."""
    choice = entry.choice(op, caps)
    return choice if isinstance(choice, str) else choice_refusal(choice, op, caps) or choice


def choice_refusal(choice: Choice, op: Op, caps: Caps) -> str | None:
    """Why a choice that no rule made cannot run, if it cannot."""
    try:
        fit = kernel_refusal(choice.kernel.name, op, caps) or _fitted(choice, op, caps)
    except ZeroDivisionError:
        return "a field that must be positive is 0"
    return None if isinstance(fit, _Fit) else str(fit)


def plan_choice(
    op: Planned, caps: Caps, choice: Choice, reason: str, passed_over: Mapping[str, str]
) -> Plan[Planned]:
    """The plan for one given config."""
    fit = _Fit(choice, family_of(op).schedule(op, caps, choice))
    return _planned(op, caps, fit, reason, passed_over)


def _planned(
    op: Planned, caps: Caps, fit: _Fit, reason: str, passed_over: Mapping[str, str]
) -> Plan[Planned]:
    kernel, schedule = fit.choice.kernel, fit.schedule
    return Plan(
        op,
        caps.name,
        kernel.name,
        kernel.describe(),
        schedule.splits,
        reason,
        passed_over,
        tuple(schedule.dispatches()),
        schedule.scratch_bytes,
        kernel,
    )


def kernel_refusal(name: str, op: Op, caps: Caps) -> str | None:
    """Why no config of a kernel can run an op, if none can."""
    family = family_of(op)
    if fault := dict(caps.set_aside).get(family.kernels[name].title()):
        return f"it is set aside, since in its check on this driver {fault}"
    return family.kernel_refusal(name, op, caps)


def _fitted(choice: Choice, op: Op, caps: Caps) -> _Fit | str | SizeError:
    family = family_of(op)
    try:
        why = family.config_refusal(choice.kernel, op, caps.at(choice.kernel.pinned_lanes))
        return why or _Fit(choice, family.schedule(op, caps, choice))
    except SizeError as error:
        return error


def _first_fit(name: str, op: Op, caps: Caps) -> _Fit | str | SizeError:
    """A kernel's first candidate that can run within the device's registers, or why none can.

    A kernel that is plain, or asked for, must run: with too few registers it takes its smallest.
    """
    if refusal := kernel_refusal(name, op, caps):
        return refusal
    family, crowded = family_of(op), []
    fit: _Fit | str | SizeError = "no config suits this device"
    for choice in family.candidates(name, op, caps):
        if isinstance(fit := _fitted(choice, op, caps), _Fit):
            if _has_registers(choice.kernel, caps):
                return fit
            crowded.append(fit)
    if not crowded:
        return fit
    if not family.kernels[name].is_plain and name != family.asked(op):
        return "every config needs more registers than this device has"
    spills = dict(caps.spilled)
    return min(
        crowded, key=lambda it: (spills.get(it.choice.kernel, inf), it.choice.kernel.registers)
    )


def _has_registers(config: Config, caps: Caps) -> bool:
    """Whether it is within the budget, and no larger than any of its kind that spilled."""
    if config.registers > register_budget(caps, config.workgroup_size, config.pinned_lanes):
        return False
    alike = (it for it, _ in caps.spilled if it.name == config.name)
    return not any(config == it or config.registers > it.registers for it in alike)
