"""Building matrix fragments in registers, for whatever element order the probe found.

Weights are the A operand and tokens the columns of B. The lanes that share a row of A hold
different k; each of them takes a run of its own, and x is prepared to match.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from anygemm.core.caps import ElementOrder, FragmentOrders, MatrixTile
from anygemm.kernels.matmul.parts.weights import Decoder, Row
from anygemm.lang import Index, Matrix, MatrixType, Value, Var, f16, f16x2, muladd, typed
from anygemm.lang.tables import weigh_bits

OctetSource = Callable[[int, Index, Index], Value]
"""Prepared activations by octet of the run, token and lane, as u32x4."""

_MOST_OWN_ROWS = 4
_TOKEN_TILES_TOGETHER = 2  # keeps two products into the same sum apart, as each waits for the last


def matrix_types(tile: MatrixTile) -> tuple[MatrixType, MatrixType, MatrixType]:
    """A, B and their sum."""
    return (
        MatrixType("f16", tile.m, tile.k, "a"),
        MatrixType("f16", tile.k, tile.n, "b"),
        MatrixType("f32", tile.m, tile.n, "sum"),
    )


def zero_accumulators(
    tile: MatrixTile, row_tiles: int, token_tiles: int
) -> list[list[Var[Matrix]]]:
    zero = Matrix.splat(matrix_types(tile)[2], 0.0)
    return [[Var(zero) for _ in range(token_tiles)] for _ in range(row_tiles)]


def _along(order: ElementOrder, axis: int, lane: Index) -> Index:
    return weigh_bits(lane, [step[axis] for step in order.lane_bits])


def lies_by_fours(tile: MatrixTile) -> bool:
    """Whether lane 4 g + q holds rows g and g + 8 and columns 2 q and 2 q + 1, and k alike."""
    steps, pairs = ((0, 2), (0, 4), (1, 0), (2, 0), (4, 0)), ((0, 0), (0, 1), (0, 8), (0, 9))
    return tile.orders == FragmentOrders(
        ElementOrder(steps, (*pairs, *((8, k) for _, k in pairs))),
        ElementOrder(tuple(it[::-1] for it in steps), tuple(it[::-1] for it in pairs)),
        ElementOrder(steps, ((0, 0), (0, 1), (8, 0), (8, 1))),
    )


def order_refusal(tile: MatrixTile) -> str | None:
    """Why fragments of this tile cannot be built by hand, if they cannot."""
    if tile.orders is None:
        return "the probe found no regular element order in this driver's matrices, or is disabled"
    fragments = Fragments(tile, tile.orders)
    if 16 % len(fragments.own_k) or fragments.lanes * len(fragments.own_k) != tile.k:
        return "lanes hold uneven shares of K in this driver's matrices"
    if len(fragments.own_rows) > _MOST_OWN_ROWS:
        return f"each lane would decode {len(fragments.own_rows)} rows of a tile, too many to hold"
    if sorted(k for k, _ in tile.orders.b.lane_bits if k) != sorted(fragments.lane_k):
        return "this driver spreads K over the lanes differently in A and in B"
    return None


@dataclass(frozen=True)
class Fragments:
    tile: MatrixTile
    orders: FragmentOrders

    @staticmethod
    def of(tile: MatrixTile) -> "Fragments":
        assert tile.orders is not None
        return Fragments(tile, tile.orders)

    @cached_property
    def lane_k(self) -> list[int]:
        """The steps in k that bits of the lane's id make in A."""
        return [k for _, k in self.orders.a.lane_bits if k]

    @cached_property
    def own_k(self) -> list[int]:
        """The steps in k between one lane's elements of A."""
        return sorted({k for _, k in self.orders.a.elements})

    @cached_property
    def own_rows(self) -> list[int]:
        return sorted({row for row, _ in self.orders.a.elements})

    @property
    def lanes(self) -> int:
        """How many lanes share a row of A."""
        return 1 << len(self.lane_k)

    @property
    def octets_together(self) -> int:
        """The fewest octets that fill whole fragments."""
        return max(1, len(self.own_k) // 8)

    def _holder(self, k: int) -> int:
        """Which of those lanes holds a k."""
        return sum(1 << bit for bit, step in enumerate(self.lane_k) if k & step)

    def lane_in_row(self, lane: Value) -> Index:
        return weigh_bits(lane, [self._holder(k) for _, k in self.orders.a.lane_bits])

    def lane_in_column(self, lane: Index) -> Index:
        """The lane of a row of A whose k this lane holds in B."""
        return weigh_bits(lane, [self._holder(k) for k, _ in self.orders.b.lane_bits])

    def first_column(self, lane: Index) -> Index:
        return _along(self.orders.b, 1, lane)

    def own_columns(self, count: int) -> list[int]:
        """Which of so many columns of B a lane holds, counted from its first."""
        own = sorted({column for _, column in self.orders.b.elements})
        return [first + it for first in range(0, count, self.tile.n) for it in own]

    def rows(self, lane: Value, first_row: Value, row_tiles: int) -> list[Row]:
        """The rows that a lane decodes, in the order `multiply` takes their decoders."""
        first = first_row + _along(self.orders.a, 0, lane)
        tops = [first + i * self.tile.m for i in range(row_tiles)]
        return [Row(top, row, self.tile.m) for top in tops for row in self.own_rows]

    def multiply(
        self,
        accumulators: Sequence[Sequence[Var[Matrix]]],
        decoders: Sequence[Decoder],
        x: OctetSource,
        octets: Sequence[int],
        lane: Index,
    ) -> None:
        """Add these octets of every row's run, times x, to sums[row tile][token tile]."""
        together = self.octets_together
        for first in range(0, len(octets), together):
            batch = octets[first : first + together]
            weights = self.decoded(decoders, batch)
            for start in range(0, len(accumulators[0]), _TOKEN_TILES_TOGETHER):
                columns = range(len(accumulators[0]))[start : start + _TOKEN_TILES_TOGETHER]
                tokens = [self.b_tiles(x, batch, j * self.tile.n, lane) for j in columns]
                for step in range(len(weights[0])):
                    for j, b in zip(columns, tokens, strict=True):
                        for row_accumulators, a in zip(accumulators, weights, strict=True):
                            row_accumulators[j].value = muladd(
                                a[step], b[step], row_accumulators[j].value
                            )

    def decoded(self, decoders: Sequence[Decoder], octets: Sequence[int]) -> list[list[Matrix]]:
        return self.a_tiles(
            [[it for octet in octets for it in row.pairs(octet)] for row in decoders]
        )

    def a_tiles(self, pairs: Sequence[Sequence[Value]]) -> list[list[Matrix]]:
        """A fragments by row tile and step, from the f16 pairs of each of the lane's `rows`.

        Those that the last tile lacks are zero.
        """
        values = [[half for pair in row for half in pair] for row in pairs]
        for _ in range(-len(values) % len(self.own_rows)):
            values.append([typed(0.0, f16)] * len(values[0]))
        places = [
            (self.own_rows.index(row), self.own_k.index(k)) for row, k in self.orders.a.elements
        ]
        return [
            [
                Matrix.build(
                    matrix_types(self.tile)[0], [values[top + row][at + k] for row, k in places]
                )
                for at in range(0, len(values[0]), len(self.own_k))
            ]
            for top in range(0, len(values), len(self.own_rows))
        ]

    def b_tiles(
        self, x: OctetSource, octets: Sequence[int], first_token: int, lane: Index
    ) -> list[Matrix]:
        """B fragments by step."""
        order, b_type = self.orders.b, matrix_types(self.tile)[1]
        lane_token, holder = self.first_column(lane) + first_token, self.lane_in_column(lane)
        values = {
            token: [
                half
                for octet in octets
                for word in x(octet, lane_token + token, holder)
                for half in word.bitcast(f16x2)
            ]
            for token in sorted({token for _, token in order.elements})
        }
        places = [(token, self.own_k.index(k)) for k, token in order.elements]
        return [
            Matrix.build(b_type, [values[token][at + k] for token, k in places])
            for at in range(0, 8 * len(octets), len(self.own_k))
        ]

    def is_owner(self, lane: Value) -> Value:
        """False in lanes whose sums are copies of another's."""
        steps = self.orders.sum.lane_bits
        return (lane & sum(1 << bit for bit, step in enumerate(steps) if step == (0, 0))).eq(0)

    def sum_origin(self, lane: Value) -> tuple[Index, Index]:
        """The row and token of a lane's first sum."""
        return _along(self.orders.sum, 0, lane), _along(self.orders.sum, 1, lane)

    def own_accumulators(
        self, accumulators: Sequence[Sequence[Var[Matrix]]]
    ) -> Iterator[tuple[int, int, Value]]:
        """Each of a lane's sums, with its row and token counted from `sum_origin`."""
        for i, row_accumulators in enumerate(accumulators):
            for j, variable in enumerate(row_accumulators):
                total = variable.value
                for element, (row, token) in enumerate(self.orders.sum.elements):
                    yield i * self.tile.m + row, j * self.tile.n + token, total[element]
