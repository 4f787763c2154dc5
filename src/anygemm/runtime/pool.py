"""Device memory that returns to a pool when nothing refers to it.

Reusing a buffer of the same size lets a loop of eager calls reuse its prepared dispatches too.
"""

import gc
from collections import deque

from anygemm.backends.base import Backend, Buffer
from anygemm.core.errors import OutOfMemoryError, SizeError
from anygemm.core.interrupts import uninterrupted

_GRAIN = 256
_MOST_IDLE_BUFFERS = 256
_MOST_IDLE_BYTES = 256 << 20


class Allocation:
    """Owns one buffer."""

    __slots__ = ("__weakref__", "_released", "buffer", "nbytes")

    def __init__(self, buffer: Buffer, nbytes: int, released: deque[tuple[int, Buffer]]) -> None:
        self.buffer, self.nbytes, self._released = buffer, nbytes, released

    def __del__(self) -> None:
        # This runs on any thread at any time, so it only leaves a note.
        self._released.append((self.nbytes, self.buffer))


class Pool:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._released: deque[tuple[int, Buffer]] = deque()
        self._idle: dict[int, list[Buffer]] = {}  # by size, the longest unused first
        self._idle_bytes = self._idle_count = 0
        self._released_on_host: deque[tuple[int, Buffer]] = deque()

    def take(self, nbytes: int) -> Allocation:
        size, released = -(-nbytes // _GRAIN) * _GRAIN or _GRAIN, self._released
        if len(released) == 1 and released[0][0] == size:  # the last result of a loop
            return Allocation(released.popleft()[1], size, released)
        self.collect()
        buffer = self._pop_idle(size) if size in self._idle else self._allocate(size)
        return Allocation(buffer, size, released)

    def take_on_host(self, nbytes: int) -> Allocation:
        """Never used again, since it would make some other tensor slow."""
        self.collect()
        size = -(-nbytes // _GRAIN) * _GRAIN or _GRAIN
        return Allocation(self._backend.allocate_on_host(size), size, self._released_on_host)

    @uninterrupted
    def collect(self, most_bytes: int = _MOST_IDLE_BYTES) -> None:
        """Take in what was released, and free what passes the pool's bounds."""
        while self._released_on_host:
            self._backend.free(self._released_on_host.popleft()[1])
        while self._released:
            size, buffer = self._released.popleft()
            self._idle[size] = self._idle.pop(size, [])
            self._idle[size].append(buffer)
            self._idle_bytes += size
            self._idle_count += 1
        while self._idle_bytes > most_bytes or self._idle_count > _MOST_IDLE_BUFFERS:
            self._backend.free(self._pop_idle(next(iter(self._idle))))

    def _pop_idle(self, size: int) -> Buffer:
        buffer = self._idle[size].pop()
        if not self._idle[size]:
            del self._idle[size]
        self._idle_bytes -= size
        self._idle_count -= 1
        return buffer

    def _allocate(self, size: int) -> Buffer:
        caps = self._backend.caps
        if caps.max_buffer_bytes < size <= (caps.memory_bytes or size):
            raise SizeError(
                f"A tensor of {size:,} bytes passes the {caps.max_buffer_bytes:,} that {caps.name} "
                "allows in one buffer. Work on fewer rows at a time."
            )
        try:
            return self._backend.allocate(size)
        except OutOfMemoryError:
            gc.collect()  # tensors caught in reference cycles
            self.collect(most_bytes=0)
            return self._backend.allocate(size)
