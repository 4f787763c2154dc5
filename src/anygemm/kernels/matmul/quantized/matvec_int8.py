"""`matvec_int8`: `matvec` on bytes, which take a quarter of the multiplications and registers."""

from collections.abc import Sequence
from dataclasses import dataclass

from anygemm.kernels.matmul.base import Operands
from anygemm.kernels.matmul.parts.weights import KTile
from anygemm.kernels.matmul.quantized.matvec import MatVec, RunAdder
from anygemm.kernels.matmul.quantized.slices import (
    GAIN,
    Int8Kernel,
    SliceReader,
    byte_sum,
    decode_slice,
    dot,
)
from anygemm.lang import Builder, Value, Var, f32, fma


@dataclass(frozen=True)
class MatVecInt8(Int8Kernel, MatVec):
    name, gain = "matvec_int8", GAIN

    def adder(self, b: Builder, operands: Operands) -> tuple[RunAdder, None]:
        order = self.prepared(operands.packing.format)
        x, runs = SliceReader(b, order), len(order.format.run_starts)

        def add_run(accumulators: Sequence[Sequence[Var[Value]]], k_tile: KTile) -> None:
            run = k_tile.place.block * runs + k_tile.place.part
            for which, octets in enumerate(order.octets):
                rows = [decode_slice(decoder, octets) for decoder in k_tile.decoders]
                for token in range(self.block_m):
                    *xs, scale = x.load(run, which, token)
                    for i, first in enumerate(rows[0][1]):
                        x_sum = byte_sum(xs, first)  # the driver drops it where it is unused
                        start = x_sum * -first.less if first.less else None
                        for row_accumulators, (ws, groups) in zip(accumulators, rows, strict=True):
                            term = groups[i].term(dot(xs, ws, first, start), x_sum.to(f32))
                            total = row_accumulators[token]
                            total.value = fma(term, scale.bitcast(f32), total.value)

        return add_run, None
