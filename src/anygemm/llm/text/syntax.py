"""How each family writes tool calls and reasoning. A family is known by its chat template."""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

Schemas = Mapping[str, Mapping[str, Any]]  # each function's parameters, by its name
Calls = list[tuple[Any, Any]]  # names and arguments, not yet checked


@dataclass(frozen=True)
class CallSyntax:
    sign: str  # in the template
    opening: str
    closing: str  # without one, calls run to the end of the answer
    read: Callable[[str, Schemas], Calls]  # what lies between; it raises ValueError
    spelling: str  # of a call with JSON arguments
    markers: tuple[str, ...] = ()  # others that may be control tokens

    def around_arguments(self, name: str) -> tuple[str, str]:
        before, after = self.spelling.split("ARGUMENTS")
        return self.opening + before.replace("NAME", name), after + self.closing


def _json(text: str) -> Any:
    def refuse(constant: str) -> None:
        raise ValueError(constant)

    return json.loads(text, parse_constant=refuse, strict=False)


def _parts(pattern: str, text: str) -> tuple[str, ...]:
    if not (found := re.fullmatch(pattern, text.strip(), re.S)):
        raise ValueError(text)
    return found.groups()


def _objects(text: str, _: Schemas) -> Calls:
    found = _json(text)
    listed = found if isinstance(found, list) else [found]
    if not all(isinstance(it, dict) for it in listed):
        raise ValueError(text)
    calls = [(it.get("name"), it.get("arguments", it.get("parameters", {}))) for it in listed]
    return [(name, _json(it) if isinstance(it, str) else it) for name, it in calls]


def _xml(text: str, schemas: Schemas) -> Calls:
    if not text.lstrip().startswith("<"):
        return _objects(text, schemas)
    name, body = _parts(r"<function=([^>]+)>(.*)</function>", text)
    properties, arguments = schemas.get(name, {}).get("properties", {}), {}
    parameter = re.compile(r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>", re.S)
    if parameter.sub("", body).strip():
        raise ValueError(text)
    for key, written in parameter.findall(body):
        arguments[key] = _typed(written, properties.get(key))
    return [(name, arguments)]


def _typed(text: str, schema: Any) -> Any:
    """Strings have no quotes here, so only the schema tells "1" from 1."""
    schema = schema if isinstance(schema, Mapping) else {}
    choices = [schema, *schema.get("anyOf", ()), *schema.get("oneOf", ())]
    kinds = str([it.get("type") for it in choices if isinstance(it, Mapping)])
    with suppress(ValueError):
        value = _json({"True": "true", "False": "false", "None": "null"}.get(text, text))
        if "string" not in kinds or (value is None and "null" in kinds):
            return value
    return text


def _gemma(text: str, _: Schemas) -> Calls:
    """JSON with bare keys, and a token for the quotation mark."""
    name, body = _parts(r"call:([^{\s]+)\s*(\{.*)", text)
    strings = r'<\|"\|>(.*?)<\|"\|>|("(?:\\.|[^"\\])*")|(?<=[{,])\s*([^\s"<:,{}\[\]]+)(?=\s*:)'
    quoted = re.sub(strings, lambda it: it[2] or json.dumps(it[3] or it[1]), body, flags=re.S)
    return [(name, _json(quoted))]


def _mistral(text: str, _: Schemas) -> Calls:
    pattern = r"([^\[\s]+)(?:\[CALL_ID\]\w*)?\[ARGS\](.*)"
    calls = [_parts(pattern, it) for it in text.split("[TOOL_CALLS]")]
    return [(name, _json(arguments)) for name, arguments in calls]


def _harmony(text: str, _: Schemas) -> Calls:
    name, arguments = _parts(r".*?to=functions\.([^\s<]+).*?<\|message\|>(.*)", text)
    return [(name, _json(arguments))]


_OBJECT = '{"name": "NAME", "arguments": ARGUMENTS}'
HARMONY = CallSyntax(
    "<|channel|>",
    "",
    "",
    _harmony,
    "<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>ARGUMENTS",
    ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"),
)
# The first whose sign is in the template counts.
CALLS = {
    "gpt-oss": HARMONY,
    "Gemma 4": CallSyntax(
        "<|tool_call>", "<|tool_call>", "<tool_call|>", _gemma, "call:NAMEARGUMENTS", ('<|"|>',)
    ),
    "Qwen3.5": CallSyntax("<parameter=", "<tool_call>", "</tool_call>", _xml, f"\n{_OBJECT}\n"),
    "Qwen3, Granite 4": CallSyntax(
        "<tool_call>", "<tool_call>", "</tool_call>", _objects, f"\n{_OBJECT}\n"
    ),
    "Granite 3": CallSyntax("<|tool_call|>", "<|tool_call|>", "", _objects, f"[{_OBJECT}]"),
    "Mistral 3": CallSyntax(
        "[ARGS]", "[TOOL_CALLS]", "", _mistral, "NAME[ARGS]ARGUMENTS", ("[ARGS]", "[CALL_ID]")
    ),
    "Mistral 7B": CallSyntax("[TOOL_CALLS]", "[TOOL_CALLS]", "", _objects, f"[{_OBJECT}]"),
    "Llama 3": CallSyntax("ipython", "", "", _objects, _OBJECT.replace("arguments", "parameters")),
}
# A sign in the template, and the markers around reasoning.
REASONING = {
    "<|channel>": ("<|channel>thought", "<channel|>"),
    "[THINK]": ("[THINK]", "[/THINK]"),
    "think>": ("<think>", "</think>"),
}
