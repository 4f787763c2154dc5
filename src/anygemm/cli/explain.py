"""`anygemm explain`."""

from typing import Annotated, Any

import typer

from anygemm.bench.dry_run import Setup, attention_of, plan_product, plan_tensor
from anygemm.bench.statistics import statistics_of
from anygemm.cli import onnx, options
from anygemm.cli.devices import device_record
from anygemm.cli.output import print_fields, print_json, print_table, print_text
from anygemm.cli.results import plan_fields, plan_record
from anygemm.core.plan import Plan
from anygemm.gguf_file import open_gguf
from anygemm.llm import hub
from anygemm.runtime import discovery
from anygemm.runtime.device import Device
from anygemm.runtime.internals import compiling_twin, engine_of

_N, _K, _DEPTH = 4096, 14336, 4096
_ATTENTION = "attention"


def explain(
    file: Annotated[
        str | None, typer.Argument(metavar="FILE", help="A GGUF file, or a whole .onnx model.")
    ] = None,
    tensor: Annotated[
        str | None,
        typer.Argument(metavar="TENSOR", help="A weight's name in the file, or attention."),
    ] = None,
    format: options.FormatFlag = None,
    m: Annotated[int | None, options.size_option("--m", "Rows of x: tokens. Default: 1.")] = None,
    n: Annotated[int | None, options.size_option("--n", f"Rows of w. Default: {_N}.")] = None,
    k: Annotated[int | None, options.size_option("--k", f"Columns of both. Default: {_K}.")] = None,
    device: options.DeviceFlag = None,
    layout: options.LayoutFlag = None,
    kernel: options.KernelFlag = None,
    precision: options.PrecisionFlag = None,
    json: options.JsonFlag = False,
    depth: Annotated[
        int | None, options.size_option("--depth", f"For attention: positions. Default: {_DEPTH}.")
    ] = None,
    inputs: onnx.InputFlag = None,
    dims: onnx.DimFlag = None,
    statistics: Annotated[
        bool, typer.Option("--statistics", help="Add the compiler's figures, and execute nothing.")
    ] = False,
) -> None:
    """Show the plan for x @ w.T or for a model's ops, and why other kernels lost."""
    target = discovery.device(device)
    if statistics:
        target = compiling_twin(target)
    if onnx.is_model(file, inputs, dims, tensor, format, m, n, k, layout, kernel, depth):
        ops = onnx.tunable_ops(file, inputs or [], dims or [], target, precision)
        _print_all(target, [engine_of(target).plan(op) for op in ops], json, statistics)
        return
    if depth is not None and tensor != _ATTENTION:
        raise typer.BadParameter("it is for a model's attention.", param_hint="'--depth'")
    if file is None:
        setup = Setup(target, layout, kernel, precision)
        plan: Plan[Any] = plan_product(
            format or options.DEFAULT_FORMAT, m or 1, n or _N, k or _K, setup
        )
    else:
        options.refuse_beside_file(format=format, n=n, k=k)
        if tensor is None:
            raise typer.BadParameter(
                "name a tensor after the file, or attention. `anygemm inspect` lists the tensors.",
                param_hint="TENSOR",
            )
        with open_gguf(hub.local_path(file)) as model:
            setup = Setup(target, layout, kernel, precision)
            if tensor != _ATTENTION or tensor in model.tensors:
                plan = plan_tensor(model.tensors[tensor], m or 1, setup)
            elif layout or kernel or precision:
                raise typer.BadParameter("attention takes no --layout, --kernel or --precision.")
            else:
                plan = engine_of(setup.device).plan(attention_of(model, m or 1, depth or _DEPTH))
    if not json:
        _print(target, plan, statistics)
        return
    record = _record(target, plan, statistics)
    beside = {"statistics": record.pop("statistics")} if statistics else {}
    print_json({"device": device_record(target), "plan": record, **beside})


def _print_all(device: Device, plans: list[Plan[Any]], json: bool, statistics: bool) -> None:
    if json:
        records = [_record(device, it, statistics) for it in plans]
        print_json({"device": device_record(device), "plans": records})
        return
    for plan in plans:
        _print(device, plan, statistics)
        print_text()


def _record(device: Device, plan: Plan[Any], statistics: bool) -> dict[str, Any]:
    if not statistics:
        return plan_record(plan)
    plan, found = statistics_of(plan.problem, device)
    return {**plan_record(plan), "statistics": [it._asdict() for it in found]}


def _print(device: Device, plan: Plan[Any], statistics: bool) -> None:
    plan, found = statistics_of(plan.problem, device) if statistics else (plan, [])
    print_fields(plan_fields(plan))
    if not found:
        return
    print_text()
    rows = dict.fromkeys(
        (
            it.kernel,
            *("not told" if count is None else f"{count:,}" for count in (it.registers, it.spills)),
            f"{it.compile_seconds:.2f} s",
            ", ".join(f"{name} {value}" for name, value in it.figures.items()),
        )
        for it in found
    )
    headers = ("Shader", "Registers", "Spills", "Compiled in", "The driver's figures")
    print_table(headers, rows, numeric=headers[1:4])
