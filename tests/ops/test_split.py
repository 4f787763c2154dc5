"""f32 operands on the matrix cores, as one f16 or as two."""

import numpy as np
import pytest

import anygemm as ag
from anygemm.onnx import InferenceSession
from anygemm.planner.matmul import dense_rules
from tests.onnx_models.graphs import model
from tests.oracle import gaussian, simulated

BOUNDS = {"split": 2e-6, "f16": 1e-3}
KERNELS = pytest.mark.parametrize(
    ("precision", "kernel"), [("split", "split"), ("f16", "repacked")]
)


def error(y, want):
    return np.linalg.norm(y - want) / np.linalg.norm(want)


@pytest.fixture
def device(monkeypatch):
    """One on which even a small product is worth the pre-pass."""
    monkeypatch.setattr(dense_rules, "_REPACKING", (0, 0))
    return simulated("nvidia", multiprocessors=1, max_binding_bytes=400_000)


@KERNELS
@pytest.mark.parametrize("positive", [False, True])
def test_rows_of_any_magnitude_keep_the_bound(precision, kernel, positive):
    rows, columns = (np.float32(2) ** np.linspace(-55, 55, size, dtype="f4") for size in (19, 21))
    a, b = gaussian(19, 700) * rows[:, None], gaussian(700, 21, seed=1) * columns
    a, b = (abs(a), abs(b)) if positive else (a, b)
    y = ag.matmul(a, b, device="sim:nvidia", precision=precision, kernel=kernel)
    scale = np.outer(rows.astype(float), columns)
    assert error(y / scale, a.astype(float) @ b / scale) < BOUNDS[precision]


@KERNELS
def test_inf_and_nan_go_where_numpy_puts_them(precision, kernel):
    a, b = gaussian(8, 40), gaussian(40, 9, seed=1)
    a[0, 3], a[1, 3], a[2, 5], a[3, 3:5] = np.inf, -np.inf, np.nan, np.inf
    b[3, :5] = 1, -2, 0, 1e-30, -1e-30  # with no low part, and too small for a high one
    b[7, 8], a[4:7, 7] = np.inf, (0, 1, -1e-30)
    y = ag.matmul(a, b, device="sim:nvidia", precision=precision, kernel=kernel)
    with np.errstate(invalid="ignore"):
        want = (a.astype(float)[:, :, None] * b).sum(1)
    np.testing.assert_allclose(y, want, atol=20 * BOUNDS[precision])


def test_only_a_looser_precision_takes_f32_to_the_cores():
    a = np.broadcast_to(np.float32(1), (4096, 4096)).copy()
    plans = [ag.explain(a, a, device="sim:nvidia", precision=it) for it in (None, "split", "f16")]
    assert [plan.kernel for plan in plans] == ["packed", "split", "repacked"]
    assert ag.explain(a, a, device="sim:minimal", precision="split").kernel == "packed"


def test_a_padded_convolution():
    x, w = gaussian(2, 5, 7, 6), gaussian(6, 5, 3, 3, seed=1)
    y = ag.conv2d(x, w, padding=1, device="sim:nvidia", precision="split", kernel="split")
    padded = np.pad(x.astype(float), [(0, 0), (0, 0), (1, 1), (1, 1)])
    patches = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))
    assert error(y, np.einsum("nchwij,fcij->nfhw", patches, w)) < BOUNDS["split"]


@pytest.mark.parametrize("layout", ["rows", "k_major", "fragment"])
def test_an_f32_weight_in_slabs(device, layout):
    x, values, bias = gaussian(128, 300), gaussian(500, 300, seed=1), gaussian(500, seed=2)
    w = ag.weight(values.view(np.uint8), "F32", values.shape, device, layout=layout)
    plan = ag.explain(x, w, precision="split")
    assert plan.kernel == "split" and len(plan.problem.w.slabs) > 1
    y = ag.linear(x, w, bias, precision="split")
    assert error(y, x.astype(float) @ values.T + bias) < BOUNDS["split"]


def test_an_onnx_model(device):
    x, w = gaussian(128, 256), gaussian(256, 256, seed=1)
    data = model("(float[128, 256] x) => (float[128, 256] y)", "y = MatMul(x, w)", w=w)
    (y,) = InferenceSession(data, device, "split").run(None, {"x": x})
    assert "split" in {shader.name for shader in device._engine().compiled}
    assert error(y, x.astype(float) @ w) < BOUNDS["split"]
