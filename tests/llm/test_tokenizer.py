"""Tokenisers built from metadata. `test_llama_cpp.py` compares their ids with llama.cpp's."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import anygemm as ag
from anygemm.llm.tokenizer import Tokenizer
from anygemm.llm.vocabulary import Vocabulary
from tests.llm.vocabularies import MIXED_TEXT, byte_level, sentencepiece


def build(metadata):
    return Tokenizer(Vocabulary(metadata))


def tokens(metadata, text):
    tokenizer = build(metadata)
    return [tokenizer.vocabulary.tokens[id] for id in tokenizer.encode(text)]


@pytest.mark.parametrize(
    ("pre", "expected"),
    [("llama-bpe", ["123", "456", "7"]), ("qwen2", list("1234567")), ("smollm", list("1234567"))],
)
def test_digits(pre, expected):
    assert tokens(byte_level(pre, add_bos_token=False), "1234567") == expected


def test_a_missing_pre_tokeniser_warns():
    with pytest.warns(UserWarning, match="does not name its pre-tokeniser"):
        assert tokens(byte_level(None), "1234567") == ["123", "456", "7"]


@pytest.mark.parametrize(
    ("metadata", "text", "expected"),
    [
        (byte_level("llama-bpe"), "7", ["<bos>", "7"]),
        (byte_level("llama-bpe"), "<bos>7", ["<bos>", "7"]),
        (byte_level("llama-bpe"), "", ["<bos>"]),
        (byte_level("qwen2"), "7", ["7"]),
        (byte_level("qwen2", add_bos_token=True), "7", ["<bos>", "7"]),
        (byte_level("llama-bpe", bos_token_id=2**32 - 1), "7", ["7"]),
        (sentencepiece(), "<s>\n", ["<s>", "▁", "<0x0A>"]),
        (sentencepiece(add_space_prefix=False), "\n", ["<s>", "<0x0A>"]),
    ],
)
def test_one_bos(metadata, text, expected):
    assert tokens(metadata, text) == expected


@pytest.mark.parametrize("metadata", [byte_level(), sentencepiece(add_space_prefix=False)])
def test_pieces_spell_the_text(metadata):
    tokenizer = build(metadata)

    @settings(max_examples=60, deadline=None, database=None)
    @given(st.text(st.sampled_from([*MIXED_TEXT, *map(chr, range(256))])))
    def check(text):
        assert b"".join(map(tokenizer.vocabulary.piece, tokenizer.encode(text))).decode() == text

    check()


def test_pieces_whose_merges_would_take_gigabytes_are_refused():
    pieces = ["<unk>", "<s>", "</s>", *("a" * length for length in range(1, 4000))]
    metadata = {"model": "llama", "tokens": pieces, "scores": [0.0] * len(pieces)}
    with pytest.raises(ag.Error, match="far longer"):
        build({f"tokenizer.ggml.{name}": value for name, value in metadata.items()})


def test_a_file_without_token_types():
    metadata = sentencepiece()
    expected = tokens(metadata, "the 🙂</s><|im_end|>")
    del metadata["tokenizer.ggml.token_type"]
    assert tokens(metadata, "the 🙂</s><|im_end|>") == expected


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("pre", "mystery-9", "pre-tokeniser is 'mystery-9'.*qwen2"),
        ("model", "bert", "tokeniser is 'bert'"),
        ("pre", 3, "damaged: tokenizer.ggml.pre is 3"),
        ("tokens", [1, 2], "tokens is missing or has the wrong type"),
        ("tokens", [], "no tokens"),
        ("tokens", ["a" * 70_000], "token of 70,000 characters"),
        ("merges", None, "merges is missing"),
        ("token_type", [1], "has 1 entries"),
        ("eos_token_id", 10**6, "eos_token_id is 1000000"),
    ],
)
def test_refusals(key, value, message):
    with pytest.raises(ag.Error, match=message):
        build(byte_level() | {f"tokenizer.ggml.{key}": value})


@pytest.mark.parametrize(("text", "message"), [(b"a", "Only a str"), ("a\udc80", "character 1")])
def test_bad_text(text, message):
    with pytest.raises(ag.Error, match=message):
        build(byte_level()).encode(text)
