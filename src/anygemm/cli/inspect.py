"""`anygemm inspect`."""

from collections.abc import Iterable
from dataclasses import asdict
from math import prod
from typing import Annotated, Any

import typer

from anygemm.cli.options import JsonFlag
from anygemm.cli.output import print_json, print_table, print_text
from anygemm.formats import FORMATS
from anygemm.gguf_file import TensorInfo, open_gguf
from anygemm.llm import hub

_MOST_CHARACTERS, _MOST_ITEMS, _MOST_ITEM_CHARACTERS = 60, 4, 16


def inspect(
    file: Annotated[str, typer.Argument(metavar="FILE.gguf", help="A model, or any shard of one.")],
    json: JsonFlag = False,
) -> None:
    """List a GGUF file's metadata, tensors and formats."""
    if not (header := hub.remote_header(file)):
        with open_gguf(hub.local_path(file)) as model:
            header = hub.Header(model.metadata, model.tensors)
    metadata, tensors = dict(header.metadata), list(header.tensors.values())
    totals = _totals(tensors)
    if json:
        records = [{**asdict(each), "supported": each.format in FORMATS} for each in tensors]
        print_json({"metadata": metadata, "tensors": records, "formats": totals})
        return
    print_table(("key", "value"), ((key, _abridged(value)) for key, value in metadata.items()))
    print_text()
    print_table(
        ("tensor", "format", "shape", "bytes"),
        (
            (each.name, _flagged(each.format), str(list(each.shape)), f"{each.nbytes:,}")
            for each in tensors
        ),
        numeric={"bytes"},
    )
    print_text()
    _print_totals(totals)


def _totals(tensors: Iterable[TensorInfo]) -> list[dict[str, Any]]:
    """By format, the largest first."""
    groups: dict[str, list[TensorInfo]] = {}
    for tensor in tensors:
        groups.setdefault(tensor.format, []).append(tensor)
    totals: list[dict[str, Any]] = [
        {
            "format": format,
            "tensors": len(group),
            "elements": sum(prod(tensor.shape) for tensor in group),
            "nbytes": sum(tensor.nbytes for tensor in group),
            "supported": format in FORMATS,
        }
        for format, group in groups.items()
    ]
    return sorted(totals, key=lambda total: -total["nbytes"])


def _print_totals(totals: list[dict[str, Any]]) -> None:
    keys, headers = ("tensors", "elements", "nbytes"), ("tensors", "elements", "bytes")
    rows = [[_flagged(total["format"]), *(f"{total[key]:,}" for key in keys)] for total in totals]
    rows.append(["total", *(f"{sum(total[key] for total in totals):,}" for key in keys)])
    print_table(("format", *headers), rows, numeric=headers)
    if not all(total["supported"] for total in totals):
        print_text()
        print_text(f"* anygemm cannot multiply by this format. It takes {', '.join(FORMATS)}.")


def _flagged(format: str) -> str:
    return format if format in FORMATS else f"{format} *"


def _abridged(value: Any) -> str:
    if isinstance(value, str) and len(value) > _MOST_CHARACTERS:
        return f"{value[:_MOST_CHARACTERS]}... ({len(value):,} characters)"
    if isinstance(value, list):
        items = ", ".join(map(_item, value[:_MOST_ITEMS]))
        return f"[{items}, ...] ({len(value):,} items)" if value[_MOST_ITEMS:] else f"[{items}]"
    # Most floats were stored as f32, and as Python floats 1e-05 would read 9.999999747378752e-06.
    return f"{value:.7g}" if isinstance(value, float) else str(value)


def _item(value: Any) -> str:
    if isinstance(value, str):
        return repr(value[:_MOST_ITEM_CHARACTERS]) + "..." * (len(value) > _MOST_ITEM_CHARACTERS)
    return "[...]" if isinstance(value, list) else _abridged(value)
