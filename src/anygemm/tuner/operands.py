"""Random operands for a problem. The user's own might be zeros, on which any kernel is right."""

from functools import cache, cached_property

import numpy as np
from numpy.typing import NDArray

from anygemm.core.op import Stored
from anygemm.core.ops.matmul import DTYPES, ITEM_BYTES, Matmul
from anygemm.formats import FORMATS
from anygemm.runtime.device import Device
from anygemm.runtime.engine import Engine
from anygemm.runtime.pool import Allocation
from anygemm.runtime.weight import Weight

_COLD_BYTES = 200_000_000  # several times any GPU's cache
_MOST_COPIES = 128  # each costs the host a binding for every candidate
# Values and rows repeat, which is cheaper than drawing them all. No tile divides a prime.
_VALUES, _ROWS = 1_000_003, 251


def buffer_bytes(problem: Matmul, name: str) -> int:
    return problem.spec(name).view.reach().stop * ITEM_BYTES[problem.placement(name).dtype]


@cache
def _gaussian(name: str, dtype: str) -> NDArray[np.floating]:
    values = np.random.default_rng(ord(name)).standard_normal(_VALUES, np.float32)
    return values.astype(DTYPES[dtype])


def upload_gaussian(engine: Engine, problem: Matmul, name: str) -> Allocation:
    values = _gaussian(name, problem.placement(name).dtype)
    return engine.upload(np.resize(values, problem.spec(name).view.reach().stop).view(np.uint8))


def gaussian_rows(
    problem: Matmul, name: str, item: tuple[int, ...], rows: NDArray[np.intp]
) -> NDArray[np.float64]:
    """Rows of one matrix of the batch, as `upload_gaussian` fills them."""
    (_, k), (down, along), offset = problem.spec(name).view.indexed(item)
    places = offset + rows[:, None] * down + np.arange(k) * along
    return _gaussian(name, problem.placement(name).dtype)[places % _VALUES].astype(np.float64)


def stored_bytes(w: Stored) -> int:
    return w.n * FORMATS[w.format].row_bytes(w.k)


def copy_count(w: Stored, on_gpu: bool) -> int:
    return min(-(-_COLD_BYTES // stored_bytes(w)), _MOST_COPIES) if on_gpu else 1


class RandomWeight:
    """A weight's bytes, which can be uploaded in any layout."""

    def __init__(self, w: Stored) -> None:
        self._format = w.format
        self._rows = FORMATS[w.format].random_rows(np.random.default_rng(0), min(w.n, _ROWS), w.k)

    def copies(self, device: Device, w: Stored, on_gpu: bool) -> list[list[Allocation]]:
        """The slabs of enough copies that each has left the cache before its next turn."""
        raw, engine = self._rows[np.arange(w.n) % _ROWS], device._engine()
        return [
            [*Weight(device, engine, w, raw)._slabs[()].values()]
            for _ in range(copy_count(w, on_gpu))
        ]

    def rows(self, rows: NDArray[np.intp]) -> NDArray[np.float64]:
        return self._decoded[rows % _ROWS].astype(np.float64)

    @cached_property
    def _decoded(self) -> NDArray[np.float32]:
        import gguf  # slow to import

        return gguf.dequantize(self._rows, gguf.GGMLQuantizationType[self._format])
