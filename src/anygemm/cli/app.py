"""The program and its commands."""

from importlib.metadata import version
from typing import Annotated

import typer

from anygemm.cli.bench import bench
from anygemm.cli.demo import demo
from anygemm.cli.devices import devices
from anygemm.cli.explain import explain
from anygemm.cli.inspect import inspect
from anygemm.cli.report import report
from anygemm.cli.run import run
from anygemm.cli.serve import serve
from anygemm.cli.tune import tune

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (demo, devices, inspect, explain, bench, tune, report, run, serve):
    app.command()(command)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"anygemm {version('anygemm')}")
        raise typer.Exit


@app.callback()
def _program(
    _version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    """Fast matrix multiplication on any GPU, straight from quantised GGUF weights."""
