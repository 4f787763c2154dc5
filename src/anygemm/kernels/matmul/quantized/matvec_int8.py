"""`matvec_int8`: `matvec` on bytes, which take a quarter of the multiplications and registers."""

from collections.abc import Sequence
from dataclasses import dataclass

from anygemm.formats.base import Format
from anygemm.kernels.matmul.base import Operands
from anygemm.kernels.matmul.parts.weights import KTile
from anygemm.kernels.matmul.quantized.matvec import MatVec, RunAdder
from anygemm.kernels.matmul.quantized.slices import (
    GAIN,
    Int8Kernel,
    SliceOrder,
    SliceReader,
    add_slice,
    decode_slice,
)
from anygemm.lang import Builder, Value, Var


@dataclass(frozen=True)
class MatVecInt8(Int8Kernel, MatVec):
    name, gain = "matvec_int8", GAIN
    use = "multiplies bytes four at a time, for a few tokens"

    @property
    def registers(self) -> float:
        return self.rows * (self.block_m + 22) + 50  # a row holds its run and a decoded slice

    def prepared(self, format: Format) -> SliceOrder:
        return SliceOrder(format, self.block_m, self.lanes)

    def adder(self, b: Builder, operands: Operands) -> tuple[RunAdder, None]:
        order = self.prepared(operands.packing.format)
        x, lane = SliceReader(b, order), b.invocation // self.row_lanes % self.lanes

        def add_run(accumulators: Sequence[Sequence[Var[Value]]], k_tile: KTile) -> None:
            for which, octets in enumerate(order.octets):
                rows = [decode_slice(decoder, octets) for decoder in k_tile.decoders]
                start = x.start(k_tile.index, which) + lane
                for token in range(self.block_m):
                    xs = x.load(start, token)
                    for totals, (ws, groups) in zip(accumulators, rows, strict=True):
                        totals[token].value = add_slice(xs, ws, groups, totals[token].value)

        return add_run, None
