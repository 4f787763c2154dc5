"""`direct` for dense f16: x goes from memory straight into fragments, and sums straight out.

Only w passes through shared memory, which leaves room for deeper steps or more workgroups. A lane
loads eight neighbours of K, though its fragments hold scattered ones; w's K is shuffled to match.
It needs cooperative matrices with a probed element order, and wants x to lie along K.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from anygemm.kernels.matmul.dense.base import Block, DenseOperands
from anygemm.kernels.matmul.dense.chunks import Chunk
from anygemm.kernels.matmul.dense.cores import DenseOnCores, Lines, ShuffledLines
from anygemm.kernels.matmul.dense.prefetch import HeldChunk, Prefetcher
from anygemm.kernels.matmul.parts.fragments import (
    Fragments,
    order_refusal,
    zero_accumulators,
)
from anygemm.lang import (
    Builder,
    Matrix,
    Var,
    barrier,
    f16x2,
    loop,
    muladd,
    select,
    subgroup_shuffle,
    typed,
    u32,
    u32x4,
)

_NEXT_PAIR = (0, 2)  # the step between two lanes that hold four neighbouring sums


@dataclass(frozen=True)
class DenseDirect(DenseOnCores):
    """With two buffers, w is stored a step early, which takes that off the path to the barrier."""

    name = "direct"
    use = "loads f16 x straight into matrix fragments, if x lies along K"

    @property
    def along_k(self) -> tuple[bool, None]:
        return True, None

    @property
    def shared_bytes(self) -> int:
        return 16 * self.buffers * Lines(self.block_n, self.block_k).size

    def fault(self) -> str | None:
        if fault := super().fault() or order_refusal(self.tile):
            return fault
        fragments = Fragments.of(self.tile)
        order = fragments.orders.sum
        if fragments.octets_together > 1 or self.block_k % (8 * fragments.lanes):
            return "lanes do not hold whole octets of a step in this driver's matrices"
        if (0, 1) not in order.elements or _NEXT_PAIR not in order.lane_bits:
            return "lanes do not hold neighbouring sums in this driver's matrices"
        in_a_row = self.width // self.tile.n * sum(not token for token, _ in order.elements)
        if (0, 0) in order.lane_bits or in_a_row % 4:
            return "each lane must own an even number of pairs of sums"
        return None

    def trace(self, b: Builder, operands: DenseOperands) -> None:
        block, tile, depth = Block(b, self, operands), self.tile, self.block_k
        fragments, (top, left) = Fragments.of(tile), self.corner(b)
        lines = ShuffledLines(Lines(self.block_n, depth, operands.w.along_k), fragments)
        shared, size = b.shared("w_tiles", u32x4, self.shared_bytes // 16), lines.lines.size
        first_w = Prefetcher(block, block.w, block.first_row, self.block_n, b.invocation)
        tokens = fragments.rows(b.lane, block.first_token + top, self.height // tile.m)
        own_k = fragments.lane_in_row(b.lane) * 8
        x = {
            at: [HeldChunk(block, Chunk(block.x, row.number, own_k + at, 8)) for row in tokens]
            for at in range(0, depth, 8 * fragments.lanes)
        }
        w, lead = first_w, depth * (self.buffers - 1)
        if lead:
            w = Prefetcher(block, block.w, block.first_row, self.block_n, b.invocation, lead)
            first_w.store(block.first_k, shared, 0, lines.place)
        accumulators = zero_accumulators(tile, self.height // tile.m, self.width // tile.n)
        with loop(block.first_k, block.stop_k, depth) as k:
            start = (k - block.first_k) // depth % 2 * size if lead else 0
            barrier()
            w.store(k + lead, shared, size - start if lead else 0, lines.place)
            if not lead:
                barrier()
            w.fetch(k + (lead + depth))
            for at, chunks in x.items():
                pairs = [[word.bitcast(f16x2) for word in held.take(k)] for held in chunks]
                for held in chunks:
                    held.fetch(k + depth)
                a_tiles = fragments.a_tiles(pairs)
                for j in range(self.width // tile.n):
                    b_tiles = lines.load(shared, start, left + j * tile.n, at, b.lane)
                    for step, rows in enumerate(b_tiles):
                        for strip, a in zip(accumulators, a_tiles, strict=True):
                            strip[j].value = muladd(a[step], rows, strip[j].value)
        for _ in block.y.by_bounds(self.block_m, self.block_n):
            self._write(b, block, accumulators)

    def _write(
        self, b: Builder, block: Block, accumulators: Sequence[Sequence[Var[Matrix]]]
    ) -> None:
        """Two lanes swap a pair of sums each, which gives both four neighbours to store."""
        fragments, (top, left) = Fragments.of(self.tile), self.corner(b)
        bit = 1 << fragments.orders.sum.lane_bits.index(_NEXT_PAIR)
        second = (b.lane & bit).ne(0)
        down, across = fragments.sum_origin(b.lane - (b.lane & bit))
        own = {
            (token, row): total for token, row, total in fragments.own_accumulators(accumulators)
        }
        firsts = sorted(own)[::2]
        for (token, near), (_, far) in zip(firsts[::2], firsts[1::2], strict=True):
            pairs = [(own[token, near + i], own[token, far + i]) for i in (0, 1)]
            got = [subgroup_shuffle(select(second, *pair), b.lane ^ bit) for pair in pairs]
            block.y.write_four(
                block.first_token + top + down + token,
                block.first_row + left + across + select(second, typed(far, u32), near),
                [select(second, got[i], pairs[i][0]) for i in (0, 1)]
                + [select(second, pairs[i][1], got[i]) for i in (0, 1)],
            )
