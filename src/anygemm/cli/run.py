"""`anygemm run`."""

import io
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Annotated

import typer

from anygemm.cli import onnx
from anygemm.cli.options import DeviceFlag, size_option
from anygemm.cli.output import print_piece, tell
from anygemm.core.errors import ArgumentError, SizeError
from anygemm.llm import Model
from anygemm.llm.sampling import Sampling

Message = dict[str, str]

_NEW = "/new"


def run(
    file: Annotated[
        str,
        typer.Argument(metavar="MODEL", help="A .onnx or GGUF file, or hf:owner/repo/file.gguf."),
    ],
    prompt: Annotated[
        str | None, typer.Argument(metavar="PROMPT", help="Leave it out to chat.")
    ] = None,
    system: Annotated[
        str | None, typer.Option(metavar="TEXT", help="A system message. Default: the template's.")
    ] = None,
    raw: Annotated[
        bool, typer.Option("--raw", help="Continue the prompt as it is, with no chat template.")
    ] = False,
    max_tokens: Annotated[
        int | None, size_option("--max-tokens", "The longest answer. Default: no limit.")
    ] = None,
    temperature: Annotated[
        float, typer.Option(metavar="T", help="0 always takes the likeliest token.")
    ] = Sampling.temperature,
    top_k: Annotated[
        int, typer.Option(metavar="K", min=0, help="Choose among the K likeliest tokens; 0 is all.")
    ] = Sampling.top_k,
    top_p: Annotated[
        float, typer.Option(metavar="P", help="Choose among the likeliest tokens that sum to P.")
    ] = Sampling.top_p,
    seed: Annotated[
        int | None, typer.Option(metavar="N", min=0, help="Makes the answers repeatable.")
    ] = None,
    context: Annotated[
        int | None, size_option("--context", "The most tokens held. Default: up to 4096.")
    ] = None,
    device: DeviceFlag = None,
    inputs: onnx.InputFlag = None,
    output: onnx.OutputFlag = None,
    precision: onnx.PrecisionFlag = None,
) -> None:
    """Stream a language model's answer or chat with it, or run an ONNX model on arrays."""
    if onnx.is_onnx(file):
        sampling = Sampling.temperature, Sampling.top_k, Sampling.top_p
        changed = raw or (temperature, top_k, top_p) != sampling
        if changed or any(it is not None for it in (prompt, system, max_tokens, seed, context)):
            raise typer.BadParameter(
                "an ONNX model takes --input, --output, --precision and --device alone."
            )
        onnx.run_onnx(file, inputs or [], output, device, precision)
        return
    if inputs or output:
        raise typer.BadParameter("--input and --output are for a .onnx file.")
    try:
        Sampling(temperature, top_k, top_p)  # before a download and an upload
    except ArgumentError as error:
        raise typer.BadParameter(str(error)) from None
    if raw and (prompt is None or system is not None):
        raise typer.BadParameter("it needs a PROMPT, and takes no --system.", param_hint="'--raw'")
    opening = [] if system is None else [{"role": "system", "content": system}]

    with Model(file, device, context=context, precision=precision) as model:
        generate = partial(
            model.generate,
            max_tokens=max_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            seed=seed,
        )
        if prompt is None:
            if model.chat_template is None:
                raise ArgumentError(
                    f"{file} has no chat template, so it cannot chat. Give it a PROMPT to "
                    "continue, or use the instruction-tuned model."
                )
            _chat(generate, opening)
        elif raw or (model.chat_template is None and system is None):
            _show(generate(prompt), [])
        else:
            _show(generate([*opening, {"role": "user", "content": prompt}]), [])


def _chat(generate: Callable[[list[Message]], Iterable[str]], opening: list[Message]) -> None:
    interactive = sys.stdin.isatty()
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")  # the tokeniser then names a bad byte
    messages = opening
    for line in _typed_lines() if interactive else sys.stdin:
        line = line.removeprefix("\ufeff").strip()  # Windows starts piped text with that mark
        if line == _NEW:
            messages = opening
        elif line:
            asked = [*messages, {"role": "user", "content": line}]
            answer: list[str] = []
            try:
                _show(generate(asked), answer)
            except KeyboardInterrupt:
                if not interactive:
                    raise
            except (ArgumentError, SizeError) as error:
                if not interactive:
                    raise
                tell(f"error: {error} Type {_NEW} to start again.")
            if answer:
                messages = [*asked, {"role": "assistant", "content": "".join(answer)}]


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):  # Windows has none
        import readline  # noqa: F401  (importing it gives `input` editing and history)
    tell(f"Ctrl-C stops an answer, {_NEW} forgets the conversation, and Ctrl-D leaves.")
    while True:
        try:
            yield input("> ")
        except EOFError:
            print_piece("\n")
            return


def _show(pieces: Iterable[str], shown: list[str]) -> None:
    """Prints an answer as it comes. `shown` keeps what came before an interruption."""
    try:
        for piece in pieces:
            shown.append(piece)
            print_piece(piece)
    finally:
        print_piece("\n")
