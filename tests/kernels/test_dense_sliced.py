"""Small convolutions, whose K the teams of a workgroup share."""

import numpy as np
import pytest

import anygemm as ag
from anygemm.kernels.matmul.dense.sliced import Sliced
from anygemm.planner.family import Choice
from anygemm.planner.matmul import dense_rules
from tests.oracle import gaussian, simulated


def convolved(x, w, bias, stride, padding, dilation):
    x = np.pad(x.astype(float), [(0, 0), (0, 0), (padding,) * 2, (padding,) * 2])
    reach = [(size - 1) * dilation + 1 for size in w.shape[2:]]
    patches = np.lib.stride_tricks.sliding_window_view(x, reach, (2, 3))
    patches = patches[:, :, ::stride, ::stride, ::dilation, ::dilation]
    return np.einsum("bcyxij,fcij->bfyx", patches, w) + bias[:, None, None]


@pytest.mark.parametrize(
    ("config", "size", "stride", "dilation", "dtype", "device"),
    [
        ((8, 20, 4, 3, 9, 1), 3, 1, 1, "f4", "webgpu"),
        ((16, 32, 8, 2, 9, 1), 3, 2, 1, "f2", "sim:minimal"),
        ((8, 32, 4, 4, 9, 0), 3, 1, 2, "f4", "sim:minimal"),
        ((1, 64, 1, 1, 25, 0), 5, 1, 1, "f2", "sim:minimal"),
        ((8, 32, 4, 2, 4, 1), 1, 1, 1, "f4", "sim:minimal"),
    ],
    ids=str,
)
def test_pixels_share_the_loads_of_their_rows(
    monkeypatch, config, size, stride, dilation, dtype, device
):
    monkeypatch.setitem(dense_rules.CANDIDATES, "sliced", lambda *_: [Choice(Sliced(*config))])
    device = simulated("minimal") if device == "sim:minimal" else device
    x, bias = gaussian(2, 5, 7, 16, dtype=dtype), gaussian(12)
    w = np.moveaxis(gaussian(5, size, size, 12, dtype=dtype), -1, 0)
    x[0, -1, 3, 5], sliding = np.inf, (stride, size // 2 * dilation, dilation)
    turned = ag.asarray(np.moveaxis(w, 0, -1), device).transpose(3, 0, 1, 2)
    given = (ag.asarray(x, device), turned, ag.asarray(bias, device), *sliding)
    (dispatch,) = ag.explain(ag.conv2d, *given, kernel="sliced").dispatches
    assert dispatch.params["x_row_stride"] == 1
    assert size == 1 or dispatch.shader.operands.w.in_windows
    y = ag.conv2d(*given, kernel="sliced")
    np.testing.assert_allclose(y, convolved(x, w, bias, *sliding), atol=2e-5)
