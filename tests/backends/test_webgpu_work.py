"""The WebGPU back end's operations: order, transfers, recordings and errors."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from anygemm.backends import webgpu
from anygemm.backends.base import Binding
from anygemm.backends.webgpu import device, transfers
from anygemm.backends.webgpu.native import ffi, lib, new
from anygemm.backends.webgpu.offers import Identity, by_best_api
from anygemm.core.errors import DeviceError, DeviceLostError, OutOfMemoryError, SizeError
from anygemm.lang import Builder, u32

WORDS = 64


def affine_program(invocations=WORDS):
    with Builder("affine", invocations) as b:
        source, out = b.buffer("source", u32), b.buffer("out", u32, writable=True)
        out[b.invocation] = source[b.invocation] * 3 + b.param("shift")
    return b.program


class Bench:
    def __init__(self, baseline=False):
        self.backend = webgpu.adapters(baseline=baseline)[0].open()
        self.affine = self.backend.compile(affine_program())

    def filled(self, value, words=WORDS):
        buffer = self.backend.allocate(4 * words)
        self.backend.write(buffer, 0, np.full(words, value, np.uint32).view(np.uint8))
        return buffer

    def launch(self, source, out, shift=0, offsets=(0, 0), grid=(1, 1, 1)):
        bindings = [
            Binding(it, at, 4 * WORDS) for it, at in zip((source, out), offsets, strict=True)
        ]
        return self.backend.bind(self.affine, bindings, [shift], grid)

    def value(self, buffer, offset=0):
        got = np.empty(WORDS, np.uint32)
        self.backend.read(buffer, offset, got.view(np.uint8))
        (value,) = set(got.tolist())
        return value


@pytest.fixture(params=[False, True], ids=["full", "baseline"])
def bench(request):
    bench = Bench(request.param)
    with closing(bench.backend):
        yield bench


def test_adapters():
    for number, adapter in enumerate(webgpu.adapters()):
        caps = adapter.caps
        assert (adapter.id, caps.interface) == (f"webgpu:{number}", "webgpu")
        assert not (caps.tiles or caps.pinnable_sizes or "OpenGL" in caps.driver)
    least = webgpu.adapters(baseline=True)[0].caps
    assert (least.f16, least.subgroup_size, least.max_shared_bytes) == (False, None, 16384)


def test_the_device_has_the_limits_and_features_of_its_caps(bench):
    caps, handle, limits = bench.backend.caps, bench.backend._device.handle, new("Limits")
    lib.wgpuDeviceGetLimits(handle, limits)
    assert limits.maxComputeWorkgroupStorageSize == caps.max_shared_bytes
    assert limits.maxComputeInvocationsPerWorkgroup == caps.max_invocations
    assert lib.wgpuDeviceHasFeature(handle, lib.WGPUFeatureName_ShaderF16) == caps.f16


def test_a_gpu_is_listed_under_one_api():
    card = Identity("card", "", "Vulkan", "discrete", 1, 2)
    other = Identity("other", "", "Direct3D 12", "integrated", 3, 4)
    assert by_best_api([card._replace(api="Direct3D 12"), other, card, card]) == [other, card, card]


def test_a_long_chain_runs_in_order(bench):
    a, b = bench.filled(1), bench.filled(0)
    pair, want = [bench.launch(a, b, 1), bench.launch(b, a, 2)], 1
    for _ in range(1200):  # more submissions than may be in flight
        bench.backend.run(pair)
        want = ((want * 3 + 1) * 3 + 2) % 2**32
    assert bench.value(a) == want


def test_a_write_does_not_overtake_queued_work(bench):
    source, out = bench.filled(1), bench.filled(0)
    bench.backend.run([bench.launch(source, out)])
    bench.backend.write(source, 0, np.zeros(4 * WORDS, np.uint8))
    assert (bench.value(out), bench.value(source)) == (3, 0)


def test_queued_work_outlives_its_buffer_and_its_launch(bench):
    source, out = bench.filled(2), bench.filled(0)
    bench.backend.run([bench.launch(source, out)])
    bench.backend.free(source)
    del source
    assert bench.value(out) == 6


def test_one_buffer_is_read_and_written(bench):
    both = bench.filled(5, 2 * WORDS)
    bench.backend.run([bench.launch(both, both, offsets=(0, 4 * WORDS))])
    assert (bench.value(both), bench.value(both, 4 * WORDS)) == (5, 15)


def test_transfers_at_any_byte(bench, monkeypatch):
    monkeypatch.setattr(transfers, "CHUNK_BYTES", 16)
    rng, buffer, want = np.random.default_rng(0), bench.filled(0, 16), np.zeros(64, np.uint8)
    for offset in range(5):
        for size in (0, 1, 2, 3, 4, 6, 16, 37, 64 - offset):
            data = rng.integers(0, 256, size, np.uint8)
            want[offset : offset + size] = data
            bench.backend.write(buffer, offset, data)
            part, whole = np.empty(size, np.uint8), np.empty(64, np.uint8)
            bench.backend.read(buffer, offset, part)
            bench.backend.read(buffer, 0, whole)
            assert_array_equal(part, data)
            assert_array_equal(whole, want)


@pytest.mark.parametrize("batches", [1, 3])
def test_a_recording_replays_and_is_timed(bench, batches):
    a, b, backend = bench.filled(1), bench.filled(0), bench.backend
    replay = backend.record([[bench.launch(a, b), bench.launch(b, a)]] * batches)
    backend.run([bench.launch(b, a, 2)])
    backend.replay(replay)
    assert backend.time(replay) > 0
    assert backend.time(backend.record([[]])) >= 0
    assert bench.value(a) == 2 * 81**batches


def test_a_replay_that_was_encoded_ahead_sees_new_data_and_freed_buffers(bench):
    a, b, backend = bench.filled(1), bench.filled(0), bench.backend
    replay = backend.record([[bench.launch(a, b)], [bench.launch(b, a)]])
    for runs in (1, 2, 3, 4):
        backend.replay(replay)
        assert bench.value(a) == 9**runs
        assert bool(replay._ready) == (runs > 2)  # wgpu would leak it, if no run followed
    backend.free(b)
    with pytest.raises(DeviceError, match="freed"):
        backend.replay(replay)
    assert bench.value(a) == 9**4


def test_threads_compile_together_and_keep_their_own_errors(bench):
    def builds(invocations):
        try:
            return bool(bench.backend.compile(affine_program(invocations)))
        except DeviceError:
            return False

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(builds, [8, 1 << 20] * 8)) == [True, False] * 8


def test_mistakes_are_errors_and_the_device_goes_on(bench):
    backend, source, out = bench.backend, bench.filled(1), bench.filled(0)
    with pytest.raises(SizeError):
        backend.allocate(backend.caps.max_buffer_bytes + 16)
    with pytest.raises(DeviceError, match="bind"):
        bench.launch(source, out, offsets=(4096, 0))
    with pytest.raises(DeviceError, match="grid"):
        bench.launch(source, out, grid=(backend.caps.max_grid + 1, 1, 1))
    with pytest.raises(DeviceError, match="upload"):
        backend.write(out, 4096, np.zeros(4, np.uint8))
    with pytest.raises(DeviceError):
        bench.value(out, 4096)
    with Builder("greedy", 1) as b:
        b.shared("much", u32, backend.caps.max_shared_bytes)[0] = 1
    with pytest.raises(DeviceError, match="shared memory"):
        backend.compile(b.program)
    with pytest.raises(DeviceError, match="build `affine`"):  # its WGSL writes what is read-only
        program = affine_program()
        backend.compile(replace(program, buffers=program.buffers[:1] * 2))
    backend.run([bench.launch(source, out)])
    assert bench.value(out) == 3


@pytest.mark.parametrize("kind", ["OutOfMemory", "Validation"])
def test_running_out_of_memory(bench, monkeypatch, kind):
    """Injected, since a software driver promises any amount."""

    def exhausted(handle, _descriptor):
        words = ffi.new("char[]", b"In wgpuDeviceCreateBuffer\n  Not enough memory left.")
        message = new("StringView", data=words, length=len(words) - 1)
        device._report(handle, getattr(lib, f"WGPUErrorType_{kind}"), message)
        return ffi.NULL

    failing = SimpleNamespace(
        wgpuDeviceCreateBuffer=exhausted,
        wgpuBufferRelease=lib.wgpuBufferRelease,
        WGPUErrorType_OutOfMemory=lib.WGPUErrorType_OutOfMemory,
    )
    bench.backend.synchronize()
    with monkeypatch.context() as patch, pytest.raises(OutOfMemoryError, match="4,096 bytes"):
        patch.setattr(device, "lib", failing)
        bench.backend.allocate(4096)
    assert bench.value(bench.filled(2)) == 2


def test_a_launch_on_a_freed_buffer_is_an_error(bench):
    source, out = bench.filled(1), bench.filled(7)
    launch = bench.launch(source, out)
    bench.backend.free(source)
    with pytest.raises(DeviceError, match="freed"):
        bench.backend.run([launch])
    with pytest.raises(DeviceError, match="freed"):
        bench.value(source)
    assert bench.value(out) == 7


def test_a_lost_device_says_so_and_another_opens(bench):
    source, out = bench.filled(1), bench.filled(0)
    bench.backend.run([bench.launch(source, out)])
    lib.wgpuDeviceDestroy(bench.backend._device.handle)
    for _ in range(2):
        with pytest.raises(DeviceLostError):
            bench.value(out)
    bench.backend.free(out)
    bench.backend.close()
    again = Bench()
    with closing(again.backend):
        assert again.value(again.filled(4)) == 4


def test_a_closed_device_refuses_work(bench):
    launch = bench.launch(bench.filled(1), out := bench.filled(0))
    bench.backend.close()
    bench.backend.free(out)
    with pytest.raises(DeviceError, match="closed"):
        bench.backend.run([launch])
    with pytest.raises(DeviceError, match="closed"):
        bench.backend.compile(affine_program())
