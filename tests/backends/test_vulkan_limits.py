"""The Vulkan back end when memory runs out or the device is lost."""

import pytest

from anygemm.backends.vulkan import _generated as vk
from anygemm.core.errors import (
    DeviceError,
    DeviceLostError,
    OutOfMemoryError,
    SizeError,
)
from tests.backends.vulkan_bench import MIB, SUCCESS, Bench, affine_program


class TestMemory:
    def test_thousands_of_buffers_share_an_allocation(self, bench):
        allocations = bench.watch("vkAllocateMemory")
        for _ in range(2):
            for buffer in [bench.backend.allocate(16) for _ in range(5000)]:
                bench.backend.free(buffer)
            bench.backend.synchronize()
        assert len(allocations) == 1

    def test_a_big_buffer_is_released_after_its_work(self, bench):
        target = bench.filled(0)
        releases = bench.watch("vkFreeMemory")
        big = bench.filled(2, 272 * MIB)
        bench.backend.run([bench.launch(big, target)])
        bench.backend.free(big)
        assert not releases
        assert bench.word(target) == 7
        assert len(releases) == 1

    def test_a_full_device_says_so_and_goes_on(self, bench):
        def at_most_4_mib(_device, request, *_):
            return vk.ERROR_OUT_OF_DEVICE_MEMORY if request.allocationSize > 4 * MIB else None

        bench.watch("vkAllocateMemory", at_most_4_mib)
        with pytest.raises(OutOfMemoryError, match=r"8,388,608 bytes are needed.* [\d,]+ are free"):
            bench.backend.allocate(8 * MIB)
        assert bench.word(bench.filled(9)) == 9

    def test_memory_still_in_use_is_waited_for_before_giving_up(self, bench):
        releases = bench.watch("vkFreeMemory")
        bench.backend.free(bench.filled(1))
        bench.watch(
            "vkAllocateMemory", lambda *_: None if releases else vk.ERROR_OUT_OF_DEVICE_MEMORY
        )
        assert bench.word(bench.filled(2, 272 * MIB)) == 2

    def test_sizes_past_the_limits_never_reach_the_driver(self, bench):
        caps = bench.backend.caps
        with pytest.raises(OutOfMemoryError):
            bench.backend.allocate(caps.memory_bytes + 16)
        with pytest.raises((SizeError, OutOfMemoryError)):
            bench.backend.allocate(caps.max_buffer_bytes + 16)


class TestFailures:
    @pytest.mark.parametrize("command", ["vkWaitSemaphores", "vkQueueSubmit"])
    def test_a_lost_device_raises_and_can_be_opened_again(self, bench, command):
        buffer = bench.filled(1)
        bench.watch(command, lambda *_: vk.ERROR_DEVICE_LOST)
        for _ in range(2):
            with pytest.raises(DeviceLostError, match=r"(?i)open it again"):
                bench.backend.synchronize()
        bench.backend.free(buffer)
        bench.backend.close()
        again = Bench()
        assert again.word(again.filled(4)) == 4
        again.backend.close()

    def test_a_counter_that_jumps_means_a_lost_device(self, bench):
        def jump(_device, _semaphore, counter):
            counter.value = 2**64 - 1
            return SUCCESS

        bench.watch("vkGetSemaphoreCounterValue", jump)
        with pytest.raises(DeviceLostError):
            bench.word(bench.filled(1))

    def test_a_closed_device_refuses_work(self, bench):
        buffer = bench.filled(1)
        launch = bench.launch(buffer, bench.filled(0))
        bench.backend.run([launch])
        bench.backend.close()
        bench.backend.free(buffer)
        for attempt in (
            lambda: bench.word(buffer),
            lambda: bench.backend.run([launch]),
            lambda: bench.backend.compile(affine_program()),
        ):
            with pytest.raises(DeviceError, match="closed"):
                attempt()
