"""Host arrays that the device copies straight into, which spares the host a copy from the ring.

The pages are the process's own and only lent to the driver, so an array may outlive its device.
They are private, so a forked child gets a copy. But a fork may move the parent's too, while the
device keeps the old. So they are withheld from forks that Python is not told of, and lent anew
after any other.
"""

import logging
import mmap
import os
import weakref
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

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
_withheld = weakref.WeakSet[mmap.mmap]()  # no fork has come since they were lent


def _advise(mapping: mmap.mmap, advice: str) -> None:
    if hasattr(mmap, advice):  # Linux's
        mapping.madvise(getattr(mmap, advice))


def _let_child_inherit() -> None:
    for mapping in list(_withheld):
        _advise(mapping, "MADV_DOFORK")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_let_child_inherit, after_in_parent=_withheld.clear)


class _Loan(NamedTuple):
    allocation: Allocation
    mapping: mmap.mmap
    pages: Bytes


class PinnedBuffers:
    def __init__(self, device: Device, queue: Queue) -> None:
        self._device, self._queue = device, queue
        self._lent: dict[range, _Loan] = {}  # by the host's addresses

    def make(self, nbytes: int) -> Bytes:
        """An ordinary array, if the driver will not take the pages."""
        if self._device.physical.import_alignment:
            try:
                return self._lend(nbytes)
            except (Error, OSError) as refusal:
                _log.info("Downloads go through the staging ring. %s", refusal)
        return np.empty(nbytes, np.uint8)

    def start_download(self, buffer: Buffer, offset: int, into: Bytes) -> int | None:
        """The submission to wait for. None, with nothing done, unless `into` is pinned."""
        if not (self._lent and (size := len(into))):
            return None
        first = into.ctypes.data
        place = next((place for place in self._lent if first in place), None)
        if place is None or not self._is_current(place):
            return None
        source, start, address = buffer.locate(offset, size)
        # An interrupted copy may still be writing here. At worst these addresses are also the
        # device's, which costs a barrier.
        written = [first, first + size]
        footprint = united([Footprint([address, address + size], []), Footprint(written, written)])
        target = self._lent[place].allocation.buffer
        region = vk.BufferCopy(start, first - place.start, size)
        return self._queue.copy(source, target, region, footprint, to_host=True)

    def abandon(self) -> None:
        """Let go of the pages, once the device has closed."""
        self._lent.clear()

    def _lend(self, nbytes: int) -> Bytes:
        alignment = self._device.physical.import_alignment
        size = -(-nbytes // alignment) * alignment
        mapping = mmap.mmap(-1, size + alignment, access=mmap.ACCESS_COPY)
        block = np.frombuffer(mapping, np.uint8)
        pages = block[-block.ctypes.data % alignment :][:size]
        place = self._import(mapping, pages)
        pinned_buffer = np.frombuffer(pages.data[:nbytes], np.uint8)  # the base of all its views
        weakref.finalize(
            pinned_buffer, self._device.garbage.append, partial(self._take_back, place)
        )
        return pinned_buffer

    def _import(self, mapping: mmap.mmap, pages: Bytes) -> range:
        place = range(pages.ctypes.data, pages.ctypes.data + len(pages))
        _withheld.add(mapping)
        _advise(mapping, "MADV_DONTFORK")
        pages[:: mmap.PAGESIZE] |= 0  # a write makes a page this process's alone
        choose = partial(self._memory_type, place.start)
        allocation = Allocation(self._device, len(pages), choose, place.start)
        self._lent[place] = _Loan(allocation, mapping, pages)
        return place

    def _is_current(self, place: range) -> bool:
        """Whether the device has the pages that the host has, if need be once lent again."""
        _, mapping, pages = self._lent[place]
        if mapping not in _withheld:
            self._take_back(place)
            with suppress(Error, OSError):
                self._import(mapping, pages)
        return place in self._lent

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
        if loan := self._lent.pop(place, None):
            loan.allocation.destroy()
