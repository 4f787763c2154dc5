"""Operators in forms that ONNX's node cases lack, against ONNX Runtime or float64 NumPy."""

import numpy as np
import pytest

import anygemm as ag
from anygemm.onnx import InferenceSession
from tests.onnx_models.graphs import agrees, expected, model, normal

TYPES = {"f4": "float", "f2": "float16", "i4": "int32", "i8": "int64", "b1": "bool"}
MOST, LEAST = 2**63 - 1, -(2**63)


def made(body, feeds, results="float[] y", opset=20, **constants):
    inputs = (
        f"{TYPES[it.dtype.str[1:]]}{list(it.shape) or ''} {name}" for name, it in feeds.items()
    )
    return model(f"({', '.join(inputs)}) => ({results})", body, opset, **constants)


def check(body, feeds, results="float[] y", device="sim:minimal", **rest):
    return agrees(made(body, feeds, results, **rest), feeds, device)


def run(body, feeds, results="float[] y", device="sim:minimal", precision=None, **rest):
    data = made(body, feeds, results, **rest)
    return InferenceSession(data, device, precision).run(None, feeds)[0]


def whole(most, *shape):
    return np.random.default_rng(shape).integers(-most, most, shape)


@pytest.mark.parametrize("seed", range(12))
def test_conv_transpose_is_one_product(seed):
    rng = np.random.default_rng(seed)
    axes, groups = rng.integers(1, 3, 2).tolist()
    taps, strides, dilations = rng.integers(1, [[6], [5], [3]], (3, axes))
    pads, extra = rng.integers(3, size=2 * axes), rng.integers(strides)
    sizes = [f"pads={pads.tolist()}, output_padding={extra.tolist()}", 'auto_pad="SAME_UPPER"']
    body = f"""y = ConvTranspose<group={groups}, strides={strides.tolist()},
        dilations={dilations.tolist()}, {sizes[seed % 4 == 3]}>(x, w, b)"""
    feeds = {"x": normal(2, 4, *[5, 6][:axes])}
    steps = check(body, feeds, w=normal(4, 3, *taps), b=normal(3 * groups))
    assert steps.count("conv") == 1 and len(steps) <= 3


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhid,bhjd->bhij", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("...ij, ...jk", [(2, 1, 3, 4), (5, 4, 2)]),
        ("...ii->...i", [(2, 4, 4)]),
        ("ij,jk,kl->li", [(2, 3), (3, 4), (4, 5)]),
        ("i,j", [(3,), (4,)]),
        ("bi,bi->", [(2, 3), (2, 3)]),
        ("bqc,bchw->bqhw", [(1, 3, 4), (1, 4, 2, 5)]),
        ("abc,cd->d", [(2, 3, 1), (1, 2)]),
        ("ba", [(2, 3)]),
    ],
)
def test_einsum(equation, shapes):
    feeds = {f"x{at}": normal(*shape) + at for at, shape in enumerate(shapes)}
    got = run(f'y = Einsum<equation="{equation}">({", ".join(feeds)})', feeds)
    wanted = np.einsum(equation, *(it.astype(float) for it in feeds.values()))
    np.testing.assert_allclose(got, wanted, 1e-5, 1e-5, strict=False)
    assert got.shape == wanted.shape


@pytest.mark.parametrize(
    ("operator", "gates", "settings", "more"),
    [
        ("LSTM", 4, "clip=0.7", ", h, p"),
        ("LSTM", 4, "input_forget=1", ""),
        ("GRU", 3, "linear_before_reset=1", ""),
        ("GRU", 3, "linear_before_reset=0", ""),
        ("RNN", 1, 'activations=["Relu", "Tanh"]', ""),
    ],
)
def test_recurrent_layers_keep_to_each_sequence(operator, gates, settings, more):
    body = f"""y, last = {operator}<hidden_size=4, direction="bidirectional", {settings}>
        (x, w, r, b, lengths, h{more})"""
    feeds = {"x": normal(3, 2, 5), "lengths": np.int32([2, 3]), "h": normal(2, 2, 4)}
    weights = {"w": normal(2, 4 * gates, 5), "r": normal(2, 4 * gates, 4), "p": normal(2, 12)}
    check(body, feeds, "float[] y, float[] last", b=normal(2, 8 * gates), **weights)


@pytest.mark.parametrize("device", ["sim:minimal", "webgpu"])
def test_long_rows_with_ties_are_sorted_scanned_and_searched(device):
    body = """
        y, top = TopK<axis=0>(x, k)  first = ArgMax(x)  last = ArgMin<select_last_index=1>(x)
        sums = CumSum<reverse=1, exclusive=1>(x, zero)  places = NonZero(x)
    """
    results = "float[] y, int64[] top, int64[] first, int64[] last, float[] sums, int64[] places"
    check(body, {"x": np.float32(whole(5, 700, 2))}, results, device, k=[300], zero=0)


