"""What the runtime asks of a back end."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from anygemm.core.caps import Caps
from anygemm.lang import Program

Bytes = NDArray[np.uint8]
"""One-dimensional and contiguous."""

# Handles, which only the back end that made them looks into. A buffer is hashable by identity
# and is freed by `free`; the others are released once nothing refers to them.
Buffer = Any
Pipeline = Any
Launch = Any
Replay = Any


class Binding(NamedTuple):
    """Part of a buffer: from a multiple of `Caps.binding_alignment`, in a multiple of 4 bytes."""

    buffer: Buffer
    offset: int
    size: int


class Backend(Protocol):
    """One open device.

    Work takes effect in the order of the calls, though it may be queued until something needs
    its result. The caller holds a lock around every call but `compile`, which any thread may use.
    """

    caps: Caps

    def allocate(self, nbytes: int) -> Buffer:
        """Device memory of undefined content; `nbytes` is a positive multiple of 16."""

    def allocate_on_host(self, nbytes: int) -> Buffer:
        """The same, out of `Caps.host_bytes`."""

    def free_bytes(self) -> int | None:
        """What `allocate` could still give, beside other programs; None if nothing tells."""

    def free(self, buffer: Buffer) -> None:
        """Give a buffer back. Work already queued on it still runs rightly."""

    def write(self, buffer: Buffer, offset: int, data: Bytes) -> None:
        """Copy to the device at any byte offset. `data` may be changed once this returns."""

    def read(self, buffer: Buffer, offset: int, into: Bytes) -> None:
        """Wait for queued work, and copy from the device at any byte offset."""

    def start_read(self, buffer: Buffer, offset: int, into: Bytes) -> Callable[[], None]:
        """A `read`, done once the result is called. Until then nothing may write there.

        On Vulkan, that call does not wait for the work that was queued after this one.
        """

    def pinned_buffer(self, nbytes: int) -> Bytes:
        """A host array to `read` into often, as fast as may be."""

    def compile(self, program: Program) -> Pipeline:
        """Build a program for this device."""

    def statistics(self, pipeline: Pipeline) -> Mapping[str, int | float]:
        """What the driver says of a pipeline (registers, spills), under the driver's names."""

    def bind(
        self,
        pipeline: Pipeline,
        bindings: Sequence[Binding],
        params: Sequence[int],
        grid: tuple[int, int, int],
    ) -> Launch:
        """Prepare a dispatch, to run any number of times. `params` are in [0, 2**32)."""

    def run(self, launches: Sequence[Launch]) -> None:
        """Queue dispatches. This is the hot path of an eager call."""

    def flush(self) -> None:
        """Start what is queued, without waiting for it."""

    def record(self, batches: Sequence[Sequence[Launch]]) -> Replay:
        """Prepare dispatches to run with no work for each; every batch is one submission."""

    def replay(self, replay: Replay) -> None:
        """Start a recording, which may still be running from before."""

    def time(self, replay: Replay) -> float:
        """Run a recording alone and wait; the seconds it took, by the device's clock."""

    def synchronize(self) -> None:
        """Wait for all work."""

    def close(self) -> None:
        """Wait, then release everything. Closing twice, or a lost device, is harmless."""


@dataclass(frozen=True)
class Adapter:
    """A device that can be opened."""

    id: str  # "vulkan:0", "sim:rdna3"
    caps: Caps
    open: Callable[[], Backend]
