"""Working through an array of any size and strides in small pieces, on several threads."""

import os
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Whole blocks of every format. With fewer, threads spend their time waiting for the GIL.
CHUNK_VALUES = 1 << 17
_MOST_THREADS = 8

Work = Callable[[int, NDArray[Any]], None]
"""Takes a chunk's place in the flattened array, and the chunk as a view."""


def thread_count() -> int:
    return min(os.cpu_count() or 1, _MOST_THREADS)


def _chunks(array: NDArray[Any]) -> Iterator[NDArray[Any]]:
    """Views in C order. Flattening the array first could copy all of it."""
    axis = next(i for i in range(array.ndim) if prod(array.shape[i + 1 :]) <= CHUNK_VALUES)
    step = CHUNK_VALUES // prod(array.shape[axis + 1 :])
    for index in np.ndindex(array.shape[:axis]):
        for first in range(0, array.shape[axis], step):
            yield array[index][first : first + step]


def for_each_chunk(array: NDArray[Any], work: Work, finished: Callable[[int], None]) -> None:
    """`finished` hears how many values are done. The earliest chunk's error is the one raised."""
    if not array.size:
        return
    threads, start = thread_count(), 0
    pending: deque[tuple[Future[None], int]] = deque()

    def wait(leaving: int) -> None:
        while len(pending) > leaving:
            future, stop = pending.popleft()
            future.result()
            finished(stop)

    pool = ThreadPoolExecutor(threads, "anygemm-encoder")
    try:
        for chunk in _chunks(array):
            pending.append((pool.submit(work, start, chunk), start + chunk.size))
            start += chunk.size
            wait(leaving=2 * threads)
        wait(leaving=0)
    finally:
        pool.shutdown(cancel_futures=True)  # so Ctrl-C waits for one chunk at most
