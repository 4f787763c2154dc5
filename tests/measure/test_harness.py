"""The check that the tuner relies on: it passes what is right, and sees what is not."""

from dataclasses import replace

import numpy as np
import pytest

import anygemm as ag
from anygemm.measure import harness
from anygemm.measure.harness import Harness
from tests.oracle import Sample, gaussian, simulated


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
