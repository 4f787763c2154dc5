"""The scheduler, the options of `generate` and speculation: on a stand-in, and then on a device."""

import json
from collections import Counter

import numpy as np
import pytest

import anygemm as ag
from anygemm.llm import Model, speculation
from anygemm.llm.kv_cache import Run
from anygemm.llm.passes import Passes
from anygemm.llm.request import Request
from anygemm.llm.sampling import Sampling
from tests.llm.anchors import write_anchor
from tests.llm.families import CASES, write_family
from tests.llm.reference import Reference
from tests.llm.stand_in import babble, says
from tests.llm.test_model import expected, load, networks  # noqa: F401
from tests.llm.vocabularies import byte_level, sentencepiece

# ruff: noqa: F811


def among(network, **logits):
    """Makes every step give these logits to some letters."""
    row = np.full(network.vocabulary, -100, np.float32)
    row[list(map(ord, logits))] = list(logits.values())
    network.logits_after = lambda ids: row


def text(model, prompt="Q", **options):
    return "".join(model.generate(prompt, **options))


@pytest.mark.parametrize(("grain", "room"), [(1, np.inf), (7, np.inf), (1, 200), (7, 200)])
def test_requests_come_and_go_in_any_cache(load, grain, room):
    model, network = load()
    network.cache.grain, network.room, rng = grain, room, np.random.default_rng(0)
    network.next_token = lambda ids: ids[-9] if len(ids) > 9 and len(ids) % 13 else babble(ids)
    texts = {}
    for _ in range(150):
        if rng.random() < 0.25:
            prompt = [81] * rng.choice([1, 70, 140]) + rng.integers(
                86, 91, rng.integers(9)
            ).tolist()
            answer = model.generate(prompt, max_tokens=rng.integers(1, 40))
            texts[answer] = prompt, []
            answer.start()
        if texts and rng.random() < 0.05:
            rng.choice(list(texts)).close()
        model.scheduler.step()
        for answer, (_, pieces) in texts.items():
            pieces.append(answer.poll())
    for answer, (ids, pieces) in texts.items():
        found = "".join([*pieces, *answer])
        for _ in found:
            ids.append(network.next_token(ids))
        assert answer.tokens == list(found.encode()) == ids[answer.usage.prompt_tokens :]
    assert sum(it.finish_reason == "length" for it in texts) > 25
    assert any(it.usage.accepted_tokens for it in texts)
    model.scheduler.forget()
    assert not any(network.cache.values())


def test_generators_that_take_turns_run_nothing_twice(load):
    model, network = load()
    streams = [model.generate(it * 20, max_tokens=30, speculate="off") for it in "QRV"]
    assert len(list(zip(*streams, strict=True))) == 30
    assert sum(map(sum, network.runs)) == 3 * (20 + 29)


def test_an_unread_generator_soon_rests(load):
    model, network = load()
    next(unread := model.generate("R", speculate="off"))
    text(model, max_tokens=60, speculate="off")
    assert sum(map(sum, network.runs)) <= 60 + 17 and not unread.finish_reason


def test_a_long_prompt_runs_beside_decoding(load):
    model, network = load()
    next(first := model.generate("R", speculate="off"))
    next(model.generate("Q" * 150))
    assert network.runs == [[1], [1], [1, 63], [1, 63], [1, 24]] and len(first.poll()) == 4


def test_a_common_start_runs_once(load):
    model, network = load()
    prompts, network.chunk = ["Q" * 170 + it for it in "RVWX"], 100
    assert model.generate_batch(prompts, max_tokens=1) == [expected(model, it, 1) for it in prompts]
    assert sum(map(sum, network.runs)) == 171 + 3


@pytest.mark.parametrize(
    ("stop", "pieces", "reason"),
    [
        ("abc", ["x", "a", "abd"], "stop"),
        (["é", "bd"], ["x", "a", "a"], "stop"),
        ("éa!", [*"xaabdabc", "éa"], "length"),
    ],
)
def test_a_stop_string_spans_tokens_and_is_never_shown(load, stop, pieces, reason):
    model, network = load()
    network.next_token = says(1, "xaabdabcéa".encode())
    answer = model.generate("Q", stop=stop, max_tokens=11)
    assert (list(answer), answer.finish_reason) == (pieces, reason)


