"""`Model` over a stand-in network: streaming, stopping, templates, the cache and refusals."""

import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

import anygemm as ag
from anygemm.llm import Model
from tests.llm.stand_in import babble, says, stand_in, write_chat_model
from tests.llm.vocabularies import byte_level, sentencepiece

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture
def networks(monkeypatch):
    return stand_in(monkeypatch)


@pytest.fixture
def load(networks, tmp_path):
    def load(context=None, **options):
        path = write_chat_model(tmp_path / f"{len(networks)}.gguf", **options)
        return Model(path, context=context), networks[-1]

    return load


def expected(model, prompt, count):
    ids = model.tokenize(prompt)
    for _ in range(count):
        ids.append(babble(ids))
    return bytes(ids[len(ids) - count :]).decode()


def answer(model, prompt, count):
    return "".join(model.generate(prompt, max_tokens=count))


def id_of(vocabulary, token):
    return vocabulary["tokenizer.ggml.tokens"].index(token)


def rendered(load, template, messages=HELLO, vocabulary=None):
    vocabulary = vocabulary or byte_level()
    model, network = load(vocabulary=vocabulary, template=template)
    answer(model, messages, 1)
    return "".join(vocabulary["tokenizer.ggml.tokens"][id] for id in network.last)


@pytest.mark.parametrize(("vocabulary", "first_byte"), [(byte_level(), 0), (sentencepiece(), 3)])
def test_an_emoji_in_four_tokens_is_one_piece(load, vocabulary, first_byte):
    model, network = load(vocabulary=vocabulary)
    script = [first_byte + byte for byte in "a🙂🙂".encode()]
    network.next_token = says(len(model.tokenize("Q")), script)
    assert list(model.generate("Q", max_tokens=9)) == ["a", "🙂", "🙂"]
    assert list(model.generate("Q", max_tokens=7)) == ["a", "🙂"]


@pytest.mark.parametrize("stop", ["<eos>", "<|im_end|>", "<bos>"])
def test_it_stops_by_id(load, stop):
    vocabulary = byte_level(eot_token_id=id_of(byte_level(), "<bos>"))
    model, network = load(vocabulary=vocabulary)
    markers = [id_of(vocabulary, token) for token in ("<|im_start|>", "<think>", stop)]
    network.next_token = says(1, [*b"<eos>\xff", *markers, *b"more"])
    assert answer(model, "Q", None) == "<eos>\ufffd<think>"


def test_sentencepiece_drops_the_space_that_opens_a_message(load):
    vocabulary = sentencepiece()
    model, network = load(vocabulary=vocabulary, template="{{ messages[0].content }}")
    script = [id_of(vocabulary, token) for token in ("▁", "a", "▁", "b", "</s>")]
    network.next_token = says(len(model.tokenize("Hello")), script)
    assert (answer(model, HELLO, 9), answer(model, "Hello", 9)) == ("a b", " a b")


@pytest.mark.parametrize("template", ["{{ bos_token }}Q{{ eos_token }}", "Q<eos>"])
def test_a_chat_has_one_bos(load, template):
    assert rendered(load, template, vocabulary=byte_level("llama-bpe")) == "<bos>Q<eos>"


def test_templates_get_what_transformers_gives(load):
    template = (
        "{% for m in messages %}\n  {% generation %}{{ m.content | tojson }}{%- endgeneration %}\n"
        "{% break %}{% endfor %}{{ tools is none }}{{ strftime_now('%Y') | length }}"
    )
    assert rendered(load, template, [{"role": "user", "content": "<"}] * 2) == '"<"True4'


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "refuses these messages: Roles must"),
        ("{{ messages.__class__.__name__ }}", "SecurityError"),
        ("{{ messages.pop() }}", "SecurityError"),
        ("{% if %}", "TemplateSyntaxError"),
        ("{{ 1 + 'a' }}", "TypeError"),
        (None, "has no chat template"),
    ],
)
def test_a_failing_template_leaves_plain_prompts(load, template, message):
    model, _ = load(template=template)
    with pytest.raises(ag.Error, match=message):
        model.generate(HELLO)
    assert answer(model, "Q", 3) == expected(model, "Q", 3)


def test_a_chat_runs_only_what_is_new(load):
    model, network = load()
    messages = [*HELLO, {"role": "assistant", "content": answer(model, HELLO, 5)}, *HELLO]
    held, network.runs = len(network.last), []
    second = answer(model, messages, 2)
    assert network.runs == [[len(network.last) - 1 - held], [1]]
    assert second == answer(load()[0], messages, 2)


def test_streams_survive_whatever_runs_between_their_tokens(load):
    model, _ = load()
    prompts, texts = ["QQ", "QQQ", "QQ", "RQ"], [""] * 4
    streams = [model.generate(prompt) for prompt in prompts]
    for turn in np.random.default_rng(0).integers(7, size=120):
        if turn < 4:
            texts[turn] += next(streams[turn])
        elif turn == 4:
            model.logits([1, 2, 3])
        elif turn == 5:
            model.generate_batch(["Q"] * len(texts[0]), max_tokens=2)
        else:
            next(model.generate("QQR"))
    assert texts == [expected(model, p, len(t)) for p, t in zip(prompts, texts, strict=True)]


def test_threads(load):
    model, _ = load()
    prompts = ["QQ", "QR", "QQQ", "V"]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda prompt: answer(model, prompt, 25), prompts))
    assert found == [expected(model, prompt, 25) for prompt in prompts]


