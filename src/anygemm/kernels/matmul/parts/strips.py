"""Writing matrices of sums through shared memory, where any element order becomes wide stores."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest

from anygemm.kernels.matmul.parts.output import OutputWriter
from anygemm.lang import Builder, Matrix, Memory, Value, barrier, f32x4, loop, minimum, select, when
from anygemm.lang.tables import slid

Finisher = Callable[[Value, Value], Callable[[int, Value], Value]]
"""Given a token and a first row, it issues any loads, and returns what finishes the sum i later."""


def _unchanged(token: Value, row: Value) -> Callable[[int, Value], Value]:
    return lambda _, total: total


@dataclass(frozen=True)
class Strip:
    """What one subgroup writes at a time. In shared memory a token is a line, padded by a quad."""

    tokens: int
    rows: int
    lanes: int

    @property
    def size(self) -> int:
        """In vectors."""
        return self.tokens * (self.rows // 4 + 1)

    def fault(self) -> str | None:
        uneven = self.rows % 4 or self.tokens * self.rows % (4 * self.lanes)
        return "each lane must get whole quads of a strip of the result" if uneven else None


class StripWriter:
    """`shared` is of u32x4, with a strip for each subgroup. It may hold anything until now."""

    def __init__(
        self,
        b: Builder,
        y: OutputWriter,
        shared: Memory,
        strip: Strip,
        finish: Finisher = _unchanged,
    ) -> None:
        self._y, self._shared, self._strip, self._finish = y, shared, strip, finish
        self._lane, self._start, self._stride = b.lane, b.subgroup * strip.size, strip.rows // 4 + 1

    def _places(self) -> list[tuple[Value, Value]]:
        """The token and quad of each four that this lane writes."""
        strip, quads = self._strip, self._strip.rows // 4
        return [
            divmod(self._lane + at, quads) for at in range(0, strip.tokens * quads, strip.lanes)
        ]

    def fetch_residuals(self, token: Value, row: Value) -> list[Value | None]:
        """Start loading a strip's, for a later `write`."""
        return [
            self._y.fetch_four_residuals(token + down, row + quad * 4)
            for down, quad in self._places()
        ]

    def write(
        self,
        tiles: Mapping[int, Matrix],
        token: Value,
        row: Value,
        by_row: bool,
        residuals: Sequence[Value | None] = (),
    ) -> None:
        """`tiles` are by their first row in the strip; `by_row` if their own rows are those."""
        places = self._places()
        finishers = [self._finish(token + down, row + quad * 4) for down, quad in places]
        barrier()
        for first, tile in tiles.items():
            self._shared.store_matrix(
                tile, self._start + first // 4, self._stride, column_major=by_row
            )
        barrier()
        if self._y.in_shifted_fours:
            return self._write_shifted(token, row, places)
        if not self._y.in_fours:
            return self._write_singly(token, row)
        # All are read before the first branch, so that their latencies overlap.
        fours = [self._four(*place) for place in places]
        for (down, quad), four, finish, added in zip_longest(places, fours, finishers, residuals):
            totals = [finish(i, total) for i, total in enumerate(four)]
            self._y.write_four(token + down, row + quad * 4, totals, added)

    def _four(self, token: Value, quad: Value) -> Sequence[Value]:
        return list(self._shared[self._start + token * self._stride + quad].bitcast(f32x4))

    def _one(self, token: Value, row: Value) -> Value:
        (total,) = slid(self._four(token, row // 4), row, 1)
        return total

    def _write_shifted(self, token: Value, row: Value, places: list[tuple[Value, Value]]) -> None:
        """A token's aligned fours, and then singly the three at most on each side of them."""
        assert self._finish is _unchanged
        strip, y, quads = self._strip, self._y, self._strip.rows // 4
        for down, quad in places:
            first, stop = y.fours_among(token + down, row, strip.rows)
            eight = [*self._four(down, quad), *self._four(down, minimum(quad + 1, quads - 1))]
            totals = slid(eight[:7], first, 4)
            with when(first + quad * 4 < stop):
                y.write_aligned(token + down, row + first + quad * 4, totals)
        with loop(self._lane, strip.tokens * 6, strip.lanes) as iteration:
            down, edge = divmod(iteration, 6)
            first, stop = y.fours_among(token + down, row, strip.rows)
            across = select(edge < first, edge, stop + edge - first)
            with when(across < strip.rows):
                y.write(token + down, row + across, self._one(down, across))

    def _write_singly(self, token: Value, row: Value) -> None:
        """Neighbouring lanes take neighbouring sums, so that their stores still merge."""
        strip = self._strip
        with loop(0, strip.tokens * strip.rows, 4 * strip.lanes) as first:
            totals = []
            for at in range(0, 4 * strip.lanes, strip.lanes):
                down, across = divmod(first + self._lane + at, strip.rows)
                place = token + down, row + across
                totals.append((*place, self._finish(*place)(0, self._one(down, across))))
            for total in totals:
                self._y.write(*total)
