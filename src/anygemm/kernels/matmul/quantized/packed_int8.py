"""`packed_int8`: a register-tiled product on bytes.

Each invocation decodes one row of the block. A step puts a slice of every row and token in shared
memory: two vectors of bytes, then the scales, offsets and sums that go with them.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from anygemm.formats.quads import EACH_BYTE
from anygemm.kernels.matmul.base import Operands
from anygemm.kernels.matmul.parts.output import OutputWriter
from anygemm.kernels.matmul.parts.registers import RegisterTile, SharedTile
from anygemm.kernels.matmul.parts.weights import KRange, WeightReader, WeightStream
from anygemm.kernels.matmul.quantized.slices import (
    GAIN,
    Group,
    Int8Kernel,
    SliceReader,
    byte_sum,
    decode_slice,
    dot,
)
from anygemm.lang import Builder, Memory, Value, Var, barrier, f32, fma, u32, u32x4, vector, when

_VECTORS = 4  # for a slice: the most that any format needs
_SIGNS = 0x80 * EACH_BYTE


@dataclass(frozen=True)
class _Slices:
    """One slice of each of `count` rows or tokens, as [vector][row]."""

    shared: Memory
    start: int
    count: int

    def store(self, row: Value, words: Sequence[Value]) -> None:
        padded = [*words, *[words[-1]] * (-len(words) % 4)]
        for i in range(0, len(padded), 4):
            self.shared[row + (self.start + i // 4 * self.count)] = vector(padded[i : i + 4])

    def load(self, row: Value, length: int) -> list[Value]:
        places = range(self.start, self.start + -(-length // 4) * self.count, self.count)
        return [word for at in places for word in self.shared[row + at]][:length]


@dataclass(frozen=True)
class PackedInt8(Int8Kernel):
    name = "packed_int8"
    shares_codebook = False  # it decodes seldom
    tokens: int  # for each invocation

    @property
    def lanes(self) -> int:
        return 1

    @property
    def invocations(self) -> int:
        return self.block_n

    @property
    def shared_bytes(self) -> int:
        return 16 * _VECTORS * (self.block_m + self.block_n)

    def fault(self) -> str | None:
        if self.block_m % self.tokens or self.block_n % (2 * self.block_m // self.tokens):
            return "tokens must divide the block, and leave its rows to pairs of invocations"
        return "each invocation stages one token at most" if self.block_m > self.block_n else None

    def trace(self, b: Builder, operands: Operands) -> None:
        w = WeightReader(b, operands.packing, shares_codebook=self.shares_codebook)
        order, k_tiles = self.prepared(w.format), KRange.of_split(b)
        x, y = SliceReader(b, order), OutputWriter(b, operands.y)
        shared = b.shared("slices", u32x4, self.shared_bytes // 16)
        x_slices = _Slices(shared, 0, self.block_m)
        w_slices = _Slices(shared, _VECTORS * self.block_m, self.block_n)
        first_row, token = b.workgroup[1] * self.block_n, b.invocation % self.block_m
        sides = SharedTile(self.block_m), SharedTile(self.block_n)
        accumulators = RegisterTile(b.invocation, *sides, self.tokens, self.block_m // self.tokens)

        octets = len(w.format.octets)
        stream = WeightStream(w, [first_row + b.invocation], 1, 0, k_tiles, prefetch=octets)
        held = [Var(word) for word in x.load(k_tiles.first, 0, token)]
        with stream.each_k_tile() as k_tile:
            k_tile.fetch_all()
            for which, own_octets in enumerate(order.octets):
                ws, groups = decode_slice(k_tile.decoders[0], own_octets)
                xs = [word.value for word in held]
                barrier()
                w_slices.store(b.invocation, _row_words(ws, groups))
                with when(b.invocation < self.block_m):
                    x_sums = [byte_sum(xs, it).to(f32) for it in groups if it.offset is not None]
                    x_slices.store(token, xs + [it.bitcast(u32) for it in x_sums])
                barrier()
                last = which == len(order.octets) - 1
                following = (k_tile.following, 0) if last else (k_tile.index, which + 1)
                for word, value in zip(held, x.load(*following, token), strict=True):
                    word.value = value
                _add_slice(accumulators, x_slices, w_slices, groups)
        accumulators.scale(GAIN)
        accumulators.write(y, b.workgroup[0] * self.block_m, first_row)


def _row_words(ws: Sequence[Value], groups: Sequence[Group]) -> list[Value]:
    """Centred bytes, then each group's step, then any offsets."""
    words = list(ws)
    for group in groups:
        for quad in group.quads if group.less else ():
            words[quad] = ws[quad] + (0x80 - group.less) * EACH_BYTE ^ _SIGNS
    numbers = [it.step for it in groups] + [it.offset for it in groups if it.offset is not None]
    return words + [number.bitcast(u32) for number in numbers]


def _add_slice(accumulators: RegisterTile, x: _Slices, w: _Slices, groups: Sequence[Group]) -> None:
    count, offsets = len(groups), groups[0].offset is not None
    rows = [w.load(row, 8 + count * (1 + offsets)) for row in accumulators.rows]
    for token, totals in zip(accumulators.tokens, accumulators.totals, strict=True):
        xs = x.load(token, 9 + count * offsets)
        for ws, total in zip(rows, totals, strict=True):
            for i, group in enumerate(groups):
                offset = ws[8 + count + i].bitcast(f32) if offsets else None
                own = group._replace(step=ws[8 + i].bitcast(f32), offset=offset)
                term = own.term(dot(xs, ws, group), xs[9 + i].bitcast(f32) if offsets else None)
                total.value = fma(term, xs[8].bitcast(f32), total.value)
