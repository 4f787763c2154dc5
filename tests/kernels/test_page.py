"""The kernel in docs/adding-a-kernel.md works, once it is registered as the page says."""

import re
from itertools import cycle
from pathlib import Path

import pytest

import anygemm as ag
from anygemm.formats import FORMATS
from anygemm.kernels import KERNELS, STORED_KERNELS
from anygemm.layouts import LAYOUTS
from anygemm.planner.matmul.families import QuantizedProducts
from tests import oracle

PAGE = (Path(__file__).parents[2] / "docs" / "adding-a-kernel.md").read_text("utf8")


@pytest.fixture(autouse=True)
def _registered(monkeypatch):
    names = {}
    exec(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1], names)
    for kernels in (KERNELS, STORED_KERNELS, QuantizedProducts.kernels):  # which copy it at import
        monkeypatch.setitem(kernels, "naive", names["Naive"])


@pytest.mark.parametrize(("format", "layout"), list(zip(FORMATS, cycle(LAYOUTS))))
def test_the_example_reads_every_format(format, layout):
    k = oracle.ragged_k(format)
    sample, x = oracle.Sample.random(format, 21, k), oracle.gaussian(5, k)
    w = sample.on(oracle.simulated("minimal"), layout)
    assert ag.explain(x, w, kernel="naive").kernel == "naive"
    oracle.assert_close(oracle.guarded(x, w, "naive")[0], x, sample.values, "f32")
