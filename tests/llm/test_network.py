"""Whole models on every back end, against float64."""

import numpy as np
import pytest

import anygemm as ag
from anygemm.core.errors import ArgumentError
from anygemm.kernels.matmul.base import Product
from anygemm.llm.network import Network
from tests.kernels.test_products import validate
from tests.llm.models import write_model
from tests.llm.reference import Reference, worst_error
from tests.oracle import Sample, caps_of, simulated

BOUND = 3e-3
DEVICES = ["sim:nvidia", "sim:rdna3", "sim:minimal", "vulkan", "webgpu"]
LLAMA_3 = {"rope_freqs.weight": np.geomspace(1, 8, 8, dtype=np.float32)}


@pytest.fixture
def load(tmp_path):
    def load(device, *args, context=None, **options):
        path = write_model(tmp_path / "model.gguf", *args, **options)
        with ag.open_gguf(path) as file:
            return Network(file, device, context), Reference(path)

    return load


def tokens(*shape):
    return np.random.default_rng(shape).integers(80, size=shape)


def shaders_of(network):
    ops = [op for it in network._executables.values() for op in it.ops]
    return [it.shader for op in ops for it in network._engine.plan(op).dispatches]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen3"])
def test_a_prompt_and_then_steps(load, device, architecture):
    network, reference = load(device, architecture)
    ids = tokens(23)
    want = reference.logits(ids)
    bound = 5e-2 if network.precision == "int8" else BOUND  # some GPUs' default
    assert worst_error(network.logits(ids[:21]), want[:21]) < bound
    for at in (21, 22):
        assert worst_error(network.step([ids[at]], [0], [at]), want[at, None]) < bound
    if device.startswith("sim"):
        for shader in set(shaders_of(network)):
            validate(shader.program())


@pytest.mark.parametrize("precision", ["f32", "int8"])
def test_the_precision_reaches_every_product(tmp_path, precision, monkeypatch):
    monkeypatch.setenv("ANYGEMM_DISABLE", "coopmat")
    path, ids = write_model(tmp_path / "model.gguf", layers=1), tokens(19)
    with ag.open_gguf(path) as file:
        network = Network(file, "sim:nvidia", precision=precision)
        with pytest.raises(ArgumentError, match="no precision 'int4'"):
            Network(file, "sim:nvidia", precision="int4")
    want, bound = Reference(path).logits(ids), 3e-2 if precision == "int8" else BOUND
    assert worst_error(network.prompt(ids[:18]), want[17]) < bound
    assert worst_error(network.step(ids[18:], [0], [18]), want[18:]) < bound
    products = [it.kernel for it in shaders_of(network) if isinstance(it, Product)]
    assert {kernel.precision for kernel in products} == {precision}


@pytest.mark.parametrize("device", ["sim:nvidia", "sim:minimal", "vulkan"])
@pytest.mark.parametrize(
    "options",
    [
        {"tensors": LLAMA_3, "tied": True},
        {"metadata": {"rope.scaling.type": "linear", "rope.scaling.factor": 4.0}},
        {"heads": 7, "kv_heads": 1, "head": 96, "formats": {"attn_v": "Q5_0", "ffn_up": "F16"}},
        {"heads": 2, "kv_heads": 2, "head": 256},
        {"heads": 6, "kv_heads": 2, "head": 24, "width": 72, "hidden": 40, "format": "F32"},
    ],
    ids=["llama-3", "stretched", "mixed", "wide-heads", "ragged"],
)
def test_variants(load, device, options):
    network, reference = load(device, layers=1, **options)
    ids = tokens(19)
    want = reference.logits(ids)
    assert worst_error(network.prompt(ids[:18]), want[17]) < BOUND
    assert worst_error(network.step(ids[18:], [0], [18]), want[18:]) < BOUND


