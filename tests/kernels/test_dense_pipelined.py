"""`pipelined` takes only aligned operands, so the cases of the other dense kernels pass it by."""

import numpy as np
import pytest

import anygemm as ag
from anygemm.core.errors import KernelError
from anygemm.kernels.matmul.dense.pipelined import Pipelined
from anygemm.planner.family import Choice
from anygemm.planner.matmul import dense_rules
from tests.dense_oracle import assert_product, check, guarded, ones, with_limits
from tests.oracle import caps_of, gaussian, simulated

DEVICE = "sim:nvidia"


def among_nans(array, device=DEVICE):
    *batch, rows, columns = array.shape
    frame = np.full((*batch, rows + 2, columns + 16), np.nan, "f2")
    frame[..., 1:-1, 8:-8] = array
    return ag.asarray(frame, device)[..., 1:-1, 8:-8]


@pytest.mark.parametrize(
    ("batch", "m", "n", "k"),
    [((2,), 70, 72, 24), ((), 33, 40, 64), ((2,), 70, 136, 136), ((), 9, 8, 192), ((), 3, 8, 4104)],
)
def test_products_leave_out_what_surrounds_their_operands(batch, m, n, k):
    a, b = gaussian(*batch, m, k, dtype="f2"), gaussian(*batch, k, n, dtype="f2")
    c = gaussian(n, dtype="f2")
    y = guarded(DEVICE, among_nans(a), among_nans(b), c, 2.0, kernel="pipelined", margins=(1, 2))
    assert_product(y, a, b, c=c, alpha=2.0)


def test_an_infinity_is_met_once_in_a_ragged_step():
    a, b = ones(16, 72, dtype="f2"), ones(72, 16, dtype="f2")
    a[3, 64:], b[64:, 5] = np.inf, np.inf
    assert np.array_equal(guarded(DEVICE, a, b, kernel="pipelined"), a.astype(float) @ b)


@pytest.mark.parametrize("shape", dense_rules._PIPELINED, ids=str)
def test_every_block_under_a_split_with_an_odd_number_of_steps(monkeypatch, shape):
    m, n, *rest = shape
    kernel = Pipelined(m, n, caps_of(DEVICE).tiles[1], 32, *rest)
    monkeypatch.setitem(dense_rules.CANDIDATES, "pipelined", lambda *_: [Choice(kernel, 2)])
    a, b = gaussian(m + 3, 328, dtype="f2"), gaussian(328, n + 8, dtype="f2")
    assert_product(guarded(simulated("nvidia"), a, b, kernel="pipelined"), a, b)


@pytest.mark.parametrize("m", [40, 256, 264])
def test_bands_reach_every_block_even_if_the_last_is_short(monkeypatch, m):
    kernel = Pipelined(64, 64, caps_of(DEVICE).tiles[1], 32, 4, 4, band=2)
    monkeypatch.setitem(dense_rules.CANDIDATES, "pipelined", lambda *_: [Choice(kernel)])
    a, b = gaussian(2, m, 72, dtype="f2"), gaussian(2, 72, 136, dtype="f2")
    assert_product(guarded(simulated("nvidia"), a, b, kernel="pipelined"), a, b)


@pytest.mark.parametrize("view", [np.s_[:, 1:17], np.s_[::-1, :16], np.s_[:, ::2]])
def test_other_operands_are_refused_by_name_and_served_by_default(view):
    whole, b = gaussian(16, 32, dtype="f2"), gaussian(16, 16, dtype="f2")
    a = ag.asarray(whole, DEVICE)[view]
    with pytest.raises(KernelError, match="aligned vectors"):
        ag.matmul(a, b, kernel="pipelined")
    assert_product(ag.matmul(a, b).numpy(), whole[view], b)


def test_a_product_that_is_cut_to_fit_bindings():
    device = with_limits(max_binding_bytes=1 << 13)
    a, b = gaussian(96, 256, dtype="f2"), gaussian(256, 32, dtype="f2")
    assert len(ag.explain(a, b, device=device, kernel="pipelined").dispatches) > 2
    assert_product(ag.matmul(a, b, device=device, kernel="pipelined"), a, b)


def test_another_order_of_elements():
    check(
        "sim:rdna4",
        gaussian(40, 136, dtype="f2"),
        gaussian(136, 72, dtype="f2"),
        kernel="pipelined",
    )
