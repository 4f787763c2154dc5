"""Who has touched each place in memory, to find what lock step would otherwise hide."""

import numpy as np
from numpy.typing import NDArray

from anygemm.backends.simulator.errors import SimulationError
from anygemm.backends.simulator.workgroups import Mask, Scalars
from anygemm.lang.ir import Array

# Accessors are numbered from 0; these stand where no single one does.
_NOBODY, _UNWRITTEN, _SEVERAL = -1, -2, -3
_MAX_PENDING_READS = 64


def active_only(mask: Mask, *arrays: Scalars) -> list[Scalars]:
    """The arrays broadcast together and flattened, without the entries of inactive invocations."""
    if mask is None:
        return [array.ravel() for array in np.broadcast_arrays(*arrays)]
    active, *spread = np.broadcast_arrays(mask, *arrays)
    return [array[active] for array in spread]


class SharedHistory:
    """The accesses to one shared array since the last barrier, in a run of workgroups.

    Workgroups nearly always use shared memory alike, so one record stands for all of them until
    an index or a mask tells them apart.
    """

    def __init__(self, array: Array, workgroups: int) -> None:
        self._array, self._workgroups = array, workgroups
        self._starts = np.zeros((1, 1, 1), np.intp)
        self._writers = np.full(array.length, _UNWRITTEN, np.int32)
        self._readers = np.full(array.length, _NOBODY, np.int32)
        # Reads matter only to a later write, and usually a barrier comes first.
        self._pending_reads: list[tuple[Scalars, Scalars]] = []

    def read(self, index: Scalars, accessor: Scalars, mask: Mask) -> None:
        places, accessor = self._places(index, accessor, mask)
        writers = self._writers.take(places)
        if (writers != _NOBODY).any():
            self._refuse(writers == _UNWRITTEN, places, "read of unwritten {}")
            raced = (writers != _NOBODY) & (writers != accessor)
            self._refuse(raced, places, "race on {}: read after another's write, with no barrier")
        self._pending_reads.append((places, accessor))
        if len(self._pending_reads) > _MAX_PENDING_READS:
            self._record_reads()

    def write(self, index: Scalars, accessor: Scalars, mask: Mask) -> None:
        places, accessor = self._places(index, accessor, mask)
        self._record_reads()
        readers, writers = self._readers.take(places), self._writers.take(places)
        raced = (readers != _NOBODY) & (readers != accessor)
        self._refuse(raced, places, "race on {}: write after another's read, with no barrier")
        self._writers[places] = accessor
        raced = ((writers >= 0) & (writers != accessor)) | (self._writers.take(places) != accessor)
        self._refuse(raced, places, "race on {}: two writers, with no barrier")

    def barrier(self, arrived: Mask) -> None:
        """Forget the accesses of the workgroups that `arrived`, but not what they wrote."""
        if arrived is None:
            self._pending_reads.clear()
            self._readers.fill(_NOBODY)
            np.minimum(self._writers, _NOBODY, out=self._writers)
            return
        self._separate_workgroups()
        self._record_reads()
        writers = self._writers.reshape(self._workgroups, -1)
        writers[arrived] = np.minimum(writers[arrived], _NOBODY)
        self._readers.reshape(self._workgroups, -1)[arrived] = _NOBODY

    def _places(self, index: Scalars, accessor: Scalars, mask: Mask) -> list[Scalars]:
        if len(index) > 1 or (mask is not None and len(mask) > 1):
            self._separate_workgroups()
        return active_only(mask, index + self._starts, accessor)

    def _separate_workgroups(self) -> None:
        if len(self._starts) < self._workgroups:
            self._record_reads()
            self._starts = np.arange(self._workgroups).reshape(-1, 1, 1) * self._array.length
            self._writers = np.tile(self._writers, self._workgroups)
            self._readers = np.tile(self._readers, self._workgroups)

    def _record_reads(self) -> None:
        for places, accessor in self._pending_reads:
            earlier = self._readers.take(places)
            self._readers[places] = accessor
            others = (earlier != _NOBODY) & (earlier != accessor)
            self._readers[places[others | (self._readers.take(places) != accessor)]] = _SEVERAL
        self._pending_reads.clear()

    def _refuse(self, faulty: NDArray[np.bool_], places: Scalars, message: str) -> None:
        if faulty.any():
            index = places[faulty][0] % self._array.length
            raise SimulationError(message.format(f"shared `{self._array.name}`[{index}]"))


class StoreHistory:
    """Which invocation stored to each part of one binding, over a whole dispatch."""

    def __init__(self, nbytes: int, grain: int) -> None:
        self._grain = grain  # the bytes of the narrowest store
        # Zero stands for nobody, so that the system only supplies the pages that are stored to.
        self._owners = np.zeros(nbytes // grain, np.uint32)

    def store(self, array: Array, index: Scalars, accessor: Scalars) -> None:
        """Record stores, given flat and for active invocations only."""
        grains = array.element.nbytes // self._grain
        owner = (accessor % 0xFFFFFFFF + 1).astype(np.uint32)
        first = index.astype(np.intp) * grains
        for part in range(grains):
            places = first + part
            earlier = self._owners.take(places)
            self._owners[places] = owner
            raced = ((earlier != 0) & (earlier != owner)) | (self._owners.take(places) != owner)
            if raced.any():
                raise SimulationError(
                    f"race on `{array.name}`[{index[raced][0]}]: two invocations store to it"
                )
