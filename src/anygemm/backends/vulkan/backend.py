"""One open Vulkan device, behind the `Backend` interface."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from anygemm.backends.base import Binding, Bytes
from anygemm.backends.driven import DrivenBackend
from anygemm.backends.vulkan.device import Device
from anygemm.backends.vulkan.launches import Binder, Launch
from anygemm.backends.vulkan.memory import Buffer, Memory
from anygemm.backends.vulkan.physical import PhysicalDevice
from anygemm.backends.vulkan.pinned import PinnedBuffers
from anygemm.backends.vulkan.pipelines import Compiler, Pipeline
from anygemm.backends.vulkan.queue import Queue
from anygemm.backends.vulkan.replays import Recorder, Replay
from anygemm.backends.vulkan.staging import Staging
from anygemm.core.errors import OutOfMemoryError
from anygemm.lang import Program


class VulkanBackend(DrivenBackend):
    """See `Backend` for what each operation promises."""

    def __init__(self, physical: PhysicalDevice) -> None:
        self.caps = physical.caps
        self._overflows = physical.is_unified and all(physical.heap_bytes)
        self._device = device = Device(physical)
        try:
            self._queue = Queue(device)
            self._memory = Memory(device, self._queue)
            self._host_memory = Memory(device, self._queue, on_host=True)
            self._staging = Staging(device, self._queue)
            self._recorder = Recorder(device, self._queue)
        except BaseException:
            device.close()
            raise
        self._pinned = PinnedBuffers(device, self._queue)
        self._compiler = Compiler(device)
        self._binder = Binder(device)
        super().__init__()

    def allocate(self, nbytes: int) -> Buffer:
        with self._lock:
            self._device.require_usable()
            try:
                return self._memory.allocate(nbytes)
            except OutOfMemoryError:
                if not self._overflows:
                    raise
            return self._host_memory.allocate(nbytes)

    def allocate_on_host(self, nbytes: int) -> Buffer:
        with self._lock:
            self._device.require_usable()
            return self._host_memory.allocate(nbytes)

    def free_bytes(self) -> int:
        with self._lock:
            self._device.require_usable()
            more = self._host_memory.free_bytes() if self._overflows else 0
            return self._memory.free_bytes() + more

    def free(self, buffer: Buffer) -> None:
        with self._lock:
            if not (self._device.closed or self._device.lost):
                buffer.chunk.owner.free(buffer)
                self._tidy()

    def write(self, buffer: Buffer, offset: int, data: Bytes) -> None:
        with self._lock:
            self._device.require_usable()
            self._staging.upload(buffer, offset, data)

    def read(self, buffer: Buffer, offset: int, into: Bytes) -> None:
        with self._lock:
            self._device.require_usable()
            if submission := self._pinned.start_download(buffer, offset, into):
                self._queue.wait(submission)
            else:
                self._staging.download(buffer, offset, into)
            self._tidy()

    def start_read(self, buffer: Buffer, offset: int, into: Bytes) -> Callable[[], None]:
        with self._lock:
            self._device.require_usable()
            if submission := self._pinned.start_download(buffer, offset, into):
                self._queue.flush()
            else:
                self._staging.start_download(buffer, offset, into)
        return partial(self._finish_read, submission or 0)

    def pinned_buffer(self, nbytes: int) -> Bytes:
        with self._lock:
            self._device.require_usable()
            return self._pinned.make(nbytes)

    def compile(self, program: Program) -> Pipeline:
        return self._compiler.compile(program)

    def statistics(self, pipeline: Pipeline) -> Mapping[str, int | float]:
        with self._lock:
            self._device.require_usable()
            return self._compiler.statistics(pipeline)

    def bind(
        self,
        pipeline: Pipeline,
        bindings: Sequence[Binding],
        params: Sequence[int],
        grid: tuple[int, int, int],
    ) -> Launch:
        with self._lock:
            self._device.require_usable()
            self._device.collect()
            return self._binder.bind(pipeline, bindings, params, grid)

    def run(self, launches: Sequence[Launch]) -> None:
        with self._lock:
            self._device.require_usable()
            self._queue.dispatch(launches)

    def flush(self) -> None:
        with self._lock:
            self._device.require_usable()
            self._queue.flush()
            self._tidy()

    def record(self, batches: Sequence[Sequence[Launch]]) -> Replay:
        with self._lock:
            self._device.require_usable()
            return self._recorder.record(batches)

    def replay(self, replay: Replay) -> None:
        with self._lock:
            self._device.require_usable()
            self._recorder.replay(replay)

    def time(self, replay: Replay) -> float:
        with self._lock:
            self._device.require_usable()
            return self._recorder.time(replay)

    def synchronize(self) -> None:
        with self._lock:
            self._device.require_usable()
            self._queue.synchronize()
            self._tidy()

    def _finish_read(self, submission: int) -> None:
        with self._lock:
            self._device.require_usable()
            self._staging.finish_download()
            self._queue.wait(submission)
            self._tidy()

    def _release(self) -> None:
        self._device.closed = True
        self._compiler.wait_until_idle()
        self._staging.abandon()
        self._device.close()
        self._pinned.abandon()
        self._queue.abandon()

    def _tidy(self) -> None:
        self._device.collect()
        self._memory.trim()
        self._host_memory.trim(keep_spare=False)
