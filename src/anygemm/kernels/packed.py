"""`packed`: a register-tiled product in f32.

Each step packs an octet from every run of the span, and the matching x, into shared memory as
vectors along K. An invocation then updates `tokens` × `rows` sums. It needs nothing optional, and
serves many tokens where there are no matrix cores or the precision is f32.
"""

from dataclasses import dataclass

from anygemm.kernels.base import Kernel, Operands
from anygemm.kernels.parts.activations import InputReader
from anygemm.kernels.parts.output import OutputWriter
from anygemm.kernels.parts.weights import SpanRange, WeightReader, WeightStream
from anygemm.lang import Builder, Var, barrier, f32, f32x4, fma, loop, typed, vector, when

_PADDING = 2  # vectors; puts the two lanes of a row in different banks


@dataclass(frozen=True)
class Packed(Kernel):
    name = "packed"
    tokens: int  # for each invocation
    rows: int

    @property
    def lanes(self) -> int:
        return 2

    @property
    def invocations(self) -> int:
        return self.block_m // self.tokens * (self.block_n // self.rows)

    @property
    def shared_bytes(self) -> int:
        return 16 * 2 * self.lanes * (self.block_m + self.block_n + 2 * _PADDING)

    def fault(self) -> str | None:
        if self.block_m % self.tokens or self.block_n % self.rows:
            return "tokens and rows must divide the block"
        if self.block_n * self.lanes % self.invocations:
            return "the invocations must share the block's runs evenly"
        return None

    def trace(self, b: Builder, operands: Operands) -> None:
        assert operands.x is not None
        w, x = WeightReader(b, operands.packing), InputReader(b, operands.x)
        y = OutputWriter(b, operands.y)
        quads = 2 * self.lanes
        w_stride, x_stride = self.block_n + _PADDING, self.block_m + _PADDING
        w_tile = b.shared("w_tile", f32x4, quads * w_stride)
        x_tile = b.shared("x_tile", f32x4, quads * x_stride)
        first_token, first_row = b.workgroup[0] * self.block_m, b.workgroup[1] * self.block_n

        # What this invocation packs, and what it sums.
        lane, slot, pace = (
            b.invocation % self.lanes,
            b.invocation // self.lanes,
            self.invocations // self.lanes,
        )
        w_slots = [slot + i for i in range(0, self.block_n, pace)]
        x_slots = [slot + i for i in range(0, self.block_m, pace)]
        x_rows = [x.row(first_token + token) for token in x_slots]
        across, down = self.block_n // self.rows, self.block_m // self.tokens
        rows = [b.invocation % across + i * across for i in range(self.rows)]
        tokens = [b.invocation // across + i * down for i in range(self.tokens)]
        sums = [[Var(typed(0.0, f32)) for _ in rows] for _ in tokens]

        w_rows = [first_row + row for row in w_slots]
        stream = WeightStream(w, w_rows, self.lanes, lane, SpanRange.of_split(b), ahead=1)
        with stream.each_span() as span:
            for octet, further in enumerate(w.format.octets):
                k = span.place.first_k(w.format) + further
                xs = [x.octet(row, k) for row in x_rows]
                span.fetch(range(octet, octet + 1))
                barrier()
                for row, decoder in zip(w_slots, span.decoders, strict=True):
                    for half, quad in enumerate(decoder.quads(octet)):
                        w_tile[(lane * 2 + half) * w_stride + row] = vector(quad.floats())
                for token, values in zip(x_slots, xs, strict=True):
                    with when(token < self.block_m):
                        for half in range(2):
                            four = vector(values[4 * half : 4 * half + 4])
                            x_tile[(lane * 2 + half) * x_stride + token] = four
                barrier()
                with loop(0, quads) as step:
                    weights = [list(w_tile[step * w_stride + row]) for row in rows]
                    for token, token_sums in zip(tokens, sums, strict=True):
                        inputs = list(x_tile[step * x_stride + token])
                        for total, weight in zip(token_sums, weights, strict=True):
                            value = total.value
                            for pair in zip(inputs, weight, strict=True):
                                value = fma(*pair, value)
                            total.value = value

        for token, token_sums in zip(tokens, sums, strict=True):
            for row, total in zip(rows, token_sums, strict=True):
                y.write(first_token + token, first_row + row, total.value)
