"""Copies between host and device, at any byte offset, through bounded staging memory."""

import numpy as np

from anygemm.backends.base import Bytes
from anygemm.backends.webgpu.device import Device, Owned
from anygemm.backends.webgpu.native import Handle, ffi, lib
from anygemm.backends.webgpu.queue import Queue
from anygemm.core.errors import DeviceError

CHUNK_BYTES = 8 << 20


class Transfers:
    """WebGPU copies only whole 4-byte words."""

    def __init__(self, device: Device, queue: Queue) -> None:
        self._device, self._queue = device, queue
        self._staged = 0
        self._readback: Owned | None = None
        statuses: list[int] = []
        self._statuses = statuses
        self._on_map = ffi.callback("WGPUBufferMapCallback", lambda it, *_: statuses.append(it))

    def upload(self, buffer: Owned, offset: int, data: Bytes) -> None:
        head = min(-offset % 4, data.size)
        tail = head + (data.size - head) // 4 * 4
        for start, stop in (0, head), (tail, data.size):
            if start < stop:
                self._patch(buffer, offset + start, data[start:stop])
        self._queue.flush_commands()  # or the writes would overtake them
        for start in range(head, tail, CHUNK_BYTES):
            self._stage(buffer, offset + start, data[start : min(start + CHUNK_BYTES, tail)])

    def _patch(self, buffer: Owned, offset: int, data: Bytes) -> None:
        """Change part of a word. This waits for the device."""
        word, skip = np.empty(4, np.uint8), offset % 4
        self.download(buffer, offset - skip, word)
        word[skip : skip + data.size] = data
        self._stage(buffer, offset - skip, word)

    def _stage(self, buffer: Owned, offset: int, words: Bytes) -> None:
        # wgpu holds a copy of each write until its submission is known to be done.
        self._queue.write(buffer.handle, offset, words.data)
        self._staged += max(words.size, 4096)
        if self._staged >= CHUNK_BYTES:
            self._staged = 0
            self._queue.flush()
            self._queue.wait(leaving=1)

    def download(self, buffer: Owned, offset: int, into: Bytes) -> None:
        if self._readback is None:
            usage = lib.WGPUBufferUsage_MapRead | lib.WGPUBufferUsage_CopyDst
            self._readback = self._device.buffer(CHUNK_BYTES, usage)
        readback, end = self._readback.handle, offset + into.size
        for start in range(offset - offset % 4, end, CHUNK_BYTES):
            first, stop = max(start, offset), min(start + CHUNK_BYTES, end)
            size = -(-(stop - start) // 4) * 4
            encoder = self._queue.commands().outside_pass()
            lib.wgpuCommandEncoderCopyBufferToBuffer(
                encoder, buffer.handle, start, readback, 0, size
            )
            self._queue.synchronize()  # which notices Ctrl-C sooner than the mapping's wait
            self._copy_out(readback, size, first - start, into[first - offset : stop - offset])

    def _copy_out(self, readback: Handle, size: int, skip: int, into: Bytes) -> None:
        self._statuses.clear()
        mode, on_map = lib.WGPUMapMode_Read, {"callback": self._on_map}
        lib.wgpuBufferMapAsync(readback, mode, 0, size, on_map)
        self._device.check("read a result")
        lib.wgpuDevicePoll(self._device.handle, True, ffi.NULL)
        if self._statuses != [lib.WGPUMapAsyncStatus_Success]:
            raise DeviceError(f"WebGPU could not map a result of {self._device.caps.name}.")
        mapped = lib.wgpuBufferGetConstMappedRange(readback, 0, size)
        into[:] = np.frombuffer(ffi.buffer(mapped, size), np.uint8, into.size, skip)
        lib.wgpuBufferUnmap(readback)
