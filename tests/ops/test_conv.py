"""`conv2d` with 1×1 filters against a sum in float64, and its refusals."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import anygemm as ag
from anygemm.core.errors import ArgumentError
from tests.dense_oracle import (
    DRIVERS,
    assert_within,
    drawn_operand,
    into_drawn_out,
    kernels_on,
    ones,
    seeded,
)
from tests.oracle import gaussian

DEVICE = "sim:minimal"
X, W = gaussian(2, 6, 5, 4), gaussian(9, 6, 1, 1)


def convolved(x, w, bias, stride, groups):
    x = x[..., :: stride[0], :: stride[1]].astype(float)
    parts = zip(np.split(x, groups, 1), np.split(w[..., 0, 0], groups), strict=True)
    y = np.concatenate([np.einsum("bchw,fc->bfhw", *part) for part in parts], 1)
    return y + bias[:, None, None]


def assert_convolved(y, x, w, bias=None, stride=(1, 1), groups=1):
    bias = np.zeros(len(w)) if bias is None else bias
    want = convolved(x, w, bias, stride, groups)
    magnitude = convolved(abs(x), abs(w), abs(bias), stride, groups)
    assert_within(y, want, magnitude, "f32" if x.dtype == w.dtype == np.float32 else "f16")


@seeded(80)
@given(
    sizes=st.tuples(*[st.sampled_from([2, 1, 3, 5, 17, 0])] * 3),
    image=st.tuples(st.integers(1, 5), st.sampled_from([4, 1, 7, 18])),
    stride=st.tuples(st.integers(1, 3), st.integers(1, 3)),
    groups=st.integers(1, 3),
    dtype=st.sampled_from(["f4", "f2"]),
    data=st.data(),
)
def test_any_sizes_strides_and_groups(sizes, image, stride, groups, dtype, data):
    batch, channels, filters = min(sizes[0], 3), sizes[1], sizes[2] * groups
    shapes = (batch, channels * groups, *image), (filters, channels, 1, 1), (filters,)
    pairs = [drawn_operand(data, DEVICE, shape, dtype, seed) for seed, shape in enumerate(shapes)]
    values, given = zip(*pairs, strict=True)
    shape = convolved(*values, stride, groups).shape
    y = into_drawn_out(
        data, DEVICE, shape, dtype, lambda out: ag.conv2d(*given, stride, 0, 2, groups, out=out)
    )
    assert_convolved(y, *values, stride, groups)


@pytest.mark.parametrize(
    ("device", "kernel"),
    [(device, kernel) for device in ("sim:nvidia", *DRIVERS) for kernel in kernels_on(device)],
)
def test_on_every_kernel(device, kernel):
    shapes = (2, 32, 8, 8), (24, 16, 1, 1), (24,)
    x, w, bias = (gaussian(*shape, dtype="f2") for shape in shapes)
    y = ag.conv2d(x, w, bias, groups=2, device=device, kernel=kernel)
    assert_convolved(y, x, w, bias, groups=2)


def test_kinds_and_types():
    array = ag.conv2d(X.astype("f2"), W, device=DEVICE)
    tensor = ag.conv2d(ag.asarray(X.astype("f2"), DEVICE), W.astype("f2"), stride=2)
    assert (type(array), array.dtype) == (np.ndarray, "f4")
    assert (type(tensor), tensor.dtype) == (ag.Tensor, "f2")
    assert_convolved(array, X.astype("f2"), W)
    assert_convolved(tensor.numpy(), X.astype("f2"), W.astype("f2"), stride=(2, 2))


def test_the_image_is_read_where_it_lies_by_one_product(monkeypatch):
    x, w = ag.asarray(X, DEVICE), ag.asarray(W[:, :2], DEVICE)
    seen = []
    monkeypatch.setattr(x._engine, "run", lambda *call: seen.append(call))
    ag.conv2d(x, w, groups=3)
    ((problem, memory),) = seen
    assert (problem.m, problem.w.n, problem.w.k) == (3, 20, 2)
    assert memory["w"] is x._memory


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"w": ones(9, 6, 3, 3), "dilation": 2}, "covers 5×5, and the padded image is only 5×4"),
        ({"w": ones(9, 6, 0, 3)}, "at least one row"),
        ({"padding": -1}, "padding"),
        ({"padding": (1, 1, 1)}, "padding"),
        ({"kernel": "matvec"}, "only weights"),
        ({"padding": "same"}, "padding"),
        ({"x": X[0]}, r"\(6, 5, 4\) and w \(9, 6, 1, 1\)"),
        ({"w": ones(9, 6)}, r"\(2, 6, 5, 4\) and w \(9, 6\)"),
        ({"w": ones(9, 5, 1, 1)}, r"\(2, 6, 5, 4\) and w \(9, 5, 1, 1\).*5 channels"),
        ({"w": ones(9, 3, 1, 1), "groups": 2}, "9 filters do not divide into 2"),
        ({"bias": ones(1)}, r"\(9,\)"),
        ({"stride": 0}, "stride"),
        ({"stride": 1.5}, "stride"),
        ({"stride": [1, 1, 1]}, "stride"),
        ({"dilation": (1, 0)}, "dilation"),
        ({"groups": 0}, "groups"),
        ({"out": ones(2, 9, 5, 4), "stride": 2}, r"\(2, 9, 3, 2\)"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ArgumentError, match=message):
        ag.conv2d(**{"x": X, "w": W} | options, device=DEVICE)