@pytest.mark.parametrize("device", ["sim:minimal", "vulkan", "webgpu"])
def test_suppression_keeps_the_boxes_that_onnx_runtime_does(device):
    body = "y = NonMaxSuppression<center_point_box=1>(boxes, scores, most, overlap, least)"
    boxes = np.concatenate([normal(2, 150, 2), abs(normal(2, 150, 2)[::-1]) + 1], 2)
    feeds = {"boxes": boxes, "scores": normal(2, 3, 150)}
    for most in (4, MOST):
        check(body, feeds, "int64[] y", device, most=[most], overlap=0.3, least=-1.2)


@pytest.mark.parametrize("device", ["sim:minimal", "webgpu"])
@pytest.mark.parametrize("reduction", ["none", "add"])
def test_repeated_indices_scatter_in_order(reduction, device):
    indices, updates = whole(4, 30, 2), normal(30, 3)
    feeds = {"x": normal(4, 5, 3), "indices": indices, "updates": updates}
    wanted = feeds["x"].copy()
    for (row, column), update in zip(indices, updates, strict=True):
        wanted[row, column] = update + wanted[row, column] * (reduction == "add")
    body = f'y = ScatterND<reduction="{reduction}">(x, indices, updates)'
    np.testing.assert_array_equal(run(body, feeds, device=device), wanted)


def test_an_index_outside_scatters_nothing_or_raises_if_it_is_known():
    body, indices = "y = ScatterND(x, indices, updates)", np.int64([[0, 2], [-3, 0]])
    feeds = {"x": normal(2, 2), "updates": normal(2)}
    np.testing.assert_array_equal(run(body, feeds | {"indices": indices}), feeds["x"])
    with pytest.raises(ag.Error, match="outside an axis"):
        run(body, feeds, indices=indices)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_table_may_pass_a_binding(axis, monkeypatch):
    for module in ("cutting", "elementwise"):
        monkeypatch.setattr(f"anygemm.planner.{module}.binding_room", lambda caps: 600)
    table, indices = normal(*(200, 12)[:: 1 - 2 * axis]), np.int64([0, 199, -200, 12, 150, -1, 200])
    got = run(f"i = Neg(n)  y = Gather<axis={axis}>(table, i)", {"n": -indices}, table=table)
    np.testing.assert_array_equal(got.take(range(6), axis), table.take(indices[:6], axis))
    assert np.isnan(got.take(6, axis)).all()


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_grid_sample_near_and_past_the_edges(mode, padding):
    body = f'y = GridSample<mode="{mode}", padding_mode="{padding}">(x, grid)'
    check(body, {"x": normal(2, 3, 4, 5), "grid": normal(2, 6, 7, 2)})


@pytest.mark.parametrize("device", ["vulkan", "webgpu"])
def test_functions_are_accurate_over_their_range(device):
    sizes = np.float32([*10 ** np.linspace(-30, 38, 500), *np.arange(1, 400) * np.pi / 2, 89.0])
    x = np.float32([*sizes, *-sizes, *np.linspace(-1, 1, 201), np.inf, np.nan])
    names = [
        "Sin",
        "Cos",
        "Tan",
        "Atan",
        "Asin",
        "Acos",
        "Sinh",
        "Cosh",
        "Asinh",
        "Acosh",
        "Atanh",
        "Expm1",
        "Log1p",
    ]
    body = " ".join(f"y{name} = {name}(x)" for name in names)
    data = made(body, {"x": x}, ", ".join(f"float[] y{name}" for name in names), 29)
    for name, got in zip(names, InferenceSession(data, device).run(None, {"x": x}), strict=True):
        function = getattr(np, name.lower().replace("a", "arc", name[0] == "A"))
        with np.errstate(all="ignore"):
            wanted = function(x.astype(float)).astype(np.float32)
        np.testing.assert_allclose(got, wanted, 2e-5, err_msg=name)


@pytest.mark.parametrize("device", ["sim:minimal", "vulkan"])
@pytest.mark.parametrize(("fmod", "function"), [(0, np.mod), (1, np.fmod)])
def test_the_remainder_of_floats_is_exact(fmod, function, device):
    numbers = np.float32([0, 1e-20, 0.1, 1, 5.5, 360, 1e9, 3e38, np.inf, np.nan])
    a, b = np.meshgrid(*[np.concatenate([numbers, -numbers])] * 2)
    got = run(f"y = Mod<fmod={fmod}>(a, b)", {"a": a, "b": b}, device=device, opset=28)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(got, function(a, b))


