"""Messages to a prompt, by the file's template. That is a stranger's code, so it is sandboxed."""

import json
import re
import secrets
from collections.abc import Mapping
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

from anygemm.core.errors import ArgumentError, FormatError
from anygemm.llm.extra import require
from anygemm.llm.text.vocabulary import Vocabulary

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

    def continued(self, variables: Mapping[str, Any]) -> str:
        """The conversation, up to the end of its last message's content."""
        *earlier, last = variables["messages"]
        end = str(10**24 + secrets.randbelow(10**24))
        messages = [*earlier, last | {"content": f"{last['content']}{end} "}]
        text = self.render({**variables, "messages": messages, "add_generation_prompt": False})
        before, found, after = text.rpartition(end)
        if not found:
            _refuse("it leaves out the assistant's last one, which was to be continued")
        return before if after.startswith(" ") else before.rstrip()  # as the template trims

    def render(self, variables: Mapping[str, Any]) -> str:
        """The conversation, up to where the model's answer begins."""
        given = {"add_generation_prompt": True, "documents": None, **self._tokens, **variables}
        try:
            try:
                text: str = self._template.render(given)
            except TypeError:
                # Most templates test whether tools is none, and some count them regardless.
                text = self._template.render(given | {"tools": given["tools"] or []})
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


def _refuse(reason: object) -> NoReturn:
    raise ArgumentError(f"The model's chat template refuses these messages: {reason!s:.200}")


def _now(format: str) -> str:
    return datetime.now().strftime(format)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)
