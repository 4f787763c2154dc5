"""Transfers, through a ring of mapped slots: the host fills one while the device copies others."""

import ctypes
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from anygemm.backends.base import Bytes
from anygemm.backends.vulkan import _generated as vk
from anygemm.backends.vulkan import heaps
from anygemm.backends.vulkan.copiers import Copiers
from anygemm.backends.vulkan.device import Device
from anygemm.backends.vulkan.hazards import Footprint
from anygemm.backends.vulkan.memory import Allocation, Buffer, aligned
from anygemm.backends.vulkan.queue import Queue

SLOTS = 4
SLOT_BYTES = 8 << 20  # the host copies it in far longer than waking threads and submitting take
_LEAST_NEAR = 1 << 20  # bytes; the bus takes no time to speak of for fewer


class _Arrival(NamedTuple):
    submission: int
    place: int  # in the ring
    piece: Bytes


@dataclass
class _NearSlot:
    """In the device's memory. Writing there takes the host no longer, and is the bus's work too."""

    buffer: int
    mapped: Bytes
    last_use: int = 0


def _mapped(device: Device, allocation: Allocation, nbytes: int) -> Bytes:
    address = ctypes.c_void_p()
    result = device.calls.vkMapMemory(
        device.handle, allocation.memory, 0, vk.WHOLE_SIZE, 0, address
    )
    device.check(result, "mapping the staging buffer")
    return np.ctypeslib.as_array(ctypes.cast(address, ctypes.POINTER(ctypes.c_uint8)), (nbytes,))


class Staging:
    """Small transfers share a slot, so they wait for the device only when the ring comes round."""

    def __init__(self, device: Device, queue: Queue) -> None:
        self._device, self._queue = device, queue
        self._allocation = Allocation(device, SLOTS * SLOT_BYTES, heaps.for_staging)
        self._mapped = _mapped(device, self._allocation, SLOTS * SLOT_BYTES)
        self._near: _NearSlot | None = None
        if heaps.for_uploads(device.physical.memory_types):
            near = Allocation(
                device, SLOT_BYTES, lambda *it: heaps.for_uploads(*it) or heaps.for_staging(*it)
            )
            self._near = _NearSlot(near.buffer, _mapped(device, near, SLOT_BYTES))
        self._last_use = [0] * SLOTS  # submission numbers
        self._slot = 0
        self._filled = 0
        self._copiers = Copiers()
        self._arriving = deque[_Arrival]()  # what is left of a download, oldest first

    def upload(self, buffer: Buffer, offset: int, data: Bytes) -> None:
        target, start, address = buffer.locate(offset, len(data))
        near, size = self._near, len(data)
        if near and _LEAST_NEAR <= size <= SLOT_BYTES and near.last_use <= self._queue.completed:
            self._copiers.copy(near.mapped[:size], data)
            written, region = [address, address + size], vk.BufferCopy(0, start, size)
            near.last_use = self._queue.copy(
                near.buffer, target, region, Footprint(written, written), to_host=False
            )
            return
        self._rewind()
        for done in range(0, len(data), SLOT_BYTES):
            piece = data[done : done + SLOT_BYTES]
            place = self._reserve(size := len(piece))
            self._copiers.copy(self._mapped[place : place + size], piece)
            self._make_coherent(self._device.calls.vkFlushMappedMemoryRanges, place, size)
            written = [address + done, address + done + size]
            self._last_use[self._slot] = self._queue.copy(
                self._allocation.buffer,
                target,
                vk.BufferCopy(place, start + done, size),
                Footprint(written, written),
                to_host=False,
            )
            if len(data) >= SLOT_BYTES:
                self._queue.flush()

    def download(self, buffer: Buffer, offset: int, into: Bytes) -> None:
        self.finish_download()
        try:
            self.start_download(buffer, offset, into)
            self.finish_download()
        except BaseException:
            self._arriving.clear()
            raise

    def start_download(self, buffer: Buffer, offset: int, into: Bytes) -> None:
        """`finish_download` fills `into`, if the ring has not had to."""
        source, start, address = buffer.locate(offset, len(into))
        self.finish_download()
        self._rewind()
        try:
            for done in range(0, len(into), SLOT_BYTES):
                piece = into[done : done + SLOT_BYTES]
                place = self._reserve(size := len(piece))
                self._last_use[self._slot] = submission = self._queue.copy(
                    source,
                    self._allocation.buffer,
                    vk.BufferCopy(start + done, place, size),
                    Footprint([address + done, address + done + size], []),
                    to_host=True,
                )
                self._queue.flush()
                self._arriving.append(_Arrival(submission, place, piece))
        except BaseException:  # nothing may write to `into` later
            self._arriving.clear()
            raise

    def finish_download(self) -> None:
        while self._arriving:
            self._receive()

    def abandon(self) -> None:
        """Drop the view of the mapping, which ends as the device closes."""
        self._copiers.stop()
        self._mapped, self._near = np.empty(0, np.uint8), None

    def _receive(self) -> None:
        submission, place, piece = self._arriving[0]
        self._queue.wait(submission)
        self._make_coherent(self._device.calls.vkInvalidateMappedMemoryRanges, place, len(piece))
        self._copiers.copy(piece, self._mapped[place : place + len(piece)])
        self._arriving.popleft()

    def _rewind(self) -> None:
        """An idle ring starts again, so that a loop's transfers stay in the host's caches."""
        if self._queue.completed == self._queue.latest and not self._arriving:
            self._slot = self._filled = 0

    def _reserve(self, size: int) -> int:
        """The place of bytes in the ring that no work uses."""
        if self._filled + size > SLOT_BYTES:
            self._queue.flush()
            following = (self._slot + 1) % SLOTS
            while self._arriving and self._arriving[0].place // SLOT_BYTES == following:
                self._receive()
            self._queue.wait(self._last_use[following])
            self._slot, self._filled = following, 0
        place = self._slot * SLOT_BYTES + self._filled
        self._filled += aligned(size)
        return place

    def _make_coherent(self, command: Callable[..., int], place: int, size: int) -> None:
        if not self._allocation.type.flags & heaps.COHERENT:
            atoms = vk.MappedMemoryRange(
                memory=self._allocation.memory, offset=place, size=aligned(size)
            )
            self._device.check(command(self._device.handle, 1, atoms), "syncing host caches")
