"""Host memory for results, used again once nothing refers to it.

A fresh page costs a fault and a clearing, which take longer than the transfer that fills it.
"""

import weakref
from collections import deque

import numpy as np

from anygemm.backends.base import Bytes

_LEAST_BYTES = 1 << 20  # the C library keeps smaller blocks itself
_MOST_IDLE_BYTES = 256 << 20


class HostPages:
    def __init__(self) -> None:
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
                    return block
                self._idle.append(block)
        return np.empty(nbytes, np.uint8)

    def _keep(self, block: Bytes) -> None:
        self._idle.append(block)
        while sum(map(len, self._idle.copy())) > _MOST_IDLE_BYTES:
            self._oldest()

    def _oldest(self) -> Bytes | None:
        try:
            return self._idle.popleft()
        except IndexError:
            return None
