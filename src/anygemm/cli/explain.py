"""`anygemm explain`."""

from typing import Annotated, Any

import typer

from anygemm.bench.dry_run import Setup, attention_of, plan_product, plan_tensor
from anygemm.cli import onnx, options
from anygemm.cli.devices import device_record
from anygemm.cli.output import print_fields, print_json, print_text
from anygemm.cli.results import plan_fields, plan_record
from anygemm.core.plan import Plan
from anygemm.gguf_file import open_gguf
from anygemm.runtime import discovery
from anygemm.runtime.device import Device
from anygemm.runtime.internals import engine_of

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
) -> None:
    """Show the plan for x @ w.T or for a model's ops, and why other kernels lost."""
    if onnx.is_model(file, inputs, dims, tensor, format, m, n, k, layout, kernel, depth):
        target = discovery.device(device)
        ops = onnx.tunable_ops(file, inputs or [], dims or [], target, precision)
        _print_all(target, [engine_of(target).plan(op) for op in ops], json)
        return
    if depth is not None and tensor != _ATTENTION:
        raise typer.BadParameter("it is for a model's attention.", param_hint="'--depth'")
    if file is None:
        setup = Setup(discovery.device(device), layout, kernel, precision)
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
        with open_gguf(file) as model:
            setup = Setup(discovery.device(device), layout, kernel, precision)
            if tensor != _ATTENTION or tensor in model.tensors:
                plan = plan_tensor(model.tensors[tensor], m or 1, setup)
            elif layout or kernel or precision:
                raise typer.BadParameter("attention takes no --layout, --kernel or --precision.")
            else:
                plan = engine_of(setup.device).plan(attention_of(model, m or 1, depth or _DEPTH))
    if json:
        print_json({"device": device_record(setup.device), "plan": plan_record(plan)})
    else:
        print_fields(plan_fields(plan))


def _print_all(device: Device, plans: list[Plan[Any]], json: bool) -> None:
    if json:
        print_json({"device": device_record(device), "plans": [plan_record(it) for it in plans]})
        return
    for plan in plans:
        print_fields(plan_fields(plan))
        print_text()
