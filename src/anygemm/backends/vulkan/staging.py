"""Transfers, through a ring of mapped slots: threads fill some while the device copies others."""

import ctypes
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future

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
AT_ONCE = 8  # pieces that the host is copying
AHEAD = 4  # pieces that the device is downloading; with those above, they must not fill the ring

Copying = Future[None] | None
"""None for a copy that was made at once."""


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
        self._started: tuple[int, int, Bytes] | None = None  # a download that is still in the ring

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
        buffer.locate(offset, len(into))  # which refuses a bad range before any of it is read
        self._rewind()
        step = _piece_bytes(len(into))
        arriving, emptying = deque[tuple[int, int, Bytes]](), deque[Copying]()

        def receive(submission: int, place: int, piece: Bytes) -> None:
            arrived = self._arrived(submission, place, len(piece))
            emptying.append(self._copy(piece, arrived, len(into)))

        def finish(leaving: int) -> None:
            while len(emptying) > leaving:
                if copying := emptying.popleft():
                    copying.result()

        try:
            for done in range(0, len(into), step):
                arriving.append(self._requested(buffer, offset + done, into[done : done + step]))
                while arriving and (
                    len(arriving) > AHEAD or arriving[0][0] <= self._queue.completed
                ):
                    receive(*arriving.popleft())
                finish(leaving=AT_ONCE)
            while arriving:
                receive(*arriving.popleft())
            finish(leaving=0)
        except BaseException:
            self._copiers.stop()
            raise

    def start_download(self, buffer: Buffer, offset: int, into: Bytes) -> None:
        """Of one slot at most. `finish_download` fills `into`, if the ring has not had to."""
        self.finish_download()
        self._rewind()
        self._started = self._requested(buffer, offset, into)

    def finish_download(self) -> None:
        if self._started:
            submission, place, into = self._started
            into[:] = self._arrived(submission, place, len(into))
            self._started = None

    def abandon(self) -> None:
        """Drop the view of the mapping, which ends as the device closes."""
        self._copiers.stop()
        self._mapped = np.empty(0, np.uint8)

    def _requested(self, buffer: Buffer, offset: int, piece: Bytes) -> tuple[int, int, Bytes]:
        source, start, address = buffer.locate(offset, size := len(piece))
        place = self._reserve(size)
        self._last_use[self._slot] = submission = self._queue.copy(
            source,
            self._allocation.buffer,
            vk.BufferCopy(start, place, size),
            Footprint([address, address + size], []),
            to_host=True,
        )
        self._queue.flush()
        return submission, place, piece

    def _arrived(self, submission: int, place: int, size: int) -> Bytes:
        self._queue.wait(submission)
        self._make_coherent(self._device.calls.vkInvalidateMappedMemoryRanges, place, size)
        return self._mapped[place : place + size]

    def _copy(self, target: Bytes, source: Bytes, whole_bytes: int) -> Copying:
        if whole_bytes > SLOT_BYTES:  # a small transfer is not worth waking threads
            return self._copiers.start(target, source)
        target[:] = source
        return None

    def _rewind(self) -> None:
        """An idle ring starts again, so that a loop's transfers stay in the host's caches."""
        if self._queue.completed == self._queue.latest:
            self.finish_download()
            self._slot = self._filled = 0

    def _reserve(self, size: int) -> int:
        """The place of bytes in the ring that no work uses."""
        if self._filled + size > SLOT_BYTES:
            self._queue.flush()
            self.finish_download()
            following = (self._slot + 1) % SLOTS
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
