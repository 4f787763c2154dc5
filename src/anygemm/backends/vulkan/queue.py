"""The device's one queue: commands gather in an open buffer, and go out in numbered submissions.

A timeline semaphore counts the submissions that are complete.
"""

import ctypes
import time
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from anygemm.backends.vulkan import _generated as vk
from anygemm.backends.vulkan.bundles import Bundler
from anygemm.backends.vulkan.commands import (
    CommandBuffer,
    CommandPool,
    write_barrier,
    write_dispatches,
)
from anygemm.backends.vulkan.conventions import chain, error_for
from anygemm.backends.vulkan.device import Device
from anygemm.backends.vulkan.hazards import Footprint, Hazards
from anygemm.backends.vulkan.launches import Launch
from anygemm.core.interrupts import WAIT_SECONDS, safe_point

COMMANDS_PER_SUBMISSION = 96  # enough to spread the cost of submitting, few enough to start soon
MAX_IN_FLIGHT = 32  # submissions
_WAIT_SLICE_NS = int(WAIT_SECONDS * 1e9)
_POLLING_SECONDS = 0.02  # waking from the driver's wait costs 0.1 to 0.6 ms on an H200


class _Submission(NamedTuple):
    number: int
    commands: list[CommandBuffer]  # to reuse afterwards
    held: list[object]  # launches and recordings, which must outlive their work


