"""The Vulkan back end at work: transfers, ordering, recordings and programs, on a real driver."""

import gc
import math
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from anygemm.backends.base import Binding
from anygemm.backends.vulkan import _generated as vk
from anygemm.backends.vulkan import heaps, staging
from anygemm.backends.vulkan.queue import COMMANDS_PER_SUBMISSION, MAX_IN_FLIGHT
from anygemm.core.errors import (
    ArgumentError,
    DeviceError,
)
from anygemm.lang import Builder, subgroup_add, u32
from tests.backends.vulkan_bench import (
    BYTES,
    ERROR_UNKNOWN,
    SUCCESS,
    WORDS,
    affine_program,
)
from tests.lang.cases import Runner


@pytest.fixture
def small_ring(monkeypatch):
    monkeypatch.setattr(staging, "SLOT_BYTES", 1024)


def noise(nbytes, seed=0):
    return np.random.default_rng(seed).integers(0, 256, nbytes, np.uint8)


@pytest.mark.usefixtures("small_ring")
class TestTransfers:
    @pytest.mark.parametrize("nbytes", [0, 1, 1023, 1024, 1025, 8192, 8193, 30_001])
    def test_bytes_come_back_and_their_neighbours_stay(self, bench, nbytes):
        expected, patch = noise(1 << 15), noise(nbytes, seed=1)
        buffer = bench.backend.allocate(len(expected))
        bench.backend.write(buffer, 0, expected)
        bench.backend.write(buffer, 7, patch)
        expected[7 : 7 + nbytes] = patch
        patch[:] = 0
        found = np.zeros(len(expected) - 3, np.uint8)
        bench.backend.read(buffer, 3, found)
        np.testing.assert_array_equal(found, expected[3:])

    def test_the_ring_waits_for_a_busy_device(self, bench):
        backend, data = bench.backend, noise(1 << 15)
        buffer, found = backend.allocate(len(data)), np.zeros_like(data)
        bindings = [Binding(bench.filled(0), 0, BYTES) for _ in range(2)]
        backend.run([backend.bind(bench.affine, bindings, [0], (65535, 2, 1))])
        backend.write(buffer, 0, data)
        backend.read(buffer, 0, found)
        np.testing.assert_array_equal(found, data)

    @pytest.mark.parametrize("is_idle", [False, True])
    def test_a_started_read_outlives_the_ring_coming_round(self, bench, is_idle):
        backend, found, data = bench.backend, np.zeros(WORDS, np.uint32), noise(1 << 15)
        finish = backend.start_read(bench.filled(5), 0, found.view(np.uint8))
        if is_idle:
            backend.synchronize()
        backend.write(backend.allocate(len(data)), 0, data)
        finish()
        assert set(found.tolist()) == {5}

    @pytest.mark.parametrize("nbytes", [3000, 30_001])
    def test_so_does_one_of_many_slots(self, bench, nbytes):
        backend, data, found = bench.backend, noise(nbytes), np.zeros(nbytes, np.uint8)
        backend.write(buffer := backend.allocate(1 << 15), 0, data)
        finish = backend.start_read(buffer, 0, found)
        backend.write(backend.allocate(1 << 15), 0, noise(1 << 15, seed=1))
        finish()
        np.testing.assert_array_equal(found, data)

    def test_small_writes_do_not_wait_until_the_ring_comes_round(self, bench):
        waits = bench.watch("vkWaitSemaphores")
        words = list(range(staging.SLOTS * staging.SLOT_BYTES // BYTES))
        buffers = [bench.filled(word) for word in words]
        assert not waits
        assert [bench.word(buffer) for buffer in buffers] == words

    def test_a_read_ends_with_a_barrier_for_the_host(self, bench):
        barriers = bench.watch("vkCmdPipelineBarrier")
        bench.word(bench.filled(1))
        assert barriers[-1][2] == vk.PIPELINE_STAGE_HOST_BIT

    def test_memory_that_is_not_coherent_is_flushed_in_whole_atoms(self, bench):
        allocation = bench.backend._staging._allocation
        allocation.type = allocation.type._replace(flags=heaps.VISIBLE)
        flushes = bench.watch("vkFlushMappedMemoryRanges")
        invalidations = bench.watch("vkInvalidateMappedMemoryRanges")
        buffer = bench.backend.allocate(16)
        bench.backend.write(buffer, 1, noise(5))
        bench.backend.read(buffer, 1, noise(5))
        spans = [(args[2].offset, args[2].size) for args in flushes + invalidations]
        assert spans == [(0, 256), (256, 256)]

    def test_a_transfer_outside_a_live_buffer_is_refused(self, bench):
        buffer = bench.backend.allocate(16)
        with pytest.raises(ArgumentError, match="outside"):
            bench.backend.write(buffer, 9, noise(8))
        bench.backend.free(buffer)
        with pytest.raises(ArgumentError, match="freed"):
            bench.backend.read(buffer, 0, noise(8))


class TestOrdering:
    def test_launches_that_recur_are_written_once_and_keep_their_order(self, bench):
        a, b, c = (bench.filled(0) for _ in range(3))
        there, back, aside = bench.launch(a, b), bench.launch(b, a), bench.launch(b, c)
        written = bench.watch("vkCmdDispatch")
        for _ in range(5):
            bench.backend.run([there, back])
        assert len(written) == 4
        bench.backend.run([there, aside])  # the same first launch must not bring `back` along
        del there, back
        assert [bench.word(buffer) for buffer in (a, b, c)] == [
            (3**steps - 1) // 2 for steps in (10, 11, 12)
        ]

    def test_barriers_stand_only_between_dependants(self, bench):
        a, b, c, d = (bench.filled(1) for _ in range(4))
        bench.backend.run([bench.launch(a, b)])
        barriers = bench.watch("vkCmdPipelineBarrier")
        bench.backend.run([bench.launch(a, c)])
        assert not barriers
        bench.backend.flush()
        bench.backend.run([bench.launch(b, d)])
        compute = vk.PIPELINE_STAGE_COMPUTE_SHADER_BIT
        assert [args[1:3] for args in barriers] == [(compute, compute)]
        assert bench.word(d) == 13

    def test_a_random_mix_of_work_takes_effect_in_order(self, bench):
        """The driver runs one command at a time: it is the validation layer that sees races."""
        backend, random = bench.backend, np.random.default_rng(0)
        buffers, words = [bench.filled(0) for _ in range(6)], [0] * 6

        def some_steps():
            pairs = [random.choice(6, 2, replace=False) for _ in range(random.integers(1, 4))]
            return pairs, [bench.launch(buffers[a], buffers[b]) for a, b in pairs]

        for turn in range(400):
            at, pairs = random.integers(6), []
            match random.integers(7):
                case 0:
                    assert bench.word(buffers[at]) == words[at]
                case 1:
                    backend.free(buffers[at])
                    buffers[at], words[at] = bench.filled(turn), turn
                case 2:
                    backend.flush()
                case 3:
                    (pairs, first), (more, second) = some_steps(), some_steps()
                    backend.replay(backend.record([first, second]))
                    pairs += more
                case _:
                    pairs, launches = some_steps()
                    backend.run(launches)
            for source, target in pairs:
                words[target] = (words[source] * 3 + 1) % 2**32
        assert [bench.word(buffer) for buffer in buffers] == words

    def test_eager_work_is_submitted_in_batches_and_bounded(self, bench):
        launch = bench.launch(bench.filled(1), bench.filled(0))
        bench.backend.synchronize()

        def progress_only_when_waiting(_device, _semaphore, counter):
            counter.value = len(waits) + 1
            return SUCCESS

        waits, submissions = bench.watch("vkWaitSemaphores"), bench.watch("vkQueueSubmit")
        true_counter = bench.calls.vkGetSemaphoreCounterValue
        bench.watch("vkGetSemaphoreCounterValue", progress_only_when_waiting)
        for _ in range(COMMANDS_PER_SUBMISSION * (MAX_IN_FLIGHT + 2)):
            bench.backend.run([launch])
        bench.calls.vkGetSemaphoreCounterValue = true_counter
        assert (len(submissions), len(waits)) == (MAX_IN_FLIGHT + 2, 2)


class TestRecordings:
    def test_a_recording_runs_again_while_pending(self, bench):
        a, b = bench.filled(0), bench.filled(0)
        replay = bench.backend.record([[bench.launch(a, b)], [], [bench.launch(b, a)]])
        submissions = bench.watch("vkQueueSubmit")
        for _ in range(5):
            bench.backend.replay(replay)
        assert len(submissions) == 10
        assert bench.word(a) == (3**10 - 1) // 2

    def test_barriers_reach_across_batches_and_eager_work(self, bench):
        """The validation layer does not follow a shader's accesses between command buffers."""
        backend = bench.backend
        a, b, c, d, e = (bench.filled(1) for _ in range(5))
        backend.run([bench.launch(e, a)])
        barriers = bench.watch("vkCmdPipelineBarrier")
        replay = backend.record([[bench.launch(a, b)], [bench.launch(b, c)]])
        assert len(barriers) == 1
        backend.replay(replay)
        assert len(barriers) == 2
        backend.run([bench.launch(e, d)])
        assert len(barriers) == 2
        backend.run([bench.launch(c, d)])
        assert len(barriers) == 3
        backend.replay(replay)
        backend.run([bench.launch(c, e)])
        assert len(barriers) == 5

    def test_timing_runs_the_recording_once(self, bench):
        a, b = bench.filled(0), bench.filled(0)
        replay = bench.backend.record([[bench.launch(a, b)], [bench.launch(b, a)]])
        assert min(bench.backend.time(replay) for _ in range(2)) > 0
        assert bench.word(a) == 40
        assert bench.backend.time(bench.backend.record([])) == 0

    def test_the_clock_may_wrap(self, bench):
        def wrapped(_device, _pool, _first, _count, _size, ticks, *_):
            ticks[:] = 2**36 - 10, 30
            return SUCCESS

        physical = bench.backend._device.physical
        physical.timestamp_bits, physical.limits.timestampPeriod = 36, 2.5
        bench.watch("vkGetQueryPoolResults", wrapped)
        replay = bench.backend.record([[bench.launch(bench.filled(0), bench.filled(0))]])
        assert bench.backend.time(replay) == pytest.approx(100e-9)
        physical.timestamp_bits = 0
        with pytest.raises(DeviceError, match="no timestamps"):
            bench.backend.time(replay)

    def test_dropped_handles_last_until_their_work_is_done(self, bench):
        destroyed = bench.watch("vkDestroyPipeline")
        bench.affine = bench.backend.compile(affine_program())
        a, b = bench.filled(1), bench.filled(0)
        bench.backend.replay(bench.backend.record([[bench.launch(a, b)]]))
        bench.backend.run([bench.launch(b, a)])
        pipeline, bench.affine = weakref.ref(bench.affine), None
        gc.collect()
        assert pipeline() is not None
        assert bench.word(a) == 13
        assert (pipeline(), len(destroyed)) == (None, 1)

    def test_a_short_wait_polls_and_never_sleeps(self, bench):
        bench.backend._queue._polling_seconds = 60
        sleeps = bench.watch("vkWaitSemaphores")
        a, b = bench.filled(1), bench.filled(0)
        bench.backend.replay(bench.backend.record([[bench.launch(a, b)]]))
        assert (bench.word(b), sleeps) == (4, [])

    def test_descriptor_sets_and_command_buffers_are_reused(self, bench):
        a, b = bench.filled(1), bench.filled(0)
        pools = bench.watch("vkCreateDescriptorPool")
        commands = bench.watch("vkAllocateCommandBuffers")
        for _ in range(200):
            bench.backend.replay(bench.backend.record([[bench.launch(a, b)]]))
            bench.backend.synchronize()
        assert len(pools) == (0 if bench.backend._device.physical.has_addresses else 1)
        assert len(commands) <= 2


class TestPrograms:
    def test_a_required_subgroup_size_is_what_runs(self, bench):
        backend = bench.backend
        assert backend.caps.pinnable_sizes
        for size in backend.caps.pinnable_sizes:
            with Builder("count", max(WORDS, size), subgroup_size=size) as b:
                b.buffer("lanes", u32, writable=True)[b.invocation] = subgroup_add(b.lane * 0 + 1)
            lanes = backend.allocate(1024)
            pipeline = backend.compile(b.program)
            backend.run([backend.bind(pipeline, [Binding(lanes, 0, 1024)], [], (1, 1, 1))])
            assert bench.word(lanes) == size

    @pytest.mark.parametrize(
        "x, factors, product",
        [
            (2.0**-120, [2.0**100, 2.0**100], 2.0**80),
            (2.0**120, [2.0**-100, 2.0**-100], 2.0**-80),
            (np.inf, [0.0], np.nan),
            (np.nan, [0.0], np.nan),
        ],
    )
    def test_products_are_taken_as_written(self, bench, x, factors, product):
        controls = bench.backend._device.physical.float_controls
        if not (np.isfinite(x) or 32 in controls.non_finite):
            pytest.skip("the driver is not asked to")
        Runner(bench.backend).map(
            lambda value: {"product": math.prod(factors, start=value)},
            [np.full(WORDS, x, np.float32)],
            {"product": np.full(WORDS, product, np.float32)},
        )

    def test_threads_compile_side_by_side(self, bench):
        with ThreadPoolExecutor(4) as threads:
            pipelines = list(threads.map(bench.backend.compile, [affine_program()] * 12))
        for step, bench.affine in enumerate(pipelines):
            target = bench.filled(0)
            bench.backend.run([bench.launch(bench.filled(1), target, step)])
            assert bench.word(target) == 3 + step

    @pytest.mark.parametrize("invocations, size", [(1 << 20, None), (256, 256), (3, 4)])
    def test_a_program_past_the_limits_never_reaches_the_driver(self, bench, invocations, size):
        with pytest.raises(DeviceError, match=f"`big` needs {invocations} invocations"):
            bench.backend.compile(Builder("big", invocations, subgroup_size=size).program)

    @pytest.mark.parametrize("result", [ERROR_UNKNOWN, vk.ERROR_OUT_OF_HOST_MEMORY])
    def test_a_failed_build_leaves_the_device_working(self, bench, result):
        bench.watch("vkCreateComputePipelines", lambda *_: result)
        with pytest.raises(DeviceError, match=r"VK_ERROR_.* while building `affine`"):
            bench.backend.compile(affine_program())
        assert bench.word(bench.filled(5)) == 5

    def test_statistics_keep_the_drivers_names(self, bench):
        def one_executable(_device, _info, count, _items):
            count.value = 1
            return SUCCESS

        def two_statistics(_device, _info, count, items):
            count.value = 2
            if items:
                items[0].name, items[0].value.u64 = b"Register Count", 128
                items[0].format = vk.PIPELINE_EXECUTABLE_STATISTIC_FORMAT_UINT64_KHR
                items[1].name, items[1].value.f64 = b"Occupancy", 0.5
                items[1].format = vk.PIPELINE_EXECUTABLE_STATISTIC_FORMAT_FLOAT64_KHR
            return SUCCESS

        physical = bench.backend._device.physical
        physical.has_statistics = False
        assert bench.backend.statistics(bench.affine) == {}
        physical.has_statistics = True
        bench.watch("vkGetPipelineExecutablePropertiesKHR", one_executable)
        bench.watch("vkGetPipelineExecutableStatisticsKHR", two_statistics)
        assert bench.backend.statistics(bench.affine) == {"Register Count": 128, "Occupancy": 0.5}

    @pytest.mark.parametrize(
        "offset, size, params, grid, complaint",
        [
            (4, 16, [0], (1, 1, 1), "multiple of"),
            (0, 0, [0], (1, 1, 1), "binds 0 bytes"),
            (0, BYTES + 4, [0], (1, 1, 1), "outside"),
            (0, 16, [], (1, 1, 1), "1 parameters"),
            (0, 16, [1 << 32], (1, 1, 1), "32 bits"),
            (0, 16, [0], (1, 1 << 32, 1), "grid"),
        ],
    )
    def test_a_bad_launch_is_refused(self, bench, offset, size, params, grid, complaint):
        bindings = [Binding(bench.filled(0), offset, size)] * 2
        with pytest.raises(ArgumentError, match=complaint):
            bench.backend.bind(bench.affine, bindings, params, grid)
