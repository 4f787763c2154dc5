"""The commands on an ONNX model. They import the extra only when used."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, TypeGuard

import typer

from anygemm.cli import options, results, units
from anygemm.cli.devices import device_record
from anygemm.cli.output import print_fields, print_json, print_table, print_text, tell
from anygemm.core.errors import ArgumentError
from anygemm.core.op import Array, Op
from anygemm.planner.families import family_of
from anygemm.runtime.device import Device

if TYPE_CHECKING:
    from anygemm.onnx import InferenceSession

InputFlag = Annotated[
    list[str] | None,
    typer.Option(
        "--input", metavar="FILE", help="For ONNX: FILE.npz, FILE.npy or NAME=FILE.npy. Repeatable."
    ),
]
OutputFlag = Annotated[
    str | None, typer.Option("--output", metavar="FILE", help="For ONNX: a .npz or .npy to write.")
]
PrecisionFlag = Annotated[
    str | None,
    typer.Option(
        "--precision",
        metavar="NAME",
        help="f32, f16, for ONNX split, for GGUF int8. Default: f32 for ONNX, else the fastest.",
    ),
]
DimFlag = Annotated[
    list[str] | None,
    typer.Option("--dim", metavar="NAME=SIZE", help="For ONNX: a size that varies. Repeatable."),
]


def is_onnx(file: str) -> bool:
    return file.lower().endswith(".onnx")


def run_onnx(
    file: str, inputs: Sequence[str], output: str | None, device: str | None, precision: str | None
) -> None:
    from anygemm.onnx import InferenceSession, files

    with InferenceSession(file, device, precision) as session:
        names = [it.name for it in session.get_outputs()]
        if output is not None:
            files.check_destination(output, names)
        if not inputs and session.get_inputs():
            wanted = "; ".join(f"{it.name}, {it.dtype} {it.shape}" for it in session.get_inputs())
            raise typer.BadParameter(f"the model needs {wanted}.", param_hint="'--input'")
        feeds = files.read_feeds(inputs, [it.name for it in session.get_inputs()])
        arrays = dict(zip(names, session.run(None, feeds), strict=True))
    if output is not None:
        files.write_results(output, arrays)
    rows = ([name, str(array.dtype), str(list(array.shape))] for name, array in arrays.items())
    print_table(("output", "type", "shape"), rows)
    if output is None:
        tell("Nothing was saved. Add --output FILE.npz to keep these.")


def tunable_ops(
    file: str, inputs: Sequence[str], dims: Sequence[str], device: Device, precision: str | None
) -> list[Op]:
    """The model's distinct ops that have a choice of kernel, in the order in which they run."""
    from anygemm.onnx.session import InferenceSession, stages_of

    sizes = _parse_dims(dims)
    with InferenceSession(file, device, precision) as session:
        stages = stages_of(session, _feeds(session, inputs, sizes))
        ops = [op for stage in stages for op in stage.executable.ops]
    if found := [op for op in dict.fromkeys(ops) if op.work and family_of(op).bucket(op)]:
        return found
    raise ArgumentError("The model has no product or convolution, so there is nothing to choose.")


def is_model(file: str | None, inputs: object, dims: object, *others: object) -> TypeGuard[str]:
    """Whether the file is an ONNX model, for which none of the `others` may be given."""
    if file is None or not is_onnx(file):
        if inputs or dims:
            raise typer.BadParameter("--input and --dim are for a .onnx file.")
        return False
    if any(flag is not None for flag in others):
        raise typer.BadParameter(
            "an ONNX model takes no flag that sets a size, a layout, a kernel or a test. "
            "--input and --dim size it."
        )
    return True


def _parse_dims(dims: Sequence[str]) -> dict[str, int]:
    pairs = (dim.rpartition("=") for dim in dims)
    return {name: options.parse_size(size, "'--dim'") for name, _, size in pairs}


def _feeds(
    session: "InferenceSession", inputs: Sequence[str], sizes: dict[str, int]
) -> dict[str, Array]:
    from anygemm.bench.graph import made_up_feeds
    from anygemm.onnx import files

    given = files.read_feeds(inputs, [it.name for it in session.get_inputs()])
    return made_up_feeds(session.get_inputs(), given, sizes)


def bench_onnx(
    file: str,
    inputs: Sequence[str],
    dims: Sequence[str],
    device: str | None,
    precision: str | None,
    profile: bool,
    json: bool,
) -> None:
    from anygemm.bench.graph import time_graph
    from anygemm.onnx import InferenceSession

    sizes = _parse_dims(dims)
    with InferenceSession(file, device, precision) as session:
        feeds = _feeds(session, inputs, sizes)
        timed = time_graph(session, feeds, profile)
    if json:
        print_json(
            {
                "device": device_record(session.device),
                "note": results.caveat(session.device),
                "inputs": {name: array.shape for name, array in feeds.items()},
                **timed._asdict(),
                "profile": [step._asdict() for step in timed.profile],
            }
        )
        return
    print_text(results.device_title(session.device), "bold")
    print_fields(
        [
            ("inputs", ", ".join(f"{name} {list(array.shape)}" for name, array in feeds.items())),
            ("host to host", units.duration(timed.host_to_host_seconds)),
            ("on the device", units.duration(timed.device_seconds)),
            ("dispatches", str(timed.dispatches)),
            ("activations", f"{timed.activation_bytes:,} bytes"),
        ]
    )
    if profile:
        total = sum(step.seconds for step in timed.profile) or 1.0
        numeric = ("time", "share", "dispatches")
        rows = (
            [
                units.duration(step.seconds),
                f"{step.seconds / total:.1%}",
                str(step.dispatches),
                step.kind,
                str(list(step.shape)),
                " + ".join(step.nodes),
            ]
            for step in sorted(timed.profile, key=lambda step: -step.seconds)
        )
        print_text()
        print_table((*numeric, "kind", "shape", "nodes"), rows, numeric=numeric)
    results.print_caveat(session.device)
