"""Each family beside a float64 reference that shares no code with it."""

import gguf
import numpy as np
import pytest

import anygemm as ag
from anygemm.core.ops.attention import PassShape
from anygemm.llm import Model
from anygemm.llm.models import MODELS
from anygemm.llm.network import Network
from tests.gguf_file.files import finish
from tests.llm.families import BERT, CASES, EXPERTS, ONE, VOCABULARY, write_family
from tests.llm.models import write_model
from tests.llm.reference import Reference, worst_error
from tests.oracle import simulated

BOUND = 5e-3


def load(path, device, context=None):
    with ag.open_gguf(path) as file:
        return Network(file, device, context)


def tokens(*shape):
    return np.random.default_rng(shape).integers(VOCABULARY, size=shape)


def test_every_architecture_has_a_case():
    assert {it.split()[0] for it in CASES} == MODELS.keys() - {"llama", "qwen2", "qwen3", "bert"}


@pytest.mark.parametrize(
    ("case", "device"),
    [*((it, "sim:apple") for it in CASES), ("gemma4", "sim:minimal"), ("gemma4", "sim:nvidia")],
)
def test_a_prompt_and_then_a_step_of_two_sequences(tmp_path, case, device):
    """The prompt passes every window and original context."""
    path, ids = write_family(tmp_path / "m.gguf", case, CASES[case]), tokens(2, 21)
    network, want = load(path, device), Reference(path).logits(ids)
    assert worst_error(network.prompt(ids[0, :20]), want[0, 19]) < BOUND
    at = [1, 0], [0, 20]
    assert worst_error(network.step(ids[at], *at), want[at]) < BOUND


@pytest.mark.parametrize(("device", "count"), [("sim:nvidia", 7), ("sim:apple", 10)])
def test_with_fragments_post_norms_join_the_next_product(tmp_path, device, count):
    network = load(write_family(tmp_path / "m.gguf", "gemma4", CASES["gemma4"]), device)
    steps = network._built(PassShape(1, 0, 1, 128), 0)
    labels = [it.labels[0] for it in steps[0].steps({"logits": steps[1]})]
    assert len(labels) == 5 + 4 * count + 2, labels


def test_longrope_takes_its_short_factors_in_a_short_context(tmp_path):
    path, ids = write_family(tmp_path / "m.gguf", "phi3", CASES["phi3 fused"]), tokens(6)
    found = load(path, "sim:minimal", 16).logits(ids)
    assert worst_error(found, Reference(path, 16).logits(ids)) < BOUND
    assert worst_error(found, Reference(path).logits(ids)) > 10 * BOUND


@pytest.mark.parametrize(
    ("case", "stacks"), [("qwen3moe", ["gate", "down"]), ("gpt-oss", ["gate", "up", "down"])]
)
def test_a_scale_for_each_expert(tmp_path, case, stacks):
    """As NVFP4 files have. It comes before any bias."""
    scales = {f"blk.0.ffn_{it}_exps.scale": (EXPERTS["expert_count"],) for it in stacks}
    path, ids = write_family(tmp_path / "m.gguf", case, CASES[case] | ONE, scales), tokens(3)
    assert worst_error(load(path, "sim:minimal").logits(ids), Reference(path).logits(ids)) < BOUND


def vector(size, mean=0.0):
    return np.random.default_rng(size).normal(mean, 0.3, size).astype(np.float32)


@pytest.mark.parametrize(
    "options",
    [
        {"tensors": {"blk.0.attn_k.bias": vector(32), "blk.0.ffn_down.bias": vector(64)}},
        {
            "architecture": "qwen2",
            "tensors": dict.fromkeys(f"blk.0.attn_{it}.bias" for it in "qkv"),
        },
        {
            "tensors": {
                "blk.0.attn_v.scale": vector(1, 2),
                "blk.0.attn_v.bias": vector(32),
                "blk.0.ffn_up.scale": vector(1, 3),
                "blk.0.ffn_up.input_scale": vector(1),
            }
        },
        {"metadata": {"rope.scaling.factor": 0.0, "rope.dimension_count": 8}},
        {"metadata": {"attention.sliding_window": 3}},
        {"hidden": 172, "width": 60, "format": "F16"},
    ],
    ids=["biases", "no-biases", "scales", "partial-rope", "window", "odd-widths"],
)
def test_ordinary_variations(tmp_path, options):
    path, ids = write_model(tmp_path / "m.gguf", layers=1, **options), tokens(6)
    assert worst_error(load(path, "sim:minimal").logits(ids), Reference(path).logits(ids)) < BOUND


