"""The folder that a report's files go to. It starts empty, so nothing is ever replaced."""

import json
from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path

from anygemm.bench.report.markdown import to_markdown
from anygemm.bench.report.records import Report
from anygemm.bench.report.storage import JSON_NAME, to_document
from anygemm.core.errors import UnwritableFileError, warn_caller
from anygemm.runtime.atomic import write_atomically

DEFAULT_NAME = "anygemm-report"
_MARKDOWN_NAME = "report.md"


class Folder:
    """Claimed before anything is measured, so that a bad path costs no results."""

    def __init__(self, path: Path | None) -> None:
        self.written: list[str] = []
        self._warned = False
        try:
            self.path, self._made = (_numbered(), True) if path is None else (path, _make(path))
            if any(self.path.iterdir()):
                raise FileExistsError
            (self.path / _MARKDOWN_NAME).touch(exist_ok=False)  # of two processes, one gets it
        except (FileExistsError, NotADirectoryError):
            raise UnwritableFileError(
                f"{path} is not a new or empty folder, and a report replaces nothing. "
                "Name another with --out."
            ) from None
        except OSError as error:
            raise UnwritableFileError(
                f"{path or DEFAULT_NAME} cannot be written to: {error.strerror}. "
                "Name another folder with --out."
            ) from None

    def keep(self, report: Report) -> None:
        """Saves an unfinished report. A failure is no reason to stop measuring."""
        try:
            self.write_json(report)
        except UnwritableFileError as error:
            if not self._warned:
                self._warned = True
                warn_caller(str(error), UserWarning)

    def write_json(self, report: Report) -> None:
        self._write(JSON_NAME, (json.dumps(to_document(report), indent=1) + "\n").encode())

    def write_pages(self, reports: Sequence[Report]) -> None:
        """The Markdown, and the plots if matplotlib is there."""
        self._write(_MARKDOWN_NAME, to_markdown(reports).encode())
        try:
            from anygemm.bench.report.plots import draw
        except ImportError as error:
            warn_caller(
                f"No plots were drawn: {error}. Run `pip install 'anygemm[plot]'`, and then "
                "`anygemm report` on the JSON; that measures nothing again.",
                UserWarning,
            )
            return
        for name, png in draw(reports):
            self._write(name, png)

    def abandon(self) -> None:
        """Takes back the claim, when there is nothing to write."""
        with suppress(OSError):
            (self.path / _MARKDOWN_NAME).unlink()
            if self._made:
                self.path.rmdir()

    def _write(self, name: str, data: bytes) -> None:
        try:
            write_atomically(self.path / name, data)
        except OSError as error:
            raise UnwritableFileError(
                f"{self.path / name} cannot be written: {error.strerror}."
            ) from None
        if name not in self.written:
            self.written.append(name)


def _make(path: Path) -> bool:
    """False if something is there already."""
    try:
        path.mkdir(parents=True)
    except FileExistsError:
        return False
    return True


def _numbered() -> Path:
    paths = (Path(DEFAULT_NAME + (f"-{number}" if number > 1 else "")) for number in count(1))
    return next(filter(_make, paths))
