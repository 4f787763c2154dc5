"""`sliced`: for products and convolutions so small that waiting for memory is most of their time.

Teams of a workgroup take slices of K, and an invocation sums a few tokens by four rows in f32,
straight from memory. So a short K costs one wait, which the bias and the residual share. The teams
then meet in shared memory, and all of them write results. Four pixels of an image share the loads
of their rows. It needs nothing optional.
"""

from contextlib import nullcontext
from dataclasses import dataclass
from itertools import product
from typing import ClassVar

from anygemm.kernels.matmul.base import SWITCH
from anygemm.kernels.matmul.dense.base import Block, DenseKernel, DenseOperands
from anygemm.kernels.matmul.dense.chunks import DenseReader
from anygemm.kernels.matmul.dense.panel import Panel
from anygemm.kernels.matmul.dense.patches import PatchReader, Windows
from anygemm.kernels.matmul.dense.prefetch import Prefetcher
from anygemm.kernels.matmul.parts.activations import read_element
from anygemm.kernels.matmul.parts.registers import add_products
from anygemm.lang import (
    Builder,
    Memory,
    Value,
    Var,
    barrier,
    f32,
    f32x4,
    loop,
    minimum,
    select,
    typed,
    vector,
    when,
)

_MOST_EARLY = 2  # fours of results whose addends an invocation holds through the loop

_Sums = list[list[Var[Value]]]


