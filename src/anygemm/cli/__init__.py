"""The command line: it parses arguments, calls the layers below and prints what they return."""

import io
import sys
import warnings
from collections.abc import Sequence

from anygemm.core.errors import Error

_INTERRUPTED = 130  # as a shell reports SIGINT


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs one command and exits."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # a file's text may not fit the locale
    try:
        _run(arguments)
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)


def _run(arguments: Sequence[str] | None) -> None:
    # Imported here so that Ctrl-C is quiet while typer and rich load, too.
    from anygemm.cli.app import app
    from anygemm.cli.output import tell

    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: tell(f"warning: {message}")
        try:
            app(arguments, prog_name="anygemm")
        except Error as error:
            tell(f"error: {error}")
        except MemoryError:
            tell("error: The host is out of memory. Use smaller sizes.")
    sys.exit(1)
