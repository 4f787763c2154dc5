"""The command line: it parses arguments, calls the layers below and prints what they return."""

import io
import os
import sys
import warnings
from collections.abc import Sequence

from anygemm.core.errors import Error

_INTERRUPTED = 130  # as a shell reports SIGINT


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs one command and exits."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:  # the shell closed it
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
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
        except OSError as error:  # a file's own faults are an `Error` by now
            tell(f"error: {error}. Check the disk, and where the shell sends input and output.")
            sys.stdout = None  # else what it still holds fails again at exit
    sys.exit(1)
