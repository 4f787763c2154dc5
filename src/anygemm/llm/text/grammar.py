"""Which tokens a JSON schema or a grammar allows next, by llguidance."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from anygemm.core.errors import ArgumentError
from anygemm.llm.extra import require
from anygemm.llm.text.tokenizer import Tokenizer
from anygemm.llm.text.vocabulary import Kind, Vocabulary

# Free white space lets a model write it for ever. The overrides refuse what cannot be kept to.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_STRICT = {"lenient": False, "coerce_one_of": False}


class Constraint:
    """One answer's place in its grammar."""

    def __init__(self, matcher: Any, vocabulary: int) -> None:
        self._matcher, self._bytes = matcher, 4 * -(-vocabulary // 32)
        self._consumed = 0
        self._require_sound()

    def masks(self, answer: list[int], drafts: list[int]) -> list[bytes]:
        """For the token after an answer, and after each draft up to the first that is refused."""
        matcher = self._matcher
        matcher.consume_tokens(answer[self._consumed :])
        self._consumed = len(answer)
        masks = [matcher.compute_bitmask()[: self._bytes]]
        self._require_sound()
        ahead = matcher.deep_copy() if drafts else matcher
        for id in drafts:
            if not masks[-1][id // 8] >> id % 8 & 1:
                break
            ahead.consume_token(id)
            masks.append(ahead.compute_bitmask()[: self._bytes])
        return masks

    def _require_sound(self) -> None:
        if self._matcher.is_error():
            raise _refusal(self._matcher.get_error().partition("\n")[0])


class Grammars:
    """A vocabulary as llguidance sees it, which is slow to make."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._library = library = require("llguidance", "Keeping to a schema")
        if not (stops := sorted(tokenizer.vocabulary.stops)):
            raise ArgumentError("This model has no token that ends an answer, as a schema needs.")
        tokens = library.TokenizerWrapper(_Tokens(tokenizer))
        self._tokens = library.LLTokenizer(tokens, eos_token=stops)

    def of_schema(self, schema: object) -> Constraint:
        if not isinstance(schema, Mapping):
            raise ArgumentError(
                f'json_schema is a dict such as {{"type": "object"}}, and got {schema!r:.60}.'
            )
        try:
            text = json.dumps(dict(schema), allow_nan=False)
            grammar = self._library.LLMatcher.grammar_from_json_schema(text, _LAYOUT, _STRICT)
        except (TypeError, ValueError, RecursionError) as error:
            raise _refusal(error) from None
        return self.of_grammar(grammar)

    def of_grammar(self, grammar: str) -> Constraint:
        """In llguidance's dialect of Lark."""
        matcher = self._library.LLMatcher(self._tokens, grammar, log_level=0)
        return Constraint(matcher, self._tokens.vocab_size)


def call_grammar(
    calls: Iterable[tuple[str, str, Mapping[str, Any]]], vocabulary: Vocabulary
) -> str:
    """Any one of these calls: a text, arguments that keep to a schema, and another text."""

    def literal(text: str) -> str:
        parts = filter(None, re.split(r"(<[^<>]+>|\[[A-Z_]+\])", text))
        return " ".join(f"<[{control[it]}]>" if it in control else json.dumps(it) for it in parts)

    control, choices, rules = vocabulary.ids_of_kind(Kind.CONTROL), [], []
    for number, (before, after, schema) in enumerate(calls):
        whole = {**schema, "type": "object", "x-guidance": _LAYOUT | _STRICT}
        choices.append(f"{literal(before)} arguments_{number} {literal(after)}")
        try:
            rules.append(f"arguments_{number}: %json {json.dumps(whole, allow_nan=False)}")
        except (TypeError, ValueError) as error:
            raise _refusal(error) from None
    return "\n".join([f"start: {' | '.join(choices)}", *rules])


def _refusal(why: object) -> ArgumentError:
    return ArgumentError(f"The schema cannot be kept to ({why!s:.300}). Mend or simplify it.")


class _Tokens:
    """What `llguidance.TokenizerWrapper` reads. A token that adds no text is special."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, vocabulary = tokenizer, tokenizer.vocabulary
        self.eos_token_id, names = min(vocabulary.stops), vocabulary.tokens
        self._pieces = [
            b"" if id in vocabulary.stops else vocabulary.piece(id) for id in range(len(names))
        ]
        self.special_token_ids = [id for id, piece in enumerate(self._pieces) if not piece]
        self.tokens = [it or name.encode() for it, name in zip(self._pieces, names, strict=True)]
        self._ids = {piece: id for id, piece in enumerate(self._pieces) if piece}

    def __call__(self, data: bytes) -> list[int]:
        """Bytes that a grammar forces, exactly: as the usual tokens, or else the longest."""
        for parses in (True, False):  # markers are tokens, unless those add no text
            ids = self._tokenizer.encode(data.decode(errors="ignore"), False, parse_special=parses)
            if b"".join(self._pieces[id] for id in ids) == data:
                return ids
        ids = []
        while data:
            starts = (data[:length] for length in range(min(len(data), 32), 0, -1))
            if not (piece := next((it for it in starts if it in self._ids), None)):
                break
            ids.append(self._ids[piece])
            data = data[len(piece) :]
        return ids
