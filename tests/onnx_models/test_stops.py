"""Shapes and branches that depend on data."""

import numpy as np
import pytest

import anygemm as ag
from anygemm.bench.graph import time_graph
from anygemm.onnx import InferenceSession, stops
from tests.onnx_models.graphs import expected, model, normal

DEVICE = "sim:minimal"


def positives():
    """Twice x, cut to as many rows as x has positive numbers, and then to its largest number."""
    body = """
        twice = Add(x, x)  above = Greater(x, zero)  ones = Cast<to=7>(above)
        count = ReduceSum(ones)  end = Reshape(count, one)  cut = Slice(twice, first, end)
        top = ReduceMax(x)  whole = Cast<to=7>(top)  width = Reshape(whole, one)
        narrow = Slice(cut, first, width, one)  y = Mul(narrow, top)
    """
    signature = "(float[4, 3] x) => (float[N, M] y, float[4, 3] twice)"
    return model(signature, body, zero=0.0, one=[1], first=[0])


def with_positives(count, top):
    return {"x": np.float32([top] * count + [-1] * (12 - count)).reshape(4, 3)}


def check(session, data, feeds):
    for got, want in zip(session.run(None, feeds), expected(data, feeds), strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        np.testing.assert_allclose(got, want, 1e-5, 1e-6)


def test_each_run_takes_the_recordings_for_its_own_numbers(monkeypatch):
    monkeypatch.setattr(stops, "_MOST_IDLE", 2)
    session = InferenceSession(positives(), DEVICE)
    for count, top in [(2, 2), (2, 2.5), (3, 1), (0, 1), (2, 3), (1, 1), (4, 3), (2, 2), (3, 1.5)]:
        check(session, positives(), with_positives(count, top))
    (traced,) = session._recordings.values()
    assert len(traced._later) == 4


def test_the_profile_shows_each_stop():
    times = time_graph(InferenceSession(positives(), DEVICE), with_positives(2, 2), profile=True)
    assert [it.nodes for it in times.profile if it.kind == "stop"] == [["cut"], ["narrow"]]


def test_the_uses_of_one_mask_share_a_stop():
    body = "m = Greater(x, zero)  a = NonZero(m)  b = NonZero(m)  y = Add(a, b)"
    data = model("(float[4, 3] x) => (int64[2, N] y)", body, zero=0.0)
    session = InferenceSession(data, DEVICE)
    for count in (5, 0, 12):
        check(session, data, with_positives(count, 1))
    (traced,) = session._recordings.values()
    assert len(traced.stages) == 2


def test_only_the_branch_that_is_taken_runs():
    """Both branches call a value r, and one cannot run on these shapes unless it is chosen."""
    body = """
        e = Exp(x)  total = ReduceSum<keepdims=0>(x)  above = Greater(total, zero)
        y = If(above) <
            then_branch = yes () => (float[] r) <float[3] w = {1, 2, 3}> { r = Mul(e, w) },
            else_branch = no () => (float[] r) {
                r = If(flag) <
                    then_branch = a () => (float[] s) { s = Neg(e) },
                    else_branch = b () => (float[] s) { s = Sub(x, total) }
                >
            }
        >
    """
    data = model("(float[N] x, bool flag) => (float[] y)", body, zero=0.0)
    session = InferenceSession(data, DEVICE)
    for x in (abs(normal(3)), -abs(normal(3)), -abs(normal(5))):
        for flag in (True, False):
            check(session, data, {"x": x, "flag": np.array(flag)})


def test_a_tensor_may_decide_a_shape():
    data = model("(float[6] x, int64[2] n) => (float[] y)", "y = Reshape(x, n)")
    session = InferenceSession(data, DEVICE)
    for shape in ((2, 3), (3, 2)):
        feeds = {"x": normal(6), "n": ag.asarray(np.int32(shape), device=session.device)}
        np.testing.assert_array_equal(session.run(None, feeds)[0], normal(6).reshape(shape))


def test_a_condition_is_one_truth_value():
    branch = "g () => (float[] r) { r = Neg(x) }"
    body = f"c = IsNaN(x)  y = If(c) <then_branch = {branch}, else_branch = {branch}>"
    with pytest.raises(ag.Error, match="needs one truth value"):
        InferenceSession(model("(float[N] x) => (float[] y)", body), DEVICE).run(
            None, {"x": normal(2)}
        )
