"""The simulator as a back end. It queues nothing: work is done by the call that asks for it."""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from anygemm.backends.base import Adapter, Binding, Bytes
from anygemm.backends.simulator.errors import SimulationError, blaming
from anygemm.backends.simulator.limits import check_dispatch, check_program
from anygemm.backends.simulator.pipeline import Pipeline
from anygemm.backends.simulator.profile import PROFILE_NAMES, Profile, load_profile
from anygemm.core.errors import OutOfMemoryError
from anygemm.lang import Program


def adapters() -> list[Adapter]:
    """One adapter for each profile."""
    profiles = {name: load_profile(name) for name in PROFILE_NAMES}
    return [
        Adapter(f"sim:{name}", profile.caps, partial(Simulator, profile))
        for name, profile in profiles.items()
    ]


class Buffer:
    """Device memory. It starts as NaNs, so that a result which depends on it shows."""

    def __init__(self, nbytes: int, on_host: bool) -> None:
        self.nbytes, self.on_host = nbytes, on_host
        self.content: Bytes | None = np.full(nbytes, 0xFF, np.uint8)

    def span(self, offset: int, size: int, name: str) -> Bytes:
        """A view of some of the bytes; `name` says what they are wanted for."""
        if self.content is None:
            raise SimulationError(f"`{name}` uses a freed buffer")
        if not 0 <= offset <= offset + size <= self.nbytes:
            raise SimulationError(
                f"`{name}` uses bytes {offset} to {offset + size} of a buffer of {self.nbytes}"
            )
        return self.content[offset : offset + size]


class Launch(NamedTuple):
    pipeline: Pipeline
    bindings: tuple[Binding, ...]
    params: tuple[int, ...]
    grid: tuple[int, int, int]


class Simulator:
    """One open simulated device; `Backend` documents the methods."""

    def __init__(self, profile: Profile) -> None:
        self.profile, self.caps = profile, profile.caps
        self._buffers: set[Buffer] = set()
        self._free_bytes = [self.caps.memory_bytes, self.caps.host_bytes]
        self._closed = False

    def allocate(self, nbytes: int) -> Buffer:
        return self._allocate(nbytes, on_host=False)

    def allocate_on_host(self, nbytes: int) -> Buffer:
        return self._allocate(nbytes, on_host=True)

    def free_bytes(self) -> int:
        return self._free_bytes[0]

    def _allocate(self, nbytes: int, on_host: bool) -> Buffer:
        self._require_open()
        if nbytes <= 0 or nbytes % 16:
            raise SimulationError(f"a buffer of {nbytes} bytes is not a positive multiple of 16")
        if nbytes > (free := self._free_bytes[on_host]):
            raise OutOfMemoryError(
                f"{self.caps.name} is out of memory: {nbytes} bytes needed, {free} free"
            )
        if nbytes > self.caps.max_buffer_bytes:
            raise SimulationError(
                f"a buffer of {nbytes} bytes, over the limit of {self.caps.max_buffer_bytes}"
            )
        try:
            buffer = Buffer(nbytes, on_host)
        except MemoryError as error:
            raise OutOfMemoryError(f"the host is out of memory: {nbytes} bytes needed") from error
        self._buffers.add(buffer)
        self._free_bytes[on_host] -= nbytes
        return buffer

    def free(self, buffer: Buffer) -> None:
        if self._closed:
            return  # a finaliser may come after `close`, which has freed everything
        if buffer not in self._buffers:
            raise SimulationError("`free` of a freed buffer, or of another device's")
        self._buffers.remove(buffer)
        self._free_bytes[buffer.on_host] += buffer.nbytes
        buffer.content = None

    def write(self, buffer: Buffer, offset: int, data: Bytes) -> None:
        buffer.span(offset, len(data), "write")[:] = data

    def read(self, buffer: Buffer, offset: int, into: Bytes) -> None:
        into[:] = buffer.span(offset, len(into), "read")

    def start_read(self, buffer: Buffer, offset: int, into: Bytes) -> Callable[[], None]:
        return lambda: self.read(buffer, offset, into)

    def pinned_buffer(self, nbytes: int) -> Bytes:
        return np.empty(nbytes, np.uint8)

    def compile(self, program: Program) -> Pipeline:
        self._require_open()
        with blaming(program):
            check_program(program, self.caps)
            return Pipeline(program, self.profile)

    def statistics(self, pipeline: Pipeline) -> Mapping[str, int | float]:
        return {}

    def bind(
        self,
        pipeline: Pipeline,
        bindings: Sequence[Binding],
        params: Sequence[int],
        grid: tuple[int, int, int],
    ) -> Launch:
        with blaming(pipeline.program):
            check_dispatch(pipeline.program, self.caps, bindings, params, grid)
        return Launch(pipeline, tuple(bindings), tuple(params), grid)

    def run(self, launches: Sequence[Launch]) -> None:
        self._require_open()
        for pipeline, bindings, params, grid in launches:
            with blaming(pipeline.program):
                slots = zip(pipeline.program.buffers, bindings, strict=True)
                spans = [buffer.span(at, size, slot.name) for slot, (buffer, at, size) in slots]
                pipeline.dispatch(spans, params, grid)

    def flush(self) -> None:
        pass

    def record(self, batches: Sequence[Sequence[Launch]]) -> tuple[Launch, ...]:
        return tuple(launch for batch in batches for launch in batch)

    def replay(self, replay: tuple[Launch, ...]) -> None:
        self.run(replay)

    def time(self, replay: tuple[Launch, ...]) -> float:
        start = time.perf_counter()
        self.run(replay)
        return time.perf_counter() - start

    def synchronize(self) -> None:
        pass

    def close(self) -> None:
        for buffer in list(self._buffers):
            self.free(buffer)
        self._closed = True

    def _require_open(self) -> None:
        if self._closed:
            raise SimulationError(f"{self.caps.name} is closed")
