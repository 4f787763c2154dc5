"""Recordings, and the caches that eager calls share with them."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import anygemm as ag
from anygemm.core.errors import ArgumentError, DeviceError
from anygemm.runtime import plans
from tests import oracle
from tests.oracle import Sample, assert_close, gaussian

SAMPLE = Sample.random("F16", 32, 32)
X = gaussian(1, 32)


def blank(device, *shape):
    return ag.asarray(np.full(shape, np.nan, np.float32), device)


@pytest.mark.parametrize("name", ["sim:nvidia", "vulkan"])
class TestReplay:
    def test_nothing_runs_until_asked_and_inputs_are_read_anew(self, name):
        device = ag.device(name)
        w, x, y = SAMPLE.on(device), ag.asarray(X, device), blank(device, 1, 32)
        with device.record() as step:
            ag.linear(ag.linear(x, w), w, out=y)
        assert np.isnan(y.numpy()).all()
        for _ in range(2):
            step.run()
            device.synchronize()
            np.testing.assert_array_equal(y.numpy(), ag.linear(ag.linear(x.numpy(), w), w))
            ag.linear(y, w, out=x)

    def test_runs_follow_one_another(self, name):
        device = ag.device(name)
        w = Sample.encoding(2 * np.eye(32), "F16").on(device)
        x = ag.asarray(np.ones((1, 32), np.float32), device)
        with device.record() as step:
            ag.linear(ag.linear(x, w), w, out=x)
        for _ in range(5):
            step.run()
        assert (x.numpy() == 4**5).all()

    def test_operands_are_kept_alive(self, name):
        device, bias = ag.device(name), gaussian(32)
        with device.record() as step:
            y = ag.linear(ag.asarray(X, device), SAMPLE.on(device), ag.asarray(bias, device))
        others = [blank(device, 1, 32) for _ in range(4)]
        zeros = Sample.encoding(np.zeros((32, 32)), "F16").on(device)
        step.run()
        assert_close(y.numpy(), X, SAMPLE.values, "f16", bias)
        assert all(np.isnan(other.numpy()).all() for other in others)
        assert not zeros.raw().any()

    def test_an_empty_recording_does_nothing(self, name):
        device = ag.device(name)
        x = ag.asarray(X, device)
        with device.record() as step:
            pass
        step.run()
        np.testing.assert_array_equal(x.numpy(), X)

    def test_threads_share_a_device(self, name):
        w = SAMPLE.on(name)
        xs = [gaussian(1, 32, seed=seed) for seed in range(24)]
        with ThreadPoolExecutor(4) as pool:
            for x, y in zip(xs, pool.map(lambda x: ag.linear(x, w), xs), strict=True):
                assert_close(y, x, SAMPLE.values, "f16")


def test_scratch_may_grow_under_recordings_and_cached_calls():
    device = oracle.simulated("nvidia")
    w, x, y = SAMPLE.on(device), ag.asarray(gaussian(9, 32), device), blank(device, 9, 32)
    with device.record() as step:
        ag.linear(x, w, out=y, kernel="staged")
        larger = ag.linear(ag.asarray(gaussian(70, 32), device), w, kernel="staged")
    size = ag.explain(larger, w, kernel="staged").scratch_bytes
    ag.linear(gaussian(300, 32), w, kernel="staged")
    bystander = blank(device, size // 4)
    step.run()
    assert_close(y.numpy(), x, SAMPLE.values, "f16")
    assert_close(larger.numpy(), gaussian(70, 32), SAMPLE.values, "f16")
    assert_close(ag.linear(x, w, out=y, kernel="staged").numpy(), x, SAMPLE.values, "f16")
    assert np.isnan(bystander.numpy()).all()


def test_a_repeated_call_plans_and_binds_nothing(monkeypatch):
    device = oracle.simulated("nvidia")
    w, x = SAMPLE.on(device), ag.asarray(X, device)
    first = ag.linear(x, w).numpy()
    monkeypatch.delattr(plans.Plans, "sound_plan")
    np.testing.assert_array_equal(ag.linear(x, w).numpy(), first)


def test_caches_are_bounded(monkeypatch):
    monkeypatch.setattr(plans, "_CACHE_ENTRIES", 3)
    device = oracle.simulated("minimal")
    for m in [1, 2, 3, 4, 5, 1]:
        oracle.check(gaussian(m, 32), SAMPLE, device)
    assert len(device._engine()._plans) == len(device._engine()._launches) == 3


def test_another_threads_products_are_not_recorded():
    device = oracle.simulated("minimal")
    w = SAMPLE.on(device)
    with device.record(), ThreadPoolExecutor(1) as pool:
        y = pool.submit(ag.linear, X, w).result()
    assert_close(y, X, SAMPLE.values, "f16")


@pytest.mark.parametrize(
    "action",
    [
        lambda x, w: ag.linear(X, w),
        lambda x, w: ag.linear(x, w, gaussian(32)),
        lambda x, w: ag.linear(x, w, out=gaussian(1, 32)),
        lambda x, w: x.numpy(),
        lambda x, w: w.raw(),
        lambda x, w: x.device.record().__enter__(),
    ],
    ids=["array", "bias", "out", "numpy", "raw", "nested"],
)
def test_what_cannot_be_recorded_spoils_only_the_recording(action):
    device = oracle.simulated("minimal")
    w, x = SAMPLE.on(device), ag.asarray(X, device)
    with pytest.raises(ArgumentError, match="cannot be recorded"), device.record() as step:
        action(x, w)
    with pytest.raises(ArgumentError, match="unfinished"):
        step.run()
    assert_close(ag.linear(X, w), X, SAMPLE.values, "f16")


def test_a_recording_cannot_run_inside_another_or_after_closing():
    device = oracle.simulated("minimal")
    with device.record() as step:
        pass
    with device.record(), pytest.raises(ArgumentError, match="cannot be recorded"):
        step.run()
    device.close()
    with pytest.raises(DeviceError, match="closed"):
        step.run()


def test_a_recording_cut_into_several_submissions_on_vulkan(monkeypatch):
    monkeypatch.setattr(ag.device("vulkan")._engine(), "submission_work", 1)
    device = ag.device("vulkan")
    w = Sample.encoding(2 * np.eye(32), "F16").on(device)
    y = ag.asarray(np.ones((1, 32), np.float32), device)
    with device.record() as step:
        for _ in range(6):
            y = ag.linear(y, w)
    assert len(step._capture.batches) > 1
    step.run()
    assert (y.numpy() == 2**6).all()


def test_a_result_cannot_be_used_before_its_recording_runs():
    device = oracle.simulated("minimal")
    w, x = Sample.encoding(2 * np.eye(32), "F16").on(device), ag.asarray(X, device)
    with device.record() as first:
        y, overwritten = ag.linear(x, w), x + x
    with device.record() as second:
        z = y + y
    for use in y.numpy, y[0].numpy, lambda: ag.linear(y, w), lambda: y + 1, second.run, z.numpy:
        with pytest.raises(ArgumentError, match="no values yet"):
            use()
    overwritten[...] = 3
    assert (overwritten.numpy() == 3).all()
    first.run()
    second.run()
    np.testing.assert_allclose(z.numpy(), 4 * X, rtol=1e-3)


def test_another_tasks_products_are_not_recorded():
    device = oracle.simulated("minimal")
    w, x, y = SAMPLE.on(device), ag.asarray(X, device), blank(device, 1, 32)

    async def record():
        with device.record() as step:
            await asyncio.sleep(0)
            ag.linear(x, w, out=y)
        return step

    async def multiply():
        return ag.linear(x, w).numpy()

    async def both():
        return await asyncio.gather(record(), multiply())

    step, product = asyncio.run(both())
    assert_close(product, X, SAMPLE.values, "f16")
    assert np.isnan(y.numpy()).all()
    step.run()
    assert_close(y.numpy(), X, SAMPLE.values, "f16")
