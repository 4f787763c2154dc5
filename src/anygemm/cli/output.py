"""Every way to the terminal. Files and drivers supply text, so all text is made plain here."""

import json
import os
import re
import sys
from collections.abc import Collection, Iterable, Sequence
from typing import Any, TextIO

from rich.console import Console
from rich.table import Table
from rich.text import Text

from anygemm.core.text import finite
from anygemm.core.text import plain as plain

_UNWRAPPED = 1 << 16  # columns
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but tab and line feed


def tell(message: str) -> None:
    """One line on stderr."""
    print(plain(message), file=sys.stderr, flush=True)


def print_json(document: Any) -> None:
    # Flushed now, since a closed pipe is only quiet while the command is still running.
    print(json.dumps(finite(document), indent=2, allow_nan=False), flush=True)


def print_text(text: str = "", style: str = "") -> None:
    _print(Text(plain(text), style))


def print_piece(text: str, file: TextIO | None = None) -> None:
    """Part of a model's answer. Prose needs its line breaks, joiners and direction marks."""
    print(_CONTROLS.sub(lambda control: plain(control[0]), text), end="", file=file, flush=True)


def print_fields(fields: Iterable[Sequence[str]]) -> None:
    """Labels and their values, which wrap beside them."""
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", overflow="fold")
    table.add_column(overflow="fold")
    _print(_filled(table, fields))


def print_table(
    headers: Sequence[str], rows: Iterable[Sequence[str]], numeric: Collection[str] = ()
) -> None:
    table = Table(box=None, pad_edge=False)
    for header in headers:
        title = Text(plain(header))
        table.add_column(title, justify="right" if header in numeric else "left", overflow="fold")
    _print(_filled(table, rows))


def _filled(table: Table, rows: Iterable[Sequence[str]]) -> Table:
    for row in rows:
        table.add_row(*(Text(plain(cell)) for cell in row))  # a `Text` is not read as markup
    return table


def _print(content: Text | Table) -> None:
    # In a pipe a row stays on one line, for grep.
    wraps = sys.stdout.isatty() or "COLUMNS" in os.environ
    console = Console(width=None if wraps else _UNWRAPPED, highlight=False)
    with console.capture() as captured:
        console.print(content)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()), flush=True)
