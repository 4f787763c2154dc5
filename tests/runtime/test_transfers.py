"""Large transfers, which threads share, and the pages of their results."""

from contextlib import closing

import numpy as np
import pytest

import anygemm as ag
from anygemm.backends.vulkan import adapters, heaps
from anygemm.backends.vulkan.copiers import Copiers
from anygemm.ops import bands


@pytest.mark.parametrize("count", [300_001, 10_000_003])
def test_values_survive_the_ring(count):
    a = np.arange(count, dtype=np.int32)
    small, t = ag.asarray(a[:5], "vulkan"), ag.asarray(a, "vulkan")
    assert np.array_equal(t[1:].numpy(), a[1:]) and np.array_equal(small.numpy(), a[:5])


def test_an_upload_goes_straight_to_a_devices_memory_only_when_that_is_idle(monkeypatch):
    monkeypatch.setattr(heaps, "for_uploads", heaps.for_staging)
    device = ag.Device(adapters()[0])
    with closing(device):
        arrays = [np.arange(300_001, dtype=np.int32) * it for it in (1, 2, 3)]
        tensors = [ag.asarray(it, device) for it in arrays]
        assert device._engine().backend._staging._near.last_use
        assert all(np.array_equal(t.numpy(), a) for t, a in zip(tensors, arrays, strict=True))


def test_pages_are_used_again_only_when_no_view_is_left():
    ones, twos = (ag.asarray(np.full(1 << 19, it, np.int32), "sim") for it in (1, 2))
    view = ones.numpy()[::2].view(np.uint32)
    other, address = twos.numpy(), view.ctypes.data
    assert (view == 1).all() and (other == 2).all()
    del view
    decoy = np.empty(1 << 19, np.int32)  # would take pages that had been freed
    assert twos.numpy().ctypes.data == address != decoy.ctypes.data


def test_a_download_that_fails_writes_nothing_later(monkeypatch):
    a, out = np.ones((4, 4), np.float32), np.zeros((4, 4), np.float32)
    t = ag.asarray(a, "vulkan")
    ag.matmul(t, t)

    def interrupted(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Copiers, "copy", interrupted)
        ag.matmul(t, t, out=out)
    assert np.array_equal(t.numpy(), a) and not out.any()


@pytest.mark.parametrize("device", ["vulkan", "webgpu"])
def test_a_product_from_arrays_goes_in_bands(device, monkeypatch):
    monkeypatch.setattr(bands, "BAND_BYTES", 1 << 15)
    monkeypatch.setattr(bands, "LEAST_SIDE", 32)
    rng = np.random.default_rng(0)
    a, b, c = (rng.standard_normal(it, np.float32) for it in [(900, 32), (32, 32), (900, 32)])
    expected = a.astype(float) @ b
    assert ag.explain(a, b, device=device).problem.m == 512
    np.testing.assert_allclose(ag.matmul(a, b, device=device), expected, atol=1e-4)
    summed = expected + c
    assert ag.gemm(a, b, c, out=c, device=device) is c
    np.testing.assert_allclose(c, summed, atol=1e-4)
    both = np.concatenate([a, a])  # a band's result would land on rows that are still to go
    np.testing.assert_allclose(
        ag.matmul(both[:900], b, out=both[600:1500], device=device), expected, atol=1e-4
    )
