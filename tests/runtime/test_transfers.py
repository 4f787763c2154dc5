"""Large transfers, which threads share, and the pages of their results."""

import numpy as np
import pytest

import anygemm as ag
from anygemm.backends.vulkan.copiers import Copiers


@pytest.mark.parametrize("count", [300_001, 10_000_003])
def test_values_survive_the_ring(count):
    a = np.arange(count, dtype=np.int32)
    small, t = ag.asarray(a[:5], "vulkan"), ag.asarray(a, "vulkan")
    assert np.array_equal(t[1:].numpy(), a[1:]) and np.array_equal(small.numpy(), a[:5])


def test_pages_are_used_again_only_when_no_view_is_left():
    ones, twos = (ag.asarray(np.full(1 << 19, it, np.int32), "sim") for it in (1, 2))
    view = ones.numpy()[::2].view(np.uint32)
    other, address = twos.numpy(), view.ctypes.data
    assert (view == 1).all() and (other == 2).all()
    del view
    decoy = np.empty(1 << 19, np.int32)  # would take pages that had been freed
    assert twos.numpy().ctypes.data == address != decoy.ctypes.data


def test_an_interrupted_transfer_leaves_no_copy_running(monkeypatch):
    a, start, begun = np.arange(1 << 21, dtype=np.int32), Copiers.start, []

    def interrupted(self, target, source):
        if len(begun) == 3:
            raise KeyboardInterrupt
        begun.append(start(self, target, source))
        return begun[-1]

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Copiers, "start", interrupted)
        ag.asarray(a, "vulkan")
    assert all(it.done() for it in begun)
    assert np.array_equal(ag.asarray(a, "vulkan").numpy(), a)
