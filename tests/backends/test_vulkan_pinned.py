"""Downloads straight into the host's pages, as NVIDIA's devices make them."""

import os
from dataclasses import replace

import numpy as np
import pytest

import anygemm as ag
from anygemm.backends.vulkan import adapters, physical
from anygemm.core.caps import Traits
from anygemm.llm.network import Network
from tests.backends.vulkan_bench import BYTES, ERROR_UNKNOWN
from tests.llm.models import write_model
from tests.llm.reference import Reference, worst_error


@pytest.fixture(autouse=True)
def _importing(monkeypatch):
    importing = Traits(imports_pages=True)
    monkeypatch.setattr(physical, "recognised", lambda caps: replace(caps, traits=importing))


@pytest.mark.parametrize("nbytes", [1, 4096, 4097, 5_000_001])
def test_one_copy_fills_any_part_and_the_ring_is_not_used(bench, nbytes):
    backend, noise = bench.backend, np.random.default_rng(0).integers(0, 256, nbytes + 7, np.uint8)
    buffer, pinned_buffer = backend.allocate(len(noise)), backend.pinned_buffer(nbytes)
    backend.write(buffer, 0, noise)
    copies, half = bench.watch("vkCmdCopyBuffer"), nbytes // 2
    backend.read(buffer, 7, pinned_buffer)
    backend.read(buffer, 3, pinned_buffer[half:])
    np.testing.assert_array_equal(pinned_buffer[:half], noise[7:][:half])
    np.testing.assert_array_equal(pinned_buffer[half:], noise[3:][: nbytes - half])
    assert len(copies) == 2
    assert backend._staging._allocation.buffer not in [copy[2] for copy in copies]


def test_a_read_waits_for_the_work_before_it(bench):
    source, target, pinned_buffer = (
        bench.filled(5),
        bench.filled(0),
        bench.backend.pinned_buffer(BYTES),
    )
    for step in range(4):
        bench.backend.run([bench.launch(source, target, step)])
        bench.backend.read(target, 0, pinned_buffer)
        assert set(pinned_buffer.view(np.uint32).tolist()) == {15 + step}


def test_a_read_follows_one_that_was_interrupted(bench, monkeypatch):
    first, second, pinned_buffer = (
        bench.filled(1),
        bench.filled(2),
        bench.backend.pinned_buffer(BYTES),
    )

    def interrupt(number):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(bench.backend._queue, "wait", interrupt)
        bench.backend.read(first, 0, pinned_buffer)
    bench.backend.read(second, 0, pinned_buffer)
    assert set(pinned_buffer.view(np.uint32).tolist()) == {2}


def test_the_driver_gives_the_pages_back_after_the_last_view(bench):
    buffer, freed = bench.filled(9), bench.watch("vkFreeMemory")
    view = bench.backend.pinned_buffer(2 * BYTES).view(np.uint32)[BYTES // 4 :]
    bench.backend.synchronize()
    bench.backend.read(buffer, 0, view.view(np.uint8))
    assert set(view.tolist()) == {9} and not freed
    del view
    bench.backend.synchronize()
    assert len(freed) == 1


def test_a_pinned_buffer_outlives_its_device(bench):
    pinned_buffer = bench.backend.pinned_buffer(BYTES)
    bench.backend.read(bench.filled(7), 0, pinned_buffer)
    bench.backend.close()
    assert set(pinned_buffer.view(np.uint32).tolist()) == {7}


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_the_parent_keeps_its_pages_during_and_after_a_fork(bench):
    buffers, pinned_buffer = (
        [bench.filled(word) for word in range(3)],
        bench.backend.pinned_buffer(BYTES),
    )
    bench.backend.read(buffers[0], 0, pinned_buffer)
    assert bench.backend._pinned._lent
    waiting, waking = os.pipe()
    if not (child := os.fork()):
        os.read(waiting, 1)
        os._exit(0)
    try:
        pinned_buffer[:] = 0  # which would copy a private page
        bench.backend.read(buffers[1], 0, pinned_buffer)
        assert set(pinned_buffer.view(np.uint32).tolist()) == {1}
    finally:
        os.write(waking, b"!")
        os.waitpid(child, 0)
        os.close(waiting)
        os.close(waking)
    bench.backend.read(buffers[2], 0, pinned_buffer)
    assert set(pinned_buffer.view(np.uint32).tolist()) == {2}


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_pinned_results_are_not_shared_with_a_forked_child():
    device = ag.Device(adapters()[0])
    ones, twos = (ag.asarray(np.full(1 << 19, it, np.int32), device) for it in (1, 2))
    twos.numpy()
    result, lent = ones.numpy(), device._engine().backend._pinned._lent
    address = result.ctypes.data
    assert any(address in it for it in lent)
    waiting, waking = os.pipe()
    if not (child := os.fork()):
        os.read(waiting, 1)
        os._exit(int((result != 1).any()))
    try:
        result[:] = 3
        del result
        again = twos.numpy()
    finally:
        os.write(waking, b"!")
        os.close(waiting)
        os.close(waking)
        device.close()
    assert os.waitpid(child, 0)[1] == 0
    assert again.ctypes.data == address and (again == 2).all()


@pytest.mark.parametrize("command", ["vkGetMemoryHostPointerPropertiesEXT", "vkAllocateMemory"])
def test_pages_that_the_driver_refuses_are_filled_through_the_ring(bench, command):
    buffer = bench.filled(4)
    refusals = bench.watch(command, lambda *args: ERROR_UNKNOWN)
    pinned_buffer = bench.backend.pinned_buffer(BYTES)
    bench.backend.read(buffer, 0, pinned_buffer)
    assert refusals and set(pinned_buffer.view(np.uint32).tolist()) == {4}


def test_a_model_steps_into_pinned_buffers_and_gives_them_back(tmp_path):
    path, device = write_model(tmp_path / "model.gguf", layers=1), ag.Device(adapters()[0])
    ids, lent = np.array([[3, 9], [70, 1], [5, 5]]), device._engine().backend._pinned._lent
    want = Reference(path).logits(ids)
    try:
        with ag.open_gguf(path) as file:
            network = Network(file, device)
        network.reserve(3)
        for slots, at in (([1], 0), ([0, 1, 2], 0), ([2, 0], 1)):
            found = network.step(ids[slots, at], slots, [at] * len(slots)).copy()
            assert worst_error(found, want[slots, at]) < 3e-3 and len(lent) == 1
        assert network.step([1], [1], [1]).flags.writeable  # or `argmax` copies each row
        network.close()
        assert not lent
    finally:
        device.close()
