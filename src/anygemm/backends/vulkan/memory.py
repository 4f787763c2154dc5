"""Device memory: buffers are ranges of a few large chunks, since drivers ration allocations."""

import ctypes
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from anygemm.backends.vulkan import _generated as vk
from anygemm.backends.vulkan import heaps
from anygemm.backends.vulkan.conventions import chain
from anygemm.backends.vulkan.device import Device
from anygemm.backends.vulkan.queue import Queue
from anygemm.backends.vulkan.ranges import RangeAllocator
from anygemm.core.errors import ArgumentError, OutOfMemoryError, SizeError

ALIGNMENT = 256
"""The most that Vulkan lets a device demand of a binding's offset or of a flushed range."""

HOST_PAGES = vk.EXTERNAL_MEMORY_HANDLE_TYPE_HOST_ALLOCATION_BIT_EXT

_MAX_CHUNK_BYTES = 256 << 20
_USAGE = (
    vk.BUFFER_USAGE_STORAGE_BUFFER_BIT
    | vk.BUFFER_USAGE_TRANSFER_SRC_BIT
    | vk.BUFFER_USAGE_TRANSFER_DST_BIT
)


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


class Allocation:
    """One `VkBuffer` that covers one `VkDeviceMemory`: new, or the host's pages at an address."""

    def __init__(
        self,
        device: Device,
        nbytes: int,
        choose: Callable[[Sequence[heaps.MemoryType], int], heaps.MemoryType],
        host_address: int | None = None,
    ) -> None:
        calls, doing = device.calls, f"allocating {nbytes:,} bytes"
        addressed = device.physical.has_addresses and not host_address
        with ExitStack() as undo:
            usage = _USAGE | (vk.BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT if addressed else 0)
            info = vk.BufferCreateInfo(size=nbytes, usage=usage)
            external = vk.ExternalMemoryBufferCreateInfo(handleTypes=HOST_PAGES)
            if host_address:
                info.usage = vk.BUFFER_USAGE_TRANSFER_DST_BIT
                chain(info, external)
            buffer = device.create(calls.vkCreateBuffer, calls.vkDestroyBuffer, info, doing)
            undo.callback(buffer.destroy)
            needs = vk.MemoryRequirements()
            calls.vkGetBufferMemoryRequirements(device.handle, buffer.handle, ctypes.byref(needs))
            self.type = choose(device.physical.memory_types, needs.memoryTypeBits)
            request = vk.MemoryAllocateInfo(
                allocationSize=needs.size, memoryTypeIndex=self.type.number
            )
            flags = vk.MemoryAllocateFlagsInfo(flags=vk.MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT)
            pages = vk.ImportMemoryHostPointerInfoEXT(
                handleType=HOST_PAGES, pHostPointer=host_address
            )
            if addressed:
                chain(request, flags)
            elif host_address:
                request.allocationSize = nbytes  # whole pages, and no more than are the caller's
                chain(request, pages)
            memory = device.create(calls.vkAllocateMemory, calls.vkFreeMemory, request, doing)
            undo.callback(memory.destroy)
            bound = calls.vkBindBufferMemory(device.handle, buffer.handle, memory.handle, 0)
            device.check(bound, doing)
            self.destroy = undo.pop_all().close
        self.buffer: int = buffer.handle
        self.memory: int = memory.handle
        self.address: int | None = None
        if addressed:
            named = vk.BufferDeviceAddressInfo(buffer=buffer.handle)
            self.address = calls.vkGetBufferDeviceAddress(device.handle, named)


@dataclass(eq=False, slots=True)
class Chunk:
    allocation: Allocation
    ranges: RangeAllocator
    address: int  # of its first byte: the device's if it has them, or else made up for hazards
    owner: "Memory"
    shared: bool  # or else made for one big buffer
    last_use: int = 0  # once it is empty: the submission to wait for before releasing it


@dataclass(eq=False, slots=True)
class Buffer:
    chunk: Chunk
    offset: int
    nbytes: int
    freed: bool = False

    def locate(self, offset: int, nbytes: int) -> tuple[int, int, int]:
        """The `VkBuffer`, the offset in it and the address of a part, which must exist."""
        if self.freed:
            raise ArgumentError("The buffer has been freed. Allocate another.")
        if not 0 <= offset <= offset + nbytes <= self.nbytes:
            raise ArgumentError(
                f"Bytes {offset:,} to {offset + nbytes:,} lie outside a buffer of {self.nbytes:,}."
            )
        start = self.offset + offset
        return self.chunk.allocation.buffer, start, self.chunk.address + start


