"""Encoding, submitting and waiting.

wgpu-native ends the process if a submission fails. So nothing is submitted unless it was encoded
without error, on a device not known to be lost, and no buffer is destroyed in between.
"""

from collections import deque
from collections.abc import Callable, Sequence
from itertools import count
from weakref import WeakMethod

from anygemm.backends.webgpu.device import Device, Owned, refuse_destroyed
from anygemm.backends.webgpu.native import Handle, ffi, lib
from anygemm.backends.webgpu.pipelines import Launch
from anygemm.core.interrupts import safe_point

_BATCH_LAUNCHES = 64  # enough to dwarf the cost of a submission, and then the device should start
_MOST_IN_FLIGHT = 32

# Looked up once, for the hot path.
_NULL = ffi.NULL
_set_pipeline = lib.wgpuComputePassEncoderSetPipeline
_set_group = lib.wgpuComputePassEncoderSetBindGroup
_set_immediates = lib.wgpuComputePassEncoderSetImmediates
_dispatch = lib.wgpuComputePassEncoderDispatchWorkgroups
_submit = lib.wgpuQueueSubmitForIndex


class Commands:
    """One command buffer in the making. Its dispatches share a pass, and wgpu adds the barriers."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._encoder = device.create("CommandEncoder", "start a command buffer", _NULL)
        self._pass: Owned | None = None

    def begin_pass(self, descriptor: Handle = _NULL) -> Owned:
        handle = lib.wgpuCommandEncoderBeginComputePass(self._encoder.handle, descriptor)
        self._pass = self._device.adopt("ComputePassEncoder", "start a pass", handle)
        return self._pass

    def dispatch(self, launches: Sequence[Launch]) -> None:
        encoder = (self._pass or self.begin_pass()).handle
        for pipeline, group, immediates, x, y, z, buffers, _ in launches:
            refuse_destroyed(buffers)
            _set_pipeline(encoder, pipeline)
            _set_group(encoder, 0, group, 0, _NULL)
            if immediates:
                _set_immediates(encoder, 0, immediates, len(immediates))
            _dispatch(encoder, x, y, z)

    def outside_pass(self) -> Handle:
        """The encoder, ready for a command that is not a dispatch."""
        ended, self._pass = self._pass, None
        if ended:
            lib.wgpuComputePassEncoderEnd(ended.handle)
        return self._encoder.handle

    def finish(self) -> Owned:
        handle = lib.wgpuCommandEncoderFinish(self.outside_pass(), _NULL)
        return self._device.adopt("CommandBuffer", "run the queued work", handle)


class Queue:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._queue = device.adopt("Queue", "get a queue", lib.wgpuDeviceGetQueue(device.handle))
        self.handle = self._queue.handle
        self._open: Commands | None = None
        self._unsent: list[Launch] = []  # which must live until they are submitted
        self._in_flight: deque[int] = deque()
        self._written = False
        self._chore: WeakMethod[Callable[[int], None]] | None = None
        self._chores = count()

    def commands(self) -> Commands:
        """What the next `flush` submits."""
        if self._open is None:
            self._open = Commands(self._device)
        return self._open

    def dispatch(self, launches: Sequence[Launch]) -> None:
        (self._open or self.commands()).dispatch(launches)
        self._unsent += launches
        if len(self._unsent) >= _BATCH_LAUNCHES:
            self.flush()

    def write(self, buffer: Handle, offset: int, data: object) -> None:
        """Whole words. A write runs ahead of all that is not yet submitted."""
        source = ffi.from_buffer(data)
        self._written = True
        lib.wgpuQueueWriteBuffer(self.handle, buffer, offset, source, len(source))
        self._device.check(f"upload {len(source):,} bytes")

    def flush_commands(self) -> None:
        if commands := self._open:
            self._open, self._unsent = None, []
            self.submit(commands.finish())

    def flush(self) -> None:
        if self._written:
            self.commands()  # writes travel with a submission
        self.flush_commands()

    def submit(self, finished: Owned) -> None:
        """Whatever was dispatched must be in `finished`, or flushed before."""
        self._in_flight.append(_submit(self.handle, 1, [finished.handle]))
        self._written = False
        self._device.collect()
        self.wait(leaving=_MOST_IN_FLIGHT)

    def wait(self, leaving: int = 0) -> None:
        """Wait for all but the latest submissions; one at a time, so that Ctrl-C is noticed."""
        while len(self._in_flight) > leaving:
            safe_point()
            lib.wgpuDevicePoll(self._device.handle, True, [self._in_flight[0]])
            self._in_flight.popleft()

    def before_waiting(self, chore: Callable[[int], None]) -> None:
        """A method to call once the device has all its work, if its object is then still in use.

        Such calls are numbered.
        """
        self._chore = WeakMethod(chore)

    def synchronize(self) -> None:
        self.flush()
        chore, self._chore = self._chore and self._chore(), None
        if chore:
            chore(next(self._chores))
        self.wait()
        self._device.collect()
