"""`anygemm serve`."""

import signal
import sys
import warnings
from functools import partial
from pathlib import PurePath
from typing import Annotated

import typer

from anygemm.cli.options import DeviceFlag, size_option
from anygemm.cli.output import tell
from anygemm.core.errors import MissingExtraError
from anygemm.llm import Model


def serve(
    file: Annotated[
        str,
        typer.Argument(
            metavar="MODEL",
            help="A GGUF file, or a name on Hugging Face such as hf:owner/repo:Q4_K_M.",
        ),
    ],
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="Any but loopback needs --api-key.")
    ] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(metavar="N", min=0, max=65535, help="0 takes any that is free.")
    ] = 8080,
    parallel: Annotated[int, size_option("--parallel", "Answers that run at once.")] = 8,
    queue: Annotated[
        int, typer.Option(metavar="N", min=0, help="Answers that may wait; more get a 429.")
    ] = 128,
    api_key: Annotated[
        str | None,
        typer.Option(metavar="KEY", envvar="ANYGEMM_API_KEY", help="What clients must send."),
    ] = None,
    no_api_key: Annotated[
        bool, typer.Option("--no-api-key", help="Let anyone who can reach --host use the model.")
    ] = False,
    speculate: Annotated[
        str, typer.Option(metavar="auto|off|DRAFT", help="Draft from n-grams, or a smaller GGUF.")
    ] = "auto",
    context: Annotated[
        int | None, size_option("--context", "The most tokens a request. Default: up to 4096.")
    ] = None,
    kv_cache: Annotated[
        str, typer.Option(metavar="f16|q8_0", help="q8_0 takes about half the memory.")
    ] = "f16",
    precision: Annotated[
        str | None,
        typer.Option(metavar="f32|f16|int8", help="Default: the fastest of the last two."),
    ] = None,
    device: DeviceFlag = None,
) -> None:
    """Serve a language or embedding model over OpenAI's HTTP interface."""
    if api_key is not None and (
        no_api_key or not api_key.isascii() or api_key.split() != [api_key]
    ):
        raise typer.BadParameter(
            "a key is ASCII without spaces, and cannot go with --no-api-key.",
            param_hint="'--api-key'",
        )
    try:
        from anygemm.server.serve import Server
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"Serving needs {error.name}. Run `pip install 'anygemm[server]'`."
        ) from error

    # It applies while the model loads, and again once the server has shut down.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    warnings.filterwarnings("ignore", "An answer was cut short")  # its client is told
    name = PurePath(file).name.removesuffix(".gguf")
    server = Server(
        partial(Model, file, device, context=context, precision=precision, kv_cache=kv_cache),
        name,
        host=host,
        port=port,
        parallel=parallel,
        queue=queue,
        speculate=speculate,
        api_key=api_key,
        is_open=no_api_key,
    )
    tell(f"Serving {name} on {server.service.model.device.name} at {server.url}")
    server.run()
