"""Worker processes that compile and upload side by side, and then take turns on the device."""

import multiprocessing
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from threading import BrokenBarrierError


class Turns:
    def __init__(self, manager, workers: int) -> None:
        self._meeting, self._lock = manager.Barrier(workers), manager.Lock()
        self._begun = manager.Event()

    @contextmanager
    def alone(self) -> Iterator[bool]:
        """Every worker enters equally often. While one is inside, the others only wait.

        It gives True to the very first, for whom the device is cold.
        """
        self._meeting.wait()
        with self._lock:
            first = not self._begun.is_set()
            self._begun.set()
            yield first
        self._meeting.wait()

    def _run(self, work: Callable, share: Sequence) -> list:
        try:
            return work(share, self)
        except BrokenBarrierError:  # another worker has the error that counts
            return []
        except BaseException:
            self._meeting.abort()  # or the others would wait for ever
            raise


def shared_out(work: Callable[[Sequence, Turns], list], items: Sequence, workers: int) -> list:
    """Each worker calls `work` with a stretch of the items. Their lists are joined, in order."""
    workers = min(workers, len(items))
    bounds = [len(items) * i // workers for i in range(workers + 1)]
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(workers, context) as pool:
        run = partial(Turns(manager, workers)._run, work)
        shares = list(pool.map(run, [items[a:b] for a, b in pairwise(bounds)]))
    return [result for share in shares for result in share]
