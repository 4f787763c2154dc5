"""Graphs over stored weights and state, against float64."""

import numpy as np
import pytest

import anygemm as ag
from anygemm.core.op import F32, TensorSpec
from anygemm.core.ops.elementwise import Elementwise
from anygemm.core.terms import Call, Read
from anygemm.core.views import View
from anygemm.graph.builder import Builder
from anygemm.graph.fusion import in_waves
from anygemm.graph.memory import Workspace
from tests.oracle import Sample, gaussian


def builder(device):
    return Builder(Workspace(ag.device(device)._engine()))


def assert_near(found, want):
    assert np.linalg.norm(found - want) < 2e-3 * np.linalg.norm(want)


def normed(x, weight):
    x = x.astype(float)
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * weight


@pytest.mark.parametrize("tokens", [1, 40])
@pytest.mark.parametrize(
    ("device", "kinds"),
    [("sim:nvidia", ["linear"] * 2), ("sim:minimal", ["linear", "linear", "elementwise"])],
)
def test_a_feed_forward_block_is_two_products_where_there_are_bindings(device, kinds, tokens):
    g, x, weight = builder(device), gaussian(tokens, 64), gaussian(64)
    gate_up, down = Sample.random("Q8_0", 192, 64), Sample.random("Q4_0", 64, 96)
    h = g.input("x", x.shape, F32)
    both = g.linear(g.rms_norm(h, weight, 1e-5), gate_up.on(device))
    gate, up = g.slice(both, 1, slice(96)), g.slice(both, 1, slice(96, None))
    y = g.add(h, g.linear(g.multiply(g.elementwise("silu", gate), up), down.on(device)))
    executable = g.compile({"y": y})

    gate, up = np.split(normed(x, weight) @ gate_up.values.T, 2, axis=1)
    want = x + (gate * (1 + np.tanh(gate / 2)) / 2 * up) @ down.values.T
    assert_near(executable.run({"x": x})["y"], want)
    assert [step.kind for step in executable.steps] == kinds


def test_a_value_that_was_merged_keeps_its_own_meaning():
    g, x, weight = builder("sim:nvidia"), gaussian(3, 64), gaussian(64)
    sample = Sample.random("Q8_0", 64, 64)
    h = g.input("x", x.shape, F32)
    norm = g.rms_norm(h, weight, 1e-5)
    product = g.linear(norm, sample.on("sim:nvidia"))
    outputs = {"sum": g.add(product, h), "relu": g.elementwise("relu", product)}
    found = g.compile({**outputs, "product": product, "norm": norm}).run({"x": x})

    want = normed(x, weight) @ sample.values.T
    assert_near(found["norm"], normed(x, weight))
    assert_near(found["product"], want)
    assert_near(found["sum"], want + x)
    assert_near(found["relu"], np.maximum(want, 0))


@pytest.mark.parametrize("device", ["sim:nvidia", "vulkan"])
def test_products_of_one_input_run_abreast_on_scratch_of_their_own(device):
    g, x, weight = builder(device), gaussian(40, 256), gaussian(256)
    samples = {name: Sample.random(name, 32, 256) for name in ("Q4_K", "Q6_K")}
    norm = g.rms_norm(g.input("x", x.shape, F32), weight, 1e-5)
    outputs = {name: g.linear(norm, it.on(device)) for name, it in samples.items()}
    for name, found in g.compile(outputs).run({"x": x}).items():
        assert_near(found, normed(x, weight) @ samples[name].values.T)


def test_state_outlives_runs_and_executables():
    engine = ag.device("sim:minimal")._engine()
    memory, spec = engine.upload(np.zeros(16, np.uint8)), TensorSpec(View.contiguous((4,)), F32)

    def accumulate(specs):
        return Elementwise(specs["y"], (specs["x0"], specs["x1"]), Call("add", (Read(0), Read(1))))

    g = builder("sim:minimal")
    total = g.state(memory, spec)
    g.apply(accumulate, {}, y=total, x0=total, x1=g.input("x", (4,), F32))
    adding = g.compile({})
    for _ in range(3):
        adding.run({"x": np.arange(4, dtype=F32)})
    g = builder("sim:minimal")
    assert g.compile({"total": g.state(memory, spec)}).run({})["total"].tolist() == [0, 3, 6, 9]


def test_a_product_waits_for_a_bias_that_its_neighbour_makes():
    g, x = builder("sim:nvidia"), gaussian(1, 2048)
    first, second = Sample.random("Q8_0", 32, 2048), Sample.random("Q4_0", 32, 2048)
    h = g.input("x", x.shape, F32)
    bias = g.reshape(g.linear(h, first.on("sim:nvidia")), (32,))
    y = g.linear(h, second.on("sim:nvidia"), bias)
    assert [len(wave) for wave in in_waves(g.steps({"y": y}))] == [1, 1]
    assert_near(g.compile({"y": y}).run({"x": x})["y"], x @ (first.values + second.values).T)
