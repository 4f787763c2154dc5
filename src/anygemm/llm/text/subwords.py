"""Text without special tokens to ids, for each `tokenizer.ggml.model`."""

import base64
import heapq
import json
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from anygemm.core.errors import FormatError, warn_caller
from anygemm.llm.extra import require
from anygemm.llm.text.pre_tokenizers import PRE_TOKENIZERS, PreTokenizer
from anygemm.llm.text.vocabulary import SPACE_MARK, Kind, Vocabulary, damaged

Encode = Callable[[str], list[int]]


def pre_tokenizer(vocabulary: Vocabulary) -> PreTokenizer:
    name = vocabulary.setting("pre", "") or "default"
    if name not in PRE_TOKENIZERS:
        raise FormatError(
            f"The model's pre-tokeniser is {name!r:.40}, and a guess would give wrong tokens. Use "
            f"a model with one that anygemm has: {', '.join(PRE_TOKENIZERS)}."
        )
    return PRE_TOKENIZERS[name]


def _byte_level(vocabulary: Vocabulary) -> Encode:
    if not vocabulary.setting("pre", ""):
        warn_caller(
            "The model does not name its pre-tokeniser, so 'default' is used and answers may be "
            "poor. Convert the model again with a current llama.cpp.",
            UserWarning,
        )
    family = pre_tokenizer(vocabulary)
    to_bytes = dict.fromkeys(("add_prefix_space", "trim_offsets", "use_regex"), False)
    steps = [*map(_split, family.patterns), {"type": "ByteLevel", **to_bytes}]
    model = _ranked_merges(vocabulary) | {"ignore_merges": family.whole_words}
    return _compile(model, {"type": "Sequence", "pretokenizers": steps})


def _gemma4(vocabulary: Vocabulary) -> Encode:
    encode = _compile(_ranked_merges(vocabulary) | {"byte_fallback": True}, _split(r"\n+"))
    return lambda text: encode(text.replace(" ", SPACE_MARK))


def _wordpiece(vocabulary: Vocabulary) -> Encode:
    """The file marks the starts of words, where BERT marks what continues them."""
    ids = {
        token[1:] if token[0] == SPACE_MARK else f"##{token}": id
        for token, id in vocabulary.ids_of_kind(Kind.NORMAL).items()
    }
    model = {
        "type": "WordPiece",
        "vocab": ids | {"[UNK]": vocabulary.unknown},
        "unk_token": "[UNK]",
        "continuing_subword_prefix": "##",
        "max_input_chars_per_word": 100,
    }
    lowercase = vocabulary.setting("normalizer.lowercase", True)
    normalizer = {
        "type": "BertNormalizer",
        "clean_text": True,
        "handle_chinese_chars": True,
        "lowercase": lowercase,
        "strip_accents": vocabulary.setting("normalizer.strip_accents", lowercase),
    }
    return _compile(model, {"type": "BertPreTokenizer"}, normalizer)


def _unigram(vocabulary: Vocabulary) -> Encode:
    scores, normal = vocabulary.scores(), vocabulary.ids_of_kind(Kind.NORMAL)
    # Ids are places in this list. No text holds a space by then, so none matches the others.
    pieces = [
        (token if normal.get(token) == id else f" {id}", scores[id])
        for id, token in enumerate(vocabulary.tokens)
    ]
    steps: list[dict[str, Any]] = []
    if table := vocabulary.setting("precompiled_charsmap", []):
        encoded = base64.b64encode(bytes(byte & 0xFF for byte in table)).decode()
        steps.append({"type": "Precompiled", "precompiled_charsmap": encoded})
    if vocabulary.setting("remove_extra_whitespaces", False):
        steps += [_replace(" +", " "), {"type": "Strip", "strip_left": True, "strip_right": True}]
    if vocabulary.adds_space:
        steps.append({"type": "Prepend", "prepend": " "})
    normalizer = {"type": "Sequence", "normalizers": [*steps, _replace(" ", SPACE_MARK)]}
    model = {"type": "Unigram", "vocab": pieces, "unk_id": vocabulary.unknown}
    return _compile(model | {"byte_fallback": False}, None, normalizer)


