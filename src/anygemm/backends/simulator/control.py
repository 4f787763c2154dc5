"""Branches, loops and variables, for invocations that need not agree."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from anygemm.backends.simulator.errors import SimulationError
from anygemm.backends.simulator.workgroups import Function, Mask, Scalars, Workgroups
from anygemm.core.interrupts import safe_point
from anygemm.lang import MatrixType
from anygemm.lang.ir import Op

Registers = list[Any]
Step = Callable[[Registers], None]
"""One operation, with the registers of its arguments and of its result built in."""

GROUPS, MEMORY, DISCARD = range(3)
"""The registers with a fixed use: the `Workgroups`, their `Memory`, and unwanted results."""


def branch(condition: int, body: Sequence[Step]) -> Step:
    def run(registers: Registers) -> None:
        groups: Workgroups = registers[GROUPS]
        outer = groups.mask
        if _enter(groups, registers[condition]):
            for step in body:
                step(registers)
        groups.mask = outer

    return run


def loop(bounds: Sequence[int], counter: int, body: Sequence[Step]) -> Step:
    def run(registers: Registers) -> None:
        groups: Workgroups = registers[GROUPS]
        outer = groups.mask
        count, stop, stride = (registers[bound] for bound in bounds)
        if groups.first_active((stride == 0) & (count < stop), stride) is not None:
            raise SimulationError("a loop with a step of 0 never ends")
        while _enter(groups, count < stop):
            safe_point()
            registers[counter] = count
            for step in body:
                step(registers)
            count = count + stride
        groups.mask = outer

    return run


def _enter(groups: Workgroups, condition: Scalars) -> bool:
    """Deactivate the invocations where `condition` fails; whether any are left."""
    if condition.size == 1:
        return bool(condition.item())
    groups.mask = groups.narrowed(condition)
    return groups.mask is None or bool(groups.mask.any())


@dataclass(slots=True)
class _Variable:
    value: Any
    mask: Mask  # at its declaration; no invocation outside this can ever read it


def lower_variable(op: Op) -> Function:
    """The function of the workgroups and the arguments of `var`, `get` or `set`."""
    if op.name == "var":
        return lambda groups, first: _Variable(first, groups.mask)
    if op.name == "get":
        return lambda _, variable: variable.value
    return _set_matrix if isinstance(op.args[0].type, MatrixType) else _set


def _set(groups: Workgroups, variable: _Variable, new: Any) -> None:
    mask = groups.mask
    if mask is None or mask is variable.mask:
        variable.value = new
    elif isinstance(new, tuple):
        pairs = zip(new, variable.value, strict=True)
        variable.value = tuple(np.where(mask, *pair) for pair in pairs)
    else:
        variable.value = np.where(mask, new, variable.value)


def _set_matrix(groups: Workgroups, variable: _Variable, new: Scalars) -> None:
    mask = groups.active_subgroups("the setting of a matrix")
    if mask is None or groups.mask is variable.mask:
        variable.value = new
    else:
        variable.value = np.where(mask[..., None], new, variable.value)
