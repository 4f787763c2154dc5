"""`anygemm bench`."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Annotated

import typer

from anygemm.bench.dry_run import Setup
from anygemm.bench.suite import Skipped, Timed, default_sizes, time_file, time_random
from anygemm.cli import onnx, options, results, units
from anygemm.cli.bench_model import bench_model
from anygemm.cli.devices import device_record
from anygemm.cli.output import print_json, print_table, print_text
from anygemm.core.errors import Error
from anygemm.gguf_file import open_gguf
from anygemm.llm import hub
from anygemm.runtime import discovery
from anygemm.runtime.device import Device

_HEADERS = ("format", "N", "K", "count", "M", "kernel", "time", "TFLOP/s", "GB/s", "error")


def bench(
    file: Annotated[
        str | None,
        typer.Argument(metavar="FILE", help="Time a GGUF file's matrices, or a whole .onnx model."),
    ] = None,
    format: options.FormatFlag = None,
    m: Annotated[
        str | None, typer.Option("--m", metavar="M,...", help="Rows of x: tokens, as in 1,16,512.")
    ] = None,
    n: Annotated[int | None, options.size_option("--n", "Rows of w.")] = None,
    k: Annotated[int | None, options.size_option("--k", "Columns of both.")] = None,
    device: options.DeviceFlag = None,
    layout: options.LayoutFlag = None,
    kernel: options.KernelFlag = None,
    precision: options.PrecisionFlag = None,
    json: options.JsonFlag = False,
    tests: Annotated[
        str | None,
        typer.Option("--tests", metavar="LIST", help="Time the whole model: all, or pp512,tg128."),
    ] = None,
    profile: Annotated[
        bool, typer.Option("--profile", help="Time the whole model, and each of its ops.")
    ] = False,
    inputs: onnx.InputFlag = None,
    dims: onnx.DimFlag = None,
) -> None:
    """Time x @ w.T, and check the timed output against float64.

    Sizes that are left out suit the device. The exit code is 1 if an error passes the
    precision's bound.
    """
    if onnx.is_model(file, inputs, dims, format, m, n, k, layout, kernel, tests):
        onnx.bench_onnx(file, inputs or [], dims or [], device, precision, profile, json)
        return
    if tests is not None or profile:
        others = format, m, n, k, layout, kernel
        if file is None or any(flag is not None for flag in others):
            raise typer.BadParameter(
                "--tests and --profile take a file, --device, --precision and --json alone."
            )
        bench_model(
            file, "pp512,tg128" if tests is None else tests, device, precision, profile, json
        )
        return
    ms = None if m is None else options.parse_sizes(m, "'--m'")
    if file is not None:
        options.refuse_beside_file(format=format, n=n, k=k)
    setup = Setup(discovery.device(device), layout, kernel, precision)
    sizes = default_sizes(setup.device)
    skipped: list[Skipped] = []
    if file is None:
        weight = format or options.DEFAULT_FORMAT, n or sizes.n, k or sizes.k
        timed = time_random(*weight, ms or sizes.ms, setup, results.progress)
    else:
        with open_gguf(hub.local_path(file)) as model:
            timed, skipped = time_file(model, ms or sizes.ms, setup, results.progress)

    (_print_json if json else _print_tables)(setup.device, timed, skipped)
    if not timed:
        raise Error("Every matrix of the file was skipped, so nothing was timed.")
    results.require_accurate([each.measurement for each in timed])


def _print_json(device: Device, timed: Sequence[Timed], skipped: Sequence[Skipped]) -> None:
    print_json(
        {
            "device": device_record(device),
            "note": results.caveat(device),
            "results": [
                {**asdict(each.case), **results.measurement_record(each.measurement)}
                for each in timed
            ],
            "skipped": [
                {**asdict(each.case), "m": each.m, "reason": each.reason} for each in skipped
            ],
        }
    )


def _print_tables(device: Device, timed: Sequence[Timed], skipped: Sequence[Skipped]) -> None:
    print_text(results.device_title(device), "bold")
    if timed:
        print_text()
        print_table(_HEADERS, map(_timed_row, timed), numeric={*_HEADERS} - {"format", "kernel"})
    if skipped:
        print_text()
        headers = ("skipped", "N", "K", "count", "M", "reason")
        print_table(headers, map(_skipped_row, skipped), numeric=headers[1:-1])
    outcomes: list[Timed | Skipped] = [*timed, *skipped]
    if not all(outcome.case.whole for outcome in outcomes):
        print_text()
        print_text("* The simulator is slow, so it took only the first N rows of this matrix.")
    if timed:
        results.print_caveat(device)


def _weight_cells(outcome: Timed | Skipped) -> list[str]:
    case = outcome.case
    return [case.format, str(case.n) + ("" if case.whole else "*"), str(case.k), str(case.count)]


def _timed_row(timed: Timed) -> list[str]:
    measured = timed.measurement
    return [
        *_weight_cells(timed),
        str(measured.plan.problem.m),
        measured.plan.kernel,
        units.duration(measured.seconds),
        units.figure(measured.tflops),
        units.figure(measured.weight_gb_per_second),
        f"{measured.error:.1e}" + ("" if measured.accurate else "!"),
    ]


def _skipped_row(skipped: Skipped) -> list[str]:
    return [*_weight_cells(skipped), str(skipped.m or "all"), skipped.reason]
