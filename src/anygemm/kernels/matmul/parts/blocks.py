"""Writing a workgroup's block of sums, a *round* of tokens at a time, in wide stores.

A round passes through shared memory as [group along K][token][row], where the groups are added.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import reduce

from anygemm.core.caps import MatrixTile
from anygemm.kernels.matmul.parts.output import OutputWriter
from anygemm.kernels.matmul.parts.prepared import PreparedReader
from anygemm.kernels.matmul.parts.scaling import shrink, unscale_apart
from anygemm.kernels.matmul.parts.weights import WeightReader
from anygemm.lang import (
    Builder,
    Index,
    Matrix,
    Memory,
    Value,
    Var,
    barrier,
    f32x4,
    fma,
    minimum,
    when,
)


@dataclass(frozen=True)
class Rounds:
    tile: MatrixTile
    block_m: int
    block_n: int
    room: int  # in vectors; one tile of tokens may pass it
    k_groups: int = 1

    @property
    def line(self) -> int:
        """A token's vectors, padded against bank conflicts."""
        return self.block_n // 4 + 1

    @property
    def tokens(self) -> int:
        fitting = self.room // (self.k_groups * self.line * self.tile.n)
        return min(max(fitting, 1) * self.tile.n, self.block_m)

    @property
    def size(self) -> int:
        return self.k_groups * self.tokens * self.line


@dataclass(frozen=True)
class BlockWriter:
    """`shared` is of u32x4; if it `is_in_use`, others may still be reading it."""

    b: Builder
    rounds: Rounds
    shared: Memory
    w: WeightReader
    x: PreparedReader
    y: OutputWriter
    is_in_use: bool = False

    def write(
        self, accumulators: Sequence[Sequence[Var[Matrix]]], top: Value, part: Index = 0
    ) -> None:
        """A subgroup has the rows from `top` of the block, summed over one `part` of x."""
        b, rounds, tile, line = self.b, self.rounds, self.rounds.tile, self.rounds.line
        first_row, groups = b.workgroup[1] * rounds.block_n, range(rounds.k_groups)
        places = self._places()
        quads = {id(quad): quad for _, quad in places}
        words = {key: self.w.exponent_word(first_row + it * 4) for key, it in quads.items()}
        corner = part * (rounds.tokens * line) + top // 4
        firsts = range(0, rounds.block_m, rounds.tokens)
        # Every load is on its way before the barriers.
        exponents = [
            [self.x.exponents(self.x.first_token + first + down) for down, _ in places]
            for first in firsts
        ]
        for first, of_tokens in zip(firsts, exponents, strict=True):
            count = min(rounds.tokens, rounds.block_m - first)
            whole, rest = divmod(count * (line - 1), b.program.invocations)
            own = places[: whole + bool(rest)]
            lines = [
                down if i < whole else minimum(down, count - 1) for i, (down, _) in enumerate(own)
            ]
            targets = [
                (self.x.first_token + first + it, first_row + q * 4)
                for it, (_, q) in zip(lines, own, strict=True)
            ]
            residuals = [self.y.fetch_four_residuals(*it) for it in targets[:whole]] + [None]
            if first or self.is_in_use:
                barrier()
            for i, row in enumerate(accumulators):
                for j, total in enumerate(row[first // tile.n : (first + count) // tile.n]):
                    at = corner + (j * tile.n * line + i * tile.m // 4)
                    self.shared.store_matrix(total.value, at, line, column_major=True)
            barrier()
            fours = [
                [self.shared[(down + it * rounds.tokens) * line + quad] for it in groups]
                for down, (_, quad) in zip(lines, own, strict=True)
            ]
            for i, (down, quad) in enumerate(own):
                with nullcontext() if i < whole else when(down < count):
                    totals = self._totals(fours[i], words[id(quad)], of_tokens[i])
                    self.y.write_four(*targets[i], totals, residuals[i])

    def _places(self) -> list[tuple[Value, Value]]:
        """The token and quad of each four that an invocation writes in a round."""
        quads, threads = self.rounds.line - 1, self.b.program.invocations
        firsts = range(0, self.rounds.tokens * quads, threads)
        if threads % quads:
            return [divmod(self.b.invocation + it, quads) for it in firsts]
        down, quad = divmod(self.b.invocation, quads)
        return [(down + it // quads, quad) for it in firsts]

    def _totals(self, fours: list[Value], of_rows: Value, of_parts: list[Value]) -> list[Value]:
        """The parts are brought to the least of their exponents, and then unscaled once."""
        least, (total, *rest) = reduce(minimum, of_parts), (it.bitcast(f32x4) for it in fours)
        if rest:
            total *= shrink(of_parts[0], least)
        for four, of_part in zip(rest, of_parts[1:], strict=True):
            total = fma(four, shrink(of_part, least), total)
        return [
            unscale_apart(total[i], (of_rows >> 8 * i & 0xFF) - self.w.log_shrink, least)
            for i in range(4)
        ]
