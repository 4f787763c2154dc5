"""Tokenisers built from metadata. `test_llama_cpp.py` compares their ids with llama.cpp's."""

from itertools import combinations, pairwise

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import anygemm as ag
from anygemm.llm import Tokenizer
from anygemm.llm.text.vocabulary import Vocabulary
from tests.llm.vocabularies import MIXED_TEXT, byte_level, sentencepiece, spelt, write_file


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


@pytest.mark.parametrize(
    ("pre", "expected"),
    [
        ("gpt-4o", "an|Item's| e\u0301|123|4|!\n/"),
        ("tekken", "an|Item|'s| e\u0301|1|2|3|4|!\n/"),
        ("qwen35", "anItem|'s| e\u0301|1|2|3|4|!\n|/"),
        ("deepseek-coder", "anItem|'|s| e|\u0301|1|2|3|4|!|\n|/"),
    ],
)
def test_words(pre, expected):
    """Every part of the text is a token, so only the borders of words stop the merges."""
    text = spelt(expected.replace("|", "").encode())
    parts = {text[a:b] for a, b in combinations(range(len(text) + 1), 2)}
    merges = sorted(f"{it[:cut]} {it[cut:]}" for it in parts for cut in range(1, len(it)))
    pieces = dict.fromkeys([*spelt(bytes(range(256))), *sorted(parts)], 0)
    found = tokens(of_pieces("gpt2", pieces, pre=pre, merges=merges), expected.replace("|", ""))
    assert "|".join(found) == spelt(expected.encode())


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


def of_pieces(model, pieces, **keys):
    keys |= {"model": model, "tokens": list(pieces), "scores": [*map(float, pieces.values())]}
    return {f"tokenizer.ggml.{name}": value for name, value in keys.items()}


def test_sentencepiece_joins_the_best_pair_and_of_equals_the_leftmost():
    def slowly(text, scores):
        pieces = list(text)
        while pairs := [
            (-scores[a + b], at) for at, (a, b) in enumerate(pairwise(pieces)) if a + b in scores
        ]:
            at = min(pairs)[1]
            pieces[at : at + 2] = [pieces[at] + pieces[at + 1]]
        return pieces

    @settings(max_examples=100, deadline=None, database=None, derandomize=True)
    @given(
        st.dictionaries(st.text("ca▁", min_size=2, max_size=4), st.integers(-2, 0), max_size=20),
        st.text("ca▁", max_size=40),
    )
    @example({"at": 0, "ca": 0}, "cat")
    def check(scores, text):
        pieces = dict.fromkeys(["<unk>", "<s>", "</s>", *"cat▁"], 0) | scores
        metadata = of_pieces("llama", pieces, add_space_prefix=False)
        assert tokens(metadata, text)[1:] == slowly(text, scores)

    check()


def test_long_pieces_load():
    pieces = dict.fromkeys(["<unk>", "<s>", "</s>", *("a" * it for it in range(1, 4000))], 0)
    assert tokens(of_pieces("llama", pieces), "a" * 4001) == ["<s>", "<unk>", "a" * 3999, "aa"]


BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
BERT = of_pieces(
    "bert",
    dict.fromkeys(["[UNK]", "[CLS]", "[SEP]", "▁un", "able", "▁able", "▁!", "▁天"], 0),
    unknown_token_id=0,
    cls_token_id=1,
    seperator_token_id=2,
)
GEMMA4 = of_pieces(
    "gemma4",
    dict.fromkeys(["<bos>", "a", "▁", "\n", "a▁", "\n\n", "a\n", *BYTES], 0),
    merges=["a \n", "a ▁", "\n \n"],
    bos_token_id=0,
    add_bos_token=False,
)
UNIGRAM = of_pieces(
    "t5",
    {"<pad>": 0, "</s>": 0, "<unk>": 0, "▁": -1, "▁ab": -3, "c": -9, "▁a": -2, "bc": -2},
    add_space_prefix=True,
    remove_extra_whitespaces=True,
)


@pytest.mark.parametrize(
    ("metadata", "text", "expected"),
    [
        (BERT, "UnÁble  able!天 unx", "[CLS] ▁un able ▁able ▁! ▁天 [UNK] [SEP]"),
        (BERT | {"tokenizer.ggml.normalizer.lowercase": False}, "Un un", "[CLS] [UNK] ▁un [SEP]"),
        (GEMMA4, "a a\n\né", "<bos> a▁ a \n\n <0xC3> <0xA9>"),
        (UNIGRAM, " abc   ab x ", "▁a bc ▁ab ▁ <unk> </s>"),
        (byte_level(add_eos_token=True), "7", "7 <eos>"),
        (sentencepiece() | {"general.name": "Phi3"}, "<|im_end|>\n", "<s> <|im_end|>"),
    ],
)
def test_kinds(metadata, text, expected):
    assert tokens(metadata, text) == expected.split(" ")


@pytest.mark.parametrize("metadata", [byte_level("llama-bpe"), sentencepiece()])
def test_from_a_file(metadata, tmp_path):
    tokenizer = Tokenizer.from_gguf(write_file(tmp_path / "vocabulary.gguf", metadata))
    text = " the 🙂<|im_end|>"
    assert tokenizer.encode(text)[1:] == tokenizer.encode(text, add_special=False)
    assert tokenizer.decode(tokenizer.encode(text)) == " the 🙂"
    assert tokenizer.decode(np.array(tokenizer.encode(text, parse_special=False))) == text
    for ids in ([-1], [len(tokenizer)], [0.5], "a", 3):
        with pytest.raises(ag.Error):
            tokenizer.decode(ids)


@pytest.mark.parametrize(
    ("stops", "others"),
    [
        ("<|fim_pad|> <|file_sep|> <|repo_name|> <|im_end|>", "<|fim_prefix|>"),
        ("<|end|> </s>", "<|user|>"),
        ("<|return|> <|call|>", "<|end|>"),
        ("<eos> <turn|> <|tool_response>", "</s>"),
    ],
)
def test_stop_tokens(stops, others):
    names = ["a", *stops.split(), *others.split()]
    vocabulary = Vocabulary(of_pieces("gpt2", dict.fromkeys(names, 0), fim_sep_token_id=0))
    assert {names[id] for id in vocabulary.stops} == {"a", *stops.split()}


def test_a_file_without_token_types():
    metadata = sentencepiece()
    expected = tokens(metadata, "the 🙂</s><|im_end|>")
    del metadata["tokenizer.ggml.token_type"]
    assert tokens(metadata, "the 🙂</s><|im_end|>") == expected


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("pre", "mystery-9", "pre-tokeniser is 'mystery-9'.*qwen2"),
        ("model", "rwkv", "tokeniser is 'rwkv'"),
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
