"""Recordings. A command buffer is single-use, so the next run's are encoded during a wait."""

from collections.abc import Sequence

from anygemm.backends.webgpu.device import Device, Owned, refuse_destroyed
from anygemm.backends.webgpu.pipelines import Launch
from anygemm.backends.webgpu.queue import Commands, Queue

# wgpu-native never frees a finished command buffer that is not submitted, and the last to be
# encoded ahead is such a one. So a recording must first be waited for this often.
_IN_A_ROW, _IN_ALL = 3, 32


class Replay:
    def __init__(self, device: Device, batches: Sequence[Sequence[Launch]]) -> None:
        self._device, self.batches = device, tuple(map(tuple, batches))
        self._buffers = {it for batch in self.batches for launch in batch for it in launch.buffers}
        self._ready: list[Owned] = []
        self._waits = self._in_a_row = self._next_wait = 0

    def run(self, queue: Queue) -> None:
        refuse_destroyed(self._buffers)
        queue.flush_commands()
        ready, self._ready = self._ready, []
        for finished in ready or map(self._encoded, self.batches):
            queue.submit(finished)
        queue.before_waiting(self.encode_ahead)

    def encode_ahead(self, wait: int) -> None:
        self._in_a_row = self._in_a_row + 1 if wait == self._next_wait else 1
        self._waits, self._next_wait = self._waits + 1, wait + 1
        recurs = self._in_a_row >= _IN_A_ROW or self._waits >= _IN_ALL
        if recurs and not any(buffer.destroyed for buffer in self._buffers):
            self._ready = list(map(self._encoded, self.batches))

    def _encoded(self, batch: Sequence[Launch]) -> Owned:
        commands = Commands(self._device)
        commands.dispatch(batch)
        return commands.finish()
