"""Tokenisers, the float64 reference and whole models, against llama.cpp's recorded results."""

import json

import pytest

from anygemm.llm import Model
from anygemm.llm.text.tokenizer import Tokenizer
from anygemm.llm.text.vocabulary import Vocabulary
from tests.llm import anchors
from tests.llm.reference import Reference
from tests.llm.vocabularies import MIXED_TEXT

RECORDED = json.loads(anchors.RECORD.read_text())


@pytest.mark.parametrize("name", anchors.VOCABULARIES)
def test_token_ids(name):
    ids = Tokenizer(Vocabulary(anchors.VOCABULARIES[name])).encode(anchors.TEXT)
    assert anchors.digest(ids) == RECORDED["ids"][name]


@pytest.mark.parametrize("name", anchors.MODELS)
def test_perplexity(name, tmp_path):
    path = anchors.write_anchor(tmp_path / "model.gguf", name)
    with Model(path) as model:
        for logits, bound in ((Reference(path).logits, 1e-5), (model.logits, 1e-3)):
            found = anchors.perplexity(model, logits, MIXED_TEXT)
            assert found == pytest.approx(RECORDED["perplexities"][name], rel=bound)


def test_perplexity_notices_a_wrong_rotation(tmp_path):
    path = anchors.write_anchor(tmp_path / "model.gguf", "llama, rope_freqs")
    unscaled = Reference(path)
    del unscaled.tensors["rope_freqs.weight"]
    with Model(path) as model:
        found = anchors.perplexity(model, unscaled.logits, MIXED_TEXT)
    assert found != pytest.approx(RECORDED["perplexities"]["llama, rope_freqs"], rel=5e-3)


def test_greedy_text_is_the_reference_s(tmp_path):
    path = anchors.write_anchor(tmp_path / "model.gguf", "llama, rope_freqs")
    vocabulary, reference = Vocabulary(anchors.VOCABULARIES["llama-bpe"]), Reference(path)
    prompts, options = ["The mill", "The miller's wife"], {"max_tokens": 6, "temperature": 0}
    with Model(path) as model:
        expected = []
        for ids in map(model.tokenize, prompts):
            for _ in range(6):
                ids.append(int(reference.logits(ids)[-1].argmax()))
            expected.append(b"".join(map(vocabulary.piece, ids[-6:])).decode(errors="replace"))
        alone = ["".join(model.generate(prompt, **options)) for prompt in prompts]
        assert model.generate_batch(prompts, **options) == alone
    assert [text.rstrip("\ufffd") for text in alone] == [text.rstrip("\ufffd") for text in expected]
