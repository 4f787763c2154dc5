"""Books: the tables in which some formats look their codes up.

Their contents come from `gguf`, and only at a weight's upload, since that is slow to import.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anygemm.lang import Type, Value

LookUp = Callable[[Value], Value]
"""From an index to that entry of a codebook."""


@dataclass(frozen=True)
class Codebook:
    length: int
    entry: Type  # u32, u32x2 or u32x4
    make: Callable[[], NDArray[Any]]
    """An array whose bytes are the entries."""

    @property
    def nbytes(self) -> int:
        return self.length * self.entry.nbytes

    @cached_property
    def data(self) -> NDArray[np.uint8]:
        data = np.frombuffer(self.make().tobytes(), np.uint8)
        assert data.size == self.nbytes and self.nbytes % 16 == 0
        return data


def gguf_table(format: str) -> NDArray[np.int8]:
    """A format's values by code, or its grid of points as [index, weight]."""
    import gguf.quants

    source = getattr(gguf.quants, format)
    if not source.grid_hex:
        return np.array(source.kvalues, np.int8)
    source.init_grid()
    return np.array(source.grid, np.int8).reshape(source.grid_shape)
