"""The kernels that need no cooperative matrix, on WebGPU, against float64."""

from itertools import product

import numpy as np
import pytest

import anygemm as ag
from anygemm.backends import webgpu
from anygemm.formats import FORMATS
from anygemm.layouts import LAYOUTS
from tests import oracle
from tests.oracle import Sample, assert_close, check, gaussian, quick, ragged_k

KERNELS, DTYPES = ["matvec", "packed"], ["float32", "float16"]


@pytest.fixture(scope="module")
def devices():
    opened = {
        level: ag.Device(webgpu.adapters(baseline=level == "baseline")[0])
        for level in ("full", "baseline")
    }
    yield opened
    for device in opened.values():
        device.close()


@pytest.fixture(params=["full", "baseline"])
def device(request, devices):
    return devices[request.param]


def cases():
    """A software driver compiles slowly, so there each format takes a share of the choices."""
    ways = list(product(KERNELS, ["full", "baseline"], DTYPES))
    pairs = list(product(FORMATS, LAYOUTS))
    if webgpu.adapters()[0].caps.kind != "cpu":
        return [(*pair, *way) for pair in pairs for way in ways]
    return [(*pair, *ways[3 * i % len(ways)]) for i, pair in enumerate(pairs)]


@pytest.mark.parametrize(("format", "layout", "kernel", "level", "dtype"), cases())
def test_every_format_and_layout(devices, format, layout, kernel, level, dtype):
    device, k = devices[level], ragged_k(format)
    x, sample = gaussian(11, k, dtype=dtype), Sample.random(format, 37, k)
    check(x, sample, device, quick(kernel, device), layout)


@pytest.mark.parametrize("m", [1, 19])
def test_default_plans(device, m):
    check(gaussian(m, 160), Sample.random("Q4_0", 80, 160), device)


def test_split_k_with_bias_and_activation(device):
    choice = oracle.configured("packed", device, 3, block_m=8, block_n=16, tokens=2, rows=2)
    x, bias = gaussian(5, 640, dtype=np.float16), gaussian(21, dtype=np.float16)
    plan = check(x, Sample.random("Q8_0", 21, 640), device, choice, bias=bias, activation="gelu")
    assert plan.dispatches[-1].shader.name == "add_splits"


def test_subnormal_f16_results_are_kept(device):
    x = np.zeros((1, 32), np.float16)
    x[0, 0] = 1
    values = np.zeros((9, 32))
    values[:, 0] = np.arange(-4, 5) * 2.0**-22
    y = ag.linear(x, Sample.encoding(values, "F32").on(device))
    np.testing.assert_array_equal(y[0], values[:, 0])


def test_x_and_out_may_be_parts_of_one_tensor(device):
    both, sample = gaussian(2, 64 + 20), Sample.random("Q8_0", 20, 64)
    tensor = ag.asarray(both, device)
    ag.linear(tensor[:, :64], sample.on(device), out=tensor[:, 64:])
    assert_close(tensor.numpy()[:, 64:], both[:, :64], sample.values, "f32")
    np.testing.assert_array_equal(tensor.numpy()[:, :64], both[:, :64])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_weight_comes_back_as_it_went(device, layout):
    sample = Sample.random("Q6_K", 3, 256)  # 630 bytes, which end inside a word
    np.testing.assert_array_equal(sample.on(device, layout).raw().ravel(), sample.raw.ravel())
