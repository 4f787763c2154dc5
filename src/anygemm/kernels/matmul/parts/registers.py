"""An invocation's tile of f32 sums, fed from shared memory with vectors of four."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

from anygemm.kernels.matmul.parts.output import OutputWriter
from anygemm.lang import Index, Memory, Value, Var, barrier, f32, fma, typed, vector

DEPTH = 16
"""The usual depth of a tile in shared memory."""


class SharedTile(NamedTuple):
    """`rows` × `depth`, as [quad of k][row] with vectors along K, or else as [k][four rows]."""

    rows: int
    along_k: bool = True
    depth: int = DEPTH

    @property
    def size(self) -> int:
        """In vectors, whichever way it lies."""
        return self.depth // 4 * self._padded

    @property
    def stride(self) -> int:
        return self._padded if self.along_k else self.rows // 4

    def place(self, line: Value, chunk: Value) -> Value:
        return line + chunk * self.stride if self.along_k else line * self.stride + chunk

    @property
    def _padded(self) -> int:
        """Eight vectors span the banks; this puts eight neighbouring quads in different ones."""
        return self.rows + max(32 // self.depth, 1)


@dataclass(frozen=True)
class Teams:
    """Equal parts of a workgroup, which compute the same block over different parts of K."""

    count: int
    size: int
    own: Value
    member: Value


class _Side:
    """The `count` rows of a shared tile that one invocation reads: strided, singly or in fours."""

    def __init__(self, tile: SharedTile, count: int, lane: Value) -> None:
        self._tile, self._lane, self._count, self._lanes = tile, lane, count, tile.rows // count
        self.rows = [self.row(i) for i in range(count)]

    def row(self, i: Index) -> Value:
        group = 1 if self._tile.along_k else 4
        return (self._lane + i // group * self._lanes) * group + i % group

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
        self.tokens, self.rows = self._x.rows, self._w.rows
        self._in_fours = not w.along_k
        self.totals = [[Var(typed(0.0, f32)) for _ in range(rows)] for _ in range(tokens)]

    def scale(self, factor: float) -> None:
        for total in chain.from_iterable(self.totals):
            total.value = total.value * factor

    def add(self, shared: Memory, x_start: Index, w_start: Index, quad: Index) -> None:
        weights, inputs = self._w.read(shared, w_start, quad), self._x.read(shared, x_start, quad)
        for accumulators, token in zip(self.totals, inputs, strict=True):
            add_products(accumulators, token, weights)

    def write(self, y: OutputWriter, first_token: Value, first_row: Value) -> None:
        for token, accumulators in zip(self.tokens, self.totals, strict=True):
            self._write(y, first_token + token, first_row, [total.value for total in accumulators])

    def write_added(
        self, y: OutputWriter, first_token: Value, first_row: Value, shared: Memory, teams: Teams
    ) -> None:
        """Write the sum of all teams' tiles. In each round, every team adds up one token."""
        fours = len(self.totals[0]) // 4

        def place(team: Index, token: Index, four: int) -> Value:
            return teams.member + ((team * teams.count + token) * fours + four) * teams.size

        for first in range(0, len(self.totals), teams.count):
            barrier()
            for token, accumulators in enumerate(self.totals[first : first + teams.count]):
                for i in range(fours):
                    four = vector([total.value for total in accumulators[4 * i : 4 * i + 4]])
                    shared[place(teams.own, token, i)] = four
            barrier()
            parts = [
                [shared[place(team, teams.own, i)] for team in range(teams.count)]
                for i in range(fours)
            ]
            totals = [total for part, *others in parts for total in sum(others, part)]
            self._write(y, first_token + self._x.row(teams.own + first), first_row, totals)

    def _write(self, y: OutputWriter, token: Value, first_row: Value, totals: list[Value]) -> None:
        for i in range(0, len(totals), 4 if self._in_fours else 1):
            if self._in_fours:
                y.write_four(token, first_row + self.rows[i], totals[i : i + 4])
            else:
                y.write(token, first_row + self.rows[i], totals[i])


def add_products(
    accumulators: Sequence[Var[Value]], token: Sequence[Value], rows: Sequence[Sequence[Value]]
) -> None:
    """Add to each row's sum its dot product with a token, over a few of K."""
    totals = [total.value for total in accumulators]
    for k, x in enumerate(token):
        totals = [fma(x, row[k], total) for row, total in zip(rows, totals, strict=True)]
    for variable, total in zip(accumulators, totals, strict=True):
        variable.value = total
