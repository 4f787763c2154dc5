"""`subgroup16`: f32 sums with few registers, for GPUs on which larger tiles spill.

Eight groups of 16 lanes share a tile of w, 64 rows by 16 of K, double-buffered in shared memory.
A group owns 4 or 8 tokens and a lane four rows. The lanes load the tokens together, four of K each,
and pass them round by shuffles. In subgroups under 16 lanes, each subgroup of a group does that
for itself. It needs subgroup shuffles.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import ClassVar

from anygemm.core.caps import Caps
from anygemm.kernels.matmul.dense.base import Block, DenseKernel, DenseOperands
from anygemm.kernels.matmul.dense.chunks import Chunk
from anygemm.kernels.matmul.dense.prefetch import Prefetcher
from anygemm.kernels.matmul.parts.registers import add_products
from anygemm.lang import (
    Builder,
    Index,
    Var,
    barrier,
    f32,
    f32x4,
    loop,
    minimum,
    subgroup_shuffle,
    typed,
)

_GROUPS, _LANES, _DEPTH = 8, 16, 16
_TILE = _DEPTH * _LANES  # vectors of w


@dataclass(frozen=True)
class Subgroup16(DenseKernel):
    name = "subgroup16"
    use = "needs few registers; published, not measured here, to win on Arc Alchemist"
    ranges: ClassVar = {"subgroup_size": (0, 4, 8, 16, 32, 64, 128)}
    subgroup_size: int = 0  # 0 where it cannot be pinned: the shader then reads it

    @property
    def along_k(self) -> tuple[bool, bool]:
        return True, False

    @property
    def depth(self) -> int:
        return _DEPTH

    @property
    def invocations(self) -> int:
        return _GROUPS * _LANES

    @property
    def shared_bytes(self) -> int:
        return 2 * 16 * _TILE

    def fault(self) -> str | None:
        if self.block_m not in (4 * _GROUPS, 8 * _GROUPS) or self.block_n != 4 * _LANES:
            return "the block is 32 or 64 tokens by 64 rows"
        return None

    def refusal(self, caps: Caps) -> str | None:
        size = self.subgroup_size
        if (size or caps.subgroup_size or 0) < 4:
            return "the device has no subgroups of 4 lanes or more, or they are disabled"
        if size and (
            size not in caps.pinnable_sizes or self.invocations // size > caps.max_subgroups
        ):
            return f"the device cannot run {self.invocations} invocations in subgroups of {size}"
        return super().refusal(caps)

    def builder(self, f16_subnormals: bool) -> Builder:
        size = self.subgroup_size or None
        return Builder(
            self.name, self.invocations, subgroup_size=size, f16_subnormals=f16_subnormals
        )

    def trace(self, b: Builder, operands: DenseOperands) -> None:
        block, tokens = Block(b, self, operands), self.block_m // _GROUPS
        size = self.subgroup_size or b.subgroup_size
        thread = b.subgroup * size + b.lane
        column, first_token = thread % _LANES, block.first_token + thread // _LANES * tokens
        # A team is the lanes that shuffle together; member 4q + t loads quad q of token t.
        team = min(size, _LANES) if isinstance(size, int) else minimum(size, _LANES)
        member, quads = b.lane & team - 1, team // 4

        shared = b.shared("w_tiles", f32x4, 2 * _TILE)
        w = Prefetcher(block, block.w, block.first_row, self.block_n, thread)
        accumulators = [[Var(typed(0.0, f32)) for _ in range(4)] for _ in range(tokens)]
        with loop(block.first_k, block.stop_k, _DEPTH) as k:
            start = k // _DEPTH % 2 * _TILE
            w.store(k, shared, start, lambda line, quad: line * _LANES + quad)
            barrier()
            w.fetch(k + _DEPTH)
            for iteration in _counted(4, quads):
                with iteration as first_quad:
                    own_k = (member // 4 + first_quad) * 4
                    chunks = [
                        Chunk(block.x, first_token + member % 4 + i, own_k, 4)
                        for i in range(0, tokens, 4)
                    ]
                    held = [chunk.finish(chunk.load(k), k) for chunk in chunks]
                    for step in _counted(quads, 1):
                        with step as quad:
                            at = start + column + (first_quad + quad) * 4 * _LANES
                            rows = list(
                                zip(*(shared[at + i * _LANES] for i in range(4)), strict=True)
                            )
                            for token, token_accumulators in enumerate(accumulators):
                                holder = b.lane - member + (quad * 4 + token % 4)
                                add_products(
                                    token_accumulators,
                                    list(subgroup_shuffle(held[token // 4], holder)),
                                    rows,
                                )

        for token, token_accumulators in enumerate(accumulators):
            totals = [total.value for total in token_accumulators]
            block.y.write_four(first_token + token, block.first_row + column * 4, totals)


def _counted(stop: Index, step: Index) -> Iterator[AbstractContextManager[Index]]:
    """A loop from 0: unrolled if its bounds are known while tracing, and else run on the device."""
    if isinstance(stop, int) and isinstance(step, int):
        yield from map(nullcontext, range(0, stop, step))
    else:
        yield loop(0, stop, step)
