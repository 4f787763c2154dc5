"""Products that memory bounds."""

import numpy as np
import pytest

import anygemm as ag
from anygemm import planner
from anygemm.core.ops.matmul import Dense, DenseMatmul, Strided
from anygemm.kernels.matmul.dense.streamed import Streamed
from anygemm.planner.family import Choice
from anygemm.planner.matmul import dense_rules
from tests.dense_oracle import DRIVERS, assert_product, guarded
from tests.oracle import caps_of, gaussian, simulated


@pytest.mark.parametrize("device", ["sim:nvidia", "sim:apple", "sim:minimal"])
@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((1, 2048), (2048, 2048)),
        ((2048, 2048), (2048, 1)),
        ((1 << 22,), (1 << 22,)),
        ((1 << 20, 3), (3, 3)),
        ((100_000, 4, 4), (100_000, 4, 4)),
    ],
    ids=str,
)
def test_what_memory_bounds_is_streamed(device, a, b):
    assert ag.explain(np.zeros(a, "f4"), np.zeros(b, "f4"), device=device).kernel == "streamed"


@pytest.mark.parametrize(
    ("config", "splits"),
    [((1, 1, 128, 1, 1), 2), ((1, 4, 8, 0, 1), 40), ((4, 4, 4, 1, 2), 1), ((3, 8, 1, 0, 1), 1)],
    ids=str,
)
def test_configs(monkeypatch, config, splits):
    choices = [Choice(Streamed(*config), splits)]
    monkeypatch.setitem(dense_rules.CANDIDATES, "streamed", lambda *_: choices)
    device, k = simulated("minimal"), choices[0].kernel.depth * splits
    for m, n, depth, dtype in (5, 7, k + 3, "f2"), (17, 4, k, "f4"):
        a, b, c = (gaussian(2, *it, dtype=dtype) for it in ((m, depth), (depth, n), (m, n)))
        assert_product(guarded(device, a, b, c, 2, -1, kernel="streamed"), a, b, None, c, 2, -1)


@pytest.mark.parametrize("device", DRIVERS)
def test_a_long_sum_keeps_the_bound(device):
    """One running f32 sum of these would be off by parts in a thousand."""
    a = np.full(1 << 20, 0.3, "f4")
    assert ag.matmul(a, a, device=device) == pytest.approx(a.astype(float) @ a, rel=1e-5)


@pytest.mark.parametrize(("precision", "longest"), [("f32", 1 << 16), ("split", 1 << 12)])
def test_a_sum_is_split_even_where_tiles_fill_the_device(precision, longest):
    rows, y = Strided("f32", 0, 0, 1), Strided("f32", 0, 1024, 1)
    op = DenseMatmul(1024, Dense(1024, 1 << 19, rows), rows, y, precision=precision)
    plan = planner.plan(op._replace(kernel="packed"), caps_of("sim:apple"))
    assert max(step.params.get("split_k", 0) for step in plan.dispatches) <= longest