def test_random_numbers_are_normal_new_in_each_run_and_repeat_by_their_seed():
    body = "y = RandomNormalLike<mean=1.0, scale=2.0, seed=5.0>(x)  z = RandomNormalLike(x)"
    feeds = {"x": np.zeros((3, 3000), np.float32)}
    data = made(body, feeds, "float[] y, float[] z")
    session, other = (InferenceSession(data, "sim:minimal") for _ in range(2))
    (y, z), (again, _), (same, unseeded) = (it.run(None, feeds) for it in (session, session, other))
    np.testing.assert_allclose(
        np.quantile(y, [0.0228, 0.1587, 0.5, 0.9772]), [-3, -1, 1, 5], atol=0.2
    )
    np.testing.assert_array_equal(y, same)
    draws = [it.ravel() for it in (y, z, again, unseeded, np.roll(y, 1), np.roll(y, 4096))]
    np.testing.assert_allclose(np.corrcoef(draws), np.eye(6), atol=0.07)


@pytest.mark.parametrize("way", ["asymmetric", "half_pixel", "tf_half_pixel_for_nn"])
@pytest.mark.parametrize("rounding", ["floor", "round_prefer_floor", "ceil"])
def test_nearest_resize_picks_as_onnx_runtime_does(way, rounding):
    body = f"""y = Resize<coordinate_transformation_mode="{way}", nearest_mode="{rounding}">
        (x, roi, scales)"""
    for scale in (0.8, 0.2, 0.4, 0.6, 1.2, 1 / 3):
        given = {"roi": np.float32([]), "scales": np.float32([1, scale])}
        check(body, {"x": np.float32([range(60)])}, opset=11, **given)


@pytest.mark.parametrize(
    "masking",
    [
        "m = Add(s, mask)",
        "m = Where(seen, s, lowest)",
        "ones = Cast<to=1>(seen)  gap = Sub(one, ones)  own = Mul(gap, lowest)  m = Add(s, own)",
    ],
)
@pytest.mark.parametrize(
    "after", ["y = Softmax(m)", "p = Softmax(m)  q = Softmax(m)  y = Add(p, q)"]
)
def test_a_huge_mask_over_a_whole_row_stays_finite_at_f16(masking, after):
    lowest, seen = float(np.finfo(np.float32).min), np.tri(4, k=-1, dtype=bool)
    feeds = {"x": normal(4, 4), "seen": seen}
    constants = {"mask": np.float32(np.where(seen, 0, lowest)), "lowest": lowest, "one": 1.0}
    agrees(
        made(f"s = MatMul(x, x)  {masking}  {after}", feeds, **constants), feeds, precision="f16"
    )


@pytest.mark.parametrize("more", ["", "again = Sqrt(padded)  y = Div(x, again)"])
def test_a_mean_square_may_pass_the_range_of_f16(more):
    body = f"""
        square = Mul(x, x)  mean = ReduceMean(square, last)  padded = Add(mean, tiny)
        root = Sqrt(padded)  inverse = Reciprocal(root)  z = Mul(x, inverse)  {more or "y = Neg(z)"}
    """
    x = np.float16(normal(3, 16, scale=1000))
    got = run(body, {"x": x}, "float16[] y, float16[] z", last=[-1], tiny=np.float16(1e-3))
    wanted = abs(x) / np.sqrt(np.square(x.astype(float)).mean(-1, keepdims=True))
    np.testing.assert_allclose(abs(got), wanted, 2e-3)


@pytest.mark.parametrize(
    "body",
    [
        "y = Clip(x, least, most)",
        "a = Min(x, most)  y = Max(least, a)",
        "a = Less(x, most)  b = GreaterOrEqual(least, x)  c = Xor(a, b)  y = Cast<to=7>(c)",
        "y = Slice(x, lasts, firsts, zeros, firsts)",
        "y = Slice(x, zeros, lasts, zeros, lasts)",
        "y = Slice(x, lasts, lasts, zeros, back)",
        "a = Trilu<upper=0>(x, most)  y = Trilu(a, least)",
        "a = ReduceMax(x)  b = Reshape(a, back)  ends = Concat<axis=0>(lasts, b)"
        "y = Slice(x, corner, ends)",
    ],
)
def test_the_ends_of_int64_mean_no_limit(body):
    feeds = {"x": whole(3, 4, 5)}
    ends = {"most": MOST, "least": LEAST, "lasts": [MOST], "firsts": [LEAST]}
    data = made(body, feeds, "int64[] y", zeros=[0], back=[-1], corner=[0, 0], **ends)
    (got,) = InferenceSession(data, "sim:minimal").run(None, feeds)
    wanted = feeds["x"] if "Trilu" in body else expected(data, feeds)[0]
    np.testing.assert_array_equal(got, wanted, strict=True)
