"""A model whose shapes or branches depend on data runs as several recordings, one after another.

At each *stop* the host reads a few numbers, which choose the next recording. Tensors stay in the
memory of the recording that wrote them.
"""

from collections.abc import Callable, Mapping
from itertools import count
from typing import NamedTuple

import numpy as np

from anygemm.core.op import Array
from anygemm.graph.executable import Executable
from anygemm.onnx.feeds import require_indices
from anygemm.onnx.operators.base import RUN_NUMBER
from anygemm.runtime.tensor import BaseTensor

_MOST_IDLE, _MOST_IDLE_BYTES = 16, 1 << 30  # of the stages that the last run did not take


class Stop(NamedTuple):
    node: str  # that needs the numbers
    names: tuple[str, ...]
    resume: Callable[[Mapping[str, Array]], "Stage"]


class Stage(NamedTuple):
    executable: Executable
    index_bounds: dict[str, int]
    """For an input that picks entries of a table, how many those are."""
    stop: Stop | None
    padded_feeds: Callable[[int], dict[str, Array]] | None = None
    """What else it must be fed, from the positions of a decoder's past that are padding."""


class Traced:
    """The recordings for one set of input shapes."""

    def __init__(self, first: Stage) -> None:
        self.stages = [first]  # those of the last run
        self._later: dict[tuple[bytes, ...], Stage] = {}  # by all that was read; the oldest first
        self._runs = count()

    @property
    def nbytes(self) -> int:
        return sum(it.executable.nbytes for it in (self.stages[0], *self._later.values()))

    def last(self, feeds: dict[str, Array | BaseTensor]) -> Executable:
        """Runs all but the last recording, which has the outputs. Adds `RUN_NUMBER` to `feeds`."""
        feeds[RUN_NUMBER] = np.array(next(self._runs) % 2**31, np.int32)
        del self.stages[1:]
        stage, path = self.stages[0], list[bytes]()
        require_indices(feeds, stage.index_bounds)
        while stop := stage.stop:
            stage.executable.start(feeds)
            numbers = {name: stage.executable.read(name) for name in stop.names}
            path.append(b"".join(it.tobytes() for it in numbers.values()))
            stage = self._later.get(tuple(path)) or stop.resume(numbers)
            self._keep(path, stage)
            require_indices(feeds, stage.index_bounds)
        return stage.executable

    def _keep(self, path: list[bytes], stage: Stage) -> None:
        """A stage reads the memory of those before it, so they are always dropped after it."""
        self.stages.append(stage)
        for length in range(len(path), 0, -1):
            self._later.pop(tuple(path[:length]), None)
            self._later[tuple(path[:length])] = self.stages[length]
        idle = list(self._later)[: -len(path)]
        while len(idle) > _MOST_IDLE or (
            sum(self._later[it].executable.nbytes for it in idle) > _MOST_IDLE_BYTES
        ):
            del self._later[idle.pop(0)]
