"""Messages to a prompt, by the file's template. That is a stranger's code, so it is sandboxed."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

from anygemm.core.errors import ArgumentError, FormatError
from anygemm.llm.extra import require
from anygemm.llm.text.tokenizer import check_text
from anygemm.llm.text.vocabulary import Vocabulary

Messages = Sequence[Mapping[str, Any]]

# `transformers` adds this block to mark answers for training; it renders as its body.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(?=\s*[-+]?%\})")


class ChatTemplate:
    def __init__(self, source: str, vocabulary: Vocabulary) -> None:
        self.source = source
        self._sandbox = require("jinja2.sandbox", "A model's chat template")
        self._tokens = {
            name: "" if id is None else vocabulary.tokens[id]
            for name, id in (("bos_token", vocabulary.bos), ("eos_token", vocabulary.eos))
        }

    def render(self, messages: Messages) -> str:
        """The conversation, up to where the model's answer begins."""
        try:
            text: str = self._template.render(
                messages=[dict(message) for message in messages],
                add_generation_prompt=True,
                tools=None,
                documents=None,
                **self._tokens,
            )
        except ArgumentError:
            raise
        except Exception as error:  # a template can raise whatever its expressions do
            raise FormatError(
                f"The model's chat template failed ({type(error).__name__}: {error!s:.200}). Write "
                "the prompt in the model's format yourself, and pass it as plain text."
            ) from error
        return text

    @cached_property
    def _template(self) -> Any:
        """Compiled on first use, so that a broken template leaves plain prompts working."""
        environment = self._sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        # Templates are written for `transformers`, and expect its additions.
        environment.filters["tojson"] = _to_json
        environment.globals.update(raise_exception=_refuse, strftime_now=_now)
        source = _GENERATION_TAG.sub(
            lambda tag: tag[1] + ("endif" if tag[2] else "if true"), self.source
        )
        return environment.from_string(source)


def check_messages(messages: object) -> None:
    example = '{"role": "user", "content": "Hello"}'
    if isinstance(messages, bytes) or not isinstance(messages, Sequence) or not messages:
        raise ArgumentError(
            f"A prompt is a str or a list of messages such as {example}, and this is "
            f"{messages!r:.60}."
        )
    for message in messages:
        if not isinstance(message, Mapping) or not all(
            isinstance(message.get(key), str) for key in ("role", "content")
        ):
            hint = " For several prompts, use `generate_batch`." * isinstance(message, str | list)
            raise ArgumentError(
                f"A message has a str role and a str content, as in {example}, and this is "
                f"{message!r:.60}.{hint}"
            )
        check_text(message["content"])  # now, so that a fault's place is not the template's


def _refuse(reason: object) -> NoReturn:
    raise ArgumentError(f"The model's chat template refuses these messages: {reason!s:.200}")


def _now(format: str) -> str:
    return datetime.now().strftime(format)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)
