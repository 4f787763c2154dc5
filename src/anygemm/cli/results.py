"""What the commands say alike of a plan or a measurement."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from anygemm.bench.measure import Measurement
from anygemm.cli.output import plain, print_text, tell
from anygemm.core.errors import Error
from anygemm.core.plan import Plan
from anygemm.measure.timing import is_gpu
from anygemm.runtime.device import Device
from anygemm.tuner.outcome import is_product


def progress(step: str) -> None:
    tell(f"timing {step}")


def measurement_record(measurement: Measurement) -> dict[str, Any]:
    return {
        **op_record(measurement.plan),
        "seconds": measurement.seconds,
        "tflops": measurement.tflops,
        "weight_gb_per_second": measurement.weight_gb_per_second,
        "error": measurement.error,
        "error_bound": measurement.error_bound,
        "accurate": measurement.accurate,
    }


def device_title(device: Device) -> str:
    return f"{device.id}, {device.name}"


def caveat(device: Device) -> str | None:
    if is_gpu(device):
        return None
    return "This device runs on the CPU: its times are no claim about any GPU."


def print_caveat(device: Device) -> None:
    if text := caveat(device):
        print_text()
        print_text(text)


def require_accurate(measurements: Sequence[Measurement]) -> None:
    wrong = [measurement for measurement in measurements if not measurement.accurate]
    if wrong:
        first, others = wrong[0], f", as do {len(wrong) - 1} more" if wrong[1:] else ""
        product = "{format} [{n}, {k}] at M = {m}, on {kernel},".format(**op_record(first.plan))
        raise Error(
            f"{product} has an error of {first.error:.1e} and passes its bound of "
            f"{first.error_bound:.0e}{others}. Unless the weight holds NaN or infinity, this is a "
            "fault in anygemm or the driver: please report it, with `anygemm devices --json`."
        )


def plan_fields(plan: Plan[Any]) -> list[tuple[str, str]]:
    """The lines of `str(plan)`, cut after their labels so that they wrap well."""
    lines = str(replace(plan, device=plain(plan.device))).splitlines()
    return [(label, rest.lstrip()) for label, _, rest in (line.partition(" ") for line in lines)]


def op_record(plan: Plan[Any]) -> dict[str, Any]:
    op = plan.problem
    if not is_product(op):
        return {"op": op.summary(), "kernel": plan.kernel}
    sizes = {"format": op.w.format, "m": op.m, "n": op.w.n, "k": op.w.k}
    return {**sizes, "layout": op.w.layout, "precision": op.precision, "kernel": plan.kernel}


def plan_record(plan: Plan[Any]) -> dict[str, Any]:
    return {
        **op_record(plan),
        "reason": plan.reason,
        "config": dict(plan.config),
        "splits": plan.splits,
        "dispatches": [{"shader": step.shader.name, "grid": step.grid} for step in plan.dispatches],
        "scratch_bytes": plan.scratch_bytes,
        "passed_over": dict(plan.passed_over),
    }
