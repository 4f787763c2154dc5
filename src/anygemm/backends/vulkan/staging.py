"""Transfers, through a ring of mapped slots: threads fill some while the device copies others."""

import ctypes
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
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

SLOTS = 8
SLOT_BYTES = 4 << 20
AT_ONCE = 8  # pieces that the host is uploading; they must not fill the ring

Copying = Future[None] | None
"""None for a copy that was made at once."""


class _Arrival(NamedTuple):
    submission: int
    place: int  # in the ring
    piece: Bytes
    whole_bytes: int


def _piece_bytes(nbytes: int) -> int:
    """Pieces fill their slots, and each takes the host far longer than a submission does."""
    return SLOT_BYTES // (2 if nbytes > 2 * SLOT_BYTES else 4)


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
        self._copiers = Copiers()
        # The pieces of a download, oldest first: on their way to the ring, and out of it.
        self._arriving = deque[_Arrival]()
        self._emptying = deque[tuple[int, Future[None]]]()

    def upload(self, buffer: Buffer, offset: int, data: Bytes) -> None:
        target, start, address = buffer.locate(offset, len(data))
        self._rewind()
        step, filling = _piece_bytes(len(data)), deque[tuple[Copying, int, int, int]]()

        def send(copying: Copying, place: int, done: int, size: int) -> None:
            if copying:
                copying.result()
            self._make_coherent(self._device.calls.vkFlushMappedMemoryRanges, place, size)
            written = [address + done, address + done + size]
            self._last_use[place // SLOT_BYTES] = self._queue.copy(
                self._allocation.buffer,
                target,
                vk.BufferCopy(place, start + done, size),
                Footprint(written, written),
                to_host=False,
            )
            if len(data) > step and not (filling and filling[0][0] and filling[0][0].done()):
                self._queue.flush()

        try:
            for done in range(0, len(data), step):
                piece = data[done : done + step]
                place = self._reserve(size := len(piece))
                copying = self._copy(self._mapped[place : place + size], piece, len(data))
                filling.append((copying, place, done, size))
                if not copying or len(filling) >= AT_ONCE:
                    send(*filling.popleft())
            while filling:
                send(*filling.popleft())
        except BaseException:  # Ctrl-C must leave no thread writing to the ring
            self._copiers.stop()
            raise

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
        step = _piece_bytes(len(into))
        try:
            for done in range(0, len(into), step):
                piece = into[done : done + step]
                place = self._reserve(size := len(piece))
                self._last_use[self._slot] = submission = self._queue.copy(
                    source,
                    self._allocation.buffer,
                    vk.BufferCopy(start + done, place, size),
                    Footprint([address + done, address + done + size], []),
                    to_host=True,
                )
                self._queue.flush()
                self._arriving.append(_Arrival(submission, place, piece, len(into)))
                while self._arriving and self._arriving[0].submission <= self._queue.completed:
                    self._receive()
        except BaseException:
            self._arriving.clear()
            self._copiers.stop()
            raise

    def finish_download(self) -> None:
        while self._arriving:
            self._receive()
        while self._emptying:
            self._await_copy()

    def abandon(self) -> None:
        """Drop the view of the mapping, which ends as the device closes."""
        self._copiers.stop()
        self._mapped = np.empty(0, np.uint8)

    def _receive(self) -> None:
        """Have the host copy out the oldest piece, once it is in the ring."""
        submission, place, piece, whole_bytes = self._arriving[0]
        try:
            self._queue.wait(submission)
            invalidate, size = self._device.calls.vkInvalidateMappedMemoryRanges, len(piece)
            self._make_coherent(invalidate, place, size)
            if copying := self._copy(piece, self._mapped[place : place + size], whole_bytes):
                self._emptying.append((place, copying))
            self._arriving.popleft()
        except BaseException:
            self._copiers.stop()
            raise

    def _await_copy(self) -> None:
        try:
            self._emptying.popleft()[1].result()
        except BaseException:
            self._copiers.stop()
            raise

    def _copy(self, target: Bytes, source: Bytes, whole_bytes: int) -> Copying:
        if whole_bytes > SLOT_BYTES:  # a small transfer is not worth waking threads
            return self._copiers.start(target, source)
        target[:] = source
        return None

    def _rewind(self) -> None:
        """An idle ring starts again, so that a loop's transfers stay in the host's caches."""
        if self._queue.completed == self._queue.latest and not (self._arriving or self._emptying):
            self._slot = self._filled = 0

    def _reserve(self, size: int) -> int:
        """The place of bytes in the ring that no work uses."""
        if self._filled + size > SLOT_BYTES:
            self._queue.flush()
            following = (self._slot + 1) % SLOTS
            while self._arriving and self._arriving[0].place // SLOT_BYTES == following:
                self._receive()
            while self._emptying and self._emptying[0][0] // SLOT_BYTES == following:
                self._await_copy()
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
