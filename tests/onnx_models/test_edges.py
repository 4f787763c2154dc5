"""Results that must be exact, the ends of ranges, and nodes that must be refused."""

import numpy as np
import pytest

import anygemm as ag
from anygemm.onnx import InferenceSession
from tests.onnx_models.graphs import agrees, expected, model, normal

EVERYWHERE = pytest.mark.parametrize("device", ["sim:minimal", "vulkan", "webgpu"])


def run(body, x, device="sim:minimal", result="float", **constants):
    data = model(f"(float[] x) => ({result}[] y)", body, 19, **constants)
    return InferenceSession(data, device).run(None, {"x": np.float32(x)})[0]


@EVERYWHERE
@pytest.mark.parametrize(
    ("base", "exponents"),
    [(10, range(11)), (2, range(-63, 64)), (-3, range(16)), (0.5, range(-30, 0))],
)
def test_whole_powers_are_exact(device, base, exponents):
    got = run("y = Pow(base, x)", exponents, device, base=float(base))
    assert got.tolist() == [base**it for it in exponents]


@EVERYWHERE
def test_powers_at_their_edges(device):
    sizes = np.float32([0, 0.5, 0.99, 1, 2, 3, 63, 64, 65, np.inf, np.nan])
    both = np.concatenate([sizes, -sizes])
    x, exponents = np.meshgrid(both[both != -np.inf], both)
    with np.errstate(all="ignore"):
        wanted = np.power(x, exponents)
    got = run("y = Pow(x, exponents)", x, device, exponents=exponents)
    np.testing.assert_allclose(got, wanted, rtol=2e-5, atol=2e-38)


@EVERYWHERE
def test_roots_of_squares_are_exact(device):
    roots = np.outer(np.arange(4097), [2.0**-70, 0.5, 1, 2.0**51])
    np.testing.assert_array_equal(run("y = Sqrt(x)", roots**2, device), roots)


@EVERYWHERE
@pytest.mark.parametrize(("name", "oracle"), [("Sqrt", np.sqrt), ("Log", np.log)])
def test_the_ends_of_the_range_of_f32(device, name, oracle):
    limits = np.finfo(np.float32)
    x = np.float32([1e-45, 3e-45, 1e-40, 1e-38, limits.tiny, limits.max, -1e-40, -0.0])
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(run(f"y = {name}(x)", x, device), oracle(x), rtol=3e-7)


@pytest.mark.parametrize(
    "rounding",
    [
        "y = Floor(q)",
        "t = Neg(q)  y = Ceil(t)",
        "n = Cast<to=7>(q)  y = Cast<to=1>(n)",
        "b = Less(q, one)  y = Cast<to=1>(b)",
    ],
)
def test_a_quotient_that_is_rounded_is_not_an_alpha(rounding):
    body = f"p = MatMul(x, one)  q = Div(p, divisor)  {rounding}"
    data = model("(float[1, 1] x) => (float[1, 1] y)", body, one=np.float32([[1]]), divisor=41.0)
    agrees(data, {"x": np.float32([[41]])})


def test_a_quotient_before_a_softmax_is_an_alpha():
    body = """
        p = MatMul(x, x)  q = Div(p, divisor)  c = Cast<to=1>(q)  s = Softmax(c)
        y = Greater(s, half)
    """
    data = model("(float[2, 2] x) => (bool[2, 2] y)", body, divisor=8.0, half=0.5)
    session = InferenceSession(data, "sim:minimal")
    session.run(None, {"x": normal(2, 2)})
    (traced,) = session._recordings.values()
    assert traced.stages[0].executable.steps[0].alpha == 1 / 8


def test_a_whole_mean_is_exact():
    assert run("y = ReduceMean(x)", np.ones(41)) == 1


@pytest.mark.parametrize(
    ("body", "wanted"),
    [
        ("s = ReduceSum(ones, first)", 5000),
        ("s = ReduceMean(ones, first)", 1),
        ("s = ReduceL2(ones, first)", np.float16(5000**0.5)),
        ("s = Sum(large, one, one)", 2050),
    ],
)
def test_constants_of_f16_are_summed_in_a_wider_type(body, wanted):
    halves = {"ones": np.ones((5000, 2), "f2"), "large": np.float16(2048), "one": np.float16(1)}
    assert (run(f"{body}  y = Cast<to=1>(s)", [0], first=[0], **halves) == wanted).all()


@EVERYWHERE
@pytest.mark.parametrize(("result", "number"), [("int32", 6), ("int64", 7)])
def test_a_cast_to_integers_saturates(device, result, number):
    x = np.float32([2.9, 2**31 - 128, 2**31, 3e9, np.inf, np.nan])
    x = np.concatenate([x, -x])

    def saturated(dtype):
        limits = np.iinfo(dtype)
        return [int(min(max(it, limits.min), limits.max)) for it in np.nan_to_num(x).tolist()]

    assert run(f"y = Cast<to={number}>(x)", x, device, result).tolist() == saturated("int32")
    assert run(f"y = Cast<to={number}>(c)", x, device, result, c=x).tolist() == saturated(result)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize("inputs", ["scales", ", sizes"])
def test_an_empty_batch_is_resized(mode, inputs):
    body = f'y = Resize<mode="{mode}">(x, , {inputs})'
    y = run(body, np.zeros((0, 1, 2, 2)), scales=np.float32([1, 1, 2, 2]), sizes=[0, 1, 4, 4])
    assert y.shape == (0, 1, 4, 4)


@EVERYWHERE
def test_the_mean_of_only_padding_is_zero(device):
    body = "y = AveragePool<kernel_shape=[2, 2], dilations=[2, 2], pads=[1, 1, 1, 1]>(x)"
    data, feeds = model("(float[1, 1, 1, 1] x) => (float[] y)", body, 19), {"x": normal(1, 1, 1, 1)}
    assert InferenceSession(data, device).run(None, feeds) == expected(data, feeds) == [0]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Gather(x, zero)", "indices must be integers, not float32"),
        ("y = Gather(w, x)", "indices must be integers"),
        ("y = GatherElements(x, w)", "indices must be integers"),
        ("y = GatherND(x, zero)", "indices must be integers"),
        ("y = Squeeze(x, zero)", "axes and bounds must be integers"),
        ('y = Conv<auto_pad="VALID", pads=[1, 1]>(x, w)', "both auto_pad=VALID and pads"),
        ('y = MaxPool<auto_pad="SAME_UPPER", pads=[0, 1], kernel_shape=[2]>(x)', "both auto_pad"),
        ("y = Conv<kernel_shape=[3]>(x, w)", r"kernel_shape is not that of its filters, \[2\]"),
        ("y = Resize(x, , , sizes)", "new sizes"),
        ("y = LayerNormalization(x, rows)", r"scale of shape \(2, 3\) would widen"),
        ("y = LayerNormalization(x, x, rows)", "bias of shape"),
        ("y = Clip(x, zero, rows)", "max of shape"),
    ],
)
def test_invalid_nodes_are_refused(body, message):
    constants = {"zero": np.float32([0]), "w": normal(1, 1, 2), "rows": normal(2, 3)}
    with pytest.raises(ag.Error, match=message):
        run(body, np.zeros((1, 1, 3)), sizes=[0, 1, 3], **constants)
