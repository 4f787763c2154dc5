"""A device whose driver compiles and never executes, as Mesa's do where there is no GPU."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from anygemm.backends.base import Adapter, Backend, Binding, Buffer, Bytes, Pipeline, Replay
from anygemm.lang import Program


def compile_only(adapter: Adapter) -> Adapter:
    caps = replace(adapter.caps, executes=False)
    return Adapter(adapter.id, caps, lambda: CompileOnly(adapter.open()))


class Built(NamedTuple):
    pipeline: Pipeline
    seconds: float  # of the compiling thread's own time, which other programs do not lengthen


class CompileOnly:
    """It holds no memory, and every read gives zeros. `Backend` documents the methods."""

    def __init__(self, driver: Backend) -> None:
        self._driver, self.caps = driver, driver.caps

    def compile(self, program: Program) -> Built:
        start = time.thread_time()
        return Built(self._driver.compile(program), time.thread_time() - start)

    def statistics(self, pipeline: Built) -> Mapping[str, int | float]:
        return self._driver.statistics(pipeline.pipeline)

    def close(self) -> None:
        self._driver.close()

    def allocate(self, nbytes: int) -> Buffer:
        return object()

    def allocate_on_host(self, nbytes: int) -> Buffer:
        return object()

    def free_bytes(self) -> None:
        return None

    def free(self, buffer: Buffer) -> None:
        pass

    def write(self, buffer: Buffer, offset: int, data: Bytes) -> None:
        pass

    def read(self, buffer: Buffer, offset: int, into: Bytes) -> None:
        into[:] = 0

    def start_read(self, buffer: Buffer, offset: int, into: Bytes) -> Callable[[], None]:
        return lambda: self.read(buffer, offset, into)

    def pinned_buffer(self, nbytes: int) -> Bytes:
        return np.empty(nbytes, np.uint8)

    def bind(
        self,
        pipeline: Built,
        bindings: Sequence[Binding],
        params: Sequence[int],
        grid: tuple[int, int, int],
    ) -> Built:
        return pipeline

    def run(self, launches: Sequence[Built]) -> None:
        pass

    def flush(self) -> None:
        pass

    def record(self, batches: Sequence[Sequence[Built]]) -> Replay:
        return object()

    def replay(self, replay: Replay) -> None:
        pass

    def time(self, replay: Replay) -> float:
        return 0.0

    def synchronize(self) -> None:
        pass
