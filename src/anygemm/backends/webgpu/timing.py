"""How long some batches of dispatches take."""

from collections.abc import Sequence
from time import perf_counter

import numpy as np

from anygemm.backends.webgpu.device import Device, Owned
from anygemm.backends.webgpu.native import lib, new
from anygemm.backends.webgpu.pipelines import Launch
from anygemm.backends.webgpu.queue import Commands, Queue
from anygemm.backends.webgpu.transfers import Transfers

Batches = Sequence[Sequence[Launch]]

_NO_QUERY = 0xFFFFFFFF


class Stopwatch:
    """By the device's timestamps, or without them by the wall clock around a wait."""

    def __init__(self, device: Device, queue: Queue, transfers: Transfers) -> None:
        self._device, self._queue, self._transfers = device, queue, transfers
        self._queries: Owned | None = None
        if lib.WGPUFeatureName_TimestampQuery in device.offer.features:
            descriptor = new("QuerySetDescriptor", type=lib.WGPUQueryType_Timestamp, count=2)
            self._queries = device.create("QuerySet", "make timestamps", descriptor)
            usage = lib.WGPUBufferUsage_QueryResolve | lib.WGPUBufferUsage_CopySrc
            self._ticks = device.buffer(16, usage)

    def time(self, batches: Batches) -> float:
        self._queue.synchronize()
        # All is encoded beforehand, so that the device does not wait for the host in between.
        finished = [self._encode(batches, number) for number in range(len(batches))]
        start = perf_counter()
        for commands in finished:
            self._queue.submit(commands)
        self._queue.wait()
        elapsed = perf_counter() - start
        return self._between_timestamps(self._queries) if self._queries and batches else elapsed

    def _encode(self, batches: Batches, number: int) -> Owned:
        commands = Commands(self._device)
        first, last = number == 0, number == len(batches) - 1
        if self._queries and (first or last):
            writes = new(
                "PassTimestampWrites",
                querySet=self._queries.handle,
                beginningOfPassWriteIndex=0 if first else _NO_QUERY,
                endOfPassWriteIndex=1 if last else _NO_QUERY,
            )
            commands.begin_pass(new("ComputePassDescriptor", timestampWrites=writes))
        commands.dispatch(batches[number])
        return commands.finish()

    def _between_timestamps(self, queries: Owned) -> float:
        encoder, ticks = self._queue.commands().outside_pass(), np.empty(2, np.uint64)
        lib.wgpuCommandEncoderResolveQuerySet(encoder, queries.handle, 0, 2, self._ticks.handle, 0)
        self._transfers.download(self._ticks, 0, ticks.view(np.uint8))
        nanoseconds: float = lib.wgpuQueueGetTimestampPeriod(self._queue.handle)
        return max(int(ticks[1]) - int(ticks[0]), 0) * nanoseconds * 1e-9
