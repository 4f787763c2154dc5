"""Long work is cut so that no submission passes the device's budget."""

from math import prod

import numpy as np
import pytest

import anygemm as ag
from anygemm.onnx import InferenceSession
from anygemm.onnx.session import stages_of
from tests.onnx_models import graphs
from tests.oracle import gaussian, simulated


@pytest.fixture
def device():
    return simulated("minimal")


def test_a_submission_stops_short_of_the_budget(device, monkeypatch):
    a, engine, events = ag.asarray(gaussian(64, 64), device), device._engine(), []
    y = ag.matmul(a, a)
    engine._flush()
    engine.submission_work = 5 * 64**3 // 2
    with device.record() as recording:
        for _ in range(5):
            ag.matmul(a, a, out=y)
    assert [len(batch) for batch in recording._capture.batches] == [2, 2, 1]

    monkeypatch.setattr(engine.backend, "run", lambda _: events.append("r"))
    monkeypatch.setattr(engine.backend, "flush", lambda: events.append(" "))
    for _ in range(5):
        ag.matmul(a, a, out=y)
    assert "".join(events) == "rr rr r"


@pytest.mark.parametrize("shape", [(32768, 1, 8192), (1, 1, 1 << 26), (100, 3, 1 << 20)])
def test_the_unused_part_of_a_tile_counts(shape):
    device = simulated("minimal", max_binding_bytes=2**31, max_buffer_bytes=2**31)
    x = np.empty(shape, np.float16)
    plan = ag.explain(x, x.mT, device=device, kernel="packed")
    tile = plan.config["block_m"] * plan.config["block_n"]
    products = [it for it in plan.dispatches if "k" in it.params]
    done = [prod(it.grid) * tile * it.params["split_k"] for it in products]
    assert max(done) <= 2**35 < sum(done)


def test_dot_products_that_are_cut_along_k_stay_right(device, monkeypatch):
    monkeypatch.setattr("anygemm.planner.matmul.dense_schedule.submission_work", lambda _: 1 << 18)
    x = gaussian(3, 1, 500)
    assert len(ag.explain(x, x.mT, device=device).dispatches) > 12
    np.testing.assert_allclose(ag.matmul(x, x.mT, device=device), x @ x.mT, rtol=1e-5)


def test_a_large_pool_is_cut_and_stays_right(device, monkeypatch):
    monkeypatch.setattr("anygemm.planner.elementwise.submission_work", lambda _: 1 << 19)
    device._engine().submission_work = 1 << 19
    signature = "(float[1,2,23,29] x) => (float[1,2,23,29] y)"
    model = graphs.model(signature, "y = MaxPool<kernel_shape=[9,9], pads=[4,4,4,4]>(x)")
    session, feeds = InferenceSession(model, device), {"x": gaussian(1, 2, 23, 29)}
    (expected,) = graphs.expected(model, feeds)
    np.testing.assert_array_equal(session.run(None, feeds)[0], expected)
    recorded = stages_of(session, feeds)[0].executable
    assert len(recorded._recording._capture.batches) >= 2 * 23 * 29 * 81 * 16 >> 19 > 1
