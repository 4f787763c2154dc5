"""`anygemm demo`."""

from anygemm.bench.dry_run import Setup
from anygemm.bench.suite import default_sizes, time_random
from anygemm.cli import results, units
from anygemm.cli.devices import device_record
from anygemm.cli.options import DeviceFlag, JsonFlag
from anygemm.cli.output import print_fields, print_json
from anygemm.cli.results import plan_fields, plan_record
from anygemm.runtime import discovery


def demo(device: DeviceFlag = None, json: JsonFlag = False) -> None:
    """Multiply by a random Q4_K weight; needs no download."""
    target = discovery.device(device)
    sizes = default_sizes(target)
    (timed,) = time_random(
        "Q4_K", sizes.n, sizes.k, [sizes.demo_m], Setup(target), results.progress
    )
    measured = timed.measurement
    if json:
        print_json(
            {
                "device": device_record(target),
                "note": results.caveat(target),
                "plan": plan_record(measured.plan),
                "result": results.measurement_record(measured),
            }
        )
    else:
        speed = (
            f"{units.duration(measured.seconds)}: {units.figure(measured.tflops)} TFLOP/s, "
            f"{units.figure(measured.weight_gb_per_second)} GB/s of weights"
        )
        error = f"{measured.error:.1e} against float64; the bound is {measured.error_bound:.0e}"
        print_fields(
            [
                ("device", results.device_title(target)),
                *(field for field in plan_fields(measured.plan) if field[0] != "device"),
                ("", ""),
                ("time", speed),
                ("error", error),
            ]
        )
        results.print_caveat(target)
    results.require_accurate([measured])
