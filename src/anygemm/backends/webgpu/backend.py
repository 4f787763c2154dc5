"""One open WebGPU device, behind the `Backend` interface."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from anygemm.backends.base import Binding, Bytes
from anygemm.backends.driven import DrivenBackend
from anygemm.backends.mappings import MappingBudget
from anygemm.backends.webgpu import pipelines
from anygemm.backends.webgpu.device import Device, Owned, refuse_destroyed
from anygemm.backends.webgpu.native import lib
from anygemm.backends.webgpu.offers import Offer
from anygemm.backends.webgpu.pipelines import Launch, Pipeline
from anygemm.backends.webgpu.queue import Queue
from anygemm.backends.webgpu.replays import Replay
from anygemm.backends.webgpu.timing import Batches, Stopwatch
from anygemm.backends.webgpu.transfers import Transfers
from anygemm.core.errors import DeviceError, OutOfMemoryError, SizeError
from anygemm.lang import Program

_TENSOR = lib.WGPUBufferUsage_Storage | lib.WGPUBufferUsage_CopySrc | lib.WGPUBufferUsage_CopyDst
_PARAMS = lib.WGPUBufferUsage_Uniform | lib.WGPUBufferUsage_CopyDst


class WebGpuBackend(DrivenBackend):
    """See `Backend` for what each operation promises."""

    def __init__(self, offer: Offer) -> None:
        self.caps = offer.caps
        self._device = device = Device(offer)
        try:
            self._queue = Queue(device)
            self._transfers = Transfers(device, self._queue)
            self._stopwatch = Stopwatch(device, self._queue, self._transfers)
        except BaseException:
            device.close()
            raise
        # Held until they are freed. The collector would finalise one whose tensor is in a cycle,
        # though the pool then takes it back.
        self._buffers: set[Owned] = set()
        self._mappings = MappingBudget(self.caps)
        super().__init__()

    def allocate(self, nbytes: int) -> Owned:
        if nbytes > self.caps.max_buffer_bytes:
            raise SizeError(
                f"A tensor of {nbytes:,} bytes passes the {self.caps.max_buffer_bytes:,} that "
                f"{self.caps.name} allows in one buffer. Work on fewer rows at a time."
            )
        with self._lock:
            self._device.require_usable()
            try:
                buffer = self._device.buffer(nbytes, _TENSOR)
            except OutOfMemoryError:
                self._queue.synchronize()  # freed buffers last as long as the work on them
                buffer = self._device.buffer(nbytes, _TENSOR)
            self._buffers.add(buffer)
            return buffer

    def allocate_on_host(self, nbytes: int) -> Owned:
        raise OutOfMemoryError("WebGPU's kernels cannot read the host's memory.")

    def free_bytes(self) -> None:
        return None

    def free(self, buffer: Owned) -> None:
        with self._lock:
            self._buffers.discard(buffer)
            if not (self._device.closed or self._device.lost):
                self._queue.flush()
                # Releasing would not do: a cached launch keeps its buffers alive.
                buffer.destroyed = True
                lib.wgpuBufferDestroy(buffer.handle)

    def write(self, buffer: Owned, offset: int, data: Bytes) -> None:
        with self._lock:
            self._device.require_usable()
            refuse_destroyed([buffer])
            self._transfers.upload(buffer, offset, data)

    def read(self, buffer: Owned, offset: int, into: Bytes) -> None:
        with self._lock:
            self._device.require_usable()
            refuse_destroyed([buffer])
            self._transfers.download(buffer, offset, into)

    def start_read(self, buffer: Owned, offset: int, into: Bytes) -> Callable[[], None]:
        return lambda: self.read(buffer, offset, into)

    def pinned_buffer(self, nbytes: int) -> Bytes:
        return np.empty(nbytes, np.uint8)

    def compile(self, program: Program) -> Pipeline:
        with self._device.borrowed():
            return pipelines.build(self._device, program)

    def statistics(self, pipeline: Pipeline) -> Mapping[str, int | float]:
        return {}

    def bind(
        self,
        pipeline: Pipeline,
        bindings: Sequence[Binding],
        params: Sequence[int],
        grid: tuple[int, int, int],
    ) -> Launch:
        # wgpu would find this out at submission, and drop the whole batch.
        if max(grid) > self.caps.max_grid:
            raise DeviceError(
                f"A grid of {grid} passes the {self.caps.max_grid:,} workgroups that "
                f"{self.caps.name} allows along an axis."
            )
        with self._lock:
            device = self._device
            device.require_usable()
            device.collect()
            self._mappings.spend(1)
            variant = pipelines.variant_for(device, pipeline, bindings)
            words = pipelines.pack_params(params)
            if not pipeline.immediates:
                uniform = device.buffer(-(-len(words) // 16) * 16, _PARAMS)
                self._queue.write(uniform.handle, 0, words)
                bindings, words = [*bindings, Binding(uniform, 0, len(words))], b""
            group = pipelines.bind_group(device, variant, bindings)
            buffers, owners = tuple(it.buffer for it in bindings), (variant.pipeline, group)
            return Launch(variant.pipeline.handle, group.handle, words, *grid, buffers, owners)

    def run(self, launches: Sequence[Launch]) -> None:
        with self._lock:
            self._device.require_usable()
            self._queue.dispatch(launches)

    def flush(self) -> None:
        with self._lock:
            self._device.require_usable()
            self._queue.flush()

    def record(self, batches: Batches) -> Replay:
        self._device.require_usable()
        return Replay(self._device, batches)

    def replay(self, replay: Replay) -> None:
        with self._lock:
            self._device.require_usable()
            replay.run(self._queue)

    def time(self, replay: Replay) -> float:
        with self._lock:
            self._device.require_usable()
            return self._stopwatch.time(replay.batches)

    def synchronize(self) -> None:
        with self._lock:
            self._device.require_usable()
            self._queue.synchronize()

    def _release(self) -> None:
        self._device.close()
