"""A request as its reader sees it: whole characters of its content, up to a stop string."""

import codecs
from collections.abc import Generator, Iterator, Sequence
from typing import Any, Literal, NamedTuple

from anygemm.core.errors import ArgumentError, warn_caller
from anygemm.llm.request import FinishReason, Logprob, Request
from anygemm.llm.scheduler import Scheduler
from anygemm.llm.text.parser import Parser, ToolCall, possible_start
from anygemm.llm.text.vocabulary import Kind, Vocabulary

_LEAD = 16  # tokens that an answer may gain on its reader, in the passes of others


class Usage(NamedTuple):
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int  # of the prompt, which did not have to run
    drafted_tokens: int
    accepted_tokens: int  # of those

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


class Answer(Generator[str, None, None]):
    """A generator of pieces of text. Its attributes describe what has been read so far."""

    def __init__(
        self,
        request: Request,
        scheduler: Scheduler,
        vocabulary: Vocabulary,
        parser: Parser,
        stop: Sequence[str],
        *,
        drops_space: bool,
        context: int | None,  # if that is what limits it
    ) -> None:
        self.finish_reason: FinishReason | Literal["tool_calls"] | None = None
        self._parser = parser
        self._request, self._scheduler, self._vocabulary = request, scheduler, vocabulary
        self._stop, self._drops_space, self._context = stop, drops_space, context
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._read = request.prompt_length
        self._held = ""  # text that may be the start of a stop string
        self._is_closed = False

    @property
    def tokens(self) -> list[int]:
        """With those of a stop string, and without a stop token."""
        return self._request.ids[self._request.prompt_length : self._read]

    @property
    def logprobs(self) -> list[Logprob] | None:
        """One for each of `tokens`, if they were asked for."""
        request = self._request
        count = self._read - request.prompt_length
        return None if request.sampling.logprobs is None else request.logprobs[:count]

    @property
    def reasoning(self) -> str:
        """What the model thought before it answered messages, which the text leaves out."""
        return self._parser.reasoning

    @property
    def tool_calls(self) -> list[ToolCall]:
        """Each comes whole, and the text leaves it out."""
        return list(self._parser.tool_calls)

    @property
    def usage(self) -> Usage:
        it, prompt = self._request, self._request.prompt_length
        return Usage(prompt, self._read - prompt, it.cached or 0, it.drafted, it.accepted)

    def start(self) -> None:
        """Join the scheduler's passes, for a reader that uses `poll` and has another step them."""
        self._scheduler.submit(self._request)

    def poll(self) -> str:
        """The text that has come since the last call. It never waits."""
        pieces = []
        while (piece := self._piece()) is not None:
            pieces.append(piece)
            if self._request.error and self._read == len(self._request.ids) and any(pieces):
                break  # the next call raises it
        return "".join(pieces)

    def by_token(self) -> Iterator[str]:
        """The same pieces, and "" for each token that adds none, as while the model reasons."""
        while not self._is_closed:
            try:
                self._scheduler.network  # noqa: B018  (it refuses a closed model)
                self._request.horizon = self._read + _LEAD
                self.start()
                self._scheduler.advance(self._request, self._read)
                piece = self._piece()
            except BaseException:
                self.close()
                raise
            yield piece or ""

    def send(self, value: None) -> str:
        return next(filter(None, self.by_token()))

    def throw(self, kind: Any, value: Any = None, traceback: Any = None) -> str:
        self.close()
        super().throw(kind, value, traceback)
        raise AssertionError

    def close(self) -> None:
        """Its place is free from the next pass on."""
        self._is_closed = self._request.is_cancelled = True

    def __del__(self) -> None:
        if hasattr(self, "_request"):  # Ctrl-C may have ended `__init__`
            self.close()

    def _piece(self) -> str | None:
        """What the next token or the end adds, or None if neither has come."""
        request = self._request
        reason, error = request.finish_reason, request.error  # first, since ids may still grow
        if self._is_closed:
            return None
        if self._read < len(request.ids):
            id, vocabulary = request.ids[self._read], self._vocabulary
            text = self._decoder.decode(vocabulary.piece(id))
            if vocabulary.kinds[id] == Kind.CONTROL and self._parser.needs(vocabulary.tokens[id]):
                text += vocabulary.tokens[id]
            self._read += 1
            if text and self._drops_space:
                text, self._drops_space = text.removeprefix(" "), False
            is_last = reason == "length" and self._read == len(request.ids)
            return self._released(text, reason if is_last else None)
        if error:
            raise error
        if not reason:
            return None
        # A character that a limit cuts short stays in the decoder, and is left out.
        return self._released(self._decoder.decode(b"", final=reason == "stop"), reason)

    def _released(self, text: str, reason: FinishReason | None) -> str:
        text, self._held = self._held + self._parser.feed(text, bool(reason)), ""
        if places := [at for it in self._stop if (at := text.find(it)) >= 0]:
            text, reason = text[: min(places)], "stop"
        if reason:
            self.finish_reason = "tool_calls" if reason == "stop" and self.tool_calls else reason
            self.close()
            if reason == "length" and self._context:
                warn_caller(
                    f"An answer was cut short, since the context of {self._context} tokens is "
                    "full. Shorten the prompt, or load the model with a larger context.",
                    UserWarning,
                )
            return text
        at = possible_start(text, self._stop)
        self._held = text[at:]
        return text[:at]


def stop_strings(stop: object) -> tuple[str, ...]:
    listed = () if stop is None else (stop,) if isinstance(stop, str) else stop
    if not isinstance(listed, Sequence) or not all(isinstance(it, str) and it for it in listed):
        raise ArgumentError(f"stop is a str or a list of them, none empty, and got {stop!r:.60}.")
    return tuple(listed)


def whole_texts(answers: Sequence[Answer], scheduler: Scheduler, parallel: int) -> list[str]:
    """Up to `parallel` run at once, and one that ends hands its place on."""
    pieces: dict[Answer, list[str]] = {answer: [] for answer in answers}
    waiting, running = list(reversed(answers)), list[Answer]()
    try:
        while waiting or running:
            while waiting and len(running) < parallel:
                running.append(waiting.pop())
                running[-1].start()
            scheduler.step()
            for answer in running:
                pieces[answer].append(answer.poll())
            running = [it for it in running if not it.finish_reason]
    finally:
        for answer in running:
            answer.close()
    return ["".join(pieces[answer]) for answer in answers]
