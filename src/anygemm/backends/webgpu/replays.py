"""Recordings. A command buffer is single-use, so the next run's are encoded during a wait."""

from collections.abc import Sequence

from anygemm.backends.webgpu.device import Device, Owned, refuse_destroyed
from anygemm.backends.webgpu.pipelines import Launch
from anygemm.backends.webgpu.queue import Commands, Queue


class Replay:
    def __init__(self, device: Device, batches: Sequence[Sequence[Launch]]) -> None:
        self._device, self.batches = device, tuple(map(tuple, batches))
        self._buffers = {it for batch in self.batches for launch in batch for it in launch.buffers}
        self._ready: list[Owned] = []

    def run(self, queue: Queue) -> None:
        refuse_destroyed(self._buffers)
        queue.flush_commands()
        ready, self._ready = self._ready, []
        for finished in ready or map(self._encoded, self.batches):
            queue.submit(finished)
        queue.before_waiting(self.encode_ahead)

    def encode_ahead(self) -> None:
        if not any(buffer.destroyed for buffer in self._buffers):
            self._ready = list(map(self._encoded, self.batches))

    def _encoded(self, batch: Sequence[Launch]) -> Owned:
        commands = Commands(self._device)
        commands.dispatch(batch)
        return commands.finish()
