"""`repacked` and `split`: the matrix cores, on operands that `to_fragments` has rewritten.

A fragment is one contiguous load, however the operand lay and whatever its type. x goes straight
to registers, and w through two buffers of shared memory. They need cooperative matrices with a
probed element order, and win where the pre-pass is a small part of the work.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import ClassVar

from anygemm.kernels.matmul.dense.cores import DenseOnCores
from anygemm.kernels.matmul.dense.to_fragments import FragmentLayout
from anygemm.kernels.matmul.parts.batch import BatchPlace
from anygemm.kernels.matmul.parts.fragments import (
    Fragments,
    matrix_types,
    order_refusal,
    zero_accumulators,
)
from anygemm.kernels.matmul.parts.output import Output, OutputWriter
from anygemm.kernels.matmul.parts.scaling import unscale_apart
from anygemm.kernels.matmul.parts.strips import StripWriter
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
    typed,
    u32,
    u32x4,
)

_MOST_SPLIT_DEPTH = 64  # the cores cut sums toward zero: by 9e-7 over this much of K on an H200


@dataclass(frozen=True)
class RepackedOperands:
    x: FragmentLayout
    w: FragmentLayout
    y: Output
    f16_subnormals: bool


class _Packed:
    """A workgroup's block of one operand, of which a subgroup takes `rows` from `first_row`."""

    def __init__(
        self, b: Builder, layout: FragmentLayout, item: Index, first_row: Value, rows: int
    ) -> None:
        self._b, self.layout = b, layout
        self._vectors = b.buffer(layout.operand, u32x4)
        self._start = layout.start(b, item, b.workgroup[layout.operand == "w"])
        self.own = first_row // layout.rows * (layout.vectors * layout.lanes) + layout.original(
            b.lane
        )
        self.own_steps = range(0, rows // layout.rows * layout.vectors * layout.lanes, layout.lanes)

    def load(self, k_tile: Value, further: int, own: Value, steps: range) -> list[Value]:
        """Of a later K tile, which may lie past the end."""
        stride = self.layout.k_tile_stride
        at = self._start + own + k_tile * stride
        return [self._vectors[at + (further * stride + step)] for step in steps]

    def matrices(self, vectors: Sequence[Value]) -> list[list[Matrix]]:
        """By tile and plane."""
        layout = self.layout
        of, size = matrix_types(layout.tile)[layout.operand == "w"], len(layout.elements)
        halves = [half for it in vectors for word in it for half in word.bitcast(f16x2)]
        built = [Matrix.build(of, halves[at : at + size]) for at in range(0, len(halves), size)]
        return [built[at : at + layout.planes] for at in range(0, len(built), layout.planes)]

    def exponent(self, row: Value) -> Value:
        if not self.layout.scaled:
            return typed(127, u32)
        return self._vectors.view(u32)[self.layout.exponent_at(self._b, row)]


class _Ring:
    """A subgroup's next few K tiles, in registers."""

    def __init__(self, x: _Packed, first: Value, size: int) -> None:
        self._x = x
        self._held = [[Var(it) for it in x.load(first, i, x.own, x.own_steps)] for i in range(size)]

    def take(self, i: int) -> list[list[Matrix]]:
        return self._x.matrices([it.value for it in self._held[i % len(self._held)]])

    def refill(self, k_tile: Value, i: int) -> None:
        x, size = self._x, len(self._held)
        loaded = x.load(k_tile, i + size, x.own, x.own_steps)
        for held, vector in zip(self._held[i % size], loaded, strict=True):
            held.value = vector


class _Stage:
    """A step of the whole block in shared memory, the next beside it, and a third in registers."""

    def __init__(self, b: Builder, w: _Packed, shared: Memory, first: Value, tiles: int) -> None:
        self._w, self._shared, self._tiles, self._thread = w, shared, tiles, b.invocation
        self._steps = range(0, tiles * w.layout.k_tile_stride, b.program.invocations)
        self._store(first, w.load(first, 0, self._thread, self._steps))
        self._held = [Var(it) for it in w.load(first, tiles, self._thread, self._steps)]

    def _buffer(self, k_tile: Value) -> Value:
        return k_tile // self._tiles % 2 * self._steps.stop

    def _store(self, k_tile: Value, vectors: Sequence[Value]) -> None:
        at = self._buffer(k_tile) + self._thread
        for step, vector in zip(self._steps, vectors, strict=True):
            self._shared[at + step] = vector

    def take(self, k_tile: Value, i: int) -> list[list[Matrix]]:
        w = self._w
        at, first = self._buffer(k_tile) + w.own, i * w.layout.k_tile_stride
        return w.matrices([self._shared[at + (first + step)] for step in w.own_steps])

    def refill(self, k_tile: Value) -> None:
        self._store(k_tile + self._tiles, [it.value for it in self._held])
        loaded = self._w.load(k_tile, 2 * self._tiles, self._thread, self._steps)
        for held, vector in zip(self._held, loaded, strict=True):
            held.value = vector


@dataclass(frozen=True)
class Repacked(DenseOnCores):
    name = "repacked"
    use = "rewrites any operands as f16 fragments first, for large products"
    chunk = 4
    ranges: ClassVar = {"buffers": (2,), "refill": range(8)}
    terms: ClassVar[tuple[tuple[int, int], ...]] = ((0, 0),)  # the planes of x and w in each
    buffers: int = 2
    ahead: int = 2  # K tiles of x
    refill: int = 0  # the K tile of a step after which w's next is stored

    @property
    def along_k(self) -> tuple[bool, bool]:
        return True, True

    def layout(self, operand: str, dtype: str) -> FragmentLayout:
        block = self.block_m if operand == "x" else self.block_n
        planes = 1 + max(map(max, self.terms))
        scaled = dtype == "f32" or planes > 1
        return FragmentLayout(operand, self.tile, self.subgroup_size, block, planes, scaled)

    @property
    def _stage_size(self) -> int:
        return self.block_k // self.tile.k * self.layout("w", "f16").k_tile_stride

    @property
    def shared_bytes(self) -> int:
        return 16 * max(2 * self._stage_size, self.subgroups * self.strip.size)

    def fault(self) -> str | None:
        if fault := super().fault() or order_refusal(self.tile) or self.strip.fault():
            return fault
        fragments = Fragments.of(self.tile)
        sizes = len(fragments.orders.a.elements), len(fragments.orders.b.elements)
        if len(fragments.own_k) % 4 or any(size % 8 for size in sizes):
            return "lanes do not hold whole vectors of this driver's matrices"
        if self._stage_size % self.invocations or self.block_k % (self.ahead * self.tile.k):
            return "a step must be whole vectors for each invocation, and whole turns of x's tiles"
        return "a step has no such K tile" if self.refill * self.tile.k >= self.block_k else None

    def trace(self, b: Builder, operands: RepackedOperands) -> None:
        tile, place, (top, left) = self.tile, BatchPlace(b, operands.y.batched), self.corner(b)
        tiles, shared = self.block_k // tile.k, b.shared("tiles", u32x4, self.shared_bytes // 16)
        x = _Packed(b, operands.x, place.item, top, self.height)
        w = _Packed(b, operands.w, place.item, left, self.width)
        y, share = OutputWriter(b, operands.y), b.param("split_k") // tile.k
        first = place.split * share
        ring, stage = _Ring(x, first, self.ahead), _Stage(b, w, shared, first, tiles)
        accumulators = zero_accumulators(tile, self.height // tile.m, self.width // tile.n)
        with loop(first, minimum(first + share, b.param("k_tiles")), tiles) as k_tile:
            barrier()
            sums = self._open_step(accumulators)
            for i in range(tiles):
                tokens, rows = ring.take(i), stage.take(k_tile, i)
                for (p, q), (j, own) in product(self.terms, enumerate(rows)):
                    for strip, a in zip(sums, tokens, strict=True):
                        strip[j].value = muladd(a[p], own[q], strip[j].value)
                ring.refill(k_tile, i)
                if i == self.refill:
                    stage.refill(k_tile)
            self._close_step(accumulators, sums)

        def unscaler(token: Value, row: Value) -> Callable[[int, Value], Value]:
            of_token = x.exponent(token)
            return lambda i, total: unscale_apart(total, w.exponent(row + i), of_token)

        finish = [unscaler] if operands.x.scaled or operands.w.scaled else []
        self.write_strips(b, y, StripWriter(b, y, shared, self.strip, *finish), accumulators)

    def _open_step(self, accumulators: list[list[Var[Matrix]]]) -> list[list[Var[Matrix]]]:
        """The sums that a step's products go to."""
        return accumulators

    def _close_step(
        self, accumulators: list[list[Var[Matrix]]], sums: list[list[Var[Matrix]]]
    ) -> None:
        pass


@dataclass(frozen=True)
class Split(Repacked):
    """Each operand is a high and a low f16; the product of the two lows is too small to count.

    A step's sums start from zero, and are added to the rest outside the cores.
    """

    name = "split"
    use = "multiplies f32 on the matrix cores, each operand as two f16"
    precision = "split"
    terms: ClassVar = ((1, 0), (0, 1), (0, 0))

    @property
    def chains(self) -> int:
        return self.block_k

    @property
    def accumulators(self) -> float:
        return 2 * super().accumulators

    def fault(self) -> str | None:
        deep = self.block_k > _MOST_SPLIT_DEPTH
        return super().fault() or ("so deep a step would pass the error bound" if deep else None)

    def _open_step(self, accumulators: list[list[Var[Matrix]]]) -> list[list[Var[Matrix]]]:
        return zero_accumulators(self.tile, len(accumulators), len(accumulators[0]))

    def _close_step(
        self, accumulators: list[list[Var[Matrix]]], sums: list[list[Var[Matrix]]]
    ) -> None:
        elements = range(len(Fragments.of(self.tile).orders.sum.elements))
        for strips in zip(accumulators, sums, strict=True):
            for total, own in zip(*strips, strict=True):
                before, part = total.value, own.value
                total.value = Matrix.build(before.type, [before[i] + part[i] for i in elements])
