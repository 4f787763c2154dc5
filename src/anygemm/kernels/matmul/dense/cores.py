"""What the dense kernels on the matrix cores share: their config, and a tile in shared memory."""

from collections.abc import Container, Mapping
from dataclasses import dataclass
from itertools import product
from math import gcd
from typing import ClassVar

from anygemm.kernels.matmul.base import OnMatrixCores
from anygemm.kernels.matmul.dense.base import DenseKernel
from anygemm.kernels.matmul.parts.fragments import Fragments, matrix_types
from anygemm.kernels.matmul.parts.output import OutputWriter
from anygemm.kernels.matmul.parts.strips import Strip, StripWriter
from anygemm.lang import Builder, Index, Matrix, MatrixType, Memory, Value, Var
from anygemm.lang.tables import weigh_bits


@dataclass(frozen=True)
class DenseOnCores(OnMatrixCores, DenseKernel):
    """f16 × f16 with f32 sums. Subgroups form a grid over the block, and tokens are matrix A."""

    chunk = 8
    ranges: ClassVar[Mapping[str, Container[int]]] = {"buffers": (1, 2)}
    subgroups_m: int  # the grid's side along the tokens
    block_k: int = 32
    buffers: int = 1

    @property
    def depth(self) -> int:
        return self.block_k

    @property
    def height(self) -> int:
        """The tokens that a subgroup takes."""
        return self.block_m // self.subgroups_m

    @property
    def width(self) -> int:
        """The rows of w that a subgroup takes."""
        return self.block_n * self.subgroups_m // self.subgroups

    def corner(self, b: Builder) -> tuple[Value, Value]:
        """A subgroup's first token and row in the block."""
        across, down = divmod(b.subgroup, self.subgroups_m)
        return down * self.height, across * self.width

    @property
    def strip(self) -> Strip:
        return Strip(self.tile.m, gcd(self.width, 64), self.subgroup_size)

    def write_strips(
        self, b: Builder, y: OutputWriter, writer: StripWriter, sums: list[list[Var[Matrix]]]
    ) -> None:
        (top, left), tile, wide = self.corner(b), self.tile, self.strip.rows
        token, row = b.workgroup[0] * self.block_m + top, b.workgroup[1] * self.block_n + left
        for _ in y.by_bounds(self.block_m, self.block_n):
            for (i, own), first in product(enumerate(sums), range(0, self.width, wide)):
                tiles = {at: own[(first + at) // tile.n].value for at in range(0, wide, tile.n)}
                writer.write(tiles, token + i * tile.m, row + first, by_row=False)

    def fault(self) -> str | None:
        tile = self.tile
        if tile.m % 8 or tile.n % 8 or tile.k % 8:
            return "matrix loads need lines that are multiples of 16 bytes"
        if (
            self.subgroups % self.subgroups_m
            or self.block_m % (self.subgroups_m * tile.m)
            or self.block_n % (self.subgroups // self.subgroups_m * tile.n)
            or self.block_k % tile.k
        ):
            return "each subgroup must get whole tiles"
        return None


@dataclass(frozen=True)
class Lines:
    """An operand's tile in shared memory, in octets, each line followed by one of padding."""

    rows: int
    depth: int
    along_k: bool = True

    @property
    def size(self) -> int:
        """Whichever way it lies."""
        return self.rows * self.depth // 8 + max(self.rows, self.depth)

    @property
    def stride(self) -> int:
        return (self.depth if self.along_k else self.rows) // 8 + 1

    def place(self, line: Index, octet: Value) -> Value:
        return octet + line * self.stride

    def load(self, shared: Memory, of: MatrixType, start: Index, row: Value, k: int) -> Matrix:
        at = row * self.stride + k // 8 if self.along_k else row // 8 + k * self.stride
        transposed = self.along_k == (of.use == "b")
        return shared.load_matrix(of, at + start, self.stride, column_major=transposed)


@dataclass(frozen=True)
class ShuffledLines:
    """w's tile in *groups* of K, of one octet for each lane that shares a token."""

    lines: Lines
    fragments: Fragments

    def place(self, line: Value, octet: Value) -> Value:
        lanes = self.fragments.lanes
        if self.lines.along_k:  # as [group][row][lane], with a row of padding
            return octet // lanes * ((self.lines.rows + 1) * lanes) + line * lanes + octet % lanes
        return self.lines.place(self.moved(line), octet)

    def moved(self, line: Index) -> Index:
        """Where a line of K goes, if w lies along N."""
        own, group = self.fragments.own_k, 8 * self.fragments.lanes
        within = [own[i % len(own)] + i // len(own) * self.fragments.tile.k for i in (1, 2, 4)]
        return line // group * group + weigh_bits(line, within + self.fragments.lane_k)

    def load(self, shared: Memory, start: Index, row: Value, k: int, lane: Value) -> list[Matrix]:
        """The B fragments of the group from `k`, by step."""
        lanes, tile = self.fragments.lanes, self.fragments.tile
        if not self.lines.along_k:
            steps = range(k, k + 8 * lanes, tile.k)
            return [self.lines.load(shared, matrix_types(tile)[1], start, row, at) for at in steps]
        first = row * lanes + start + k // 8 * (self.lines.rows + 1)
        return self.fragments.b_tiles(
            lambda _, own, holder: shared[first + own * lanes + holder], [0], 0, lane
        )