@pytest.mark.parametrize("device", ["sim:nvidia", "vulkan"])
def test_sequences_of_their_own_lengths(load, device):
    """Prompts pass a chunk, steps pass a turn of attention, and the last fills the context."""
    network, reference = load(device, "qwen3", layers=1, context=267)
    ids, lengths = tokens(3, 267), [265, 1, 127]
    want = reference.logits(ids)
    for slot, length in enumerate(lengths):
        first = length // 3
        if first:
            network.prompt(ids[slot, :first], slot)
        found = network.prompt(ids[slot, first:length], slot, first)
        assert worst_error(found, want[slot, length - 1]) < BOUND
    for more, slots in enumerate(([2, 0, 1], [0, 2])):
        at = [lengths[slot] + more for slot in slots]
        assert worst_error(network.step(ids[slots, at], slots, at), want[slots, at]) < BOUND


def test_norms_and_gates_are_pre_passes_on_the_matrix_cores(load):
    sizes = {"layers": 1, "width": 256, "hidden": 512, "heads": 4, "head": 64}
    device = simulated("nvidia", multiprocessors=2)
    network, reference = load(device, "qwen3", "Q4_K", {"ffn_down": "Q6_K"}, **sizes)
    assert worst_error(network.logits(tokens(64)), reference.logits(tokens(64))) < BOUND
    shaders = shaders_of(network)
    names = {it.name for it in shaders}
    assert {"attend_prompt", "prepare"} <= names and not names & {"rows", "elementwise"}
    for shader in set(shaders):
        validate(shader.program())


def test_a_decode_layer_is_five_dispatches(load):
    network, _ = load("sim:nvidia", "qwen3", "Q4_K", width=256, hidden=512, heads=4, head=64)
    network.step([1], [0], [0])
    assert len(shaders_of(network)) == 1 + 2 * 5 + 1


def test_the_cache_grows_as_it_fills_and_keeps_what_it_holds(load):
    network, reference = load("sim:minimal", layers=1, context=500)
    cache, ids = network._loaded.cache, tokens(6)
    network.prompt(ids[:5])
    before = cache.nbytes
    for slot in range(1, 18):
        network.step([slot], [slot], [0])
    assert before < cache.nbytes < 18 * 500 * 2 * 2 * 16 * 2 / 2
    assert worst_error(network.step(ids[5:], [0], [5]), reference.logits(ids)[5:]) < BOUND


@pytest.mark.parametrize("device", ["sim:nvidia", "sim:minimal", "vulkan"])
def test_a_residual_beyond_f16(load, device):
    table = Sample.encoding(np.full((80, 64), 40000), "F16")
    down = Sample.encoding(np.random.default_rng(0).normal(0, 2e4, (64, 96)), "F32")
    large = {"token_embd.weight": table, "blk.0.ffn_down.weight": down}
    network, reference = load(device, tensors=large)
    assert worst_error(network.logits(tokens(17)), reference.logits(tokens(17))) < BOUND


@pytest.mark.parametrize("device", ["sim:nvidia", "sim:minimal", "vulkan", "webgpu"])
def test_a_key_beyond_f16_is_an_error_even_where_it_scores_minus_infinity(load, device):
    key, query = np.zeros((2, 16), np.float32), np.zeros((8, 16), np.float32)
    key[:, 7], query[:, 7] = 6.6e4, -50  # this element hardly turns
    biases = {"blk.0.attn_k.bias": key.ravel(), "blk.0.attn_q.bias": query.ravel()}
    with pytest.raises(ag.Error, match="not finite"):
        load(device, "qwen2", tensors=biases, layers=1)[0].prompt([1, 2])


def test_a_cache_may_fill_a_binding_exactly(load):
    network, reference = load(simulated("minimal", max_binding_bytes=128 << 10), layers=1)
    network.reserve(2)
    assert network._loaded.cache.nbytes == 128 << 10
    assert worst_error(network.prompt([5, 6], 1), reference.logits([5, 6])[1]) < BOUND


def test_closing_in_the_middle_of_a_pass(load):
    network, _ = load(simulated("minimal"), layers=1)
    network.prompt([1])
    network._engine.backend.replay = lambda _: network.close()
    with pytest.raises(ag.Error, match="closed"):
        network.prompt([1])