def test_penalties_and_biases(load):
    model, network = load()
    among(network, Q=3.5, R=3, V=1)
    greedy = {"temperature": 0, "max_tokens": 5}
    assert text(model, repeat_penalty=2, **greedy) == "RQQQQ"
    assert text(model, presence_penalty=2.7, **greedy) == "QRVQQ"
    assert text(model, frequency_penalty=1.1, **greedy) == "QRQRQ"
    assert text(model, logit_bias={81: -np.inf, 86: 2.5}, **greedy) == "VVVVV"
    assert set(text(model, min_p=0.5, temperature=1, max_tokens=50, seed=0)) == {"Q", "R"}
    assert text(model, top_p=0, max_tokens=9) == "Q" * 9


@pytest.mark.filterwarnings("error")
def test_numpy_scalars_are_numbers(load):
    model, _ = load()
    options = {"temperature": np.float16(1e-5), "top_k": np.uint8(200), "seed": np.uint8(255)}
    found = model.generate_batch(["Q" * 99] * 2, max_tokens=np.int8(50), **options)
    assert found == [expected(model, "Q" * 99, 50)] * 2


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([1, 9999], {}, "ids.1. is 9999"),
        ([1, 2.5], {}, "integers"),
        ("Q", {"stop": [""]}, "none empty"),
        ("Q", {"logprobs": 21}, "from 0 to 20"),
        ("Q", {"repeat_penalty": 0}, "above 0"),
        ("Q", {"logit_bias": {9999: 1}}, "the id 9999"),
        ("Q", {"logit_bias": {1: np.nan}}, "A value of logit_bias"),
        ("Q", {"json_schema": {"type": "thing"}}, "schema cannot be kept"),
        ("Q", {"json_schema": {"uniqueItems": True}}, "uniqueItems"),
        ("Q", {"json_schema": {}, "stop": "}"}, "cut JSON short"),
        ("Q", {"speculate": True}, "speculate is"),
    ],
)
def test_refusals(load, prompt, options, message):
    with pytest.raises(ag.Error, match=message):
        load()[0].generate(prompt, **options)


@pytest.mark.parametrize("vocabulary", [byte_level(), sentencepiece()])
def test_a_finished_answer_keeps_to_its_schema(load, vocabulary):
    model, network = load(vocabulary=vocabulary)
    network.logits_after = lambda ids: np.zeros(network.vocabulary)
    pair = {"type": "object", "additionalProperties": False, "required": ["née", "n"]}
    pair["properties"] = {"née": {"enum": ["a b", None]}, "n": {"enum": [1, 25]}}
    schema = {"type": "array", "items": pair, "minItems": 4, "maxItems": 4}
    for seed in range(3):
        answer = model.generate("Q", json_schema=schema, seed=seed)
        items = json.loads("".join(answer))
        assert len(items) == 4 and answer.finish_reason == "stop" and answer.usage.accepted_tokens
        assert all(
            len(it) == 2 and it["née"] in ("a b", None) and it["n"] in (1, 25) for it in items
        )


@pytest.mark.parametrize("drafter", ["n-grams", "model"])
def test_drafts_leave_the_distribution_as_it_was(load, networks, tmp_path, drafter):
    """A Markov chain, whose every transition is counted."""
    (model, network), letters = load(), [81, 82, 86]
    chain = np.array([[0.04, 0.9, 0.06], [0.05, 0.05, 0.9], [0.85, 0.1, 0.05]])

    def following(chain):
        rows = np.full((3, network.vocabulary), -100.0)
        rows[:, letters] = np.log(chain)
        return lambda ids: rows[letters.index(ids[-1])]

    network.logits_after, network.weight_bytes, network.tensors = following(chain), 100, 100
    options = {"temperature": 1, "top_p": 1, "max_tokens": 250, "speculate": "auto"}
    if drafter == "model":
        model.generate("Q", **(options := options | {"speculate": tmp_path / "0.gguf"}))
        networks[1].logits_after = following(chain**0.8)
    answers = [model.generate("Q", seed=seed, **options) for seed in range(6)]
    texts = ["".join(it) for it in answers]
    drafted, accepted = np.sum([it.usage[3:] for it in answers], axis=0)
    assert 300 < accepted < drafted - 100
    pairs = Counter(it[at : at + 2] for it in texts for at in range(len(it) - 1))
    counts = np.array([[pairs[a + b] for b in "QRV"] for a in "QRV"])
    wanted = counts.sum(axis=1, keepdims=True) * chain
    assert ((counts - wanted) ** 2 / wanted).sum() < 22.5  # χ² of 6 degrees, at 0.001
    assert texts[0] == text(model, seed=0, **options | {"speculate": "off"})