@pytest.mark.parametrize("after", [1, 2, 4, 6])
@pytest.mark.parametrize("again", ["QQQQ", "QRRRR"])
@pytest.mark.parametrize("call", [lambda m: answer(m, "QRRRR", 9), lambda m: m.logits([1] * 9)])
def test_ctrl_c_leaves_the_cache_honest(load, after, again, call):
    model, network = load()
    answer(model, "QQQQ", 5)
    network.fail_at = after
    with pytest.raises(KeyboardInterrupt):
        call(model)
    assert answer(model, again, 8) == expected(model, again, 8)


def test_ctrl_c_while_an_answer_is_made_prints_nothing(load, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    model, printed = load()[0], []
    monkeypatch.setattr(sys, "unraisablehook", printed.append)
    monkeypatch.setattr("anygemm.llm.answers.Answer.__init__", interrupt)
    with suppress(KeyboardInterrupt):
        printed.append(model.generate("Q"))
    assert not printed


def test_a_cache_that_cannot_grow(load):
    model, network = load()
    before, network.room = answer(model, "QQQ", 4), 8
    with pytest.raises(MemoryError):
        model.generate_batch(["QQ", "R" * 9])
    assert answer(model, "QQQ", 4) == before


@pytest.mark.parametrize("parallel", [1, 2, 8])
def test_sequences_of_a_batch_stop_on_their_own(load, parallel):
    model, network = load()
    eos = id_of(byte_level(), "<eos>")
    network.next_token = lambda ids: eos if babble(ids) == ord("Z") else babble(ids)
    prompts = ["Q", "RRRRRRR", HELLO, "VW", "Q"]
    found = model.generate_batch(prompts, max_tokens=12, parallel=parallel)
    assert len(network.cache) == min(parallel, 5)
    assert max(map(len, network.runs)) == min(parallel, 5)
    assert found == [answer(model, prompt, 12) for prompt in prompts]
    assert len(set(map(len, found))) > 2
    assert model.generate_batch([]) == [] and model.generate_batch(["Q"], max_tokens=0) == [""]


def test_a_top_p_of_0_is_greedy(load):
    model, _ = load()
    found = model.generate("Q", max_tokens=9, temperature=100, top_k=0, top_p=0)
    assert "".join(found) == expected(model, "Q", 9)


def test_a_text_to_embed_takes_eos_and_a_prompt_does_not(load):
    model, network = load(vocabulary=byte_level(add_eos_token=True))
    network.embed = list
    assert model.embed(["Q"]) == [[*model.tokenize("Q"), id_of(byte_level(), "<eos>")]]


def test_seeds(load):
    model, _ = load()
    options = {"max_tokens": 12, "temperature": 100, "top_k": 0}
    alone = ["".join(model.generate("Q", seed=seed, **options)) for seed in (5, 6)]
    assert model.generate_batch(["Q", "Q"], seed=5, **options) == alone and alone[0] != alone[1]


def test_the_end_of_the_context(load):
    model, _ = load(context=8)
    assert answer(model, "Q" * 6, 3) == expected(model, "Q" * 6, 3)
    with pytest.warns(UserWarning, match="cut short, since the context of 8 tokens is full"):
        assert answer(model, "Q" * 6, None) == expected(model, "Q" * 6, 3)
    with pytest.raises(ValueError, match="The prompt has 9 tokens, and the context holds 8"):
        model.generate("Q" * 9)
    with pytest.raises(ag.Error, match="Prompt 1 has 9 tokens"):
        model.generate_batch(["Q", "Q" * 9])


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("", {}, "is empty"),
        ([], {}, "a str or a list of messages"),
        (HELLO[0], {}, "a str or a list of messages"),
        (["a", "b"], {}, "use `generate_batch`"),
        ([{"role": "user"}], {}, "a str content"),
        ("Q", {"max_tokens": -1}, "max_tokens"),
        ("Q", {"seed": 1.5}, "seed"),
        ("Q", {"temperature": float("nan")}, "temperature"),
        ("Q", {"temperature": "hot"}, "temperature"),
        ("Q", {"top_k": 0.9}, "top_k"),
        ("Q", {"top_p": -0.1}, "top_p"),
        ([{"role": "user", "content": "a\udcff"}], {}, "character 1 is"),
    ],
)
def test_bad_arguments_are_refused_before_the_first_read(load, prompt, options, message):
    with pytest.raises(ag.Error, match=message):
        load()[0].generate(prompt, **options)


@pytest.mark.parametrize("prompts", ["Hello", HELLO, None])
def test_a_batch_is_a_list_of_prompts(load, prompts):
    with pytest.raises(ag.Error, match="use `generate`"):
        load()[0].generate_batch(prompts)


def test_closing(load):
    model, network = load()
    with model:
        stream = model.generate("Q")
        next(stream)
    model.close()
    assert network.closed
    for call in (lambda: next(stream), lambda: model.generate("Q"), lambda: model.logits([1])):
        with pytest.raises(ag.Error, match="is closed"):
            call()


@pytest.mark.parametrize("module", ["tokenizers", "jinja2.sandbox"])
def test_a_missing_extra_is_named_before_the_upload(load, networks, monkeypatch, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=r"pip install 'anygemm\[llm\]'") as caught:
        load()
    assert isinstance(caught.value, ag.Error) and not networks

    model, _ = load(vocabulary={"tokenizer.ggml.model": "none"})
    assert len(model.logits([1, 2])) == 2
    with pytest.raises(ag.Error, match="has no vocabulary"):
        model.generate("Q")


def test_an_unknown_pre_tokeniser_is_named_before_the_upload(load, networks):
    with pytest.raises(ag.Error, match="mystery"):
        load(vocabulary=byte_level("mystery"))
    assert not networks
