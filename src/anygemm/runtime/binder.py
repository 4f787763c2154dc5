"""A back end under its lock, with its memory and pipelines. It knows dispatches, and no op."""

import threading
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass

from anygemm.backends.base import Backend, Binding, Bytes, Launch, Pipeline
from anygemm.core.caps import Caps
from anygemm.core.errors import DeviceError, DeviceLostError
from anygemm.core.interrupts import WAIT_SECONDS, safe_point
from anygemm.core.plan import Dispatch, Shader
from anygemm.lang.builder import ZERO_PARAM
from anygemm.runtime import forks
from anygemm.runtime.pool import Allocation, Pool


@dataclass(frozen=True)
class Compiled:
    """A pipeline, and the order in which it takes its buffers and parameters."""

    pipeline: Pipeline
    buffers: tuple[str, ...]
    params: tuple[str, ...]


class Binder:
    """`with binder:` takes the lock, and must surround every use of `backend` and `pool`."""

    def __init__(self, backend: Backend, caps: Caps) -> None:
        self.backend, self.caps, self.pool = backend, caps, Pool(backend)
        self.closed = False
        self.compiled: dict[Shader, Compiled] = {}
        self._lock = threading.RLock()

    def __enter__(self) -> None:
        if forks.inherited:
            forks.refuse_child(self.caps)
        safe_point()
        if not self._lock.acquire(False):  # quicker than with a timeout
            while not self._lock.acquire(timeout=WAIT_SECONDS):
                safe_point()
        if self.closed:
            self._lock.release()
            raise DeviceError(
                f"{self.caps.name} was closed or lost, and its tensors, weights and recordings "
                "with it. Make them again; the device reopens by itself."
            )

    def __exit__(self, _type: object, error: BaseException | None, _trace: object) -> None:
        try:
            if error is not None and isinstance(error, DeviceLostError):
                self.close()
        finally:
            self._lock.release()

    def close(self) -> None:
        with self._lock:
            self.backend.close()  # first, since Ctrl-C may end its wait and leave it open
            self.closed = True
            self.compiled.clear()

    def allocate(self, nbytes: int) -> Allocation:
        with self:
            return self.pool.take(nbytes)

    def upload(self, data: Bytes) -> Allocation:
        with self:
            memory = self.pool.take(data.nbytes)
            if data.nbytes:
                self.backend.write(memory.buffer, 0, data)
            return memory

    def compile(self, shader: Shader) -> Compiled:
        if shader not in self.compiled:
            program = shader.program()
            safe_point()
            names = tuple(slot.name for slot in program.buffers)
            self.compiled[shader] = Compiled(self.backend.compile(program), names, program.params)
        return self.compiled[shader]

    def forget(self, shaders: Iterable[Shader]) -> None:
        """Drop their pipelines, even if the device is lost."""
        with self._lock:
            for shader in shaders:
                self.compiled.pop(shader, None)

    def compile_ahead(self, shaders: Iterable[Shader]) -> None:
        """On all cores. A shader that the driver refuses raises again when it is used."""

        def build(shader: Shader) -> None:
            with suppress(DeviceError):
                self.compile(shader)

        new, threads = [it for it in shaders if it not in self.compiled], ThreadPoolExecutor()
        try:
            for built in [threads.submit(build, it) for it in dict.fromkeys(new)]:
                while wait([built], WAIT_SECONDS).not_done:
                    safe_point()
                built.result()
                safe_point()
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def bind(
        self, dispatches: Iterable[Dispatch], operands: Mapping[str, Allocation]
    ) -> list[Launch]:
        launches = []
        for dispatch in dispatches:
            compiled = self.compile(dispatch.shader)
            extents = [dispatch.buffers[name] for name in compiled.buffers]
            bindings = [
                Binding(operands[name].buffer, offset, size) for name, offset, size in extents
            ]
            given = {**dispatch.params, ZERO_PARAM: 0}
            params = [given[name] & 0xFFFFFFFF for name in compiled.params]
            launches.append(self.backend.bind(compiled.pipeline, bindings, params, dispatch.grid))
        return launches