class Queue:
    """Runs commands in the order of the calls."""

    def __init__(self, device: Device) -> None:
        self._device, self._calls = device, device.calls
        self._handle = ctypes.c_void_p()
        self._calls.vkGetDeviceQueue(device.handle, device.physical.queue_family, 0, self._handle)
        self._pool = CommandPool(device, vk.COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT)
        self._hazards, self._bundler = Hazards(), Bundler(device)
        # Any other device shares its power, or its very cores, with the host.
        self._polling_seconds = _POLLING_SECONDS if device.physical.caps.kind == "discrete" else 0

        self._open: CommandBuffer | None = None
        self._held: list[object] = []
        self._queued = 0  # commands since the last submission
        self._in_flight: deque[_Submission] = deque()
        self._submitted = 0
        self.completed = 0
        """The number of the last submission known to be complete."""

        timeline = vk.SemaphoreTypeCreateInfo(semaphoreType=vk.SEMAPHORE_TYPE_TIMELINE)
        self._semaphore = device.create(
            self._calls.vkCreateSemaphore,
            self._calls.vkDestroySemaphore,
            chain(vk.SemaphoreCreateInfo(), timeline),
            "making a semaphore",
        ).handle
        self._value = ctypes.c_uint64()  # what the two structures below signal or wait for
        semaphore = ctypes.pointer(ctypes.c_uint64(self._semaphore))
        value = ctypes.pointer(self._value)
        self._signal = vk.TimelineSemaphoreSubmitInfo(
            signalSemaphoreValueCount=1, pSignalSemaphoreValues=value
        )
        self._submit_info = vk.SubmitInfo(signalSemaphoreCount=1, pSignalSemaphores=semaphore)
        chain(self._submit_info, self._signal)
        self._wait_info = vk.SemaphoreWaitInfo(
            semaphoreCount=1, pSemaphores=semaphore, pValues=value
        )

    @property
    def latest(self) -> int:
        """The number of the submission that holds, or will hold, the last command so far."""
        return self._submitted + (self._open is not None)

    def dispatch(self, launches: Sequence[Launch]) -> None:
        self._held += launches
        commands = self._open or self._begin()
        if bundle := self._bundler.find(launches):
            self._order_as_one_dispatch(bundle.footprint)
            self._calls.vkCmdExecuteCommands(commands, *bundle.execute_args)
        else:
            write_dispatches(self._calls, commands, launches, self._hazards)
        self._queued += len(launches)
        if self._queued >= COMMANDS_PER_SUBMISSION:
            self.flush()

    def copy(
        self, source: int, target: int, region: vk.BufferCopy, footprint: Footprint, to_host: bool
    ) -> int:
        """Queue a copy between two `VkBuffer`s; the number of the submission it will be in."""
        if self._queued >= COMMANDS_PER_SUBMISSION:
            self.flush()
        commands = self._open or self._begin()
        barrier = self._hazards.before_copy(footprint)
        if barrier is not None:
            write_barrier(self._calls, commands, barrier)
        self._hazards.note(footprint, barrier, copy=True)
        self._calls.vkCmdCopyBuffer(commands, source, target, 1, region)
        if to_host:  # waiting alone does not make the bytes visible
            write_barrier(self._calls, commands, "host")
        self._queued += 1
        return self.latest

    def execute(
        self, batches: Sequence[CommandBuffer], footprint: Footprint, owner: object
    ) -> None:
        """Submit recorded dispatches batch by batch, ordered like one big dispatch."""
        if self._held:
            self.flush()  # a batch may be as long as the watchdog allows, so it shares with no work
        self._order_as_one_dispatch(footprint)
        for batch in batches:
            self._held.append(owner)
            self._submit(batch)

    def flush(self) -> None:
        if self.latest > self._submitted:
            self._submit()

    def synchronize(self) -> None:
        self.wait(self.latest)

    def wait(self, number: int) -> None:
        """Return once a submission is complete, making it first if need be."""
        if number > self._submitted:
            self._submit()
        safe_point()
        deadline = time.perf_counter() + self._polling_seconds
        while self.completed < number and time.perf_counter() < deadline:
            self.poll()
        while self.completed < number:
            safe_point()
            self._value.value = number
            result = self._calls.vkWaitSemaphores(
                self._device.handle, self._wait_info, _WAIT_SLICE_NS
            )
            self._device.check(result, "waiting for it")
            self.poll()

    def poll(self) -> None:
        """Learn what is complete, and let go of what it held."""
        if not self._in_flight:
            return
        device, counter = self._device, ctypes.c_uint64()
        result = self._calls.vkGetSemaphoreCounterValue(device.handle, self._semaphore, counter)
        if counter.value > self._submitted:  # some drivers wake all waiters so after a fault
            result = vk.ERROR_DEVICE_LOST
        device.check(result, "waiting for it")
        self.completed = counter.value
        while self._in_flight and self._in_flight[0].number <= self.completed:
            self._pool.idle += self._in_flight.popleft().commands

    def abandon(self) -> None:
        """Let go of everything, as the device closes."""
        self._in_flight.clear()
        self._held.clear()

    def _order_as_one_dispatch(self, footprint: Footprint) -> None:
        barrier = self._hazards.before_dispatch(footprint)
        if barrier is not None:
            write_barrier(self._calls, self._open or self._begin(), barrier)
        self._hazards.note(footprint, barrier)

    def _begin(self) -> CommandBuffer:
        self._open = self._pool.begin()
        return self._open

    def _submit(self, *recorded: CommandBuffer) -> None:
        self.poll()
        if len(self._in_flight) >= MAX_IN_FLIGHT:
            self.wait(self._in_flight[0].number)
        own = [] if self._open is None else [self._open]
        for commands in own:
            self._require_success(self._calls.vkEndCommandBuffer(commands))

        info, buffers = self._submit_info, (*own, *recorded)
        info.commandBufferCount = len(buffers)
        info.pCommandBuffers = (CommandBuffer * len(buffers))(*buffers)
        submission = _Submission(self._submitted + 1, own, self._held)
        self._value.value = self._submitted = submission.number
        self._open, self._held, self._queued = None, [], 0
        self._in_flight.append(submission)
        self._require_success(self._calls.vkQueueSubmit(self._handle, 1, info, 0))

    def _require_success(self, result: int) -> None:
        """Work that could not be submitted leaves buffers wrong, so any failure is final."""
        if result < 0:
            self._device.lost = True
            cause = error_for(result, "submitting work")
            raise error_for(vk.ERROR_DEVICE_LOST, "submitting work") from cause
