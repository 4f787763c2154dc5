"""A plan made from shapes is the plan that a real weight gets."""

import numpy as np
import pytest

import anygemm as ag
from anygemm.bench.dry_run import Setup, plan_product, plan_tensor
from anygemm.formats import FORMATS
from tests.bench.models import write_model


@pytest.mark.parametrize(
    ("format", "m", "layout", "options"),
    [
        ("Q4_K", 1, None, {}),
        ("F32", 100, None, {}),
        ("Q8_0", 40, "rows", {"kernel": "packed", "precision": "f32"}),
    ],
)
def test_it_agrees_with_explain(format, m, layout, options):
    device, raw = ag.device("sim"), FORMATS[format].random_rows(np.random.default_rng(0), 32, 256)
    w = ag.weight(raw, format, (32, 256), device, layout)
    expected = ag.explain(np.zeros((m, 256), np.float32), w, **options)
    assert plan_product(format, m, 32, 256, Setup(device, layout, **options)) == expected


def test_it_obeys_the_layout_variable(monkeypatch):
    monkeypatch.setenv("ANYGEMM_LAYOUT", "rows")
    assert plan_product("Q4_K", 1, 32, 256, Setup(ag.device("sim"))).problem.w.layout == "rows"


@pytest.mark.parametrize("name", ["a", "experts"])
def test_a_tensor_is_stored_as_the_file_would_upload_it(tmp_path, name):
    with ag.open_gguf(write_model(tmp_path / "m.gguf")) as file:
        w = file.weight(name, "sim")
        expected = ag.explain(np.zeros((2, w.shape[-1]), np.float32), w)
        assert plan_tensor(file.tensors[name], 2, Setup(w.device)) == expected
