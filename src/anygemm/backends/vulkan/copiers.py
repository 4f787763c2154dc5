"""Threads for the host's share of a transfer, since one core copies slower than a GPU's bus.

They are not a `ThreadPoolExecutor`, which takes no more work once the main thread has ended.
"""

import os
import threading
from concurrent.futures import Future
from queue import SimpleQueue

from anygemm.backends.base import Bytes

THREADS = min(os.cpu_count() or 1, 8)


class Copiers:
    def __init__(self) -> None:
        self._jobs: SimpleQueue[tuple[Bytes, Bytes, Future[None]] | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []

    def start(self, target: Bytes, source: Bytes) -> Future[None]:
        while len(self._threads) < THREADS:
            thread = threading.Thread(target=self._serve, name="anygemm-copier", daemon=True)
            thread.start()
            self._threads.append(thread)
        done: Future[None] = Future()
        self._jobs.put((target, source, done))
        return done

    def stop(self) -> None:
        """Returns once every copy has ended."""
        for _ in self._threads:
            self._jobs.put(None)
        for thread in self._threads:
            thread.join()
        self._threads.clear()

    def _serve(self) -> None:
        while job := self._jobs.get():
            target, source, done = job
            del job
            try:
                target[:] = source
                del target, source  # or they would outlive their owner's last reference
                done.set_result(None)
            except Exception as error:
                done.set_exception(error)
