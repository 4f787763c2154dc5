"""What a driver's compiler makes of a plan. Nothing is executed."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from anygemm.core import statistics
from anygemm.core.op import Op
from anygemm.core.plan import Plan
from anygemm.runtime.device import Device
from anygemm.runtime.internals import engine_of


class Statistics(NamedTuple):
    """Of one dispatch. None stands for what the driver does not tell."""

    kernel: str
    spills: int | None
    registers: int | None
    compile_seconds: float
    figures: Mapping[str, int | float]  # all that it tells, by its own names


def statistics_of(op: Op, device: Device) -> tuple[Plan[Any], list[Statistics]]:
    """The plan that would run, once any that spill have given way. It takes a `compiling_twin`."""
    engine, found = engine_of(device), []
    plan = engine.sound_plan(op)
    for dispatch in plan.dispatches:
        built = engine.compile(dispatch.shader).pipeline
        with engine:
            told = engine.backend.statistics(built)
        spills, registers = statistics.spills(told), statistics.registers(told)
        found.append(Statistics(dispatch.shader.name, spills, registers, built.seconds, told))
    return plan, found
