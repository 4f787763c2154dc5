"""`staged`: the matrix cores with no knowledge of their element order.

Every lane decodes runs of its own, scales once, into shared memory as f16 pairs; x is staged
beside them, and both are loaded as matrices from rows padded against bank conflicts. The
subgroups form a grid over the block. It serves any device with cooperative matrices.
"""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from anygemm.kernels.matmul.base import MatrixKernel, Operands
from anygemm.kernels.matmul.parts.fragments import matrix_types, zero_accumulators
from anygemm.kernels.matmul.parts.output import OutputWriter
from anygemm.kernels.matmul.parts.prepared import PreparedReader
from anygemm.kernels.matmul.parts.results import unscaler, write_strips
from anygemm.kernels.matmul.parts.staging import Stager, buffer_of, steps_of
from anygemm.kernels.matmul.parts.strips import Strip, StripWriter
from anygemm.kernels.matmul.parts.weights import KRange, WeightReader, WeightStream
from anygemm.lang import (
    Builder,
    Matrix,
    Memory,
    Value,
    Var,
    barrier,
    muladd,
    u32,
    u32x4,
    vector,
)


@dataclass(frozen=True)
class Staged(MatrixKernel):
    name = "staged"
    use = "uses matrix cores of any element order, through shared memory"
    ranges: ClassVar = {"block_k": (16, 32, 64, 128), "padding": range(64), "buffers": (1, 2)}
    subgroups_m: int  # the grid's side along the tokens
    block_k: int = 32
    padding: int = 4  # f16 pairs after each row
    buffers: int = 1

    @property
    def lanes(self) -> int:
        return self.block_k // 16

    @property
    def subgroups_n(self) -> int:
        return self.subgroups // self.subgroups_m

    @property
    def stride(self) -> int:
        """Of a row in shared memory, in octets."""
        return self.block_k // 8 + self.padding // 4

    @property
    def _strip(self) -> Strip:
        return Strip(self.tile.n, self.block_n // self.subgroups_n, self.subgroup_size)

    @property
    def shared_bytes(self) -> int:
        operands = self.buffers * (self.block_m + self.block_n) * self.stride
        return 16 * max(operands, self.subgroups * self._strip.size)

    def fault(self) -> str | None:
        tile = self.tile
        if self.padding % 4 or tile.k % 8:
            return "matrix loads need rows that are multiples of 16 bytes"
        if self.block_k % tile.k:
            return "block_k must be whole tiles"
        if (
            self.subgroups % self.subgroups_m
            or self.block_m % (self.subgroups_m * tile.n)
            or self.block_n % (self.subgroups_n * tile.m)
        ):
            return "each subgroup must get whole tiles"
        if self.block_n * self.lanes % self.invocations or self.invocations % self.lanes:
            return "the lanes must share the block's runs evenly"
        return self._strip.fault()

    def trace(self, b: Builder, operands: Operands) -> None:
        order = self.order(operands.packing.format)
        w, x = WeightReader(b, operands.packing), PreparedReader(b, order)
        y = OutputWriter(b, operands.y)
        size = (self.block_n + self.block_m) * self.stride  # of one buffer: weights, then tokens
        staged = b.shared("staged", u32x4, self.shared_bytes // 16)
        first_row, steps = b.workgroup[1] * self.block_n, steps_of(len(w.format.octets))

        # What this lane decodes, and what its subgroup multiplies.
        lane, slot = b.invocation % self.lanes, b.invocation // self.lanes
        slots = [slot + i for i in range(0, self.block_n, self.invocations // self.lanes)]
        height, width = self.block_n // self.subgroups_n, self.block_m // self.subgroups_m
        top, left = b.subgroup // self.subgroups_m * height, b.subgroup % self.subgroups_m * width

        k_tiles, rows = KRange.of_split(b), [first_row + row for row in slots]
        stream = WeightStream(w, rows, self.lanes, lane, k_tiles, prefetch=2, rescale=True)
        stager = Stager(x, b.invocation, self.invocations, k_tiles)
        accumulators = zero_accumulators(self.tile, height // self.tile.m, width // self.tile.n)
        with stream.each_k_tile() as k_tile:
            for step, octets in enumerate(steps):
                start = buffer_of(k_tile, step, len(steps)) * size if self.buffers == 2 else 0
                tokens_start = start + self.block_n * self.stride
                if self.buffers == 1:
                    barrier()
                for row, decoder in zip(slots, k_tile.decoders, strict=True):
                    for half, octet in enumerate(octets):
                        words = vector([pair.bitcast(u32) for pair in decoder.pairs(octet)])
                        staged[row * self.stride + lane + half * self.lanes + start] = words
                stager.store(staged, tokens_start, self._token_place)
                barrier()
                stager.fetch(k_tile, step + 1)
                k_tile.fetch(octets)
                self._multiply(
                    accumulators,
                    staged,
                    top * self.stride + start,
                    left * self.stride + tokens_start,
                )

        writer = StripWriter(b, y, staged, self._strip, partial(unscaler, w, x))
        corner, prefetches = (x.first_token + left, first_row + top), operands.y.residual_in_fours
        write_strips(writer, self._strip, accumulators, *corner, prefetches)

    def _token_place(self, item: Value) -> Value:
        """From [octet][token][lane] to a padded row a token."""
        token, half = item // self.lanes % self.block_m, item // (self.lanes * self.block_m)
        return token * self.stride + half * self.lanes + item % self.lanes

    def _multiply(
        self,
        accumulators: list[list[Var[Matrix]]],
        staged: Memory,
        rows_at: Value,
        tokens_at: Value,
    ) -> None:
        tile, stride = self.tile, self.stride
        a_type, b_type, _ = matrix_types(tile)
        for k in range(0, self.block_k // 8, tile.k // 8):
            weights = [
                staged.load_matrix(a_type, rows_at + (i * tile.m * stride + k), stride)
                for i in range(len(accumulators))
            ]
            for j in range(len(accumulators[0])):
                at = tokens_at + (j * tile.n * stride + k)
                tokens = staged.load_matrix(b_type, at, stride, column_major=True)
                for row_accumulators, a in zip(accumulators, weights, strict=True):
                    row_accumulators[j].value = muladd(a, tokens, row_accumulators[j].value)
