"""Takes reasoning and tool calls out of an answer's text, as it comes."""

import re
import secrets
from collections.abc import Callable, Generator, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

from anygemm.llm.text.syntax import HARMONY, CallSyntax, Schemas

T = TypeVar("T")
Reading = Generator[None, None, T]  # it yields when it needs more text
Place = Literal["start", "reasoning", "content"]


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: dict[str, Any]


class Parser:
    """With no arguments, all is content. A call that does not parse is content too."""

    def __init__(
        self,
        syntax: CallSyntax | None = None,
        schemas: Schemas | None = None,
        thinking: tuple[str, str] | None = None,
        place: Place = "content",
    ) -> None:
        self.reasoning, self.tool_calls = "", list[ToolCall]()
        self._syntax, self._schemas, self._thinking = syntax, schemas or {}, thinking
        self._unread, self._content, self._is_over = "", "", False
        self._reading = self._channels(place) if syntax is HARMONY else self._answer(place)
        own = (syntax.opening, syntax.closing, *syntax.markers) if syntax else ()
        self._markers = [*own, *(thinking or ())]

    def needs(self, token: str) -> bool:
        """Whether to be fed the name of this control token."""
        return any(it.startswith(token) for it in self._markers)

    def feed(self, text: str, is_last: bool) -> str:
        """The content that is now certain."""
        self._unread, self._is_over = self._unread + text, is_last
        next(self._reading, None)
        content, self._content = self._content, ""
        return content

    def _answer(self, place: Place) -> Reading[None]:
        if self._thinking and place != "content":
            opening, closing = self._thinking
            if place == "reasoning" or (yield from self._starts_with(opening)):
                yield from self._skip_space()
                self._unread = self._unread.removeprefix(opening)
                yield from self._skip_space()
                yield from self._until(closing, self._think)
                yield from self._skip_space()
        syntax = self._syntax if self._schemas else None
        if syntax and not syntax.opening and (yield from self._starts_with("{")):
            yield from self._call(syntax)
        while syntax and (yield from self._until(syntax.opening, self._say)):
            yield from self._call(syntax)
            yield from self._skip_space()
        yield from self._until("", self._say)

    def _call(self, syntax: CallSyntax) -> Reading[None]:
        body: list[str] = []
        while True:
            is_closed = yield from self._until(syntax.closing, body.append, trims=False)
            if self._take_calls(syntax, "".join(body)):
                return
            if not is_closed:
                return self._say(syntax.opening + "".join(body))
            body.append(syntax.closing)  # it may lie inside an argument

    def _channels(self, place: Place) -> Reading[None]:
        """gpt-oss answers in several messages, each with a header that says what it is."""
        if place == "content":
            yield from self._until("<|end|>", self._say)
        parts: list[str] = []
        while (yield from self._until("<|message|>", parts.append)):
            header, body = "".join(parts), list[str]()
            parts.clear()
            if "to=" in header:
                yield from self._until("<|end|>", body.append)
                if not self._take_calls(HARMONY, f"{header}<|message|>{''.join(body)}"):
                    self._say("".join(body))
            else:
                yield from self._until(
                    "<|end|>", self._think if "analysis" in header else self._say
                )
        if not re.search(r"<\|\w+\|>", rest := "".join(parts)):
            self._say(rest)

    def _take_calls(self, syntax: CallSyntax, text: str) -> bool:
        try:
            calls = syntax.read(text, self._schemas)
            are_sound = all(name in self._schemas and isinstance(it, dict) for name, it in calls)
        except (ValueError, TypeError, AttributeError, RecursionError):
            return False
        if are_sound:  # Mistral's templates demand ids of nine characters
            self.tool_calls += [ToolCall(secrets.token_hex(5)[:9], *call) for call in calls]
        return are_sound and bool(calls)

    def _say(self, text: str) -> None:
        self._content += text

    def _think(self, text: str) -> None:
        self.reasoning += text

    def _until(self, marker: str, take: Callable[[str], None], trims: bool = True) -> Reading[bool]:
        """Hands on the text up to a marker, less the space before it. False at the answer's end."""
        while not marker or marker not in self._unread:
            sure = self._unread
            if marker and not self._is_over:
                sure = sure[: possible_start(sure, [marker])].rstrip()
            take(sure)
            self._unread = self._unread[len(sure) :]
            if self._is_over:
                return False
            yield
        before, _, self._unread = self._unread.partition(marker)
        take(before.rstrip() if trims else before)
        return True

    def _starts_with(self, marker: str) -> Reading[bool]:
        while not (text := self._unread.lstrip()).startswith(marker):
            if self._is_over or not marker.startswith(text):
                return False
            yield
        return True

    def _skip_space(self) -> Reading[None]:
        while not self._unread.strip() and not self._is_over:
            yield
        self._unread = self._unread.lstrip()


def possible_start(text: str, markers: Sequence[str]) -> int:
    """Where the end of a text may be the start of a marker, or else its length."""
    places = range(max(len(text) - max(map(len, markers), default=0), 0), len(text))
    return next((at for at in places if any(it.startswith(text[at:]) for it in markers)), len(text))
