"""`streamed`: for products that memory bounds, which would leave most of a tile idle.

An invocation sums a *cell* of a few tokens by a few rows in f32, straight from memory. Cells are
numbered through the whole batch, so a workgroup may take many tiny matrices. `k_lanes` invocations
share a cell's K, and add up through shared memory. It needs nothing optional, and takes any types.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from anygemm.kernels.matmul.base import SWITCH
from anygemm.kernels.matmul.dense.base import Block, DenseKernel, DenseOperands
from anygemm.kernels.matmul.dense.panel import Panel
from anygemm.kernels.matmul.parts.batch import BatchPlace
from anygemm.lang import Builder, Value, Var, barrier, f32, fma, loop, minimum, typed, when

_RADIX = 8  # sums that one invocation adds between two barriers


@dataclass(frozen=True)
class Streamed(DenseKernel):
    """The block is a cell. The grid is (groups of cells, 1, splits)."""

    name = "streamed"
    use = "reads operands straight from memory, for thin or tiny matrices"
    is_plain = spans_batch = True
    ranges: ClassVar = {"k_lanes": [1 << bit for bit in range(11)], "k_first": SWITCH}
    k_lanes: int = 1
    k_first: int = 0  # 1 gives neighbouring invocations neighbouring K, and 0 neighbouring cells
    quads: int = 1  # of K, for each invocation in a step
    threads: int = 128

    @property
    def along_k(self) -> tuple[bool | None, bool | None]:
        return True if self.block_m % 4 else None, True if self.block_n % 4 else None

    @property
    def depth(self) -> int:
        return 4 * self.quads * self.k_lanes

    @property
    def chains(self) -> int:
        return self.k_lanes

    @property
    def invocations(self) -> int:
        return self.threads

    @property
    def accumulators(self) -> float:
        return self.block_m * self.block_n

    @property
    def shared_bytes(self) -> int:
        return 4 * self.threads * self.block_m * self.block_n if self.k_lanes > 1 else 0

    def fault(self) -> str | None:
        return "k_lanes must divide the threads" if self.threads % self.k_lanes else None

    def grid(self, m: int, n: int, items: int, splits: int) -> tuple[int, int, int]:
        cells = items * -(-m // self.block_m) * -(-n // self.block_n)
        return -(-cells * self.k_lanes // self.threads), 1, splits

    def trace(self, b: Builder, operands: DenseOperands) -> None:
        tokens, rows, cells = self.block_m, self.block_n, self.threads // self.k_lanes
        if self.k_first:
            cell, k_lane = divmod(b.invocation, self.k_lanes)
        else:
            k_lane, cell = divmod(b.invocation, cells)
        line, across = divmod(b.workgroup[0] * cells + cell, (b.param("n") + (rows - 1)) // rows)
        item, down = divmod(line, (b.param("m") + (tokens - 1)) // tokens)
        items = b.param("batch") if operands.y.batched else typed(1, item.type)
        place = BatchPlace(b, operands.y.batched, minimum(item, items - 1))
        block, token, row = Block(b, self, operands, place), down * tokens, across * rows

        quads = [(k_lane + i * self.k_lanes) * 4 for i in range(self.quads)]
        places = [k + i for k in quads for i in range(4)]
        panels = Panel(block.x, token, tokens, places), Panel(block.w, row, rows, places)
        sums = [Var(typed(0.0, f32)) for _ in range(tokens * rows)]
        with loop(block.first_k, block.stop_k, self.depth) as k:
            words = [panel.load(k) for panel in panels]
            x, w = (panel.finish(own, k) for panel, own in zip(panels, words, strict=True))
            for at in range(4 * self.quads):
                for i, total in enumerate(sums):
                    total.value = fma(x[i // rows][at], w[i % rows][at], total.value)

        if self.k_lanes > 1:
            self._add_lanes(b, sums, k_lane, 1 if self.k_first else cells)
        with when(k_lane.eq(0) & (item < items)):
            for i in range(tokens):
                totals = [total.value for total in sums[i * rows : (i + 1) * rows]]
                for at in range(0, rows, 1 if rows % 4 else 4):
                    if rows % 4:
                        block.y.write(token + i, row + at, totals[at])
                    else:
                        block.y.write_four(token + i, row + at, totals[at : at + 4])

    def _add_lanes(self, b: Builder, sums: Sequence[Var[Value]], k_lane: Value, apart: int) -> None:
        """Leaves the totals with a cell's first lane. Its lanes are `apart` invocations apart."""
        shared = b.shared("sums", f32, self.shared_bytes // 4)
        slots = [b.invocation + i * self.threads for i in range(len(sums))]
        lanes = self.k_lanes
        while lanes > 1:
            kept = max(lanes // _RADIX, 1)
            with when((k_lane >= kept) & (k_lane < lanes)):
                for slot, total in zip(slots, sums, strict=True):
                    shared[slot] = total.value
            barrier()
            with when(k_lane < kept):
                for slot, total in zip(slots, sums, strict=True):
                    others = (shared[slot + at * apart] for at in range(kept, lanes, kept))
                    total.value = sum(others, total.value)
            lanes = kept
