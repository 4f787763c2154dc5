"""Which type of memory serves which purpose. Nothing here calls the driver."""

from collections.abc import Sequence
from typing import NamedTuple

from anygemm.backends.vulkan import _generated as vk
from anygemm.core.errors import DeviceError

LOCAL = vk.MEMORY_PROPERTY_DEVICE_LOCAL_BIT
VISIBLE = vk.MEMORY_PROPERTY_HOST_VISIBLE_BIT
COHERENT = vk.MEMORY_PROPERTY_HOST_COHERENT_BIT
CACHED = vk.MEMORY_PROPERTY_HOST_CACHED_BIT


class MemoryType(NamedTuple):
    number: int
    flags: int
    heap: int
    heap_bytes: int


def for_tensors(types: Sequence[MemoryType], allowed: int = -1) -> MemoryType:
    """A type in the largest device-local heap; `allowed` has a bit for each type's number.

    A discrete card often has a second, small heap that the host can see.
    """
    candidates = _with(LOCAL, types, allowed)
    return min(candidates, key=lambda it: (-it.heap_bytes, it.flags & VISIBLE))


def for_staging(types: Sequence[MemoryType], allowed: int = -1) -> MemoryType:
    """Host memory, cached above all: the host reads uncached memory many times slower."""
    candidates = _with(VISIBLE, types, allowed)
    return min(
        candidates, key=lambda it: (~it.flags & CACHED, it.flags & LOCAL, ~it.flags & COHERENT)
    )


def for_uploads(types: Sequence[MemoryType], allowed: int = -1) -> MemoryType | None:
    """A discrete card's own memory, if the host can write all of it (a resizable BAR)."""
    heap, wanted = for_tensors(types).heap, LOCAL | VISIBLE | COHERENT
    found = (
        it for it in types if allowed >> it.number & 1 and (it.heap, it.flags) == (heap, wanted)
    )
    return next(found, None) if host_bytes(types) else None


def host_bytes(types: Sequence[MemoryType]) -> int:
    """Of the host's heap, unless tensors lie there already."""
    host = for_staging(types)
    return 0 if host.heap == for_tensors(types).heap else host.heap_bytes


def _with(flag: int, types: Sequence[MemoryType], allowed: int) -> list[MemoryType]:
    special = ~(LOCAL | VISIBLE | COHERENT | CACHED)  # these need features that are not enabled
    found = [
        it
        for it in types
        if allowed >> it.number & 1 and it.flags & flag and not it.flags & special
    ]
    if not found:
        raise DeviceError("The driver has no memory for storage buffers. Choose another device.")
    return found
