"""Dense kernels over their configs' fields, whether or not the planner would choose them."""

from itertools import product

import numpy as np
import pytest

import anygemm as ag
from anygemm.kernels import DENSE_KERNELS
from anygemm.planner.family import Choice
from anygemm.planner.matmul import dense_rules
from tests.dense_oracle import assert_product
from tests.oracle import caps_of, gaussian, simulated

ON_CORES = [
    *(("direct", shape) for shape in dense_rules._DIRECT | dense_rules._DIRECT_ALONG_K),
    *(("direct", shape) for shape in dense_rules._DIRECT_ALONG_N),
    *(("matrix", shape) for shape in dense_rules._MATRIX | dense_rules._MATRIX_UNALIGNED),
    ("direct", (32, 96, 4, 2, 32, 2)),
    ("matrix", (48, 128, 3, 3, 16, 2)),
]
PACKED = [(64, 32, 8, 4, 2, 1, 8), (32, 64, 8, 8, 2, 4, 32), (32, 32, 4, 4, 1, 2, 32)]


def run(monkeypatch, kernel):
    """w along each axis; loads aligned and shifted; K in whole steps and not; split and not."""
    m, sizes = kernel.block_m + 3, [(kernel.block_n + 8, 5 * kernel.depth), (41, kernel.depth + 21)]
    for splits, (n, k) in zip((2, 1), sizes, strict=True):
        choices = [Choice(kernel, splits)]
        monkeypatch.setitem(dense_rules.CANDIDATES, kernel.name, lambda *_, it=choices: it)
        device, a, b = simulated("nvidia"), gaussian(m, k, dtype="f2"), gaussian(k, n, dtype="f2")
        for given in (ag.asarray(b, device), ag.asarray(b.T.copy(), device).mT):
            out = ag.asarray(np.full((m, n), np.nan, "f2"), device)
            ag.matmul(ag.asarray(a, device), given, out=out, kernel=kernel.name)
            assert_product(out.numpy(), a, b)


@pytest.mark.parametrize(("case", "tile"), list(product(ON_CORES, (0, 1))), ids=str)
def test_on_the_matrix_cores(monkeypatch, case, tile):
    name, (m, n, *rest) = case
    run(monkeypatch, DENSE_KERNELS[name](m, n, caps_of("sim:nvidia").tiles[tile], 32, *rest))


@pytest.mark.parametrize("shape", PACKED, ids=str)
def test_packed(monkeypatch, shape):
    run(monkeypatch, DENSE_KERNELS["packed"](*shape))
