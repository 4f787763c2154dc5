"""Transfers, through a ring of mapped slots: the host fills one while the device copies another."""

import ctypes
from collections import deque
from collections.abc import Callable

import numpy as np

from anygemm.backends.base import Bytes
from anygemm.backends.vulkan import _generated as vk
from anygemm.backends.vulkan import heaps
from anygemm.backends.vulkan.device import Device
from anygemm.backends.vulkan.hazards import Footprint
from anygemm.backends.vulkan.memory import Allocation, Buffer, aligned
from anygemm.backends.vulkan.queue import Queue

SLOTS = 8
SLOT_BYTES = 4 << 20  # takes the host several hundred microseconds, which dwarfs a submission
PIECES = 4  # to a slot in a download; the host starts to copy when the first has arrived


class Staging:
    """Small transfers share a slot, so they wait for the device only when the ring comes round."""

    def __init__(self, device: Device, queue: Queue) -> None:
        self._device, self._queue = device, queue
        nbytes = SLOTS * SLOT_BYTES
        self._allocation = Allocation(device, nbytes, heaps.for_staging)
        address = ctypes.c_void_p()
        result = device.calls.vkMapMemory(
            device.handle, self._allocation.memory, 0, vk.WHOLE_SIZE, 0, address
        )
        device.check(result, "mapping the staging buffer")
        first_byte = ctypes.cast(address, ctypes.POINTER(ctypes.c_uint8))
        self._mapped: Bytes = np.ctypeslib.as_array(first_byte, (nbytes,))
        self._last_use = [0] * SLOTS  # submission numbers
        self._slot = 0
        self._filled = 0

    def upload(self, buffer: Buffer, offset: int, data: Bytes) -> None:
        target, start, address = buffer.locate(offset, len(data))
        self._rewind()
        for done in range(0, len(data), SLOT_BYTES):
            piece = data[done : done + SLOT_BYTES]
            size = len(piece)
            place = self._reserve(size)
            self._mapped[place : place + size] = piece
            self._make_coherent(self._device.calls.vkFlushMappedMemoryRanges, place, size)
            written = [address + done, address + done + size]
            self._last_use[self._slot] = self._queue.copy(
                self._allocation.buffer,
                target,
                vk.BufferCopy(place, start + done, size),
                Footprint(written, written),
                to_host=False,
            )
            if self._filled == SLOT_BYTES:
                self._queue.flush()

    def download(self, buffer: Buffer, offset: int, into: Bytes) -> None:
        source, start, address = buffer.locate(offset, len(into))
        self._rewind()
        arriving: deque[tuple[int, int, Bytes]] = deque()
        step = SLOT_BYTES // PIECES
        for done in range(0, len(into), step):
            piece = into[done : done + step]
            size = len(piece)
            place = self._reserve(size)
            self._last_use[self._slot] = submission = self._queue.copy(
                source,
                self._allocation.buffer,
                vk.BufferCopy(start + done, place, size),
                Footprint([address + done, address + done + size], []),
                to_host=True,
            )
            self._queue.flush()
            arriving.append((submission, place, piece))
            if len(arriving) > (SLOTS - 1) * PIECES:  # the ring is coming round
                self._receive(*arriving.popleft())
        while arriving:
            self._receive(*arriving.popleft())

    def abandon(self) -> None:
        """Drop the view of the mapping, which ends as the device closes."""
        self._mapped = np.empty(0, np.uint8)

    def _rewind(self) -> None:
        """An idle ring starts again, so that a loop's transfers stay in the host's caches."""
        if self._queue.completed == self._queue.latest:
            self._slot = self._filled = 0

    def _reserve(self, size: int) -> int:
        """The place of bytes in the ring that no work uses."""
        if self._filled + size > SLOT_BYTES:
            self._queue.flush()
            following = (self._slot + 1) % SLOTS
            self._queue.wait(self._last_use[following])
            self._slot, self._filled = following, 0
        place = self._slot * SLOT_BYTES + self._filled
        self._filled += aligned(size)
        return place

    def _receive(self, submission: int, place: int, piece: Bytes) -> None:
        self._queue.wait(submission)
        self._make_coherent(self._device.calls.vkInvalidateMappedMemoryRanges, place, len(piece))
        piece[:] = self._mapped[place : place + len(piece)]

    def _make_coherent(self, command: Callable[..., int], place: int, size: int) -> None:
        if not self._allocation.type.flags & heaps.COHERENT:
            atoms = vk.MappedMemoryRange(
                memory=self._allocation.memory, offset=place, size=aligned(size)
            )
            self._device.check(command(self._device.handle, 1, atoms), "syncing host caches")
