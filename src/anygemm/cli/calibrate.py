"""`anygemm tune --quick`."""

from anygemm.cli import results, units
from anygemm.cli.devices import device_record
from anygemm.cli.output import print_json, print_table, print_text
from anygemm.core.errors import Error
from anygemm.measure.calibration import Outcome, calibrate
from anygemm.runtime.device import Device
from anygemm.tuner.outcome import settings_text


def print_calibration(device: Device, json: bool) -> None:
    outcome = calibrate(device)
    (_print_json if json else _print_table)(device, outcome)
    if outcome.unsaved:
        raise Error(outcome.unsaved)


def _print_json(device: Device, outcome: Outcome) -> None:
    timed = [
        {
            **results.op_record(it.plan),
            "config": dict(it.plan.config),
            "seconds": it.seconds,
            "default_seconds": it.default_seconds,
        }
        for it in outcome.results
    ]
    found = outcome.found._asdict() | {"leads": [it._asdict() for it in outcome.found.leads]}
    print_json(
        {
            "device": device_record(device),
            "note": results.caveat(device),
            "results": timed,
            "calibration": found,
            "seconds": outcome.seconds,
            "file": str(outcome.path) if outcome.path else None,
        }
    )


def _print_table(device: Device, outcome: Outcome) -> None:
    rows = (
        (
            it.plan.problem.summary(),
            *map(units.duration, (it.default_seconds, it.seconds)),
            it.plan.kernel,
            settings_text(it.plan),
        )
        for it in outcome.results
    )
    print_text(results.device_title(device), "bold")
    print_text()
    headers = ("op", "default", "calibrated", "kernel", "config")
    print_table(headers, rows, numeric=headers[1:3])
    print_text()
    found, place = outcome.found, f"Saved in {outcome.path}." if outcome.path else "Not saved."
    layout = f"the layout {found.layout}" if found.layout else "their usual layout"
    print_text(f"Weights take {layout}. Models {'use' if found.int8 else 'do not use'} int8.")
    print_text(f"It took {outcome.seconds:.0f} s. {place}")
    results.print_caveat(device)
