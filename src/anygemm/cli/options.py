"""The flags that commands share, so that each has one name, one meaning and one check."""

from collections.abc import Collection
from typing import Annotated, Any, get_args

import typer

from anygemm.core.op import Precision
from anygemm.formats import FORMATS
from anygemm.kernels import STORED_KERNELS
from anygemm.layouts import LAYOUTS

DEFAULT_FORMAT = "Q4_K"
_LARGEST_SIZE = 1 << 24  # sixty times the largest vocabulary; a plan grows with its sizes


def parse_size(text: str, flag: str | None = None) -> int:
    try:
        size = int(text)
    except ValueError:
        size = 0
    if not 1 <= size <= _LARGEST_SIZE:
        raise typer.BadParameter(
            f"{text!r} is not a whole number from 1 to {_LARGEST_SIZE}.", param_hint=flag
        )
    return size


def parse_sizes(text: str, flag: str) -> list[int]:
    """A list such as 1,16,512, less its repeats."""
    return list(dict.fromkeys(parse_size(item, flag) for item in text.split(",")))


def size_option(flag: str, help: str) -> Any:
    return typer.Option(flag, parser=parse_size, metavar=flag[2:].upper(), help=help)


def refuse_beside_file(**flags: object) -> None:
    for name, value in flags.items():
        if value is not None:
            raise typer.BadParameter(
                "the file sets the format and the shape. Leave out one or the other.",
                param_hint=f"'--{name}'",
            )


def _choice(flag: str, names: Collection[str], default: str) -> Any:
    def parse(text: str) -> str:
        if text.lower() not in names:
            raise typer.BadParameter(f"{text!r} is not one of {', '.join(names)}.")
        return text.lower()

    help = f"One of {', '.join(names)}. Default: {default}."
    return typer.Option(flag, parser=parse, metavar="NAME", help=help)


JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else, on stdout.")]
DeviceFlag = Annotated[
    str | None,
    typer.Option("--device", metavar="ID", help="As `anygemm devices` lists. Default: the best."),
]
FormatFlag = Annotated[
    str | None,
    typer.Option(
        "--format", metavar="NAME", help=f"One of {', '.join(FORMATS)}. Default: {DEFAULT_FORMAT}."
    ),
]
LayoutFlag = Annotated[str | None, _choice("--layout", LAYOUTS, "the device's best")]
KernelFlag = Annotated[str | None, _choice("--kernel", STORED_KERNELS, "the planner's choice")]
PrecisionFlag = Annotated[
    str | None, _choice("--precision", get_args(Precision), "f32 for F32 weights, else f16")
]
