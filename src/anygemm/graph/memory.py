"""Which storages share a buffer. Whole buffers, since WebGPU tracks their use as wholes."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from anygemm.core.errors import ArgumentError
from anygemm.core.op import Array
from anygemm.graph.values import Placed, Step, Storage, narrowed, owner
from anygemm.runtime.device import Device
from anygemm.runtime.engine import Engine
from anygemm.runtime.pool import Allocation

Made = TypeVar("Made")


def share_buffers(
    waves: Sequence[Sequence[Step]], kept: Iterable[Placed]
) -> tuple[dict[Storage, int], list[int]]:
    """The buffer of each storage that a step writes, and the bytes of each buffer.

    A buffer is free again after the last wave that uses it, unless it holds something `kept`.
    """
    last = {
        placed.root: at
        for at, wave in enumerate(waves)
        for step in wave
        for placed in (*step.writes(), *step.reads())
    }
    last |= {placed.root: len(waves) for placed in kept}
    buffers: dict[Storage, int] = {}
    sizes: list[int] = []
    free: list[int] = []
    freed_after: dict[int, list[int]] = defaultdict(list)
    for at, wave in enumerate(waves):
        for storage in (placed.root for step in wave for placed in step.writes()):
            if storage in buffers or storage.memory:
                continue
            if not free:
                free.append(len(sizes))
                sizes.append(0)
            # The smallest that is large enough, or else the one that must grow least.
            fits = (
                (sizes[it] < storage.nbytes, abs(sizes[it] - storage.nbytes), it) for it in free
            )
            best = buffers[storage] = min(fits)[2]
            free.remove(best)
            sizes[best] = max(sizes[best], storage.nbytes)
            freed_after[last[storage]].append(best)
        free += freed_after.pop(at, [])
    return buffers, sizes


class Workspace:
    """The device memory that a model's executables share: its constants, and some buffers.

    Executables that borrow the buffers take turns, each being read before the next starts.
    """

    def __init__(
        self, engine: Engine, constants: Iterable[Array] = (), device: Device | None = None
    ) -> None:
        self.engine, self.device = engine, device
        self._made: dict[Hashable, Any] = {}
        self.buffers: list[Allocation] = []
        self._owners: dict[int, Array] = {}
        self._uploaded: dict[Hashable, Allocation] = {}
        for array in constants:
            self.keep(array)

    def keep(self, array: Array) -> Array:
        """Upload this array and its views only once. Holding it keeps its address its own."""
        self._owners[id(owner(array))] = owner(array)
        return array

    def made(self, how: Hashable, arrays: Sequence[Array], make: Callable[[], Made]) -> Made:
        """Something that follows from arrays. It is made only once if they are kept."""
        if not all(id(owner(it)) in self._owners for it in arrays):
            return make()
        key = how, *((it.ctypes.data, it.shape, it.strides, it.dtype) for it in arrays)
        if key not in self._made:
            made = make()
            self._made[key] = self.keep(made) if isinstance(made, np.ndarray) else made
        found: Made = self._made[key]
        return found

    def constant(self, storage: Storage) -> Allocation:
        array = storage.constant
        assert array is not None
        key = array.ctypes.data, array.shape, array.strides, storage.dtype
        if key in self._uploaded:
            return self._uploaded[key]
        memory = self.engine.upload(as_bytes(array, storage, "A constant of the model"))
        if id(owner(array)) in self._owners:  # others were computed for one set of shapes
            self._uploaded[key] = memory
        return memory

    def borrow(self, sizes: Sequence[int]) -> list[Allocation]:
        """Distinct buffers, the largest for the largest. Any that are lacking are new."""
        spare, found = sorted(self.buffers, key=lambda it: it.nbytes), {}
        for at in sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True):
            fits = spare and spare[-1].nbytes >= sizes[at]
            found[at] = spare.pop() if fits else self.engine.allocate(sizes[at])
        return [found[at] for at in range(len(sizes))]


def as_bytes(array: Array, storage: Storage, what: str) -> Array:
    try:
        return narrowed(array, storage.dtype).ravel().view(np.uint8)
    except ValueError as error:
        raise ArgumentError(f"{what} cannot be used: {error}.") from None