@pytest.mark.parametrize(
    ("case", "keys", "pool"),
    [
        ("bert", BERT, lambda rows: rows.mean(0)),
        ("bert", BERT | ONE | {"pooling_type": 2}, lambda rows: rows[0]),
        ("qwen3", {"pooling_type": 3}, lambda rows: rows[-1]),
    ],
)
def test_embeddings_of_unequal_texts(tmp_path, case, keys, pool):
    """One is longer than a chunk, and the rest share a pass."""
    path = write_family(tmp_path / "m.gguf", case, keys)
    texts, reference = [tokens(it).tolist() for it in (5, 70, 1, 9)], Reference(path)
    want = np.array([pool(reference.hidden(it)) for it in texts])
    with Model(path, "sim:nvidia") as model:
        found = model.embed(texts)
        assert model.embed([]).shape == (0, 64)
    assert worst_error(found, want / np.linalg.norm(want, axis=1, keepdims=True)) < BOUND


def test_what_cannot_be_embedded_or_generated(tmp_path):
    bert = Model(write_family(tmp_path / "bert.gguf", "bert", BERT | ONE), "sim:minimal")
    for texts, message in (("one", "list of texts"), ([[1], []], "Text 1"), ([[1] * 129], "129")):
        with pytest.raises(ag.Error, match=message):
            bert.embed(texts)
    with pytest.raises(ag.Error, match="Use `embed`"):
        bert.logits([1])
    with pytest.raises(ag.Error, match="not an embedding model"):
        Model(write_model(tmp_path / "m.gguf", layers=1), "sim:minimal").embed([[1]])


def held_on_host(network):
    return sorted(name.split(".")[-2] for name, *_ in network._budget.on_host)


def test_tables_stay_on_the_host_and_a_tied_one_does_not(tmp_path):
    device = simulated("minimal", host_bytes=1 << 20)
    network = load(write_family(tmp_path / "m.gguf", "gemma4", CASES["gemma4"]), device)
    assert held_on_host(network) == ["per_layer_token_embd"]
    assert device._engine().backend._free_bytes[1] <= (1 << 20) - VOCABULARY * 4 * 34
    network.close()
    assert device._engine().backend._free_bytes[1] == 1 << 20


def test_experts_spill_first_and_the_fit_is_judged_by_what_is_free(tmp_path):
    keys = EXPERTS | {"expert_count": 64, "expert_feed_forward_length": 64}
    path, ids = write_family(tmp_path / "m.gguf", "qwen3moe", keys), tokens(3)
    device = simulated("minimal", memory_bytes=4 << 20, host_bytes=4 << 20)
    assert held_on_host(load(path, device)) == ["token_embd"]
    taken = ag.asarray(np.zeros(2400 << 10, np.uint8).view(np.float32), device)
    with pytest.warns(RuntimeWarning, match=r"of its 1\.6 MiB of weights stay in the host") as said:
        network = load(path, device)
    assert len(said) == 1 and {*held_on_host(network)} > {"token_embd"}
    assert all(it.endswith(("_exps", "embd")) for it in held_on_host(network))
    assert worst_error(network.logits(ids), Reference(path).logits(ids)) < BOUND
    del taken


def test_a_home_path_and_files_that_are_no_models(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    write_model(tmp_path / "m.gguf", layers=1, tensors={"blk.0.ffn_gate.weight": None})
    with pytest.raises(ag.Error, match=r"no tensor 'blk\.0\.ffn_gate\.weight', which its"):
        Model("~/m.gguf", "sim:minimal")
    for architecture, more, message in (
        ("llama", {"general.type": "adapter"}, "LoRA adapter"),
        ("mamba", {"tokenizer.ggml.model": "unheard-of"}, "architecture is 'mamba'"),
    ):
        writer = gguf.GGUFWriter(tmp_path / f"{architecture}.gguf", architecture)
        for key, value in more.items():
            writer.add_string(key, value)
        finish(writer)
        with pytest.raises(ag.Error, match=message):
            Model(tmp_path / f"{architecture}.gguf", "sim:minimal")
