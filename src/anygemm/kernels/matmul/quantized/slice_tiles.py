"""The main loop of `packed_int8` and `packed_f16`: register tiles over slices.

A step puts one slice of every row and token in shared memory, as [vector][row]. An invocation
then holds its `rows` in registers and streams its `tokens` past them.
"""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import ClassVar

from anygemm.formats.base import Format
from anygemm.kernels.matmul.base import Kernel, Operands
from anygemm.kernels.matmul.parts.output import OutputWriter
from anygemm.kernels.matmul.parts.staging import buffer_of
from anygemm.kernels.matmul.parts.weights import Decoder, KRange, WeightReader, WeightStream
from anygemm.kernels.matmul.quantized.slices import SliceOrder, SliceReader
from anygemm.lang import (
    Builder,
    Index,
    Memory,
    Value,
    Var,
    barrier,
    f32,
    minimum,
    typed,
    u32x4,
    vector,
    when,
)

SliceAdder = Callable[[Sequence[Value], Sequence[Value], Value], Value]
"""From the words of a token's slice and of a row's, and their sum so far, the new sum."""


@dataclass(frozen=True)
class _Slices:
    """One slice of each of `count` rows or tokens."""

    shared: Memory
    start: Index
    count: int

    def store(self, slot: Value, words: Sequence[Value]) -> None:
        padded = [*words, *[words[-1]] * (-len(words) % 4)]
        for i in range(len(padded) // 4):
            self.shared[slot + self.start + i * self.count] = vector(padded[4 * i : 4 * i + 4])

    def load(self, slot: Value, further: int, length: int) -> list[Value]:
        places = (further + i * self.count for i in range(-(-length // 4)))
        return [word for at in places for word in self.shared[slot + self.start + at]]


@dataclass(frozen=True)
class SliceTiles(Kernel):
    shares_codebook = False  # it decodes seldom
    ranges: ClassVar = {"rows": range(65), "buffers": (1, 2)}
    gain: ClassVar[float]  # of a finished sum
    vectors: ClassVar[tuple[int, int]]  # the most in a slice of x, and in one of weights
    tokens: int  # for each invocation
    rows: int = 0  # 0 for as many as give each row of the block an invocation
    buffers: int = 1  # with two, a step needs one barrier

    @abstractmethod
    def prepared(self, format: Format) -> SliceOrder: ...

    @abstractmethod
    def decoded(self, decoder: Decoder, octets: Sequence[int]) -> tuple[list[Value], SliceAdder]:
        """A row's slice as words, and how any such words are multiplied."""

    @property
    def lanes(self) -> int:
        return 1

    @property
    def own_rows(self) -> int:
        return self.rows or self.block_m // self.tokens

    @property
    def invocations(self) -> int:
        return self.block_m // self.tokens * (self.block_n // self.own_rows)

    @property
    def shared_bytes(self) -> int:
        return 16 * self.buffers * (self.vectors[0] * self.block_m + self.vectors[1] * self.block_n)

    @property
    def registers(self) -> float:
        """Sums, the slices of its rows and of a token, and the loads on their way."""
        slices = (self.own_rows + 1) * (4 * self.vectors[0] - 2)
        return self.accumulators + min(self.accumulators, 32) + slices + 48

    def fault(self) -> str | None:
        if self.block_m % self.tokens or self.block_n % self.own_rows:
            return "tokens and rows must divide the block"
        if self.block_n % self.invocations and self.invocations < self.block_n:
            return "the invocations must share the block's rows evenly"
        return None

    def trace(self, b: Builder, operands: Operands) -> None:
        w = WeightReader(b, operands.packing, shares_codebook=self.shares_codebook)
        order, k_tiles = self.prepared(w.format), KRange.of_split(b)
        x, y = SliceReader(b, order), OutputWriter(b, operands.y)
        shared = b.shared("slices", u32x4, self.shared_bytes // 16)
        first_row, steps = b.workgroup[1] * self.block_n, len(order.octets)

        # What this invocation multiplies. Neighbours share a row and next-but-one neighbours a
        # token: NVIDIA serves either kind of pair with one access to shared memory.
        down, across = self.block_m // self.tokens, self.block_n // self.own_rows
        pair = 2 - down % 2
        row_lane = b.invocation // pair % across
        token_lane = b.invocation // (pair * across) * pair + b.invocation % pair
        totals = [[Var(typed(0.0, f32)) for _ in range(self.own_rows)] for _ in range(self.tokens)]

        # What it stages.
        slots = [b.invocation + i for i in range(0, self.block_n, self.invocations)]
        rows = [first_row + self._row(it % across, it % self.block_n // across) for it in slots]
        stream = WeightStream(w, rows, 1, 0, k_tiles, prefetch=len(w.format.octets))
        size, spare = order.vectors * self.block_m, self.invocations > self.block_n
        items = [minimum(b.invocation + i, size - 1) for i in range(0, size, self.invocations)]
        held = [Var(x.vectors[x.start(k_tiles.first, 0) + item]) for item in items]

        with stream.each_k_tile() as k_tile:
            k_tile.fetch_all()
            for step, octets in enumerate(order.octets):
                start = (
                    buffer_of(k_tile, step, steps) * (self.shared_bytes // 32)
                    if self.buffers == 2
                    else 0
                )
                x_slices = _Slices(shared, start, self.block_m)
                w_slices = _Slices(shared, start + size, self.block_n)
                if self.buffers == 1:
                    barrier()
                with when(b.invocation < self.block_n) if spare else nullcontext():
                    for slot, decoder in zip(slots, k_tile.decoders, strict=True):
                        # Scales that were decoded in an earlier branch are out of reach.
                        own = Decoder(w.format, decoder.run) if spare else decoder
                        words, add = self.decoded(own, octets)
                        w_slices.store(slot, words)
                for i, four in zip(range(0, size, self.invocations), held, strict=True):
                    with (
                        when(b.invocation < size - i)
                        if i + self.invocations > size
                        else nullcontext()
                    ):
                        shared[b.invocation + start + i] = four.value
                barrier()

                following = (k_tile.index, step + 1) if step + 1 < steps else (k_tile.following, 0)
                for item, four in zip(items, held, strict=True):
                    four.value = x.vectors[x.start(*following) + item]
                ws = [w_slices.load(row_lane, i * across, len(words)) for i in range(self.own_rows)]
                for i, token_totals in enumerate(totals):
                    xs = x_slices.load(token_lane, i * down, 4 * order.vectors)
                    for row, total in zip(ws, token_totals, strict=True):
                        total.value = add(xs, row, total.value)

        tokens = [b.workgroup[0] * self.block_m + token_lane + i * down for i in range(self.tokens)]
        self._write(
            y, totals, tokens, [first_row + self._row(row_lane, i) for i in range(self.own_rows)]
        )

    def _row(self, lane: Value, i: Index) -> Value:
        """An invocation's rows come in fours where they can, so that each four is one store."""
        group = 1 if self.own_rows % 4 else 4
        return (lane + i // group * (self.block_n // self.own_rows)) * group + i % group

    def _write(
        self,
        y: OutputWriter,
        totals: list[list[Var[Value]]],
        tokens: list[Value],
        rows: list[Value],
    ) -> None:
        sums = [
            (token, row, total.value * self.gain)
            for token, token_totals in zip(tokens, totals, strict=True)
            for row, total in zip(rows, token_totals, strict=True)
        ]
        if len(rows) % 4:
            for token, row, total in sums:
                y.write(token, row, total)
            return
        for first in range(0, len(sums), 16):  # four residuals are on their way at a time
            places = range(first, min(first + 16, len(sums)), 4)
            residuals = [y.fetch_four_residuals(*sums[at][:2]) for at in places]
            for at, added in zip(places, residuals, strict=True):
                y.write_four(*sums[at][:2], [total for *_, total in sums[at : at + 4]], added)
