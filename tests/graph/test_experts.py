"""A routed feed-forward, against float64."""

import numpy as np
import pytest

import anygemm as ag
from anygemm.core.op import F32
from anygemm.graph.experts import Stack, routed_feed_forward
from anygemm.measure.harness import Harness
from anygemm.runtime import verification
from tests.graph.test_builder import assert_near, builder, normed
from tests.ops.test_experts import stack
from tests.oracle import ACTIVATIONS, Sample, gaussian, simulated

EXPERTS, SLOTS, WIDTH, HIDDEN = 6, 3, 128, 96


def expected(x, logits, gate_up, down, activation, biases=(0, 0), scales=1):
    both = np.einsum("tk,enk->ten", x, gate_up.values) + biases[0]
    gate, up = np.split(both, 2, axis=-1)
    if activation == "clamped_swiglu":
        gate = np.minimum(gate, 7)
        hidden = gate / (1 + np.exp(-1.702 * gate)) * (up.clip(-7, 7) + 1)
    else:
        hidden = ACTIVATIONS[activation](gate) * up
    shares = np.zeros(logits.shape)
    for own, row in zip(shares, logits.astype(float), strict=True):
        best = sorted(range(EXPERTS), key=lambda it: -row[it])[:SLOTS]
        own[best] = np.exp(row[best] - row.max()) / np.exp(row[best] - row.max()).sum()
    each = np.einsum("tek,enk->ten", hidden, down.values) + biases[1]
    return np.einsum("te,ten->tn", shares * scales, each)


def operands(tokens):
    logits = gaussian(tokens, EXPERTS).round()  # with ties, and both zeros
    logits[:, 0] = -np.inf
    stacks = stack("Q8_0", EXPERTS, 2 * HIDDEN, WIDTH), stack("Q4_0", EXPERTS, WIDTH, HIDDEN)
    return gaussian(tokens, WIDTH), logits, *stacks


@pytest.mark.parametrize(
    ("device", "tokens", "kernels"),
    [
        ("sim:nvidia", 1, "one_pass one_pass"),
        ("small", 2, "one_pass one_pair"),
        ("small", 16, "group prepare direct group prepare direct add_slots"),
        ("small", 17, "route group prepare direct group prepare direct add_slots"),
        ("sim:minimal", 1, None),
        ("sim:minimal", 24, None),
        ("webgpu", 1, "route matvec matvec"),
    ],
)
def test_a_norm_before_and_a_residual_after(device, tokens, kernels):
    device = simulated("nvidia", multiprocessors=1) if device == "small" else device
    g, (x, logits, gate_up, down), weight = builder(device), operands(tokens), gaussian(WIDTH)
    h, router = g.input("x", x.shape, F32), g.input("logits", logits.shape, F32)
    stacks = [Stack(gate_up.on(device))], Stack(down.on(device))
    y = routed_feed_forward(g, g.rms_norm(h, weight, 1e-5), router, SLOTS, *stacks, residual=h)
    executable = g.compile({"y": y})
    if kernels:
        plans = map(ag.device(device)._engine().plan, executable.ops)
        assert [it.shader.name for plan in plans for it in plan.dispatches] == kernels.split()
    found = executable.run({"x": x, "logits": logits})["y"]
    assert_near(found - x, expected(normed(x, weight), logits, gate_up, down, "silu"))


@pytest.mark.parametrize(
    ("device", "tokens", "activation"),
    [("sim:nvidia", 1, "clamped_swiglu"), ("sim:minimal", 9, "gelu_tanh")],
)
def test_separate_stacks_with_biases_and_scales(device, tokens, activation):
    g, (x, logits, gate_up, down) = builder(device), operands(tokens)
    biases, scales = (
        (6 * gaussian(EXPERTS, 2 * HIDDEN), gaussian(EXPERTS, WIDTH)),
        gaussian(EXPERTS),
    )
    halves = zip(np.split(gate_up.raw, 2, axis=1), np.split(biases[0], 2, axis=1), strict=True)
    stacks = [Stack(Sample(raw, "Q8_0").on(device), bias) for raw, bias in halves]
    given = g.input("x", x.shape, F32), g.input("logits", logits.shape, F32), SLOTS, stacks
    y = routed_feed_forward(g, *given, Stack(down.on(device), biases[1]), activation, scales)
    found = g.compile({"y": y}).run({"x": x, "logits": logits})["y"]
    assert_near(found, expected(x, logits, gate_up, down, activation, biases, scales))


def test_one_pair_sums_tokens_of_any_size_after_a_router():
    """Its subgroups each convert several spans of x, and take two tiles of rows."""
    device, width, hidden = simulated("nvidia", multiprocessors=3), 1280, 1280
    g, x = builder(device), gaussian(2, width) * np.float32([[1], [300]])
    router = Sample.random("F32", EXPERTS, width)
    gate_up, down = stack("Q8_0", EXPERTS, 2 * hidden, 32), stack("Q6_K", EXPERTS, 112, hidden)
    h = g.input("x", x.shape, F32)
    logits = g.linear(g.rms_norm(h, np.ones(width, F32), 1e-5), router.on(device))
    stacks = [Stack(gate_up.on(device))], Stack(down.on(device))
    y = routed_feed_forward(g, g.slice(h, 1, slice(32)), logits, SLOTS, *stacks)
    executable = g.compile({"y": y})
    assert device._engine().plan(executable.ops[-1]).kernel == "one_pair"
    want = expected(x[:, :32], normed(x, 1) @ router.values.T, gate_up, down, "silu")
    for found, row in zip(executable.run({"x": x})["y"], want, strict=True):
        assert_near(found, row)


@pytest.mark.parametrize("tokens", [1, 8])
def test_the_check_on_first_use_runs_the_very_shaders(tokens):
    device = simulated("nvidia", multiprocessors=1)
    g, (x, logits, gate_up, down), engine = builder(device), operands(tokens), device._engine()
    given = g.input("x", x.shape, F32), g.input("logits", logits.shape, F32), SLOTS
    stacks = [Stack(gate_up.on(device))], Stack(down.on(device))
    y = routed_feed_forward(g, *given, *stacks, scales=gaussian(EXPERTS), residual=given[0])
    for plan in map(engine.plan, g.compile({"y": y}).ops):
        compiled = set(engine.compiled)
        assert verification.fault(engine, plan) is None
        assert plan.kernel not in {it.name for it in set(engine.compiled) - compiled}
        assert tokens > 1 or Harness(device, plan.problem).is_right(plan)
