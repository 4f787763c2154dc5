"""bfloat16 as a Tensor and as an operand of products."""

import subprocess
import sys

import numpy as np
import pytest

import anygemm as ag
from tests.ops.operands import BF16, assert_close, strided

DEVICES = pytest.mark.parametrize("device", ["sim:minimal", "vulkan", "webgpu"])


@DEVICES
def test_conversions_give_the_bits_of_ml_dtypes(device):
    words = np.random.default_rng(0).integers(0, 2**32, 1024, np.uint32)
    words[:6] = 0x7F7FFFFF, 0xFF800000, 0x7F800001, 0x3F808000, 0x3F818000, 0x00018000
    for key in (np.s_[:], np.s_[:-1]):  # four at a time, and one
        with np.errstate(invalid="ignore"):
            expected = words.view(np.float32)[key].astype(BF16).astype(np.float32)
        t = ag.asarray(words.view(np.float32), device)[key].astype("bfloat16")
        np.testing.assert_array_equal(t.numpy().astype(np.float32), expected)
        np.testing.assert_array_equal(t.astype(np.float32).numpy(), expected)


@DEVICES
def test_products(device):
    rng = np.random.default_rng(1)
    (a, t), (b, u) = strided(rng, (2, 5, 32), BF16, device), strided(rng, (32, 4), BF16, device)
    exact = a.astype(float) @ b.astype(float)
    assert_close(t @ u, exact, BF16)
    assert_close(t @ b.astype(np.float32), exact)
    assert_close(ag.gemm(t, u, u[0], alpha=2), 2 * exact + b[0].astype(float), BF16)
    w = ag.weight(b.T, "BF16", (4, 32), device)
    with t.device.record() as step:
        y = ag.linear(t * 2.0**40, w, out=ag.empty((4, 5, 2), BF16, device).T)  # far beyond f16
    step.run()
    error = (y * 2.0**-40).numpy().astype(float) - exact  # a GPU may multiply in f16
    assert (
        abs(error) <= 2.0**-8 * abs(exact) + 1e-3 * np.linalg.norm(exact, axis=-1)[..., None]
    ).all()
    out = np.empty(exact.shape, BF16)
    by_weight = ag.linear(a, w, precision="f32")
    for found in (ag.matmul(a, b, device=device), by_weight, ag.matmul(t, u, out=out)):
        assert type(found) is np.ndarray
        assert_close(ag.asarray(found, device), exact, BF16 if found is out else np.float32)


def test_convolutions_types_and_plans():
    x = ag.asarray(np.ones((1, 2, 3, 3), BF16), "sim")
    assert_close(ag.conv2d(x, x), np.full((1, 1, 1, 1), 18), BF16)
    assert [(x + it).dtype for it in (x, 0.5, x > 0, x.astype("f2"))] == [BF16] * 3 + [np.float32]
    assert ag.explain(x, x).problem.precision == "f16"
    assert ag.explain(ag.conv2d, x, x, precision="f32").problem.precision == "f32"
    v = ag.asarray(np.full((1, 40, 32), 1e20, BF16), "sim:nvidia")
    assert_close(ag.attention(v * 0, v * 0, v), v.numpy())


def test_importing_anygemm_does_not_import_ml_dtypes():
    source = "import sys, anygemm; sys.exit('ml_dtypes' in sys.modules)"
    subprocess.run([sys.executable, "-c", source], check=True)


def test_numpy_arrays_give_float32_as_numpy_does():
    a = np.arange(4.0).reshape(2, 2).astype(BF16)
    np.testing.assert_array_equal(ag.matmul(a, a, device="sim"), a @ a, strict=True)
