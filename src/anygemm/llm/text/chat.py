"""A conversation as ids, with what is needed to read or to constrain its answer."""

import json
import secrets
from collections.abc import Mapping
from typing import Any, NamedTuple

from anygemm.core.errors import ArgumentError
from anygemm.llm.text.grammar import call_grammar
from anygemm.llm.text.messages import checked_messages, checked_tools, forced_names
from anygemm.llm.text.parser import Parser, Place
from anygemm.llm.text.syntax import CALLS, HARMONY, REASONING, CallSyntax
from anygemm.llm.text.template import ChatTemplate
from anygemm.llm.text.tokenizer import Tokenizer

_RESERVED = {"messages", "tools", "add_generation_prompt"}


class Turn(NamedTuple):
    ids: list[int]
    parser: Parser
    grammar: str | None = None  # of a call that must be made
    opens_message: bool = False


class Chat:
    def __init__(self, source: str, for_tools: object, tokenizer: Tokenizer) -> None:
        self.source, self._tokenizer = source, tokenizer
        self._plain = self._for_tools = ChatTemplate(source, tokenizer.vocabulary)
        if isinstance(for_tools, str):
            self._for_tools = ChatTemplate(for_tools, tokenizer.vocabulary)

    def turn(
        self, prompt: object, tools: object, choice: object, variables: object, is_json: bool
    ) -> Turn:
        messages, listed = checked_messages(prompt), checked_tools(tools)
        listed = [] if choice == "none" else listed
        schemas = {it["function"]["name"]: it["function"]["parameters"] for it in listed}
        forced = forced_names(choice, list(schemas))
        template = self._for_tools if listed else self._plain
        source = template.source
        syntax = next((it for it in CALLS.values() if it.sign in source), None)
        thinking = next((markers for sign, markers in REASONING.items() if sign in source), None)
        if listed and not (syntax and "tools" in source):
            raise ArgumentError(
                "This model's chat template takes no tools, or writes calls in a way that anygemm "
                f"cannot read. Leave tools out, or use a model such as {', '.join(CALLS)}."
            )
        if listed and is_json:
            raise ArgumentError("A schema leaves no room for a call. Give tools or json_schema.")

        begun = ""
        if messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]:
            begun = messages[-1]["content"]
            messages = messages if begun else messages[:-1] or messages
        if begun and (forced or is_json):
            raise ArgumentError(
                "json_schema and tool_choice shape a whole answer, and the last message has begun "
                "one. Leave that message out."
            )
        # Digits pass through any filter of a template, and no sender can know them.
        mark = str(10**24 + secrets.randbelow(10**24))
        given = {"messages": messages, "tools": listed or None} | _variables(variables)
        try:
            quoted = self._quoted(given, mark)
        except RecursionError:
            raise ArgumentError("The messages or tools are nested too deeply.") from None
        for message in quoted["messages"]:
            _adapt(message, source, syntax)
        text = template.continued(quoted) if begun else template.render(quoted)

        place: Place = "content" if begun else "start"
        if thinking and _is_thinking(text, begun, *thinking):
            place = "reasoning"
        if forced or is_json:  # a grammar applies from the first token, so reasoning is skipped
            if thinking and place == "reasoning":
                text, place = f"{text}\n{thinking[1]}\n\n", "start"
            text += "<|channel|>final<|message|>" * (is_json and syntax is HARMONY)
        if not (listed or syntax is HARMONY):
            syntax = None
        parser = Parser() if is_json else Parser(syntax, schemas, thinking, place)
        grammar = None
        if syntax and forced:
            calls = [(*syntax.around_arguments(name), schemas[name]) for name in forced]
            grammar = call_grammar(calls, self._tokenizer.vocabulary)
        return Turn(self._tokenizer.prompt_ids(text, mark), parser, grammar, not begun)

    def _quoted(self, value: Any, mark: str) -> Any:
        if isinstance(value, str):
            return self._tokenizer.quoted(value, mark)
        if isinstance(value, Mapping):
            return {self._quoted(key, mark): self._quoted(it, mark) for key, it in value.items()}
        return (
            [self._quoted(it, mark) for it in value] if isinstance(value, list | tuple) else value
        )


def _variables(given: object) -> dict[str, Any]:
    given = {} if given is None else given
    if not isinstance(given, Mapping) or _RESERVED & set(given):
        raise ArgumentError(
            'template_args is a dict such as {"enable_thinking": False}, without '
            f"{', '.join(sorted(_RESERVED))}, and got {given!r:.60}."
        )
    return dict(given)


def _adapt(message: dict[str, Any], source: str, syntax: CallSyntax | None) -> None:
    """For a template that would drop the developer's message, or the assistant's calls."""
    if message["role"] == "developer" and "developer" not in source:
        message["role"] = "system"
    if syntax and "tool_calls" not in source:
        for call in message.pop("tool_calls", ()):
            before, after = syntax.around_arguments(call["function"]["name"])
            arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False, default=str)
            message["content"] += before + arguments + after


def _is_thinking(text: str, begun: str, opening: str, closing: str) -> bool:
    if begun:
        return begun.lstrip().startswith(opening) and closing not in begun
    return text.rstrip().endswith(opening)
