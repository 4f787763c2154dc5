"""Host memory for results, used again once nothing refers to it.

A fresh page costs a fault and a clearing, which take longer than the transfer that fills it. Pages
that come back are worth pinning, and the device then copies straight into them.
"""

import weakref
from collections import deque
from collections.abc import Callable

import numpy as np

from anygemm.backends.base import Bytes

_LEAST_BYTES = 1 << 20  # the C library keeps smaller blocks itself
_MOST_IDLE_BYTES = 256 << 20
_MOST_PINNED_BYTES = 256 << 20  # idle or not; the system cannot swap them out


class HostPages:
    def __init__(self, pinned_buffer: Callable[[int], Bytes] | None) -> None:
        self._pinned_buffer = pinned_buffer
        self._pinned = weakref.WeakValueDictionary[int, Bytes]()  # by their ids
        self._idle: deque[Bytes] = deque()  # the longest unused first; any thread may change it

    def take(self, nbytes: int) -> Bytes:
        if not _LEAST_BYTES <= nbytes <= _MOST_IDLE_BYTES:
            return np.empty(nbytes, np.uint8)
        block = self._idle_block(nbytes)
        lent = np.frombuffer(block.data, np.uint8)  # the base of all its views
        weakref.finalize(lent, self._keep, block).atexit = False
        return lent

    def clear(self) -> None:
        self._idle.clear()

    def _idle_block(self, nbytes: int) -> Bytes:
        for _ in range(len(self._idle)):
            if (block := self._oldest()) is not None:
                if len(block) == nbytes:
                    return self._as_pinned(block)
                self._idle.append(block)
        return np.empty(nbytes, np.uint8)

    def _as_pinned(self, block: Bytes) -> Bytes:
        if not self._pinned_buffer or id(block) in self._pinned:
            return block
        if sum(map(len, self._pinned.values())) + len(block) <= _MOST_PINNED_BYTES:
            block = self._pinned_buffer(len(block))
            self._pinned[id(block)] = block
        return block

    def _keep(self, block: Bytes) -> None:
        self._idle.append(block)
        while sum(map(len, self._idle.copy())) > _MOST_IDLE_BYTES:
            self._oldest()

    def _oldest(self) -> Bytes | None:
        try:
            return self._idle.popleft()
        except IndexError:
            return None
