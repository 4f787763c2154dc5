"""`matrix`: f16 × f16 on the matrix cores, with both operands passing through shared memory.

They are copied untouched, the way they lie, since matrix loads transpose for free. The sums leave
through the same memory, so that stores are wide. It takes matrices of any element order.
"""

from dataclasses import dataclass

from anygemm.kernels.matmul.dense.base import Block, DenseOperands
from anygemm.kernels.matmul.dense.cores import DenseOnCores, Lines
from anygemm.kernels.matmul.dense.prefetch import Prefetcher
from anygemm.kernels.matmul.parts.fragments import matrix_types, zero_accumulators
from anygemm.kernels.matmul.parts.strips import StripWriter
from anygemm.lang import Builder, barrier, loop, muladd, u32x4


@dataclass(frozen=True)
class DenseMatrix(DenseOnCores):
    name = "matrix"
    use = "multiplies f16 by f16 on matrix cores of any element order"

    @property
    def shared_bytes(self) -> int:
        tiles = Lines(self.block_m, self.block_k).size + Lines(self.block_n, self.block_k).size
        return 16 * max(self.buffers * tiles, self.subgroups * self.strip.size)

    def fault(self) -> str | None:
        return super().fault() or self.strip.fault()

    def trace(self, b: Builder, operands: DenseOperands) -> None:
        block, tile, depth = Block(b, self, operands), self.tile, self.block_k
        x_lines = Lines(self.block_m, depth, operands.x.along_k)
        w_lines = Lines(self.block_n, depth, operands.w.along_k)
        shared = b.shared("tiles", u32x4, self.shared_bytes // 16)
        x = Prefetcher(block, block.x, block.first_token, self.block_m, b.invocation)
        w = Prefetcher(block, block.w, block.first_row, self.block_n, b.invocation)
        (top, left), (a_type, b_type, _) = self.corner(b), matrix_types(tile)
        accumulators = zero_accumulators(tile, self.height // tile.m, self.width // tile.n)
        with loop(block.first_k, block.stop_k, depth) as k:
            x_start = k // depth % 2 * (x_lines.size + w_lines.size) if self.buffers == 2 else 0
            w_start = x_start + x_lines.size
            if self.buffers == 1:
                barrier()
            x.store(k, shared, x_start, x_lines.place)
            w.store(k, shared, w_start, w_lines.place)
            barrier()
            x.fetch(k + depth)
            w.fetch(k + depth)
            for step in range(0, depth, tile.k):
                tokens = [
                    x_lines.load(shared, a_type, x_start, top + i, step)
                    for i in range(0, self.height, tile.m)
                ]
                for j in range(self.width // tile.n):
                    rows = w_lines.load(shared, b_type, w_start, left + j * tile.n, step)
                    for strip, a in zip(accumulators, tokens, strict=True):
                        strip[j].value = muladd(a, rows, strip[j].value)

        self.write_strips(b, block.y, StripWriter(b, block.y, shared, self.strip), accumulators)
