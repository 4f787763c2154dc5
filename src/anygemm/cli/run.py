"""`anygemm run`."""

from functools import partial
from typing import Annotated

import typer

from anygemm.cli import onnx
from anygemm.cli.chat import chat, piped_text, show
from anygemm.cli.options import DeviceFlag, size_option
from anygemm.cli.output import tell
from anygemm.core.errors import ArgumentError
from anygemm.llm import Model
from anygemm.llm.sampling import Sampling


def run(
    file: Annotated[
        str,
        typer.Argument(metavar="MODEL", help="A .onnx or GGUF file, or hf:owner/repo:Q4_K_M."),
    ],
    prompt: Annotated[
        str | None,
        typer.Argument(metavar="PROMPT", help="Piped text joins it. Leave it out to chat."),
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
    think: Annotated[
        bool | None,
        typer.Option("--think/--no-think", help="Reason first, or not. Default: the template's."),
    ] = None,
    device: DeviceFlag = None,
    inputs: onnx.InputFlag = None,
    output: onnx.OutputFlag = None,
    precision: onnx.PrecisionFlag = None,
) -> None:
    """Stream a language model's answer or chat with it, or run an ONNX model on arrays."""
    if onnx.is_onnx(file):
        sampling = Sampling.temperature, Sampling.top_k, Sampling.top_p
        changed = raw or think is not None or (temperature, top_k, top_p) != sampling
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
    if (prompt is not None or raw) and (piped := piped_text()):
        prompt = f"{piped.rstrip()}\n\n{prompt}" if prompt and not raw else piped + (prompt or "")
    if raw and (prompt is None or system is not None or think is not None):
        raise typer.BadParameter(
            "it needs a PROMPT, and takes no --system or --think.", param_hint="'--raw'"
        )
    opening = [] if system is None else [{"role": "system", "content": system}]

    with Model(file, device, context=context, precision=precision) as model:
        tell(f"device: {model.device.name} ({model.device.id}); context: {model.context:,} tokens")
        generate = partial(
            model.generate,
            max_tokens=max_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            seed=seed,
            template_args=None if think is None else {"enable_thinking": think, "thinking": think},
        )
        if prompt is None:
            if model.chat_template is None:
                raise ArgumentError(
                    f"{file} has no chat template, so it cannot chat. Give it a PROMPT to "
                    "continue, or use the instruction-tuned model."
                )
            chat(generate, opening)
        elif raw or (model.chat_template is None and system is None and think is None):
            if not raw:
                tell(f"warning: {file} has no chat template, so the prompt is continued as it is.")
            show(generate(prompt), [])
        else:
            show(generate([*opening, {"role": "user", "content": prompt}]), [])