@dataclass(frozen=True)
class Sliced(DenseKernel):
    name = "sliced"
    use = "shares K among a workgroup's teams, for small products and convolutions"
    is_plain = True
    ranges: ClassVar = {"staged": SWITCH}
    tokens: int  # for each invocation
    teams: int
    block_k: int  # for each team in a step; whole channels let an image be read in rows
    staged: int = 0  # 1 passes x through shared memory, and fetches each step ahead

    @property
    def along_k(self) -> tuple[bool | None, bool | None]:
        way = False if self.block_k % 4 else None
        return False if self.staged else way, way

    @property
    def depth(self) -> int:
        return self.block_k * (self.teams if self.staged else 1)

    @property
    def chains(self) -> int:
        return self.teams

    @property
    def invocations(self) -> int:
        return self.teams * (self.block_m // self.tokens) * (self.block_n // 4)

    @property
    def accumulators(self) -> float:
        return self.tokens * 4

    @property
    def registers(self) -> float:
        """As NVIDIA's compiler spends them."""
        return 64 + 10 * self.tokens if self.staged else 48 + self.block_k * self.tokens * 3 // 2

    @property
    def shared_bytes(self) -> int:
        sums = self.teams * self.block_n if self.teams > 1 else 0
        return 4 * self.block_m * max(sums, 2 * self.depth * self.staged)

    def fault(self) -> str | None:
        if self.block_m % self.tokens or self.block_n % 4 or (self.staged and self.tokens % 4):
            return "tokens and four rows must divide the block, and staged tokens come in fours"
        return None

    def trace(self, b: Builder, operands: DenseOperands) -> None:
        block, lanes = Block(b, self, operands), self.block_n // 4
        team, member = divmod(b.invocation, self.invocations // self.teams)
        group, lane = divmod(member, lanes)
        token, row = group * self.tokens, block.first_row + lane * 4
        owned = [(token + i, lane) for i in range(self.tokens)]
        written = self._written(b) if self.teams > 1 else owned
        places = [(block.first_token + down, block.first_row + four * 4) for down, four in written]
        if self.teams > 1 and self._fours % self.invocations:  # spare invocations write nothing
            down, across = places[-1]
            places[-1] = select(written[-1][0] < self.block_m, down, b.param("m")), across
        early = [block.y.fetch_addends(*it) for it in places] if len(places) <= _MOST_EARLY else []

        if isinstance(block.w, PatchReader) and block.w.access.in_windows:
            w: Windows | Panel = Windows(block.w, row, self.block_k)
        else:
            w = Panel(block.w, row, 4, range(self.block_k))
        sums = [[Var(typed(0.0, f32)) for _ in range(4)] for _ in range(self.tokens)]
        shared = b.shared("tiles", f32x4, self.shared_bytes // 16) if self.shared_bytes else None
        if shared and self.staged:
            self._add_staged(b, block, w, sums, team * self.block_k, token, shared)
        else:
            self._add(b, block, w, sums, team * self.block_k, block.first_token + token)

        addends = early or [block.y.fetch_addends(*it) for it in places]
        totals = [vector([total.value for total in own]) for own in sums]
        if shared and self.teams > 1:
            if self.staged:
                barrier()
            for (down, four), total in zip(owned, totals, strict=True):
                shared[team * self._fours + down * lanes + four] = total
            barrier()
            starts = [minimum(down * lanes + four, self._fours - 1) for down, four in written]
            parts = [[shared[at + i * self._fours] for i in range(self.teams)] for at in starts]
            totals = [sum(rest, first) for first, *rest in parts]
        for place, total, added in zip(places, totals, addends, strict=True):
            block.y.write_four(*place, list(total), *added)

    def _add(
        self,
        b: Builder,
        block: Block,
        w: Windows | Panel,
        sums: _Sums,
        own_k: Value,
        token: Value,
    ) -> None:
        x = None if self.tokens % 4 else Panel(block.x, token, self.tokens, range(self.block_k))
        with loop(block.first_k + own_k, block.stop_k, self.teams * self.block_k) as k:
            rows = w.finish(w.load(k), k)
            singly = (_elements(b, block.x, token + i, k, self.block_k) for i in range(self.tokens))
            for own, inputs in zip(sums, x.finish(x.load(k), k) if x else singly, strict=True):
                add_products(own, inputs, rows)

    def _add_staged(
        self,
        b: Builder,
        block: Block,
        w: Windows | Panel,
        sums: _Sums,
        own_k: Value,
        token: Value,
        shared: Memory,
    ) -> None:
        depth, width = self.depth, self.block_m // 4
        x = Prefetcher(block, block.x, block.first_token, self.block_m, b.invocation)
        held = [Var(word) for word in w.load(block.first_k + own_k)]
        with loop(block.first_k, block.stop_k, depth) as k:
            start = k // depth % 2 * (depth * width)
            x.store(k, shared, start, lambda line, chunk: line * width + chunk)
            barrier()
            x.fetch(k + depth)
            rows = w.finish([it.value for it in held], k + own_k)
            for it, word in zip(
                held, w.load(minimum(k + depth, block.last_k) + own_k), strict=True
            ):
                it.value = word
            first = start + own_k * width + token // 4
            # Past K, a window repeats a channel, and zero times that might be NaN.
            with when(k + own_k < block.stop_k) if block.x.access.ragged else nullcontext():
                for at, four in product(range(self.block_k), range(self.tokens // 4)):
                    inputs = shared[first + (at * width + four)]
                    for own, value in zip(sums[4 * four :], inputs, strict=False):
                        add_products(own, [value], [[row[at]] for row in rows])

    @property
    def _fours(self) -> int:
        return self.block_m * self.block_n // 4

    def _written(self, b: Builder) -> list[tuple[Value, Value]]:
        """The tokens and fours of the block that an invocation adds up."""
        firsts = range(0, self._fours, self.invocations)
        return [divmod(b.invocation + first, self.block_n // 4) for first in firsts]


def _elements(b: Builder, reader: DenseReader, row: Value, k: Value, count: int) -> list[Value]:
    """Of one row, a load each."""
    first = reader.start + minimum(row, reader.rows - 1) * reader.row_stride + k * reader.k_stride
    places = [first + reader.k_stride * i for i in range(count)]
    if not reader.access.ragged:
        return [read_element(b, reader.words, reader.access.dtype, at) for at in places]
    inside = [minimum(at, reader.last) for at in places]
    values = [read_element(b, reader.words, reader.access.dtype, at) for at in inside]
    return [select(k + i < reader.k, value, 0.0) for i, value in enumerate(values)]
