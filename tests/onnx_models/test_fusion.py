"""Whole graphs against ONNX Runtime, and the steps that they come to."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import anygemm as ag
from anygemm.core.views import View
from anygemm.graph.waves import latest_waves
from anygemm.onnx import InferenceSession
from anygemm.onnx.session import stages_of
from anygemm.planner.cutting import reshaped
from tests.onnx_models.graphs import agrees, detector, encoder, expected, model, normal, tokens

EVERYWHERE = pytest.mark.parametrize("device", ["sim:minimal", "sim:nvidia", "vulkan", "webgpu"])
PRECISIONS = pytest.mark.parametrize("precision", [None, "f16"])


@EVERYWHERE
@PRECISIONS
def test_an_encoder_agrees(device, precision):
    agrees(encoder(), tokens(2, 7), device, precision)


@EVERYWHERE
@PRECISIONS
@pytest.mark.parametrize("shape", [(1, 3, 8, 8), (2, 3, 6, 10)])
def test_a_detector_agrees(device, precision, shape):
    agrees(detector(), {"x": normal(*shape)}, device, precision)


def test_an_encoder_needs_no_pass_for_single_elements():
    kinds = agrees(encoder(), tokens(2, 8), "vulkan")
    attention = ["matmul", "rows", "matmul"]
    if ag.device("vulkan").kind != "cpu":
        attention = ["elementwise", "attention"]  # the first makes its mask
    assert kinds == ["gather", *["matmul"] * 3, *attention, "matmul", "rows"]


def test_splits_and_concatenations_are_views():
    kinds = agrees(detector(), {"x": normal(1, 3, 8, 8)}, "vulkan")
    upsample_and_input = ["elementwise"] * 2
    assert kinds == ["conv", "conv", "pool", "conv", *upsample_and_input]


def test_a_chain_is_one_kernel():
    body = "a = Mul(x, z)  b = Tanh(a)  c = Transpose(b)  d = Abs(c)  y = Sqrt(d)"
    data = model("(float[5, 8] x, float[8] z) => (float[8, 5] y)", body)
    assert agrees(data, {"x": normal(5, 8), "z": normal(8)}) == ["elementwise"]


def test_a_guard_against_nan_joins_its_softmax():
    body = "p = Softmax(x)  bad = IsNaN(p)  y = Where(bad, zero, p)"
    x = np.stack([normal(4), np.full(4, -np.inf, np.float32)])
    assert agrees(model("(float[2, 4] x) => (float[2, 4] y)", body, zero=0.0), {"x": x}) == ["rows"]


def test_a_computed_index_outside_its_table_gives_nan():
    data = model("(float[2, 3] x, int64[3, 2] at) => (float[3] y)", "y = GatherND(x, at)")
    feeds = {"x": normal(2, 3), "at": [[1, -1], [0, 3], [-3, 0]]}
    (y,) = InferenceSession(data, "sim:minimal").run(None, feeds)
    np.testing.assert_array_equal(y, [normal(2, 3)[1, 2], np.nan, np.nan])


def test_buffers_are_used_again():
    body = " ".join(f"x{i + 1} = Softmax(x{i})" for i in range(12))
    session = InferenceSession(model("(float[64] x0) => (float[64] x12)", body), "sim:minimal")
    session.run(None, {"x0": normal(64)})
    assert [it.nbytes for it in session._recordings.values()] == [3 * 64 * 4]


@pytest.mark.parametrize("device", ["sim:minimal", "vulkan"])
@pytest.mark.parametrize(("rows", "length"), [(3, 1), (130, 7), (5, 400), (2, 2047), (2, 8200)])
def test_rows_of_any_length(device, rows, length):
    body = "a = Softmax(x)  b = LayerNormalization(x, gain)  c = ReduceMax(x, last)"
    signature = "(float[M, N] x) => (float[M, N] a, float[M, N] b, float[M, 1] c)"
    agrees(
        model(signature, body, gain=normal(length), last=[1]), {"x": normal(rows, length)}, device
    )


def test_more_axes_than_a_dispatch_takes():
    data = model("(float[] x, float[] z) => (float[] y)", "t = Transpose(x)  y = Add(t, z)")
    agrees(data, {"x": normal(*[2] * 9), "z": normal(*[2] * 9)})


def test_work_is_cut_to_fit_a_binding(monkeypatch):
    monkeypatch.setattr("anygemm.planner.cutting.binding_room", lambda caps: 600)
    body = "p = MaxPool<kernel_shape=[2, 2]>(x)  s = Softmax(p)  t = Transpose(s)  y = Neg(t)"
    agrees(model("(float[3, 5, 7, 9] x) => (float[] y)", body), {"x": normal(3, 5, 7, 9)})


@pytest.mark.parametrize("device", ["sim:minimal", "vulkan"])
@pytest.mark.parametrize("name", ["Sqrt", "Log", "Tanh", "Erf", "Floor", "Ceil", "Sigmoid", "Exp"])
def test_functions_at_their_edges(name, device):
    sizes = np.float32([0, 1e-30, 1e-4, 0.2499, 0.25, 0.5, 1, 2.5, 30, 3e9, 3e38, np.inf, np.nan])
    feeds = {"x": np.concatenate([sizes, -sizes])}
    data = model("(float[26] x) => (float[26] y)", f"y = {name}(x)")
    (got,) = InferenceSession(data, device).run(None, feeds)
    np.testing.assert_allclose(got, expected(data, feeds)[0], rtol=3e-6, atol=1e-7)


@pytest.mark.parametrize("exponent", [2049.0, [2049]])
def test_an_exponent_is_not_rounded_to_its_base(exponent):
    data = model("(float16[2] x) => (float16[2] y)", "y = Pow(x, odd)", odd=exponent)
    (y,) = InferenceSession(data, "sim:minimal").run(None, {"x": np.float16([-1, 1])})
    assert (y.dtype, y.tolist()) == (np.float16, [-1, 1])


def test_a_batch_norm_takes_a_vector_as_one_channel():
    body = "y = BatchNormalization(x, two, one, one, two)"
    data = model("(float[5] x) => (float[5] y)", body, one=np.float32([1]), two=np.float32([2]))
    agrees(data, {"x": normal(5)})


# Each takes values of shape [1, 8, 8] to one of the same shape.
STEPS = [
    "{y} = MatMul({a}, w)",
    "{y}m = MatMul({a}, {b})  {y} = Div({y}m, eight)",
    "{y} = Conv<pads=[1, 1]>({a}, filters, bias)",
    "{y} = Add({a}, bias)",
    "{y} = Add({a}, {b})",
    "{y} = Sub({a}, {b})",
    "{y} = Mul({a}, half)",
    "{y} = Relu({a})",
    "{y} = LeakyRelu({a})",
    "{y} = HardSwish({a})",
    "{y} = Identity({a})",
    "{y}s = Sigmoid({a})  {y} = Mul({y}s, {b})",
    "{y} = Softmax<axis=1>({a})",
    "{y} = LayerNormalization<epsilon=0.1>({a}, bias, bias)",
    "{y} = Transpose<perm=[0, 2, 1]>({a})",
    "{y}t = Transpose<perm=[1, 0, 2]>({a})  {y} = Reshape({y}t, shape)",
    "{y}c = Concat<axis=1>({a}, {b})  {y} = Slice({y}c, four, twelve, middle)",
    "{y}l, {y}r = Split<axis=1, num_outputs=2>({a})  {y} = Concat<axis=1>({y}r, {y}l)",
    "{y}l, {y}r = Split<axis=1, num_outputs=2>({a})  {y} = Concat<axis=1>({y}l, {y}r)",
    "{y}m = ReduceMean({a}, middle)  {y} = Expand({y}m, shape)",
    "{y} = Gather<axis=2>({a}, order)",
    "{y} = AveragePool<kernel_shape=[3], pads=[1, 1]>({a})",
]


def random_graph(seed):
    random, lines, count = np.random.default_rng(seed), [], 10
    for i in range(1, count + 1):
        a, b = (f"v{max(i - back, 0)}" for back in random.geometric([0.8, 0.4]))
        lines.append(STEPS[random.integers(len(STEPS))].format(y=f"v{i}", a=a, b=b))
    outputs = f"float[1, 8, 8] v{count}, float[1, 8, 8] v{random.integers(1, count)}"
    weights = {"w": normal(8, 8) / 3, "filters": normal(8, 8, 3) / 5, "bias": normal(8)}
    sizes = {"shape": [1, 8, 8], "four": [4], "twelve": [12], "middle": [1]}
    numbers = {"eight": 8.0, "half": 0.5, "order": random.integers(-8, 8, 8)}
    signature = f"(float[1, 8, 8] v0) => ({outputs})"
    return model(signature, "\n".join(lines), **weights, **sizes, **numbers)


@pytest.mark.parametrize("device", ["sim:minimal", "sim:apple"])
@PRECISIONS
def test_random_graphs_agree(device, precision):
    for seed in range(30):
        agrees(random_graph(seed), {"v0": normal(1, 8, 8)}, device, precision)


@settings(deadline=None, database=None, max_examples=200)
@given(st.data())
def test_a_reshape_is_a_view_when_numpy_finds_one(data):
    sizes = data.draw(st.lists(st.sampled_from([1, 2, 3, 4, 6]), min_size=1, max_size=4))
    whole = np.arange(np.prod(sizes)).reshape(sizes)
    array = whole.transpose(data.draw(st.permutations(range(len(sizes)))))
    array = array[..., :: data.draw(st.sampled_from([1, 2]))]
    first = data.draw(st.sampled_from([n for n in range(1, 37) if not array.size % n]))
    wanted = array.reshape(first, 1, -1)
    view = reshaped(View(array.shape, tuple(it // 8 for it in array.strides)), wanted.shape)
    assert (view is not None) == np.shares_memory(wanted, whole)
    if view:
        np.testing.assert_array_equal(np.tensordot(view.strides, np.indices(view.shape), 1), wanted)


def test_independent_branches_share_their_waves():
    body = "a = MatMul(x, w)  b = MatMul(a, w)  c = MatMul(x, v)  y = Concat<axis=0>(b, c)"
    data = model("(float[4, 8] x) => (float[] y)", body, w=normal(8, 8), v=normal(8, 8, scale=2))
    feeds = {"x": normal(4, 8)}
    agrees(data, feeds, "sim:minimal")
    steps = stages_of(InferenceSession(data, "sim:minimal"), feeds)[0].executable.steps
    assert list(map(len, latest_waves(steps))) == [1, 2]
