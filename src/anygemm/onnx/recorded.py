"""A traced graph on a device: its memory, and one recording of all its steps."""

from collections.abc import Hashable, Iterable, Mapping

import numpy as np

from anygemm.core.errors import ArgumentError
from anygemm.core.op import Array, TensorSpec
from anygemm.core.terms import Read
from anygemm.onnx.builder import narrowed
from anygemm.onnx.graph import owner
from anygemm.onnx.memory import share_buffers
from anygemm.onnx.steps import ElementwiseStep, Step
from anygemm.onnx.tracing import Trace
from anygemm.onnx.values import Placed, Storage
from anygemm.ops.tensor import Tensor
from anygemm.runtime.device import Device
from anygemm.runtime.engine import Engine
from anygemm.runtime.pool import Allocation
from anygemm.runtime.recording import Recording


class Weights:
    """A model's constants on the device, which all its recordings share."""

    def __init__(self, engine: Engine, constants: Iterable[Array]) -> None:
        self.engine = engine
        # Holding them keeps their addresses from being used again.
        self._owners = {id(it): it for it in map(owner, constants)}
        self._uploaded: dict[Hashable, Allocation] = {}

    def memory(self, storage: Storage) -> Allocation:
        array = storage.constant
        assert array is not None
        key = array.ctypes.data, array.shape, array.strides, storage.dtype
        if key in self._uploaded:
            return self._uploaded[key]
        memory = self.engine.upload(_as_bytes(array, storage, "A constant of the model"))
        if id(owner(array)) in self._owners:  # others were computed for one set of shapes
            self._uploaded[key] = memory
        return memory


class Recorded:
    def __init__(self, trace: Trace, device: Device, weights: Weights) -> None:
        self.steps, self._trace = trace.steps, trace
        self._device, self._engine, self._weights = device, weights.engine, weights
        kept = [it for it in trace.outputs.values() if isinstance(it, Placed)]
        buffers, sizes = share_buffers(trace.steps, kept)
        shared = [self._engine.allocate(nbytes) for nbytes in sizes]
        self._memory = {storage: shared[number] for storage, number in buffers.items()}
        for placed in (*kept, *(it for step in self.steps for it in step.reads())):
            self._locate(placed)
        self._inputs = {
            name: placed for name, placed in trace.inputs.items() if placed.storage in self._memory
        }
        self.nbytes = sum(sizes) + sum(it.storage.nbytes for it in self._inputs.values())
        self.recording = self.record(self.steps)

    def record(self, steps: Iterable[Step]) -> Recording:
        with Recording(self._engine) as recording:
            for step in steps:
                step.queue(self._locate)
        return recording

    def run(self, feeds: Mapping[str, Array | Tensor]) -> dict[str, Array]:
        """Outputs come in the type in which they are held."""
        for name, placed in self._inputs.items():
            if placed.storage.size:
                self._feed(name, placed, feeds[name])
        self.recording.run()
        return {
            name: self._locate(it).numpy() if isinstance(it, Placed) else it.copy()
            for name, it in self._trace.outputs.items()
        }

    def _feed(self, name: str, placed: Placed, feed: Array | Tensor) -> None:
        if isinstance(feed, Tensor):
            source = Placed(Storage(feed.dtype, 0), feed._view)
            copy = ElementwiseStep(placed, Read(source))
            copy.queue(lambda it: feed if it is source else self._locate(it))
            return
        entries = self._trace.index_bounds.get(name)
        if entries is not None and not -entries <= feed.min() <= feed.max() < entries:
            raise ArgumentError(
                f"The input {name!r} runs from {feed.min()} to {feed.max()}, and picks from a "
                f"table of {entries} entries. Check that it was made for this model."
            )
        data = _as_bytes(feed, placed.storage, f"The input {name!r}")
        with self._engine:
            self._engine.backend.write(self._memory[placed.storage].buffer, 0, data)

    def _locate(self, placed: Placed) -> Tensor:
        storage, offset = placed.storage.root()
        if storage not in self._memory:
            self._memory[storage] = (
                self._engine.allocate(storage.nbytes)
                if storage.constant is None
                else self._weights.memory(storage)
            )
        view = placed.view._replace(offset=placed.view.offset + offset)
        return Tensor(
            self._device, self._engine, self._memory[storage], TensorSpec(view, storage.dtype)
        )


def _as_bytes(array: Array, storage: Storage, what: str) -> Array:
    try:
        return narrowed(array, storage.dtype).ravel().view(np.uint8)
    except ValueError as error:
        raise ArgumentError(f"{what} cannot be used: {error}.") from None
