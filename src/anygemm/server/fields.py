"""From a request's JSON to the arguments of `Model`, which checks their values."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from anygemm.llm.sampling import check_count
from anygemm.server.errors import HttpError, bad

MOST_BODY_BYTES = 4 << 20
_MOST_SCHEMA_BYTES = 256 << 10
_MOST_ITEMS = {"stop": 64, "logit_bias": 1024, "input": 2048}
_MOST_CHOICES = 64

_SAMPLING = {"temperature": 1.0, "top_p": 1.0, "top_k": 0}  # OpenAI's defaults
_AS_THEY_ARE = (
    *_SAMPLING,
    *("min_p", "repeat_penalty", "presence_penalty", "frequency_penalty", "max_tokens", "stop"),
)
_IGNORED = {  # none of them changes an answer
    *("model", "user", "metadata", "store", "service_tier", "safety_identifier", "prediction"),
    *("prompt_cache_key", "prompt_cache_retention", "cache_prompt"),
}
_NEUTRAL = {"echo": False, "suffix": "", "best_of": 1, "modalities": ["text"]}
_KINDS = {bool: "true or false", int: "a whole number", str: "a string", dict: "an object"}


class Fields:
    """Each is taken once, so those that are left over are unsupported. Null is as if absent."""

    def __init__(self, body: bytes) -> None:
        try:
            found = json.loads(body)
        except (ValueError, RecursionError) as error:
            raise HttpError(400, f"The body is not JSON ({error}).") from None
        if not isinstance(found, dict):
            raise HttpError(400, "The body must be a JSON object.")
        self._left = {name: it for name, it in found.items() if it is not None}
        for name, most in _MOST_ITEMS.items():
            it = found.get(name)
            if (
                isinstance(it, list | dict)
                and len(it) > most
                and not (name == "input" and _ids(it))
            ):
                raise HttpError(413, f"{name} may have {most} items, not {len(it)}.", param=name)
        for name in ("response_format", "tools"):
            if len(json.dumps(found.get(name))) > _MOST_SCHEMA_BYTES:
                message = f"{name} may take {_MOST_SCHEMA_BYTES >> 10} KiB. Shorten it."
                raise HttpError(413, message, param=name)

    def take(self, name: str, kind: type | None = None, default: Any = None) -> Any:
        if name not in self._left:
            return default
        value = self._left.pop(name)
        if kind and type(value) is not kind:
            raise bad(name, f"{name} is {_KINDS[kind]}, and got {value!r:.60}.")
        return value

    def given(self, *names: str) -> dict[str, Any]:
        return {name: self.take(name) for name in names if name in self._left}

    def prompts(self, name: str) -> list[Any]:
        """A string or a list of ids, or a list of either."""
        value = self.take(name)
        listed = value if isinstance(value, list) and not _ids(value) else [value]
        if not listed or not all(isinstance(it, str) or _ids(it) for it in listed):
            raise bad(name, f"{name} is a string, a list of token ids, or a list of either.")
        return listed

    def refuse_rest(self) -> None:
        for name, value in self._left.items():
            if name not in _IGNORED and value != _NEUTRAL.get(name):
                message = f"{name!r:.60} is not supported, and may change the answer. Leave it out."
                raise HttpError(400, message, "unsupported_parameter", name[:60])


class Generation(NamedTuple):
    is_chat: bool
    prompts: list[Any]  # one for each choice
    n: int  # choices for each of the request's own prompts
    seed: int | None  # of the first choice
    options: dict[str, Any]
    streams: bool
    streams_usage: bool
    one_call: bool


def generation(fields: Fields, is_chat: bool, template: str | None) -> Generation:
    options: dict[str, Any] = _SAMPLING | ({} if is_chat else {"max_tokens": 16})
    options |= fields.given(*_AS_THEY_ARE)
    options["json_schema"] = _schema(fields.take("response_format", dict, {"type": "text"}))
    try:
        biases = fields.take("logit_bias", dict, {})
        options["logit_bias"] = {int(id): bias for id, bias in biases.items()}
    except ValueError:
        raise bad("logit_bias", "The keys of logit_bias are token ids.") from None
    if is_chat:
        prompts = [fields.take("messages")]
        if not isinstance(prompts[0], list) or not all(isinstance(it, dict) for it in prompts[0]):
            raise bad("messages", "messages is a list of objects, each with a role and content.")
        options |= _chat_options(fields, template or "")
    else:
        prompts, options["logprobs"] = fields.prompts("prompt"), fields.take("logprobs", int)
    n, seed = check_count("n", fields.take("n", int, 1), 1), fields.take("seed", int)
    if n * len(prompts) > _MOST_CHOICES:
        raise HttpError(413, f"A request may have {_MOST_CHOICES} choices. Send several.")
    found = Generation(
        is_chat,
        [prompt for prompt in prompts for _ in range(n)],
        n,
        None if seed is None else seed % 2**64,
        options,
        streams=fields.take("stream", bool, False),
        streams_usage=bool(fields.take("stream_options", dict, {}).get("include_usage")),
        one_call=not fields.take("parallel_tool_calls", bool, True),
    )
    fields.refuse_rest()
    return found


def _chat_options(fields: Fields, template: str) -> dict[str, Any]:
    options = fields.given("tools", "tool_choice")
    if (most := fields.take("max_completion_tokens", int)) is not None:
        options["max_tokens"] = most
    top = fields.take("top_logprobs", int, 0)
    options["logprobs"] = top if fields.take("logprobs", bool) else None
    if top and options["logprobs"] is None:
        raise bad("top_logprobs", "top_logprobs needs logprobs to be true.")
    arguments = fields.take("chat_template_kwargs", dict, {})
    if "reasoning_effort" in template:
        arguments |= fields.given("reasoning_effort")
    return options | ({"template_args": arguments} if arguments else {})


def _schema(format: Mapping[str, Any]) -> Any:
    match format:
        case {"type": "text"}:
            return None
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
        case {"type": "json_object"}:
            return format.get("schema") or {"type": "object"}
    raise bad(
        "response_format",
        'response_format has the type "text", "json_object", or "json_schema" with '
        '"json_schema": {"schema": {...}}.',
    )


def _ids(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(type(it) is int for it in value)
