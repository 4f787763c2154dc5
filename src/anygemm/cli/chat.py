"""The terminal's side of `anygemm run`: what is typed or piped in, and answers as they come."""

import io
import re
import select
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress

from anygemm.cli import units
from anygemm.cli.output import print_piece, tell
from anygemm.core.errors import ArgumentError, SizeError
from anygemm.llm.answers import Answer

Message = dict[str, str]

_NEW, _HELP, _EXITS = "/new", "/help", ("/exit", "/bye")
_KEYS = {
    _NEW: "forgets the conversation",
    _HELP: "shows this",
    "Ctrl-C": "stops an answer, or clears a half-typed line",
    "Ctrl-D": "leaves, as /exit does",
    "Up": "brings back an earlier message",
    "A paste": "is one message, however many lines it has",
}
_PASTE_GAP = 0.02  # seconds; nobody types a key so soon after Enter
_BYTE_ORDER_MARK = "\ufeff"  # Windows starts piped text with it


def piped_text() -> str:
    with suppress(OSError):  # nohup leaves a stdin that cannot be read
        return "" if sys.stdin.isatty() else "".join(_piped_lines())
    return ""


def chat(generate: Callable[[list[Message]], Answer], opening: list[Message]) -> None:
    interactive, messages = sys.stdin.isatty(), opening
    for line in _typed_messages() if interactive else _piped_lines():
        if line.strip() == _NEW:
            messages = opening
        elif line.strip():
            asked = [*messages, {"role": "user", "content": line.strip()}]
            answer: list[str] = []
            try:
                show(generate(asked), answer)
            except KeyboardInterrupt:
                if not interactive:
                    raise
            except (ArgumentError, SizeError) as error:
                if not interactive:
                    raise
                tell(f"error: {error} Type {_NEW} to start again.")
            if answer:
                messages = [*asked, {"role": "assistant", "content": "".join(answer)}]


def show(answer: Answer, shown: list[str]) -> None:
    """Prints an answer, and its reasoning on stderr. `shown` outlives an interruption."""
    start = first = time.perf_counter()
    thought = 0  # characters
    try:
        for piece in answer.by_token():
            if answer.usage.completion_tokens == 1 and first == start:
                first = time.perf_counter()
            print_piece(answer.reasoning[thought:], sys.stderr)
            thought = len(answer.reasoning)
            if piece:
                print_piece("\n\n" * bool(thought and not shown), sys.stderr)
                shown.append(piece)
                print_piece(piece)
    finally:
        answer.close()
        print_piece("\n" * bool(thought and not shown), sys.stderr)
        print_piece("\n")
    usage, seconds = answer.usage, time.perf_counter() - first
    summary = f"prompt: {usage.prompt_tokens:,} tokens; answer: {usage.completion_tokens:,}"
    if usage.completion_tokens > 1:
        rate = units.figure((usage.completion_tokens - 1) / seconds)
        summary += f", the first after {units.duration(first - start)}, then {rate} tokens/s"
    tell(summary + "; cut short" * (answer.finish_reason == "length"))


def _piped_lines() -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")  # the tokeniser then names a bad byte
    return (line.removeprefix(_BYTE_ORDER_MARK) for line in sys.stdin)


def _typed_messages() -> Iterator[str]:
    with suppress(ImportError):  # Windows has none, and its console edits lines itself
        import readline

        readline.parse_and_bind("set enable-bracketed-paste on")
    tell(f"Type a message, or {_HELP}. Ctrl-D leaves.")
    lines: list[str] = []
    while True:
        try:
            lines = [input("> ")]
            while not _is_command(lines[0]) and _is_pasting():
                lines.append(input())
        except KeyboardInterrupt:
            print_piece("\n")
        except EOFError:
            yield "\n".join(lines)
            print_piece("\n")
            return
        else:
            text = "\n".join(lines).strip()
            if text in _EXITS:
                return
            if text == _NEW or not _is_command(text):
                yield text
            else:
                for key, effect in _KEYS.items():
                    tell(f"{key:8} {effect}")
        lines = []


def _is_command(text: str) -> bool:
    return bool(re.fullmatch(r"/(\w+|\?)", text.strip()))


def _is_pasting() -> bool:
    """For a terminal or a readline that does not bracket pastes."""
    with suppress(OSError):  # Windows selects only sockets
        return bool(select.select([sys.stdin], [], [], _PASTE_GAP)[0])
    return False