class Memory:
    """The chunks of one device: in its own memory, or else in the host's."""

    def __init__(self, device: Device, queue: Queue, on_host: bool = False) -> None:
        self._device, self._queue = device, queue
        self._caps = device.physical.caps
        self._choose = heaps.for_staging if on_host else heaps.for_tensors
        self._heap_bytes = device.physical.heap_bytes[on_host]
        self._chunk_bytes = aligned(min(_MAX_CHUNK_BYTES, self._heap_bytes // 32))
        self._chunks: list[Chunk] = []
        self._empty: list[Chunk] = []
        self._next_address = on_host << 60  # apart from the other heap's

    def allocate(self, nbytes: int) -> Buffer:
        caps = self._caps
        if nbytes <= 0:
            raise ArgumentError(f"A buffer needs a positive size, not {nbytes}.")
        if nbytes > self._heap_bytes:
            raise self._out_of_memory(nbytes)
        if nbytes > caps.max_buffer_bytes:
            raise SizeError(
                f"A buffer of {nbytes:,} bytes passes the limit of {caps.name}, which is "
                f"{caps.max_buffer_bytes:,}. Split the tensor."
            )
        buffer = self._take(nbytes, self._chunks) or self._grow(nbytes)
        if buffer.chunk in self._empty:
            self._empty.remove(buffer.chunk)
        return buffer

    def free(self, buffer: Buffer) -> None:
        if buffer.freed:
            return
        buffer.freed, chunk = True, buffer.chunk
        chunk.ranges.give_back(buffer.offset, aligned(buffer.nbytes))
        if not chunk.ranges.used:
            chunk.last_use = self._queue.latest
            self._empty.append(chunk)

    def budget(self) -> tuple[int, int] | None:
        physical = self._device.physical
        return physical.budget(self._choose(physical.memory_types, -1).heap)

    def free_bytes(self) -> int:
        free = min(budget[1], self._unclaimed()) if (budget := self.budget()) else self._unclaimed()
        return free + sum(chunk.ranges.size - chunk.ranges.used for chunk in self._chunks)

    def trim(self, keep_spare: bool = True) -> None:
        """Release the empty chunks whose work is done.

        One shared chunk is spared, or a loop over one temporary would allocate in every round.
        """
        for chunk in self._empty[:]:
            if keep_spare and chunk.shared:
                keep_spare = False
            elif chunk.last_use <= self._queue.completed:
                self._empty.remove(chunk)
                self._chunks.remove(chunk)
                chunk.allocation.destroy()

    def _take(self, nbytes: int, chunks: Sequence[Chunk]) -> Buffer | None:
        length = aligned(nbytes)
        for chunk in chunks:
            # A small buffer in a big one's chunk would keep all of it from being released.
            suits = chunk.shared or length >= chunk.ranges.size * 7 // 8
            if suits and (offset := chunk.ranges.take(length)) is not None:
                return Buffer(chunk, offset, nbytes)
        return None

    def _grow(self, nbytes: int) -> Buffer:
        length = aligned(nbytes)
        shared = length <= self._chunk_bytes // 2
        size = self._chunk_bytes if shared else length
        self._queue.poll()
        self.trim()
        chunk = self._new_chunk(size, shared)
        if chunk is None:
            self._queue.synchronize()
            self.trim(keep_spare=False)
            while (chunk := self._new_chunk(size, shared)) is None:
                if size == length:
                    raise self._out_of_memory(nbytes)
                size = max(length, aligned(size // 2))
        buffer = self._take(nbytes, [chunk])
        assert buffer is not None
        return buffer

    def _new_chunk(self, size: int, shared: bool) -> Chunk | None:
        # Some drivers would go past the heap by spilling to host memory, at a tenth of the speed.
        if size <= self._unclaimed():
            with suppress(OutOfMemoryError):
                allocation = Allocation(self._device, size, self._choose)
                address = allocation.address or self._next_address
                chunk = Chunk(allocation, RangeAllocator(size), address, self, shared)
                self._next_address += size
                self._chunks.append(chunk)
                return chunk
        return None

    def _unclaimed(self) -> int:
        return self._heap_bytes - sum(chunk.ranges.size for chunk in self._chunks)

    def _out_of_memory(self, nbytes: int) -> OutOfMemoryError:
        return OutOfMemoryError(
            f"{self._caps.name} is out of memory: {nbytes:,} bytes are needed in one piece, and "
            f"{self.free_bytes():,} are free. Free some tensors, or use a smaller model or format."
        )
