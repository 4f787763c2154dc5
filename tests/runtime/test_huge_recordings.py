"""Lavapipe crashes where it runs out of memory mappings, so dispatches are refused before."""

import sys

import numpy as np
import pytest

import anygemm as ag
from anygemm.backends import mappings
from anygemm.runtime import plans


@pytest.mark.parametrize("name", ["vulkan", "webgpu"])
def test_too_many_dispatches_are_a_memory_error_and_work_goes_on(name, monkeypatch):
    device = ag.device(name)
    if device.kind != "cpu" or sys.platform != "linux":
        pytest.skip("only a software driver on Linux has this limit")
    device.close()
    monkeypatch.setattr(mappings, "_BETWEEN_COUNTS", 128)
    monkeypatch.setattr(plans, "_CACHE_ENTRIES", 8)
    x = ag.asarray(np.ones((2, 2), np.float32), device)
    assert ((x @ x).numpy() == 2).all() and ((-x).numpy() == -1).all()
    monkeypatch.setattr(mappings, "_RESERVE", mappings.free_mappings() - 1000)
    with pytest.raises(MemoryError, match="Record fewer operations"), device.record() as failed:
        for _ in range(4000):
            x @ x
    with device.record() as step:  # with another number of bindings
        ys = [-x for _ in range(400)]
    step.run()
    assert (ys[-1].numpy() == -1).all()
    with pytest.raises(ag.Error, match="unfinished"):
        failed.run()
    device.close()
