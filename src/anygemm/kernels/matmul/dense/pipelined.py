"""`pipelined`: aligned f16 as NumPy lays it out, with x along K and w along N.

Tokens are matrix B, so a lane's load of x is whole fragments as it comes. w is A, which matrix
loads transpose out of shared memory. Beside the products, every instruction costs time, so the loop
has no mask: a ragged step of K goes first, and is loaded before it. It needs cooperative matrices
with a probed element order.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from math import gcd
from typing import ClassVar

from anygemm.kernels.matmul.base import PREFETCH, SWITCH
from anygemm.kernels.matmul.dense.base import Block, DenseOperands
from anygemm.kernels.matmul.dense.chunks import DenseReader
from anygemm.kernels.matmul.dense.cores import DenseOnCores, Lines, ShuffledLines
from anygemm.kernels.matmul.parts.fragments import (
    Fragments,
    matrix_types,
    order_refusal,
    zero_accumulators,
)
from anygemm.kernels.matmul.parts.strips import Strip, StripWriter
from anygemm.lang import (
    Builder,
    Index,
    Matrix,
    Memory,
    Value,
    Var,
    barrier,
    f16x2,
    loop,
    minimum,
    muladd,
    select,
    typed,
    u32,
    u32x4,
)
from anygemm.lang.tables import weigh_bits

_STRIP_SUMS = 1024


class _Octets:
    """An invocation's loads from one row of x, or from eight rows of w, `own_k` into each step."""

    def __init__(self, reader: DenseReader, row: Value, own_k: Value) -> None:
        self._reader, self._own_k, self._vectors = reader, own_k, reader.words.view(u32x4)
        self._last_k = reader.k - (8 if reader.access.along_k else 1)
        if reader.access.along_k:
            first = reader.start >> 3
            self._row = first + minimum(row, reader.rows - 1) * (reader.row_stride >> 3)
        else:
            self._row = reader.start + minimum(row, reader.rows - 8) >> 3
        self._own = self._row + self._down(own_k)

    def _down(self, k: Value) -> Value:
        return k >> 3 if self._reader.access.along_k else k * (self._reader.k_stride >> 3)

    def load(self, k: Value, further: int) -> Value:
        """From a step that is wholly inside K."""
        if self._reader.access.along_k:
            return self._vectors.at_sum(self._down(k), self._own, further // 8)
        return self._vectors.at_sum(self._down(k + further), self._own)

    def load_first(self, k: Value, further: int) -> Value:
        if not self._reader.access.ragged:
            return self.load(k, further)
        own = k + self._own_k + further
        loaded = self._vectors[self._row + self._down(minimum(own, self._last_k))]
        return select(own < self._reader.k, loaded, 0)


class _Stage:
    """w's steps, on their way through two buffers of shared memory."""

    def __init__(self, b: Builder, kernel: "Pipelined", block: Block, shared: Memory) -> None:
        self._lines = ShuffledLines(kernel.lines, Fragments.of(kernel.tile))
        self._shared, self._left = shared, kernel.corner(b)[1]
        line, octet = divmod(b.invocation, kernel.block_n // 8)
        assert isinstance(block.w, DenseReader)
        self._octets = _Octets(block.w, block.first_row + octet * 8, line)
        self._place = self._lines.place(line, octet)
        self._turns = range(0, kernel.block_k, kernel.lines_at_once)

    def load(self, k: Value) -> list[Value]:
        return [self._octets.load(k, at) for at in self._turns]

    def load_first(self, k: Value) -> list[Value]:
        return [self._octets.load_first(k, at) for at in self._turns]

    def store(self, octets: Sequence[Value], start: Index) -> None:
        for at, octet in zip(self._turns, octets, strict=True):
            further = self._lines.moved(at) * self._lines.lines.stride
            self._shared[self._place + start + further] = octet

    def tile(self, start: Index, k: int, row: int) -> Matrix:
        lines, a_type = self._lines.lines, matrix_types(self._lines.fragments.tile)[0]
        at = self._left // 8 + start + (k * lines.stride + row // 8)
        return self._shared.load_matrix(a_type, at, lines.stride, column_major=True)


class _Tokens:
    """A subgroup's x for one step, in *groups* of K, of an octet for each lane of a token."""

    def __init__(self, b: Builder, kernel: "Pipelined", block: Block, k: Value) -> None:
        self._fragments = fragments = Fragments.of(kernel.tile)
        order, self.group = fragments.orders.b, 8 * fragments.lanes
        self._own = sorted({token for _, token in order.elements})
        first = block.first_token + kernel.corner(b)[0]
        first += weigh_bits(b.lane, [token for _, token in order.lane_bits])
        own_k = typed(fragments.lane_in_column(b.lane), u32) * 8
        self._rows = [
            _Octets(block.x, first + (top + token), own_k)
            for top, token in product(range(0, kernel.height, kernel.tile.n), self._own)
        ]
        self._held = {
            at: [Var(it) for it in [row.load_first(k, at) for row in self._rows]]
            for at in range(0, kernel.block_k, self.group)
        }

    def tiles(self, k: int) -> list[Matrix]:
        octets = [it.value for it in self._held[k - k % self.group]]
        fragments = self._fragments
        first = k % self.group // fragments.tile.k * len(fragments.own_k)
        halves = [[half for word in it for half in word.bitcast(f16x2)] for it in octets]
        places = [
            (self._own.index(token), first + fragments.own_k.index(at))
            for at, token in fragments.orders.b.elements
        ]
        b_type = matrix_types(fragments.tile)[1]
        return [
            Matrix.build(b_type, [halves[top + token][at] for token, at in places])
            for top in range(0, len(halves), len(self._own))
        ]

    def refill(self, k: Value, at: int) -> None:
        loaded = [row.load(k, at) for row in self._rows]
        for held, it in zip(self._held[at], loaded, strict=True):
            held.value = it


@dataclass(frozen=True)
class Pipelined(DenseOnCores):
    """With one buffer there is no loop, and so half the registers, for a K of one step."""

    name = "pipelined"
    use = "multiplies aligned f16 with the fewest instructions, if x lies along K and w along N"
    ranges: ClassVar = {"buffers": (1, 2), "ahead": PREFETCH, "early": SWITCH, "band": range(65)}
    block_k: int = 64
    buffers: int = 2
    ahead: int = 0  # tiles of w that are in registers before their turn, even across a barrier
    early: int = 0  # 1 loads w a step before it is stored, for steps shorter than memory's latency
    band: int = 0  # blocks of tokens that go through all of w before the next start; 0 is all

    @property
    def along_k(self) -> tuple[bool, bool]:
        return True, False

    @property
    def lines(self) -> Lines:
        return Lines(self.block_n, self.block_k, along_k=False)

    @property
    def lines_at_once(self) -> int:
        return self.invocations * 8 // self.block_n

    @property
    def strip(self) -> Strip:
        rows = gcd(self.width, _STRIP_SUMS // self.tile.n)
        return Strip(self.tile.n, rows, self.subgroup_size)

    @property
    def shared_bytes(self) -> int:
        return 16 * max(self.buffers * self.lines.size, self.subgroups * self.strip.size)

    @property
    def _turns(self) -> list[tuple[int, int]]:
        """The k and row of each tile of w that a subgroup takes in a step."""
        tile = self.tile
        return [*product(range(0, self.block_k, tile.k), range(0, self.width, tile.m))]

    def corner(self, b: Builder) -> tuple[Value, Value]:
        if self.width == self.block_n:
            return b.subgroup * self.height, typed(0, u32)
        return super().corner(b)

    def _banded(self, b: Builder) -> tuple[Value, Value, Value]:
        """Workgroups that run together share a band's x. Each band turns back over the last's w."""
        down, across, item = b.workgroup
        tall, wide = (b.param("m") - 1) // self.block_m + 1, (b.param("n") - 1) // self.block_n + 1
        band, within = divmod(down + across * tall, wide * self.band)
        across, down = divmod(within, minimum(tall - band * self.band, self.band))
        across = select((band & 1).eq(1), wide - 1 - across, across)
        return band * self.band + down, across, item

    def fault(self) -> str | None:
        tile, lines = self.tile, self.lines_at_once
        if fault := order_refusal(tile):
            return fault
        across, odd = divmod(self.subgroups, self.subgroups_m)
        if odd or self.block_m % (self.subgroups_m * tile.n) or self.block_n % (across * tile.m):
            return "each subgroup must get whole tiles"
        fragments = Fragments.of(tile)
        if fragments.octets_together > 1 or self.block_k % (8 * fragments.lanes) or tile.m % 8:
            return "lanes do not hold whole octets of a step in this driver's matrices"
        if (
            lines * self.block_n != 8 * self.invocations
            or lines & lines - 1
            or self.block_k % lines
        ):
            return "a step of w must be whole loads of a power of two of lines"
        if self.ahead >= len(self._turns):
            return "a step has too few tiles of w to load so many ahead"
        return self.strip.fault()

    def trace(self, b: Builder, operands: DenseOperands) -> None:
        if self.band:
            b.workgroup = self._banded(b)
        block, tile = Block(b, self, operands), self.tile
        shared = b.shared("w_tiles", u32x4, self.shared_bytes // 16)
        first_k = block.last_k if operands.x.ragged else block.first_k
        w = _Stage(b, self, block, shared)
        first_w, x = w.load_first(first_k), _Tokens(b, self, block, first_k)
        sums = zero_accumulators(tile, self.width // tile.m, self.height // tile.n)
        if self.buffers == 2:
            self._run_steps(block, w, first_w, x, sums)
        else:
            w.store(first_w, 0)
            barrier()
            for k, row in self._turns:
                _multiply(sums[row // tile.m], w.tile(0, k, row), x.tiles(k))

        (top, left), wide = self.corner(b), self.strip.rows
        writer = StripWriter(b, block.y, shared, self.strip)
        for _ in block.y.by_bounds(self.block_m, self.block_n):
            for down, row in product(range(0, self.height, tile.n), range(0, self.width, wide)):
                own = range(0, wide, tile.m)
                tiles = {at: sums[(row + at) // tile.m][down // tile.n].value for at in own}
                token = block.first_token + top + down
                writer.write(tiles, token, block.first_row + left + row, by_row=True)

    def _run_steps(
        self,
        block: Block,
        w: _Stage,
        first_w: Sequence[Value],
        x: _Tokens,
        sums: Sequence[Sequence[Var[Matrix]]],
    ) -> None:
        depth, size, turns, ahead = self.block_k, self.lines.size, self._turns, self.ahead
        lag, last = depth * block.x.access.ragged, block.x.k - depth

        def later(k: Value, steps: int) -> Value:
            """Past the end, any step will do."""
            wanted = k + (steps * depth - lag)
            return select(wanted < last, wanted, last)

        held = [Var(it) for it in w.load(later(block.first_k, 1))] if self.early else []
        start = block.first_k // depth % 2 * size
        w.store(first_w, start)
        if ahead:
            barrier()
        carried = [Var(w.tile(start, *turn)) for turn in turns[:ahead]]
        storing = 0 if self.early else len(turns) - ahead - 1
        with loop(block.first_k, block.stop_k, depth) as k:
            start = k // depth % 2 * size
            following, tiles = size - start, [it.value for it in carried]
            if not ahead:
                barrier()
            octets = [it.value for it in held] if self.early else w.load(later(k, 1))
            for i, (at, row) in enumerate(turns):
                if i + ahead < len(turns):
                    tiles.append(w.tile(start, *turns[i + ahead]))
                else:
                    if i + ahead == len(turns):
                        barrier()
                    first = i + ahead - len(turns)
                    carried[first].value = w.tile(following, *turns[first])
                if not row:
                    tokens = x.tiles(at)
                way = -1 if i % 2 else 1  # back and forth, so that neighbours share an operand
                _multiply(sums[row // self.tile.m][::way], tiles[i], tokens[::way])
                if i == storing:
                    w.store(octets, following)
                    for it, octet in zip(held, w.load(later(k, 2)) if held else (), strict=True):
                        it.value = octet
                if row + self.tile.m == self.width and not (at + self.tile.k) % x.group:
                    x.refill(later(k, 1), at - at % x.group)


def _multiply(sums: Sequence[Var[Matrix]], rows: Matrix, tokens: Sequence[Matrix]) -> None:
    for total, own in zip(sums, tokens, strict=True):
        total.value = muladd(rows, own, total.value)
