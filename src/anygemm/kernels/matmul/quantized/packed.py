"""`packed`: a register-tiled product in f32.

Each step packs an octet from every run of the K tile, and the matching x, into shared memory as
vectors along K. An invocation then updates `tokens` × `rows` sums. It needs nothing optional, and
serves many tokens where there are no matrix cores or the precision is f32.
"""

from dataclasses import dataclass

from anygemm.kernels.matmul.base import Kernel, Operands
from anygemm.kernels.matmul.parts.activations import InputReader
from anygemm.kernels.matmul.parts.output import OutputWriter
from anygemm.kernels.matmul.parts.registers import DEPTH, RegisterTile, SharedTile
from anygemm.kernels.matmul.parts.weights import KRange, WeightReader, WeightStream
from anygemm.lang import Builder, barrier, f32x4, loop, vector, when


@dataclass(frozen=True)
class Packed(Kernel):
    name = "packed"
    use = "tiles many tokens in f32 without matrix cores"
    is_plain = True
    shares_codebook = False  # its tiles fill a small device's shared memory, and it decodes seldom
    tokens: int  # for each invocation
    rows: int

    @property
    def lanes(self) -> int:
        return DEPTH // 8

    @property
    def invocations(self) -> int:
        return self.block_m // self.tokens * (self.block_n // self.rows)

    @property
    def shared_bytes(self) -> int:
        return 16 * (SharedTile(self.block_m).size + SharedTile(self.block_n).size)

    def fault(self) -> str | None:
        if self.block_m % (2 * self.tokens) or self.block_n % self.rows:
            return "tokens and rows must divide the block, tokens in pairs"
        if self.block_n * self.lanes % self.invocations:
            return "the invocations must share the block's runs evenly"
        return None

    def trace(self, b: Builder, operands: Operands) -> None:
        assert operands.x is not None
        w = WeightReader(b, operands.packing, shares_codebook=self.shares_codebook)
        x, y = InputReader(b, operands.x), OutputWriter(b, operands.y)
        x_tile, w_tile = SharedTile(self.block_m), SharedTile(self.block_n)
        shared = b.shared("tiles", f32x4, x_tile.size + w_tile.size)
        first_token, first_row = b.workgroup[0] * self.block_m, b.workgroup[1] * self.block_n

        # What this invocation packs.
        lane, slot = b.invocation % self.lanes, b.invocation // self.lanes
        w_slots = [slot + i for i in range(0, self.block_n, self.invocations // self.lanes)]
        x_slots = [slot + i for i in range(0, self.block_m, self.invocations // self.lanes)]
        x_rows = [x.row(first_token + token) for token in x_slots]
        w_rows = [first_row + row for row in w_slots]

        accumulators = RegisterTile(b.invocation, x_tile, w_tile, self.tokens, self.rows)
        stream = WeightStream(w, w_rows, self.lanes, lane, KRange.of_split(b), prefetch=1)
        with stream.each_k_tile() as k_tile:
            for octet, further in enumerate(w.format.octets):
                xs = [x.octet(row, k_tile.place.first_k(w.format), further) for row in x_rows]
                k_tile.fetch(range(octet, octet + 1))
                barrier()
                for row, decoder in zip(w_slots, k_tile.decoders, strict=True):
                    for half, quad in enumerate(decoder.quads(octet)):
                        at = (lane * 2 + half) * w_tile.stride + row + x_tile.size
                        shared[at] = vector(quad.floats())
                for token, values in zip(x_slots, xs, strict=True):
                    with when(token < self.block_m):
                        for half in range(2):
                            four = vector(values[4 * half : 4 * half + 4])
                            shared[(lane * 2 + half) * x_tile.stride + token] = four
                barrier()
                with loop(0, DEPTH // 4) as step:
                    accumulators.add(shared, 0, x_tile.size, step)
        accumulators.write(y, first_token, first_row)