def test_a_step_is_recorded_once(load):
    network, _ = load("sim:minimal", layers=1)
    for position in range(5):
        network.step([position], [0], [position])
    assert len(network._executables) == 1


def test_a_tied_table_is_uploaded_once_and_close_frees_everything(load):
    device = simulated("minimal")
    backend, live = device._engine().backend, set()
    allocate, free = backend.allocate, backend.free
    backend.allocate = lambda nbytes: live.add(buffer := allocate(nbytes)) or buffer
    backend.free = lambda buffer: live.discard(buffer) or free(buffer)
    network, _ = load(device, tied=True)
    network.prompt([1, 2, 3])
    tables = [step.weight for step in network.last_pass().steps if getattr(step, "weight", None)]
    assert tables[0] is tables[-1] and len(live) > 10
    del tables
    network.close()
    assert len(live) <= 1
    with pytest.raises(ag.Error, match="closed"):
        network.prompt([1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"architecture": "gemma2"}, "'gemma2'.*llama, qwen2, qwen3"),
        ({"metadata": {"expert_count": 8}}, "expert_used_count is None"),
        ({"metadata": {"rope.scaling.type": "dynamic"}}, "'dynamic'"),
        ({"metadata": {"rope.dimension_count": 18}}, "turns 18 elements of a head of 16"),
        ({"metadata": {"block_count": "two"}}, "block_count is 'two'"),
        ({"metadata": {"block_count": 2**31 - 1}}, "no tensor 'blk.2.attn_norm.weight'"),
        ({"metadata": {"feed_forward_length": 128}}, r"ffn_gate.weight' has shape \(96, 64\)"),
        ({"metadata": {"attention.causal": 0}}, "causal is 0"),
        ({"metadata": {"attention.max_alibi_bias": 8.0}}, "max_alibi_bias is 8"),
        ({"kv_heads": 3}, "equal groups"),
        ({"tensors": {"blk.1.ffn_norm.weight": None}}, "no tensor 'blk.1.ffn_norm.weight'"),
        ({"tensors": {"blk.0.ffn_norm.bias": np.ones(64, "f4")}}, "leave out.*ffn_norm.bias"),
        ({"context": 513}, "trained on 512"),
        ({"context": 0}, "positive number"),
        ({"tensors": {"token_embd.weight": np.ones((), np.float32)}}, r"has shape \(\)"),
    ],
)
def test_refused_before_any_upload(load, options, message):
    device = simulated("minimal")
    device._engine().backend.allocate = None
    with pytest.raises(ag.Error, match=message):
        load(device, **options)


def test_what_will_not_fit_is_said_beforehand(load):
    device = simulated("minimal", memory_bytes=600 << 10)
    with pytest.raises(MemoryError, match=r"needs 0\.\d MiB.*context of 512"):
        load(device, hidden=512)
    network, reference = load(simulated("minimal", max_binding_bytes=100 << 10))
    with pytest.raises(ag.Error, match="for 2 sequences"):
        network.reserve(2)
    assert worst_error(network.logits([5, 6]), reference.logits([5, 6])) < BOUND


@pytest.mark.parametrize(
    ("ids", "start", "message"),
    [
        ([], 0, "one or more integers"),
        ([1.5], 0, "one or more integers"),
        ([[1]], 0, "one or more integers"),
        ([3, 80], 0, r"ids\[1\] is 80"),
        ([1] * 9, 0, "9 tokens, and the context holds 8"),
        ([1], 1, "cannot go on from 1 positions"),
    ],
)
def test_bad_tokens(load, ids, start, message):
    with pytest.raises(ag.Error, match=message):
        load("sim:minimal", context=8)[0].prompt(ids, 0, start)


def test_the_matrix_cores_attend_on_a_gpu(load):
    network, _ = load("vulkan", heads=4, head=64)
    network.prompt(tokens(32))
    on_cores = "attend_staged" in {shader.name for shader in shaders_of(network)}
    assert on_cores == (caps_of("vulkan").kind != "cpu" and bool(caps_of("vulkan").tiles))
