"""`matrix`: f16 × f16 on the matrix cores, with f32 sums.

Both operands are copied to shared memory untouched, the way they lie, on padded lines; the matrix
loads transpose for free. Subgroups form a grid over the block. The sums leave through the same
shared memory, so that stores are wide. It needs cooperative matrices, of any element order.
"""

from dataclasses import dataclass

from anygemm.kernels.base import OnMatrixCores
from anygemm.kernels.dense.base import Block, DenseKernel, DenseOperands
from anygemm.kernels.dense.tiles import Prefetcher
from anygemm.kernels.parts.fragments import matrix_types, zero_sums
from anygemm.lang import (
    Builder,
    Index,
    Matrix,
    MatrixType,
    Memory,
    Value,
    barrier,
    f32,
    loop,
    muladd,
    u32x4,
)


@dataclass(frozen=True)
class _Lines:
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

    def load(self, shared: Memory, of: MatrixType, start: Index, row: Value, k: int) -> Matrix:
        at = row * self.stride + k // 8 if self.along_k else row // 8 + k * self.stride
        return shared.load_matrix(
            of, at + start, self.stride, column_major=self.along_k == (of.use == "b")
        )


@dataclass(frozen=True)
class DenseMatrix(OnMatrixCores, DenseKernel):
    name, chunk = "matrix", 8
    subgroups_m: int  # the grid's side along the tokens
    block_k: int = 32
    buffers: int = 2

    @property
    def depth(self) -> int:
        return self.block_k

    @property
    def _width(self) -> int:
        """The rows of w that a subgroup takes."""
        return self.block_n * self.subgroups_m // self.subgroups

    @property
    def _strip_stride(self) -> int:
        return self._width // 4 + 1

    @property
    def shared_bytes(self) -> int:
        tiles = _Lines(self.block_m, self.block_k).size + _Lines(self.block_n, self.block_k).size
        return 16 * max(self.buffers * tiles, self.subgroups * self.tile.m * self._strip_stride)

    def fault(self) -> str | None:
        tile = self.tile
        if tile.m % 8 or tile.n % 8 or tile.k % 8:
            return "matrix loads need lines that are multiples of 16 bytes"
        if self.buffers not in (1, 2):
            return "there are one or two buffers"
        if (
            self.subgroups % self.subgroups_m
            or self.block_m % (self.subgroups_m * tile.m)
            or self.block_n % (self.subgroups // self.subgroups_m * tile.n)
            or self.block_k % tile.k
        ):
            return "each subgroup must get whole tiles"
        return None

    def trace(self, b: Builder, operands: DenseOperands) -> None:
        block, tile, depth = Block(b, self, operands), self.tile, self.block_k
        x_lines = _Lines(self.block_m, depth, operands.x.along_k)
        w_lines = _Lines(self.block_n, depth, operands.w.along_k)
        shared = b.shared("tiles", u32x4, self.shared_bytes // 16)
        sides = (block.x, block.first_token, x_lines), (block.w, block.first_row, w_lines)
        fetchers = [
            Prefetcher(
                reader, first, block.first_k, (lines.rows, depth), 8, b.invocation, self.invocations
            )
            for reader, first, lines in sides
        ]
        height, width = self.block_m // self.subgroups_m, self._width
        top, left = b.subgroup % self.subgroups_m * height, b.subgroup // self.subgroups_m * width
        a_type, b_type, _ = matrix_types(tile)
        sums = zero_sums(tile, height // tile.m, width // tile.n)
        with loop(block.first_k, block.stop_k, depth) as k:
            x_start = k // depth % 2 * (x_lines.size + w_lines.size) if self.buffers == 2 else 0
            w_start = x_start + x_lines.size
            if self.buffers == 1:
                barrier()
            fetchers[0].store(k, shared, x_start, x_lines.stride)
            fetchers[1].store(k, shared, w_start, w_lines.stride)
            barrier()
            for fetcher in fetchers:
                fetcher.fetch(k + depth)
            for step in range(0, depth, tile.k):
                tokens = [
                    x_lines.load(shared, a_type, x_start, top + i, step)
                    for i in range(0, height, tile.m)
                ]
                for j in range(width // tile.n):
                    rows = w_lines.load(shared, b_type, w_start, left + j * tile.n, step)
                    for strip, a in zip(sums, tokens, strict=True):
                        strip[j].value = muladd(a, rows, strip[j].value)

        stride = self._strip_stride
        own = b.subgroup * (tile.m * stride)
        for i, strip in enumerate(sums):
            barrier()
            for j, total in enumerate(strip):
                shared.store_matrix(total.value, own + j * tile.n // 4, stride)
            barrier()
            with loop(b.lane, tile.m * width // 4, self.subgroup_size) as at:
                token, quad = at // (width // 4), at % (width // 4)
                block.y.write_four(
                    block.first_token + top + i * tile.m + token,
                    block.first_row + left + quad * 4,
                    [word.bitcast(f32) for word in shared[own + token * stride + quad]],
                )
