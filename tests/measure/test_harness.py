"""The check that the tuner relies on: it passes what is right, and sees what is not."""

from dataclasses import replace

import numpy as np
import pytest

import anygemm as ag
from anygemm.core.op import F16, F32, TensorSpec
from anygemm.core.ops.attention import PAGE, Attention, Causal, Contiguous, Paged, PassShape, Window
from anygemm.core.views import View
from anygemm.measure import harness, workloads
from anygemm.measure.harness import Harness
from tests.oracle import Sample, gaussian, simulated


def spec(*shape, dtype=F32):
    return TensorSpec(View.contiguous(shape), dtype)


@pytest.fixture
def device():
    return simulated("nvidia")


@pytest.mark.parametrize("most_read", [1 << 20, 0])
def test_the_check_sees_an_edge_that_was_not_written(device, monkeypatch, most_read):
    monkeypatch.setattr(harness, "_MOST_READ_BYTES", most_read)
    a, b = gaussian(70, 8, dtype=np.float16), gaussian(8, 300, dtype=np.float16)
    plan = ag.explain(a, b, device=device, kernel="packed", precision="f32")
    check, problem = Harness(device, plan.problem), plan.problem
    assert check.is_right(plan)
    for short in (problem._replace(m=69), problem._replace(w=problem.w._replace(n=299))):
        assert not check.is_right(device._engine().plan(short))


def test_the_check_sees_a_convolution_with_other_padding(device):
    operands = gaussian(3, 4, 14, 13), gaussian(70, 2, 3, 3), gaussian(70)
    plan = ag.explain(ag.conv2d, *operands, padding=1, groups=2, device=device)
    check, op = Harness(device, plan.problem), plan.problem
    shifted = op._replace(w=op.w._replace(patches=op.patches._replace(top=0)))
    assert check.is_right(plan)
    assert not check.is_right(replace(plan, dispatches=device._engine().plan(shifted).dispatches))


def test_the_check_sees_a_bias_that_was_left_out(device):
    w = Sample.random("Q8_0", 300, 64).on(device)
    plan = ag.explain(gaussian(3, 64), w, gaussian(300), "relu")
    check = Harness(device, plan.problem)
    assert check.is_right(plan)
    assert not check.is_right(ag.explain(gaussian(3, 64), w, None, "relu"))


@pytest.mark.parametrize("paged", [False, True])
def test_the_check_sees_attention_that_loses_a_few_distant_keys(device, paged):
    q, k, kv = spec(1, 2, 6, 16), spec(1, 256, 3, 16), Contiguous(254)
    if paged:
        shape = PassShape(2, 2, 0, 256)
        q, k = spec(2, 6, 16), spec(2, 3, 16)
        kv = Paged(spec(4, 2, 3, PAGE, 16, dtype=F16), shape.table_spec, shape)
    op = Attention(q, k, k, q, kv, Causal(), sinks=spec(6))
    check, plan = Harness(device, op), device._engine().plan
    assert check.is_right(plan(op))
    assert not check.is_right(plan(replace(op, mask=Window(250))))


def test_a_gpu_takes_copies_of_a_kv_cache_in_turn(monkeypatch):
    monkeypatch.setattr(workloads, "_COLD_BYTES", 10_000)  # three copies
    device, shape = simulated("nvidia", kind="discrete"), PassShape(1, 0, 1, PAGE)
    q, cache = spec(1, 1, 16), spec(1, 2, 1, PAGE, 16, dtype=F16)
    op = Attention(q, q, q, q, Paged(cache, shape.table_spec, shape), Causal())
    check, plan = Harness(device, op), device._engine().plan(op)
    caches = [
        binding.buffer
        for launch in check.record(plan, 6).replay
        for slot, binding in zip(launch.pipeline.program.buffers, launch.bindings, strict=True)
        if slot.name == "cache"
    ]
    assert check.copies == len(set(caches)) == 3 and check.is_right(plan)
