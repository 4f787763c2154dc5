"""Text to token ids, by a `tokenizers` pipeline built from the file's vocabulary."""

import json
import re
from typing import Any

from anygemm.core.errors import ArgumentError, FormatError, warn_caller
from anygemm.llm.extra import require
from anygemm.llm.families import FAMILIES, Family
from anygemm.llm.vocabulary import SPACE_MARK, Kind, Vocabulary, damaged

_MOST_SQUARED_LENGTHS = 1 << 28  # what finding merges costs; 256k pieces of 8 characters are 2**24


class Tokenizer:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        if vocabulary.byte_level:
            family = _family(vocabulary)
            adds_bos, self.adds_space = family.adds_bos, False
            self._pipeline = _compile(_byte_level_model(vocabulary, family), _words(family))
        else:
            adds_bos, self.adds_space = True, vocabulary.setting("add_space_prefix", True)
            self._pipeline = _compile(_sentencepiece_model(vocabulary), None)
        self._bos = vocabulary.bos if vocabulary.setting("add_bos_token", adds_bos) else None

        # Matched here, since `tokenizers` gives added tokens ids of its own choosing.
        self._special = vocabulary.ids_of_kind(Kind.CONTROL, Kind.USER_DEFINED, Kind.UNKNOWN)
        longest_first = sorted(self._special, key=len, reverse=True)
        self._at_special = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def encode(self, text: str) -> list[int]:
        """The ids, after a BOS if the model takes one and the text does not start with it."""
        check_text(text)
        ids: list[int] = []
        for place, part in enumerate(self._at_special.split(text)):
            if place % 2:
                ids.append(self._special[part])
            elif part:
                ids += self._encode_plain(part)
        if self._bos is not None and ids[:1] != [self._bos]:
            ids.insert(0, self._bos)
        return ids

    def _encode_plain(self, text: str) -> list[int]:
        if not self.vocabulary.byte_level:
            text = (" " * self.adds_space + text).replace(" ", SPACE_MARK)
        return list(self._pipeline.encode(text).ids)


def check_text(text: object) -> None:
    if not isinstance(text, str):
        raise ArgumentError(f"Only a str can be tokenised, and this is {text!r:.60}.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ArgumentError(
            f"The text is not valid Unicode: character {error.start} is {text[error.start]!a}. "
            "Decode its source with the right encoding."
        ) from None


def _family(vocabulary: Vocabulary) -> Family:
    name = vocabulary.setting("pre", "")
    if not name:
        warn_caller(
            "The model does not name its pre-tokeniser, so 'default' is used and answers may be "
            "poor. Convert the model again with a current llama.cpp.",
            UserWarning,
        )
        name = "default"
    if name not in FAMILIES:
        raise FormatError(
            f"The model's pre-tokeniser is {name!r:.40}, and a guess would give wrong tokens. Use "
            f"a model with one that anygemm has: {', '.join(FAMILIES)}."
        )
    return FAMILIES[name]


def _words(family: Family) -> dict[str, Any]:
    cuts = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in family.patterns
    ]
    to_bytes = dict.fromkeys(("add_prefix_space", "trim_offsets", "use_regex"), False)
    return {"type": "Sequence", "pretokenizers": [*cuts, {"type": "ByteLevel", **to_bytes}]}


def _byte_level_model(vocabulary: Vocabulary, family: Family) -> dict[str, Any]:
    ids = vocabulary.ids_of_kind(Kind.NORMAL, Kind.BYTE)
    merges = []
    for merge in vocabulary.array("merges", str):
        left, _, right = merge.partition(" ")
        # One that involves a special token can never apply, and `tokenizers` would refuse it.
        if left in ids and right in ids and left + right in ids:
            merges.append(merge)
    return {"vocab": ids, "merges": merges, "ignore_merges": family.whole_words}


def _sentencepiece_model(vocabulary: Vocabulary) -> dict[str, Any]:
    """SentencePiece joins the neighbours whose union scores best, so any split is a merge."""
    scores = vocabulary.array("scores", (float, int), len(vocabulary.tokens))
    pieces = vocabulary.ids_of_kind(Kind.NORMAL)
    if sum(len(piece) ** 2 for piece in pieces) > _MOST_SQUARED_LENGTHS:
        raise damaged("its pieces are far longer than any real model's")
    merges = [
        (token[:cut], token[cut:])
        for token in pieces
        for cut in range(1, len(token))
        if token[:cut] in pieces and token[cut:] in pieces
    ]
    # Of equal scores the leftmost pair goes first. In a run of spaces, that is the longest.
    merges.sort(key=lambda pair: (-scores[pieces["".join(pair)]], -len(pair[0]), -len(pair[1])))
    ids = pieces | vocabulary.ids_of_kind(Kind.BYTE)
    model: dict[str, Any] = {"vocab": ids, "merges": merges, "byte_fallback": True}
    if vocabulary.unknown is not None:
        model["unk_token"] = vocabulary.tokens[vocabulary.unknown]
        ids[model["unk_token"]] = vocabulary.unknown
    return model


def _compile(model: dict[str, Any], words: dict[str, Any] | None) -> Any:
    """Through JSON, which `tokenizers` reads alike before and after its 1.0 release."""
    tokenizers = require("tokenizers", "A model's tokeniser")
    document: dict[str, Any] = {
        "version": "1.0",
        "added_tokens": [],
        "normalizer": None,
        "pre_tokenizer": words,
        "model": {"type": "BPE", **model},
        "post_processor": None,
        "decoder": None,
    }
    try:
        pipeline = tokenizers.Tokenizer.from_str(json.dumps(document))
        return pipeline.compile() if hasattr(pipeline, "compile") else pipeline
    except Exception as error:  # before 1.0 it raises nothing narrower
        raise damaged(f"`tokenizers` refuses it ({error!s:.200})") from error
