"""`row_exponents`: finds, once at upload, the power of two that fits each row into f16."""

from dataclasses import dataclass
from functools import reduce

from anygemm.kernels.matmul.parts.scaling import exponent_for
from anygemm.kernels.matmul.parts.weights import KRange, WeightReader, WeightStream
from anygemm.lang import Builder, Program, Var, barrier, maximum, select, typed, u32, when
from anygemm.layouts import Packing


@dataclass(frozen=True)
class RowExponents:
    """The grid is (row blocks, 1, 1)."""

    name = "row_exponents"
    block_n, lanes = 16, 8
    packing: Packing
    f16_subnormals: bool

    def program(self) -> Program:
        threads = self.block_n * self.lanes
        with Builder(self.name, threads, f16_subnormals=self.f16_subnormals) as b:
            w = WeightReader(b, self.packing, writable=True, shares_codebook=False)
            octets = self.packing.format.octets
            row = b.workgroup[0] * self.block_n + b.invocation // self.lanes
            k_tiles = KRange(typed(0, u32), b.param("k_tiles"))
            stream = WeightStream(w, [row], self.lanes, b.invocation % self.lanes, k_tiles)
            largest = Var(typed(0, u32))
            with stream.each_k_tile() as k_tile:
                k_tile.fetch(range(len(octets)))
                for octet in range(len(octets)):
                    for quad in k_tile.decoders[0].quads(octet):
                        largest.value = reduce(maximum, quad.magnitudes(), largest.value)

            maxima = b.shared("maxima", u32, threads)
            maxima[b.invocation] = largest.value
            barrier()
            with when(b.invocation < self.block_n // 4):
                word = typed(0, u32)
                for byte in range(4):
                    first = (b.invocation * 4 + byte) * self.lanes
                    of_row = reduce(maximum, (maxima[first + lane] for lane in range(self.lanes)))
                    # A row of zeros may still hold a large f16 scale, which must not overflow.
                    word |= select(of_row.eq(0), 127, exponent_for(of_row)) << 8 * byte
                w.words[w.exponents_at + b.workgroup[0] * (self.block_n // 4) + b.invocation] = word
        return b.program
