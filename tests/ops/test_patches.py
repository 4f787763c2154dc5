"""Convolutions with any filter, and products with fused endings, against float64."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import anygemm as ag
from anygemm.core.errors import SizeError
from anygemm.planner.table import bucket_of
from tests import fused
from tests.dense_oracle import (
    DRIVERS,
    PROFILES,
    Strides,
    assert_within,
    drawn_operand,
    into_drawn_out,
    kernels_on,
    seeded,
    with_limits,
)
from tests.oracle import gaussian

ACTIVATIONS = {
    None: lambda y: y,
    "relu": lambda y: np.maximum(y, 0),
    "silu": lambda y: y * (1 + np.tanh(y / 2)) / 2,
}


def convolved(x, w, stride=(1, 1), pads=(0, 0, 0, 0), dilation=(1, 1), groups=1):
    x = np.pad(x.astype(float), ((0, 0), (0, 0), pads[::2], pads[1::2]))
    spans = [(size - 1) * gap + 1 for size, gap in zip(w.shape[2:], dilation, strict=True)]
    patches = np.lib.stride_tricks.sliding_window_view(x, spans, (2, 3))
    patches = patches[:, :, :: stride[0], :: stride[1], :: dilation[0], :: dilation[1]]
    parts = zip(np.split(patches, groups, 1), np.split(w.astype(float), groups), strict=True)
    return np.concatenate([np.einsum("bchwrs,fcrs->bfhw", *part) for part in parts], 1)


def assert_ended(y, total, magnitude, activation=None, residual=0.0, residual_first=False):
    activated = ACTIVATIONS[activation]
    want = activated(total + residual) if residual_first else activated(total) + residual
    # Products of f16 are exact in f32, so the tight bound holds for both types.
    assert_within(y, want, magnitude + abs(residual), "f32")


def assert_convolved(y, x, w, bias, sliding, **epilogue):
    bias = bias.astype(float)[:, None, None]
    magnitude = convolved(abs(x), abs(w), **sliding) + abs(bias)
    assert_ended(y, convolved(x, w, **sliding) + bias, magnitude, **epilogue)


def check(device, x_shape, w_shape, dtype="f4", kernel=None, residual_first=False, **sliding):
    """A fused convolution between channel slices of NaN. Returns the plans that it ran."""
    shapes = x_shape, w_shape, w_shape[:1]
    x, w, bias = (gaussian(*shape, dtype=dtype, seed=i) for i, shape in enumerate(shapes))
    shape, margins = convolved(x, w, **sliding).shape, ((0, 0), (1, 1), (0, 0), (0, 0))
    source = ag.asarray(np.pad(x, margins, constant_values=np.nan), device)
    frame = ag.asarray(np.pad(np.full(shape, np.nan, dtype), margins, constant_values=7), device)
    engine, epilogue = source._engine, {"activation": "silu", "residual_first": residual_first}
    if fused.takes_residual(engine.caps):
        epilogue["residual"] = gaussian(*shape, dtype=dtype, seed=3)
    given = {k: ag.asarray(v, device) if k == "residual" else v for k, v in epilogue.items()}
    operands = source[:, 1:-1], ag.asarray(w, device), ag.asarray(bias, device)
    engine._plans.clear()
    engine._launches.clear()
    with source.device.record() as step:
        fused.convolve(*operands, out=frame[:, 1:-1], kernel=kernel, **sliding, **given)
    step.run()
    y = frame.numpy()
    assert (y[:, [0, -1]] == 7).all()
    assert_convolved(y[:, 1:-1], x, w, bias, sliding, **epilogue)
    return list(engine._plans.values())


def pairs(*choices):
    return st.tuples(*[st.sampled_from(choices)] * 2)


@st.composite
def convolutions(draw):
    size, dilation = draw(pairs(3, 1, 2, 5)), draw(pairs(1, 1, 2, 3))
    pads, groups = draw(pairs(1, 0, 0, 4)) + draw(pairs(1, 0, 0, 4)), draw(st.integers(1, 3))
    image = [
        max((size[axis] - 1) * dilation[axis] + 1 - sum(pads[axis::2]), 1) + more
        for axis, more in enumerate(draw(pairs(4, 0, 1, 9)))
    ]
    channels, filters = draw(st.sampled_from([3, 1, 8, 0])), draw(st.sampled_from([9, 1, 2, 35]))
    sliding = {"stride": draw(pairs(1, 2, 3)), "pads": pads, "dilation": dilation, "groups": groups}
    x = draw(st.integers(1, 2)), channels * groups, *image
    return x, (filters * groups, channels, *size), sliding


@pytest.mark.parametrize("device", PROFILES + DRIVERS)
@seeded(6)
@given(case=convolutions(), dtype=st.sampled_from(["f4", "f2"]), first=st.booleans())
def test_generated_shapes(device, case, dtype, first):
    check(device, *case[:2], dtype, residual_first=first, **case[2])


@seeded(30)
@given(case=convolutions(), dtypes=pairs("f4", "f2"), data=st.data())
def test_conv2d_on_any_views(case, dtypes, data):
    (x, w, sliding), device = case, "sim:minimal"
    sliding["pads"] = tuple(map(max, sliding["pads"][:2], sliding["pads"][2:])) * 2
    kinds = zip((x, w, w[:1]), (*dtypes, "f4"), range(3), strict=True)
    values, given = zip(*(drawn_operand(data, device, *kind) for kind in kinds), strict=True)
    settings = sliding["stride"], sliding["pads"][:2], sliding["dilation"], sliding["groups"]
    shape = convolved(*values[:2], **sliding).shape
    y = into_drawn_out(data, device, shape, "f4", lambda out: ag.conv2d(*given, *settings, out=out))
    assert_convolved(y, *values, sliding)


@pytest.mark.parametrize(
    ("device", "kernel"),
    [(on, kernel) for on in ("sim:nvidia", *DRIVERS) for kernel in (*kernels_on(on), "depthwise")],
)
def test_on_every_kernel(device, kernel):
    sliding = {"stride": (2, 1), "pads": (1, 2, 0, 1), "groups": 2}
    (plan,) = check(device, (2, 10, 9, 11), (24, 5, 3, 3), "f2", kernel, **sliding)
    assert plan.kernel == kernel


@pytest.mark.parametrize(("dtype", "kernels"), [("f2", ("matrix", "direct")), ("f4", ("packed",))])
def test_a_long_sum_is_split(dtype, kernels):
    (plan,) = check("sim:nvidia", (1, 256, 4, 4), (32, 256, 3, 3), dtype, pads=(1, 1, 1, 1))
    assert plan.kernel in kernels and plan.splits > 1


@pytest.mark.parametrize(
    ("image", "size", "pad", "kernel"),
    [
        ((20, 20), (3, 3), 1, "sliced"),
        ((20, 21), (3, 3), 1, "depthwise"),
        ((3, 40), (2, 33), 2, "depthwise"),
        ((8, 8), (8, 8), 0, "depthwise"),
    ],
)
def test_depthwise(image, size, pad, kernel):
    device = with_limits(multiprocessors=1)
    (plan,) = check(device, (2, 3, *image), (6, 1, *size), pads=(pad,) * 4, groups=3)
    assert plan.kernel == kernel


@pytest.mark.parametrize("groups", [1, 6])
@pytest.mark.parametrize("limits", [{"max_binding_bytes": 2048}, {"max_grid": 2}])
def test_work_is_cut_to_the_limits(limits, groups):
    device, w = with_limits(**limits), (6, 6 // groups, 3, 3)
    plans = check(device, (2, 6, 30, 17), w, stride=(2, 1), pads=(1, 1, 1, 1), groups=groups)
    assert sum(len(plan.dispatches) for plan in plans) > 2


def test_rows_that_no_binding_holds_are_refused():
    with pytest.raises(SizeError, match="narrower image"):
        check(with_limits(max_binding_bytes=2048), (1, 1, 3, 400), (1, 1, 3, 3))


def test_sizes_share_a_pipeline_and_tables_tell_patches_from_matrices():
    first, second = (
        check("sim:minimal", (1, channels, side, side), (8, channels, 3, 3), pads=(1,) * 4)[0]
        for channels, side in ((3, 6), (5, 10))
    )
    assert first.dispatches[0].shader == second.dispatches[0].shader
    plain = first.problem._replace(w=first.problem.w._replace(patches=None))
    assert bucket_of(plain) != bucket_of(first.problem)


@pytest.mark.parametrize("stride", [1, 2])
def test_pointwise_filters_are_gathered_only_if_strided(stride):
    (plan,) = check("sim:nvidia", (2, 8, 6, 6), (20, 8, 1, 1), stride=(stride, stride))
    assert bool(plan.problem.w.patches) == (stride > 1)


@pytest.mark.parametrize("device", ["sim:nvidia", *DRIVERS])
@seeded(6)
@given(
    batch=st.sampled_from([(2, 3), (), (2, 2, 2)]),
    sides=pairs(20, 1, 7),
    k=st.sampled_from([9, 600]),
    dtype=st.sampled_from(["f4", "f2"]),
    activation=st.sampled_from(["relu", None]),
    first=st.booleans(),
    data=st.data(),
)
def test_products_with_endings(device, batch, sides, k, dtype, activation, first, data):
    shape, values, tensors = (*batch, *sides), [], []
    for seed, own in enumerate([(*shape[:-1], k), (*batch, k, sides[1]), sides[1:], shape]):
        strides = Strides(data, own)
        whole = gaussian(*strides.whole, dtype=dtype, seed=seed)
        values.append(strides.of(whole).astype(float))
        tensors.append(strides.of(ag.asarray(whole, device)))
    (a, b, c, residual), epilogue = values, {"activation": activation, "residual_first": first}

    def product(out):
        fused.multiply(*tensors[:3], out=out, alpha=0.5, beta=2, residual=tensors[3], **epilogue)

    y = into_drawn_out(data, device, shape, dtype, product)
    assert_ended(y, a @ b / 2 + 2 * c, abs(a) @ abs(b) + 2 * abs(c), residual=residual, **epilogue)


def test_a_residual_may_be_the_output():
    a, held = gaussian(8, 8), gaussian(8, 8, seed=1)
    factor, out = ag.asarray(a, "sim:nvidia"), ag.asarray(held, "sim:nvidia")
    fused.multiply(factor, factor, out=out, residual=out)
    assert_ended(out.numpy(), a.astype(float) @ a, abs(a) @ abs(a), residual=held)