def _sentencepiece(vocabulary: Vocabulary) -> Encode:
    """Of equal scores the leftmost pair joins first, which `tokenizers` has no way to say."""
    scores, ids = vocabulary.scores(), vocabulary.ids_of_kind(Kind.NORMAL)
    of_byte = {vocabulary.piece(id): id for id in vocabulary.ids_of_kind(Kind.BYTE).values()}
    ranks = {piece: -scores[id] for piece, id in ids.items()}
    # No piece joins any other character to the space after it, so words can be cached.
    joined = {
        char for it in ids if SPACE_MARK in it[1:] for char in re.findall("(.)(?=▁)", it, re.S)
    }
    word_start = re.compile(f"(?<![{re.escape(''.join(joined) + SPACE_MARK)}])(?={SPACE_MARK})")

    def encode_word(word: str) -> list[int]:
        found: list[int | None] = []
        for piece in _join_best_pairs(word, ranks):
            spelt = (
                [ids[piece]]
                if piece in ids
                else [of_byte.get(bytes([it])) for it in piece.encode()]
            )
            found += [vocabulary.unknown] if None in spelt else spelt
        return [id for id in found if id is not None]

    cached = lru_cache(1 << 14)(encode_word)

    def encode(text: str) -> list[int]:
        words = word_start.split((" " * vocabulary.adds_space + text).replace(" ", SPACE_MARK))
        return [id for it in words for id in (cached if len(it) < 32 else encode_word)(it)]

    return encode


def _join_best_pairs(word: str, ranks: dict[str, float]) -> list[str]:
    pieces, before = list(word), list(range(-1, len(word)))  # each piece lies where it starts
    heap: list[tuple[float, int, str]] = []

    def pair_at(left: int) -> str:
        right = left + len(pieces[left])
        return pieces[left] + pieces[right] if pieces[left] and right < len(word) else ""

    def offer(left: int) -> None:
        if left >= 0 and (pair := pair_at(left)) in ranks:
            heapq.heappush(heap, (ranks[pair], left, pair))

    for left in range(len(word)):
        offer(left)
    while heap:
        _, left, pair = heapq.heappop(heap)
        if pair_at(left) == pair:
            pieces[left + len(pieces[left])] = ""
            pieces[left], before[left + len(pair)] = pair, left
            offer(before[left])
            offer(left)
    return [piece for piece in pieces if piece]


ENCODERS = {
    "gpt2": _byte_level,
    "llama": _sentencepiece,
    "gemma4": _gemma4,
    "bert": _wordpiece,
    "t5": _unigram,
}


def _ranked_merges(vocabulary: Vocabulary) -> dict[str, Any]:
    ids = vocabulary.ids_of_kind(Kind.NORMAL, Kind.BYTE)
    merges = []
    for merge in vocabulary.array("merges", str):
        left, _, right = merge.partition(" ")
        # One that involves a special token can never apply, and `tokenizers` would refuse it.
        if left in ids and right in ids and left + right in ids:
            merges.append(merge)
    return {"type": "BPE", "vocab": ids, "merges": merges}


def _split(pattern: str) -> dict[str, Any]:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def _replace(pattern: str, content: str) -> dict[str, Any]:
    return {"type": "Replace", "pattern": {"Regex": pattern}, "content": content}


def _compile(model: object, words: object, normalizer: object = None) -> Encode:
    """Through JSON, which `tokenizers` reads alike before and after its 1.0 release."""
    tokenizers = require("tokenizers", "A model's tokeniser")
    document = {
        "version": "1.0",
        "added_tokens": [],
        "normalizer": normalizer,
        "pre_tokenizer": words,
        "model": model,
        "post_processor": None,
        "decoder": None,
    }
    try:
        pipeline = tokenizers.Tokenizer.from_str(json.dumps(document))
        pipeline = pipeline.compile() if hasattr(pipeline, "compile") else pipeline
    except Exception as error:  # before 1.0 it raises nothing narrower
        raise damaged(f"`tokenizers` refuses it ({error!s:.200})") from error
    return lambda text: list(pipeline.encode(text).ids)
