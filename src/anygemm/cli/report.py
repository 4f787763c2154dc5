"""`anygemm report`."""

import re
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import typer

from anygemm.bench.dry_run import Setup
from anygemm.bench.report import pages, storage, survey
from anygemm.bench.report.folder import DEFAULT_NAME, Folder
from anygemm.bench.report.records import Report
from anygemm.bench.report.sources import file_sources, is_model, random_sources
from anygemm.bench.suite import default_sizes
from anygemm.cli import options
from anygemm.cli.output import print_json, print_table, print_text, tell
from anygemm.core.errors import Error
from anygemm.formats import FORMATS
from anygemm.gguf_file import open_gguf
from anygemm.layouts import LAYOUTS
from anygemm.llm import hub
from anygemm.runtime import discovery


def _list_option(flag: str, item: str, help: str) -> Any:
    return typer.Option(flag, metavar=f"{item},...", help=help)


def report(
    files: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[FILE.gguf | REPORT.json...]",
            help="A model whose matrices to time, or saved reports to show side by side.",
        ),
    ] = None,
    format: Annotated[
        str | None,
        _list_option("--format", "NAME", f"Or all. Default: {','.join(survey.DEFAULT_FORMATS)}."),
    ] = None,
    shape: Annotated[
        str | None, _list_option("--shape", "NxK", "Shapes of w, as in 4096x14336,14336x4096.")
    ] = None,
    m: Annotated[str | None, _list_option("--m", "M", "Rows of x: tokens, as in 1,16,512.")] = None,
    layout: Annotated[
        str | None, _list_option("--layout", "NAME", f"Default: {','.join(LAYOUTS)}.")
    ] = None,
    device: options.DeviceFlag = None,
    kernel: options.KernelFlag = None,
    precision: options.PrecisionFlag = None,
    out: Annotated[
        str | None,
        typer.Option(
            "--out", metavar="FOLDER", help=f"New or empty. Default: {DEFAULT_NAME}, numbered."
        ),
    ] = None,
    json: options.JsonFlag = False,
) -> None:
    """Time every layout, format and M against the device's ceilings, or compare saved reports.

    It writes JSON, Markdown and plots, and keeps what it has measured after Ctrl-C. Sizes that
    are left out suit the device. The exit code is 1 if an error passes the precision's bound.
    """
    paths, target = (
        [Path(hub.local_path(it)) for it in files or ()],
        None if out is None else Path(out),
    )
    if paths and not any(map(is_model, paths)):
        flags = {"format": format, "shape": shape, "m": m, "layout": layout, "device": device}
        _refuse_beside_reports(**flags, kernel=kernel, precision=precision)
        reports = [storage.load(path) for path in paths]
        _publish(reports, Folder(target), json, measured=False)
        return
    if paths[1:]:
        raise typer.BadParameter("give one GGUF file, or only reports.", param_hint="FILE.gguf")
    if paths:
        options.refuse_beside_file(format=format, shape=shape)
    ms = None if m is None else options.parse_sizes(m, "'--m'")
    shapes, layouts = _parse_shapes(shape), _parse_layouts(layout)
    with ExitStack() as stack:
        model = stack.enter_context(open_gguf(paths[0])) if paths else None
        setup = Setup(discovery.device(device), None, kernel, precision)
        sizes = default_sizes(setup.device)
        if model:
            sources = file_sources(model, setup.device)
        else:
            sources = random_sources(_parse_formats(format), shapes or [(sizes.n, sizes.k)])
        tokens = ms or survey.default_ms(setup.device, of_a_file=bool(paths))
        name = paths[0].name if paths else None
        _measure(survey.Survey(sources, tokens, layouts, setup, name), Folder(target), json)


def _measure(work: survey.Survey, folder: Folder, json: bool) -> None:
    try:
        work.run(tell, folder.keep)
    finally:  # after Ctrl-C or a lost device too
        if work.report.ceilings:
            _publish([work.report], folder, json, measured=True)
        else:
            folder.abandon()
    cells = work.report.cells
    if not cells:
        raise Error("Every cell was skipped, so no product was timed.")
    if wrong := sum(not cell.accurate for cell in cells):
        raise Error(
            f"{wrong} of {len(cells)} results pass their bound of error. Unless the weight holds "
            "NaN or infinity, this is a fault in anygemm or the driver: please report it, with "
            f"{folder.path / storage.JSON_NAME}."
        )


def _publish(reports: Sequence[Report], folder: Folder, json: bool, measured: bool) -> None:
    try:
        if measured:
            folder.write_json(reports[0])
        folder.write_pages(reports)
    finally:  # a full disk must not cost the results, nor a closed pipe the files
        if folder.written:
            tell(f"wrote {', '.join(folder.written)} in {folder.path}")
        if json:
            documents = [storage.to_document(each) for each in reports]
            print_json({"reports": documents} if reports[1:] else documents[0])
        else:
            _print_page(reports)


def _print_page(reports: Sequence[Report]) -> None:
    for index, block in enumerate(pages.page(reports)):
        if index:
            print_text()
        if isinstance(block, pages.Table):
            print_table(block.headers, block.rows, block.numeric)
        else:
            print_text(block.text, "bold" if block.heading or block.warning else "")


def _refuse_beside_reports(**flags: object) -> None:
    for name, value in flags.items():
        if value is not None:
            raise typer.BadParameter(
                "saved reports are shown as they are. Leave out the flag or the files.",
                param_hint=f"'--{name}'",
            )


def _parse_formats(text: str | None) -> Sequence[str]:
    if text is None:
        return survey.DEFAULT_FORMATS
    return list(FORMATS) if text.lower() == "all" else [name.strip() for name in text.split(",")]


def _parse_shapes(text: str | None) -> list[tuple[int, int]]:
    shapes = []
    for item in () if text is None else text.split(","):
        sizes = re.split("[xX×]", item)
        if len(sizes) != 2:
            raise typer.BadParameter(
                f"{item!r} is not NxK, as in 4096x14336.", param_hint="'--shape'"
            )
        n, k = (options.parse_size(size, "'--shape'") for size in sizes)
        shapes.append((n, k))
    return shapes


def _parse_layouts(text: str | None) -> list[str]:
    names = list(LAYOUTS) if text is None else [name.strip().lower() for name in text.split(",")]
    for name in names:
        if name not in LAYOUTS:
            raise typer.BadParameter(
                f"{name!r} is not one of {', '.join(LAYOUTS)}.", param_hint="'--layout'"
            )
    return pages.distinct(names)
