"""`anygemm explain`."""

from dataclasses import replace
from typing import Annotated, Any

import typer

from anygemm.bench.dry_run import Setup, plan_product, plan_tensor
from anygemm.cli import options
from anygemm.cli.devices import device_record
from anygemm.cli.output import plain, print_fields, print_json
from anygemm.core.plan import Plan
from anygemm.gguf_file import open_gguf
from anygemm.runtime import discovery
from anygemm.tuner.outcome import is_product

_N, _K = 4096, 14336


def explain(
    file: Annotated[
        str | None, typer.Argument(metavar="FILE.gguf", help="Take the weight from this model.")
    ] = None,
    tensor: Annotated[
        str | None, typer.Argument(metavar="TENSOR", help="The weight's name in the file.")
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
) -> None:
    """Show the plan for x @ w.T, and why other kernels lost."""
    if file is None:
        setup = Setup(discovery.device(device), layout, kernel, precision)
        plan = plan_product(format or options.DEFAULT_FORMAT, m or 1, n or _N, k or _K, setup)
    else:
        options.refuse_beside_file(format=format, n=n, k=k)
        if tensor is None:
            raise typer.BadParameter(
                "name a tensor after the file. `anygemm inspect` lists them.", param_hint="TENSOR"
            )
        with open_gguf(file) as model:
            info = model.tensors[tensor]
        setup = Setup(discovery.device(device), layout, kernel, precision)
        plan = plan_tensor(info, m or 1, setup)
    if json:
        print_json({"device": device_record(setup.device), "plan": plan_record(plan)})
    else:
        print_fields(plan_fields(plan))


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
