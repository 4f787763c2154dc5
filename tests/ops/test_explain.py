"""`explain` with a function named."""

import pytest

import anygemm as ag
from tests.oracle import Sample, gaussian, simulated


def test_naming_the_function_gives_the_same_plan_as_leaving_it_out():
    device = simulated("nvidia")
    x, w, b = gaussian(3, 64), Sample.random("Q8_0", 16, 64).on(device), gaussian(64, 5)
    assert ag.explain(ag.linear, x, w, activation="relu") == ag.explain(x, w, None, "relu")
    assert ag.explain(ag.matmul, x, b=b, device=device) == ag.explain(x=x, w=b, device=device)


@pytest.mark.parametrize("step", [1, 2])
def test_a_convolution_is_explained_as_it_runs_and_nothing_runs(step, monkeypatch):
    device, ran = simulated("nvidia"), []
    x, w = (ag.asarray(it, device) for it in (gaussian(1, 4, 9, 9), gaussian(8, 4, 3, 3)))
    arguments = x, w[..., ::step], None, 2, (1, 0)
    monkeypatch.setattr(device._engine(), "run", lambda op, operands: ran.append(op))
    plan = ag.explain(ag.conv2d, *arguments, dilation=2)
    assert not ran and "stride 2x2 dilation 2x2" in str(plan)
    ag.conv2d(*arguments, dilation=2)
    assert ran[-1] == plan.problem


def test_what_cannot_be_explained_is_refused():
    with pytest.raises(ag.Error, match=r"cannot plan `sum`.*conv2d"):
        ag.explain(sum, [1])
    with pytest.raises(TypeError, match="strides"):
        ag.explain(ag.conv2d, gaussian(1, 1, 3, 3), gaussian(1, 1, 1, 1), strides=2)