def test_a_draft_model_has_the_same_vocabulary(load, networks, tmp_path):
    (model, _), _ = load(), load(vocabulary=sentencepiece())
    with pytest.raises(ag.Error, match="vocabularies differ"):
        model.generate("Q", speculate=tmp_path / "1.gguf")
    assert len(networks) == 2


def test_drafting_backs_off(load):
    model, network = load()
    list(model.generate("Q", max_tokens=200))
    assert sum(it > [1] for it in network.runs) < 15
    network.next_token, network.runs = lambda ids: 81, []
    list(model.generate("Q", max_tokens=200))
    assert len(network.runs) < 25
    network.runs = []
    model.generate_batch(["Q"] * 9, max_tokens=20, parallel=9)
    assert max(map(max, network.runs)) == 1


@pytest.mark.parametrize("sequences", [1, 3, 16])
def test_every_pass_is_one_that_is_recorded_ahead(sequences):
    passes, rng = Passes(4096, 1024, sequences), np.random.default_rng(0)
    recorded = set(passes.all())
    assert len(recorded) < 80
    for _ in range(1000):
        most = rng.choice([1, 3, 20, 1024 // sequences])
        counts = rng.integers(1, most + 1, rng.integers(sequences) + 1).tolist()
        runs = [Run(0, int(2 ** rng.uniform(0, 11.5)), it) for it in counts]
        shape, wanted = found = passes.of(runs)
        assert found in recorded and shape.depth >= max(it.start + it.tokens for it in runs)
        assert shape.singles >= counts.count(1) and (wanted or shape.tokens) >= len(runs)
        assert shape.tokens >= sum(counts)
        assert not shape.chunks or shape.chunks > len(counts) - counts.count(1)


def test_on_a_device(tmp_path, monkeypatch):
    """Prepared, with a full cache, shared pages and drafts, beside `logits`."""
    path = write_anchor(tmp_path / "m.gguf", "qwen3")
    monkeypatch.setattr(speculation.PassCost, "on", lambda caps: speculation.PassCost(0.5, 0))
    with Model(path, "vulkan", context=80) as model:
        network = model.scheduler.network
        monkeypatch.setattr(
            network, "reserve", lambda n, is_final: network.cache.reserve([192], 64, True)
        )
        model.prepare(3)
        recorded = set(network._executables.values())
        prompts = [[81, 82, 86] * 22 + [90] * count for count in range(3)]
        options = {"temperature": 0, "max_tokens": 5, "logprobs": 2, "logit_bias": {81: 9, 82: 9}}
        answers = [model.generate(it, **options) for it in prompts]
        for answer in answers:
            answer.start()
        texts = ["".join(it) for it in answers]
        assert set(network._executables.values()) == recorded
        assert answers[1].usage.cached_tokens > 60 and any(
            it.usage.drafted_tokens for it in answers
        )
        model.scheduler.forget()
        assert network.cache.pages_in_use == 0
        answer, logits = answers[2], model.logits(prompts[2] + answers[2].tokens)[-6:-1]
        assert model.detokenize(answer.tokens) == texts[2]
        assert answer.tokens == (81 + logits[:, 81:83].argmax(axis=1)).tolist()
        for found, row in zip(answer.logprobs, logits, strict=True):
            row = row - np.log(np.exp(row).sum())
            assert list(found.top) == np.argsort(-row)[:2].tolist()
            assert found.logprob == pytest.approx(row[found.id], abs=0.02)


def test_a_draft_model_and_a_schema_over_a_q8_0_cache(tmp_path, monkeypatch):
    path = write_anchor(tmp_path / "m.gguf", "qwen3")
    monkeypatch.setattr(speculation.PassCost, "best_count", lambda _, odds, *__: min(len(odds), 3))
    prompt, schema = [81, 82, 86, 90], {"type": "array", "items": {"type": "boolean"}}
    with Model(path, "vulkan", context=64, kv_cache="q8_0") as model:
        answer = model.generate(prompt, max_tokens=6, seed=1, logprobs=0, speculate=path)
        list(answer)
        assert answer.usage.accepted_tokens == answer.usage.drafted_tokens == 3  # it is its own
        rows = Reference(path).logits(prompt + answer.tokens)[len(prompt) - 1 : -1]
        wanted = rows[range(6), answer.tokens] - np.logaddexp.reduce(rows, axis=1)
        np.testing.assert_allclose([it.logprob for it in answer.logprobs], wanted, atol=0.05)
        assert model.scheduler.network.cache.layer(0)[1].dtype == np.int32

        schema |= {"minItems": 1, "maxItems": 1}
        text = "".join(model.generate(prompt, seed=1, json_schema=schema, speculate=path))
        assert text in ("[true]", "[false]")
    with pytest.raises(ValueError, match="kv_cache"):
        Model(path, "sim:nvidia", kv_cache="q4_0")


@pytest.mark.parametrize("case", ["qwen35", "phi3 fused"])
def test_drafts_are_taken_back_from_recurrent_and_sliding_layers(tmp_path, case):
    path = write_family(tmp_path / "m.gguf", case, CASES[case])
    reference, scheduler = Reference(path), Model(path, "sim:nvidia").scheduler
    ids = np.random.default_rng(0).integers(80, size=20).tolist()
    for _ in range(9):
        ids.append(int(reference.logits(ids)[-1].argmax()))
    rights = iter([1, 0, 2, 0, 0])

    def drafter(request, most, sequences):
        right = next(rights)
        return [id ^ (at >= right) for at, id in enumerate(ids[len(request.ids) :][: min(most, 2)])]

    drafter.is_keen = lambda *_: True
    request = Request(ids[:20], Sampling(0, logprobs=0), 0, len(ids), drafter=drafter)
    scheduler.submit(request)
    scheduler.advance(request, len(ids))
    assert (request.error, request.ids, request.accepted) == (None, ids, 3)
    wanted = -np.log(
        np.exp((rows := reference.logits(ids)[19:-1]).T - rows.max(axis=1)).sum(axis=0)
    )
    np.testing.assert_allclose([it.logprob for it in request.logprobs], wanted, atol=0.02)


def test_steps_that_run_ahead_keep_their_penalties_and_a_recurrent_state(tmp_path):
    path = write_family(tmp_path / "m.gguf", "qwen35", CASES["qwen35"])
    reference, scheduler = Reference(path), Model(path, "sim:nvidia").scheduler
    scheduler.network.runs_ahead, ids = True, [3, 14, 15]
    for _ in range(5):
        row = reference.logits(ids)[-1]
        row[ids[3:]] -= 99
        ids.append(int(row.argmax()))
    sampling = Sampling(0, presence_penalty=99)
    first, second = (
        Request(ids[:3], sampling, 0, 20, ids[6:7]),
        Request([*ids[:7], 9], sampling, 0, 9),
    )
    for request in (first, second):
        scheduler.submit(request)
        scheduler.advance(request, 20)
    assert (first.ids, first.finish_reason, second.cached) == (ids[:6], "stop", 7)
    assert second.ids[-1] == reference.logits(second.ids[:-1])[-1].argmax()


def test_ids_that_pass_the_context_cost_no_other_sequence_its_cache(tmp_path):
    with Model(write_anchor(tmp_path / "m.gguf", "qwen3"), "sim:nvidia", context=8) as model:
        text(model, [81, 82, 86], max_tokens=1)
        with pytest.raises(ValueError, match="context holds 8"):
            model.logits([81] * 9)
        assert model.scheduler.network.cache.pages_in_use == 1
