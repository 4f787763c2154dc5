"""Threads for the host's share of a transfer, since one core copies slower than a GPU's bus.

They are not a `ThreadPoolExecutor`, which takes no more work once the main thread has ended.
"""

import os
import threading
from queue import SimpleQueue

from anygemm.backends.base import Bytes

THREADS = min(os.cpu_count() or 1, 4)  # with the caller's; more were no faster beside an H200
LEAST_SHARE = 1 << 20  # bytes that are worth waking a thread for


class Copiers:
    def __init__(self) -> None:
        self._jobs: SimpleQueue[tuple[Bytes, Bytes] | None] = SimpleQueue()
        self._outcomes: SimpleQueue[Exception | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []

    def copy(self, target: Bytes, source: Bytes) -> None:
        helpers = min(len(source) // LEAST_SHARE, THREADS) - 1
        if helpers < 1:
            target[:] = source
            return
        while len(self._threads) < helpers:
            thread = threading.Thread(target=self._serve, name="anygemm-copier", daemon=True)
            thread.start()
            self._threads.append(thread)
        share = len(source) // (helpers + 1)
        for at in range(0, helpers * share, share):
            self._jobs.put((target[at : at + share], source[at : at + share]))
        try:
            target[helpers * share :] = source[helpers * share :]
        finally:
            errors = [self._outcomes.get() for _ in range(helpers)]
        for error in filter(None, errors):
            raise error

    def stop(self) -> None:
        for _ in self._threads:
            self._jobs.put(None)
        for thread in self._threads:
            thread.join()
        self._threads.clear()

    def _serve(self) -> None:
        while job := self._jobs.get():
            outcome = None
            try:
                job[0][:] = job[1]
            except Exception as error:
                outcome = error
            del job  # or the arrays would outlive their owner's last reference
            self._outcomes.put(outcome)
