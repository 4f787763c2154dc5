"""What `bench` and `demo` both say of a measurement."""

from collections.abc import Sequence
from typing import Any

from anygemm.bench.measure import Measurement
from anygemm.cli.explain import op_record
from anygemm.cli.output import print_text, tell
from anygemm.core.errors import Error
from anygemm.measure.timing import is_gpu
from anygemm.runtime.device import Device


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
