"""Host arrays that the device copies straight into, which spares the host a copy from the ring.

The pages are the process's own and only lent to the driver, so an array may outlive its device.
"""

import logging
import mmap
import weakref
from collections.abc import Sequence
from functools import partial

import numpy as np

from anygemm.backends.base import Bytes
from anygemm.backends.vulkan import _generated as vk
from anygemm.backends.vulkan import heaps
from anygemm.backends.vulkan.device import Device
from anygemm.backends.vulkan.hazards import Footprint, united
from anygemm.backends.vulkan.memory import HOST_PAGES, Allocation, Buffer
from anygemm.backends.vulkan.queue import Queue
from anygemm.core.errors import Error

_log = logging.getLogger("anygemm.vulkan")


class PinnedBuffers:
    def __init__(self, device: Device, queue: Queue) -> None:
        self._device, self._queue = device, queue
        self._lent: dict[range, tuple[Allocation, Bytes]] = {}  # by the host's addresses

    def make(self, nbytes: int) -> Bytes:
        """An ordinary array, if the driver will not take the pages."""
        if self._device.physical.import_alignment:
            try:
                return self._lend(nbytes)
            except (Error, OSError) as refusal:
                _log.info("Downloads go through the staging ring. %s", refusal)
        return np.empty(nbytes, np.uint8)

    def download(self, buffer: Buffer, offset: int, into: Bytes) -> bool:
        """False, with nothing done, unless `into` is part of a pinned buffer."""
        if not (self._lent and (size := len(into))):
            return False
        first = into.ctypes.data
        place = next((place for place in self._lent if first in place), None)
        if place is None:
            return False
        source, start, address = buffer.locate(offset, size)
        # An interrupted copy may still be writing here. At worst these addresses are also the
        # device's, which costs a barrier.
        written = [first, first + size]
        footprint = united([Footprint([address, address + size], []), Footprint(written, written)])
        target = self._lent[place][0].buffer
        region = vk.BufferCopy(start, first - place.start, size)
        self._queue.wait(self._queue.copy(source, target, region, footprint, to_host=True))
        return True

    def abandon(self) -> None:
        """Let go of the pages, once the device has closed."""
        self._lent.clear()

    def _lend(self, nbytes: int) -> Bytes:
        alignment = self._device.physical.import_alignment
        size = -(-nbytes // alignment) * alignment
        # Shared, since after a fork private pages may be copied, and the device would keep the old.
        block = np.frombuffer(mmap.mmap(-1, size + alignment), np.uint8)
        pages = block[-block.ctypes.data % alignment :][:size]
        place = range(pages.ctypes.data, pages.ctypes.data + size)
        choose = partial(self._memory_type, place.start)
        self._lent[place] = Allocation(self._device, size, choose, place.start), pages
        pinned_buffer = np.frombuffer(pages.data[:nbytes], np.uint8)  # the base of all its views
        weakref.finalize(
            pinned_buffer, self._device.garbage.append, partial(self._take_back, place)
        )
        return pinned_buffer

    def _memory_type(
        self, address: int, types: Sequence[heaps.MemoryType], allowed: int
    ) -> heaps.MemoryType:
        """A coherent one, since memory that is not mapped cannot be invalidated."""
        device, offered = self._device, vk.MemoryHostPointerPropertiesEXT()
        ask = device.calls.vkGetMemoryHostPointerPropertiesEXT
        device.check(ask(device.handle, HOST_PAGES, address, offered), "importing host memory")
        coherent = [it for it in types if it.flags & heaps.COHERENT]
        return heaps.for_staging(coherent, allowed & offered.memoryTypeBits)

    def _take_back(self, place: range) -> None:
        self._queue.synchronize()
        self._lent[place][0].destroy()
        del self._lent[place]
