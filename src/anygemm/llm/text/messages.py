"""Messages and tools as OpenAI's interface has them, checked and put as templates expect them."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from anygemm.core.errors import ArgumentError
from anygemm.llm.text.parser import ToolCall

Messages = Sequence[Mapping[str, Any]]
Tools = Sequence[Mapping[str, Any]]
ToolChoice = str | Mapping[str, Any]

_MESSAGE = '{"role": "user", "content": "Hello"}'
_TOOL = '{"type": "function", "function": {"name": "f", "parameters": {...}}}'
_FUNCTION_NAME = re.compile(r"[\w.:/-]+")


def checked_messages(messages: object) -> list[dict[str, Any]]:
    if isinstance(messages, bytes) or not isinstance(messages, Sequence) or not messages:
        raise ArgumentError(
            f"A prompt is a str or a list of messages such as {_MESSAGE}, and this is "
            f"{messages!r:.60}."
        )
    return list(map(_message, messages))


def checked_tools(tools: object) -> list[dict[str, Any]]:
    if tools is not None and not isinstance(tools, list | tuple):
        raise ArgumentError(f"tools is a list of dicts such as {_TOOL}, and got {tools!r:.60}.")
    checked = []
    for tool in tools or ():
        function = _function(tool)
        parameters = function.get("parameters") or {"type": "object", "properties": {}}
        if not isinstance(parameters, Mapping):
            raise ArgumentError(f"A tool's parameters are a JSON schema, not {parameters!r:.60}.")
        function |= {"description": function.get("description") or "", "parameters": parameters}
        checked.append({"type": "function", "function": function})
    return checked


def forced_names(choice: object, names: Sequence[str]) -> Sequence[str]:
    """The functions of which the answer must call one."""
    if choice in ("auto", "none"):
        return ()
    if choice != "required" and not isinstance(choice, Mapping):
        raise ArgumentError(
            'tool_choice is "auto", "none", "required" or {"type": "function", "function": '
            f'{{"name": "f"}}}}, and got {choice!r:.60}.'
        )
    forced = names if choice == "required" else [_function(choice)["name"]]
    if not forced or not set(forced) <= set(names):
        raise ArgumentError(f"tool_choice is {choice!r:.80}, and tools has no such function.")
    return forced


def _message(given: object) -> dict[str, Any]:
    pairs = given.items() if isinstance(given, Mapping) else ()
    message = {key: value for key, value in pairs if value is not None}
    if calls := message.pop("tool_calls", None):
        if not isinstance(calls, list | tuple):
            raise ArgumentError(f"A message's tool_calls are a list, not {calls!r:.60}.")
        message = {"content": ""} | message | {"tool_calls": list(map(_call, calls))}
    if isinstance(parts := message.get("content"), list | tuple):
        message["content"] = "\n".join(map(_text, parts))
    if not all(isinstance(message.get(key), str) for key in ("role", "content")):
        hint = " For several prompts, use `generate_batch`." * isinstance(given, str | list)
        raise ArgumentError(
            f"A message has a str role and a str content, as in {_MESSAGE}, and this is "
            f"{given!r:.60}.{hint}"
        )
    if re.search(r"[<>|\[\]]", message["role"]):  # templates build special tokens from it
        raise ArgumentError(f'A role is a word such as "user", not {message["role"]!r:.60}.')
    if reasoning := message.get("reasoning_content") or message.get("reasoning"):
        message |= {"reasoning_content": reasoning}
        if not (calls and message["content"]):  # gpt-oss refuses the three together
            message.setdefault("thinking", reasoning)
    return message


def _text(part: object) -> str:
    if not isinstance(part, Mapping) or not isinstance(text := part.get("text"), str):
        raise ArgumentError(
            f'Only text goes in, as {{"type": "text", "text": "Hello"}}, and got {part!r:.60}.'
        )
    return text


def _call(call: Any) -> dict[str, Any]:
    if isinstance(call, ToolCall):
        call = {"id": call.id, "function": {"name": call.name, "arguments": call.arguments}}
    function = _function(call)
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    if not isinstance(arguments, Mapping):
        raise ArgumentError(f"A call's arguments are a JSON object, not {arguments!r:.60}.")
    return {**call, "type": "function", "function": function | {"arguments": arguments}}


def _function(holder: object) -> dict[str, Any]:
    function = holder.get("function", holder) if isinstance(holder, Mapping) else None
    name = function.get("name") if isinstance(function, Mapping) else None
    if not function or not isinstance(name, str) or not _FUNCTION_NAME.fullmatch(name):
        raise ArgumentError(
            f"A function has a name of one word, as in {_TOOL}, and this is {holder!r:.60}."
        )
    return dict(function)
