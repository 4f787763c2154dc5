"""An invocation's own part of an operand, read straight from memory."""

from collections.abc import Sequence
from itertools import product

from anygemm.kernels.matmul.dense.chunks import DenseReader
from anygemm.kernels.matmul.dense.patches import PatchReader
from anygemm.lang import Index, Value


class Panel:
    """Some rows at some places in every step's K, which come in fours if chunks run along it."""

    def __init__(
        self, reader: DenseReader | PatchReader, first: Value, rows: int, places: Sequence[Index]
    ) -> None:
        self._along_k, self._rows, self._depth = reader.access.along_k, rows, len(places)
        down, across = (1, 4) if self._along_k else (4, 1)
        corners = product(range(0, len(places), across), range(0, rows, down))
        self._chunks = {(row, at): reader.chunk(first + row, places[at], 4) for at, row in corners}

    def load(self, k: Value) -> list[Value]:
        return [word for chunk in self._chunks.values() for word in chunk.load(k)]

    def finish(self, words: Sequence[Value], k: Value) -> list[list[Value]]:
        """What `load` gave, as [row][place]."""
        each = len(words) // len(self._chunks)
        found = {
            (row, at + i) if self._along_k else (row + i, at): value
            for nth, ((row, at), chunk) in enumerate(self._chunks.items())
            for i, value in enumerate(chunk.finish(words[nth * each :][:each], k))
        }
        return [[found[row, at] for at in range(self._depth)] for row in range(self._rows)]
