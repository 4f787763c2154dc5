"""`anygemm tune`."""

import math
from dataclasses import asdict, replace
from typing import Annotated, Any

import typer

from anygemm.bench.dry_run import Setup
from anygemm.bench.suite import default_sizes
from anygemm.cli import onnx, options, results, units
from anygemm.cli.calibrate import print_calibration
from anygemm.cli.devices import device_record
from anygemm.cli.output import print_json, print_table, print_text, tell
from anygemm.cli.results import op_record
from anygemm.core.errors import Error
from anygemm.core.plan import Plan
from anygemm.gguf_file import open_gguf
from anygemm.llm import hub
from anygemm.runtime import discovery
from anygemm.runtime.device import Device
from anygemm.tuner import subjects
from anygemm.tuner.outcome import Tuned, TunedLayout, Tuning, is_product, settings_text
from anygemm.tuner.tuning_run import TuningRun

_SECONDS = 60
_SIZES = ("format", "N", "K", "M")
_HEADERS = ("tried", "default", "tuned", "gain", "kernel", "config")


def _parse_seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = 0.0
    if not 0 < seconds < math.inf:
        raise typer.BadParameter(f"{text!r} is not a positive number.")
    return seconds


def tune(
    file: Annotated[
        str | None, typer.Argument(metavar="FILE", help="Tune this GGUF or .onnx model.")
    ] = None,
    seconds: Annotated[
        float, typer.Option("--seconds", parser=_parse_seconds, metavar="S", help="The budget.")
    ] = _SECONDS,
    format: options.FormatFlag = None,
    m: Annotated[
        str | None, typer.Option("--m", metavar="M,...", help="Rows of x: tokens, as in 1,16,512.")
    ] = None,
    n: Annotated[int | None, options.size_option("--n", "Rows of w.")] = None,
    k: Annotated[int | None, options.size_option("--k", "Columns of both.")] = None,
    device: options.DeviceFlag = None,
    layout: options.LayoutFlag = None,
    precision: options.PrecisionFlag = None,
    refuted: Annotated[
        bool, typer.Option("--refuted", help="Also try settings known to lose on this GPU.")
    ] = False,
    json: options.JsonFlag = False,
    depth: Annotated[
        str | None,
        typer.Option("--depth", metavar="D,...", help="Positions that a model's attention sees."),
    ] = None,
    inputs: onnx.InputFlag = None,
    dims: onnx.DimFlag = None,
    quick: Annotated[
        bool, typer.Option("--quick", help="Calibrate instead: 15 s at most, for every shape.")
    ] = False,
) -> None:
    """Search for faster plans and layouts, check them, and save them for this device.

    Sizes that are left out suit the device. Ctrl-C keeps what was found.
    """
    if quick:
        if any(
            (
                file,
                format,
                m,
                n,
                k,
                layout,
                precision,
                refuted,
                depth,
                inputs,
                dims,
                seconds != _SECONDS,
            )
        ):
            raise typer.BadParameter("it takes only --device and --json.", param_hint="'--quick'")
        print_calibration(discovery.device(device), json)
        return
    ms = None if m is None else options.parse_sizes(m, "'--m'")
    depths = None if depth is None else options.parse_sizes(depth, "'--depth'")
    is_onnx = onnx.is_model(file, inputs, dims, format, m, n, k, layout, depth)
    if file is not None:
        options.refuse_beside_file(format=format, n=n, k=k)
    elif depths:
        raise typer.BadParameter("it is for a model's attention.", param_hint="'--depth'")
    setup = Setup(discovery.device(device), layout, None, precision)
    sizes = default_sizes(setup.device)
    skipped: list[tuple[str, str]] = []
    if file is None:
        weight = format or options.DEFAULT_FORMAT, n or sizes.n, k or sizes.k
        wanted = subjects.of_shape(*weight, ms or sizes.ms, setup)
    elif is_onnx:
        ops = onnx.tunable_ops(file, inputs or [], dims or [], setup.device, precision)
        wanted = subjects.gather((op, False) for op in ops)
    else:
        with open_gguf(hub.local_path(file)) as model:
            wanted, skipped = subjects.of_file(model, ms or sizes.ms, depths, setup)

    tuning_run = TuningRun(setup.device, lambda step: tell(f"tuning: {step}"), refuted)
    tuning = tuning_run.run(wanted, seconds)
    tuning = replace(tuning, skipped=(*skipped, *tuning.skipped))
    (_print_json if json else _print_tables)(setup.device, tuning)
    if tuning.unsaved:
        raise Error(tuning.unsaved)
    if not tuning.products:
        raise Error("Every product was skipped, so nothing was tuned.")


def _by_kind(tuning: Tuning) -> tuple[list[Tuned], list[Tuned]]:
    """Plain products, and the other ops."""
    products = [it for it in tuning.products if is_product(it.plan.problem)]
    return products, [it for it in tuning.products if not is_product(it.plan.problem)]


def _print_json(device: Device, tuning: Tuning) -> None:
    products, others = _by_kind(tuning)
    print_json(
        {
            "device": device_record(device),
            "note": results.caveat(device),
            "results": [_record(it) for it in products],
            "other_ops": [_record(it) for it in others],
            "layouts": [asdict(layout) for layout in tuning.layouts],
            "skipped": [{"product": what, "reason": why} for what, why in tuning.skipped],
            "seconds": tuning.seconds,
            "table": str(tuning.path) if tuning.path else None,
        }
    )


def _record(product: Tuned) -> dict[str, Any]:
    def timed(plan: Plan[Any], seconds: float) -> dict[str, Any]:
        config = dict(plan.config)
        return {"kernel": plan.kernel, "config": config, "splits": plan.splits, "seconds": seconds}

    return {
        **op_record(product.plan),
        **timed(product.plan, product.seconds),
        "default": timed(product.default, product.default_seconds),
        "gain": product.gain,
        "timed": product.timed,
        "rejected": dict(product.rejected),
    }


def _print_tables(device: Device, tuning: Tuning) -> None:
    print_text(results.device_title(device), "bold")
    for first, tuned in zip((_SIZES, ("op",)), _by_kind(tuning), strict=True):
        if tuned:
            print_text()
            print_table((*first, *_HEADERS), map(_row, tuned), numeric=(*first[1:], *_HEADERS[:-2]))
    if tuning.layouts:
        print_text()
        headers = ("format", "N", "K", "layout", "speed over all M")
        print_table(headers, map(_layout_row, tuning.layouts), numeric=("N", "K"))
    if tuning.skipped:
        print_text()
        print_table(("skipped", "reason"), tuning.skipped)
    if tuning.products:
        print_text()
        print_text(tuning.ending)
        results.print_caveat(device)


def _row(product: Tuned) -> list[str]:
    plan, op = product.plan, product.plan.problem
    cells = (op.w.format, op.w.n, op.w.k, op.m) if is_product(op) else (op.summary(),)
    return [
        *map(str, (*cells, product.timed)),
        units.duration(product.default_seconds),
        units.duration(product.seconds),
        f"{product.gain:.2f}",
        plan.kernel,
        "unchanged" if plan is product.default else settings_text(plan),
    ]


def _layout_row(tuned: TunedLayout) -> list[str]:
    speeds = ", ".join(f"{layout} {speed:.2f}" for layout, speed in tuned.speeds.items())
    return [tuned.format, str(tuned.n), str(tuned.k), tuned.layout, speeds]
