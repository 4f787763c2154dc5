"""An invocation's tile of f32 sums, fed from shared memory with vectors of four."""

from collections.abc import Sequence
from typing import NamedTuple

from anygemm.kernels.parts.output import OutputWriter
from anygemm.lang import Index, Memory, Value, Var, f32, fma, typed

DEPTH = 16
"""Of a tile in shared memory."""
_PADDING = 2  # vectors; puts the four quads of a row in different banks


class SharedTile(NamedTuple):
    """`rows` × DEPTH, as [quad of k][row] with vectors along K, or else as [k][four rows]."""

    rows: int
    along_k: bool = True

    @property
    def size(self) -> int:
        """In vectors, whichever way it lies."""
        return DEPTH // 4 * (self.rows + _PADDING)

    @property
    def stride(self) -> int:
        return self.rows + _PADDING if self.along_k else self.rows // 4


class _Side:
    """The `count` rows of a shared tile that one invocation reads: strided, singly or in fours."""

    def __init__(self, tile: SharedTile, count: int, lane: Value) -> None:
        self._tile, self._lane, self._count, self._lanes = tile, lane, count, tile.rows // count
        group = 1 if tile.along_k else 4
        self.rows = [(lane + i // group * self._lanes) * group + i % group for i in range(count)]

    def read(self, shared: Memory, start: Index, quad: Index) -> list[list[Value]]:
        """Four of K, as [row][k]."""
        stride = self._tile.stride
        if self._tile.along_k:
            return [list(shared[row + (quad * stride + start)]) for row in self.rows]
        first = self._lane + (quad * 4 * stride + start)
        by_k = [
            [
                x
                for i in range(self._count // 4)
                for x in shared[first + (k * stride + i * self._lanes)]
            ]
            for k in range(4)
        ]
        return [list(row) for row in zip(*by_k, strict=True)]


class RegisterTile:
    def __init__(
        self, invocation: Value, x: SharedTile, w: SharedTile, tokens: int, rows: int
    ) -> None:
        # Neighbours share a row and next-but-one neighbours a token. NVIDIA serves either kind of
        # pair with one access, which halves the traffic from shared memory.
        across, pair = w.rows // rows, min(2, x.rows // tokens)
        self._w = _Side(w, rows, invocation // pair % across)
        self._x = _Side(x, tokens, invocation // (pair * across) * pair + invocation % pair)
        self._in_fours = not w.along_k
        self._sums = [[Var(typed(0.0, f32)) for _ in range(rows)] for _ in range(tokens)]

    def add(self, shared: Memory, x_start: Index, w_start: Index, quad: Index) -> None:
        weights, inputs = self._w.read(shared, w_start, quad), self._x.read(shared, x_start, quad)
        for sums, token in zip(self._sums, inputs, strict=True):
            add_products(sums, token, weights)

    def write(self, y: OutputWriter, first_token: Value, first_row: Value) -> None:
        for token, sums in zip(self._x.rows, self._sums, strict=True):
            for i in range(0, len(sums), 4 if self._in_fours else 1):
                place = first_token + token, first_row + self._w.rows[i]
                if self._in_fours:
                    y.write_four(*place, [total.value for total in sums[i : i + 4]])
                else:
                    y.write(*place, sums[i].value)


def add_products(
    sums: Sequence[Var[Value]], token: Sequence[Value], rows: Sequence[Sequence[Value]]
) -> None:
    """Add to each row's sum its dot product with a token, over a few of K."""
    totals = [total.value for total in sums]
    for k, x in enumerate(token):
        totals = [fma(x, row[k], total) for row, total in zip(rows, totals, strict=True)]
    for variable, total in zip(sums, totals, strict=True):
        variable.value = total
