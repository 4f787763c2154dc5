"""`to_fragments`: the pre-pass that rewrites a dense operand as the matrix cores hold it.

A workgroup takes a tile's rows over one split of K. f32 is read twice: for each row's largest
magnitude, and then to scale it into f16. A lane's share of a tile is neighbours in K, in both
operands alike, whichever places its fragment gives them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

from anygemm.core.caps import MatrixTile
from anygemm.kernels.matmul.dense.base import reader_of
from anygemm.kernels.matmul.dense.chunks import ChunkAccess, DenseReader, as_vector
from anygemm.kernels.matmul.dense.patches import PatchAccess, PatchReader, Pixel
from anygemm.kernels.matmul.parts.batch import BatchPlace
from anygemm.kernels.matmul.parts.fragments import Fragments
from anygemm.kernels.matmul.parts.scaling import exponent_for, factor_of, magnitude_bits
from anygemm.kernels.matmul.parts.weights import WeightReader
from anygemm.lang import (
    Builder,
    Index,
    Program,
    Value,
    Var,
    barrier,
    f32,
    f32x4,
    loop,
    maximum,
    minimum,
    select,
    subgroup_shuffle,
    typed,
    u32,
    u32x4,
    vector,
    when,
)
from anygemm.lang.halves import narrow_pair
from anygemm.lang.tables import lookup, weigh_bits
from anygemm.layouts import Packing

_INFINITY = 0x7F800000


@dataclass(frozen=True)
class FragmentLayout:
    """Vectors of 16 bytes lie as [item][block][K tile][tile of rows][plane][vector][lane].

    Exponents follow, a word each, as [item][split][row].
    """

    operand: str  # x is matrix A, and w is B
    tile: MatrixTile
    lanes: int
    block: int  # rows
    planes: int  # 2 for a high and a low f16
    scaled: bool

    @property
    def rows(self) -> int:
        """Of a tile."""
        return self.tile.m if self.operand == "x" else self.tile.n

    @property
    def elements(self) -> list[tuple[int, int]]:
        """The row and k of each of a lane's elements."""
        orders = Fragments.of(self.tile).orders
        if self.operand == "x":
            return list(orders.a.elements)
        return [(row, k) for k, row in orders.b.elements]

    @property
    def lane_bits(self) -> list[tuple[int, int]]:
        orders = Fragments.of(self.tile).orders
        if self.operand == "x":
            return list(orders.a.lane_bits)
        return [(row, k) for k, row in orders.b.lane_bits]

    @property
    def vectors(self) -> int:
        """Of one lane in one tile, over all planes."""
        return self.planes * len(self.elements) // 8

    @property
    def together(self) -> int:
        """K tiles that a subgroup loads before it uses any. Scaling leaves fewer subgroups."""
        return 4 if self.scaled else 2

    @property
    def k_tile_stride(self) -> int:
        return self.block // self.rows * self.vectors * self.lanes

    def original(self, lane: Value) -> Value:
        """The first of the lanes that hold the same elements as this one."""
        copies = sum(1 << bit for bit, step in enumerate(self.lane_bits) if step == (0, 0))
        return lane - (lane & copies) if copies else lane

    def _blocks(self, b: Builder) -> Value:
        return (b.param("m" if self.operand == "x" else "n") + (self.block - 1)) // self.block

    def start(self, b: Builder, item: Index, block: Value) -> Value:
        return (self._blocks(b) * item + block) * b.param("k_tiles") * self.k_tile_stride

    def exponent_at(self, b: Builder, row: Value) -> Value:
        """For the item and split that the grid's z axis names."""
        first = b.param(f"{self.operand}_scales")
        return first + self._blocks(b) * self.block * b.workgroup[2] + row


@dataclass(frozen=True)
class ToFragments:
    """The grid is (tiles of rows, parts, batch × splits). Only unscaled K is cut into parts."""

    name = "to_fragments"
    layout: FragmentLayout
    access: ChunkAccess | PatchAccess | Packing  # along K, or a slab of F32
    batched: bool
    subgroups: int
    f16_subnormals: bool

    def program(self) -> Program:
        lanes = self.layout.lanes
        with Builder(
            self.name,
            self.subgroups * lanes,
            subgroup_size=lanes,
            f16_subnormals=self.f16_subnormals,
        ) as b:
            self._trace(b)
        return b.program

    def _trace(self, b: Builder) -> None:
        layout, fragments = self.layout, Fragments.of(self.layout.tile)
        place, depth = BatchPlace(b, self.batched), layout.tile.k
        reader = (
            WeightReader(b, self.access)
            if isinstance(self.access, Packing)
            else reader_of(b, layout.operand, self.access, place)
        )
        packed = b.buffer("packed", u32x4, writable=True)
        lines, share = sorted({row for row, _ in layout.elements}), len(fragments.own_k)
        top = b.workgroup[0] * layout.rows
        top += weigh_bits(b.lane, [row for row, _ in layout.lane_bits])
        holder = fragments.lane_in_row if layout.operand == "x" else fragments.lane_in_column
        own_k = typed(holder(b.lane), u32) * share
        quads = [
            [_quad_reader(b, reader, top + line, own_k + at) for at in range(0, share, 4)]
            for line in lines
        ]

        def tiles(first: Value) -> list[tuple[Value, list[list[Value]]]]:
            """Some K tiles, each with the lane's values by row."""
            ks = [first + i * self.subgroups * depth for i in range(layout.together)]
            return [(k, [[it for quad in row for it in quad(k)] for row in quads]) for k in ks]

        step, begin = layout.together * self.subgroups * depth, place.split * b.param("split_k")
        stop = minimum(begin + b.param("split_k"), b.param("k_tiles") * depth)
        begin += b.subgroup * depth + b.workgroup[1] * step
        factors: list[Value] = []
        if layout.scaled:
            largest = [Var(typed(0, u32)) for _ in lines]
            with loop(begin, stop, step) as first:
                for _, values in tiles(first):
                    for most, own in zip(largest, values, strict=True):
                        most.value = reduce(maximum, map(magnitude_bits, own), most.value)
            exponents = map(exponent_for, self._over_workgroup(b, [it.value for it in largest]))
            for line, exponent in zip(lines, exponents, strict=True):
                factors.append(factor_of(exponent))
                with when(b.subgroup.eq(0) & own_k.eq(0) & layout.original(b.lane).eq(b.lane)):
                    packed.view(u32)[layout.exponent_at(b, top + line)] = exponent

        block, within = divmod(b.workgroup[0], layout.block // layout.rows)
        start = layout.start(b, place.item, block) + within * (layout.vectors * layout.lanes)
        places = [(lines.index(row), fragments.own_k.index(k)) for row, k in layout.elements]
        with loop(begin, stop, b.param("parts") * step) as first:
            for k, values in tiles(first):
                planes = [
                    self._planes(values[row][at], factors[row]) if factors else [values[row][at]]
                    for row, at in places
                ]
                halves = [half for plane in zip(*planes, strict=True) for half in plane]
                pairs = zip(halves[::2], halves[1::2], strict=True)
                words = [narrow_pair(*pair, self.f16_subnormals) for pair in pairs]
                at = start + k // depth * layout.k_tile_stride + b.lane
                with when(k < stop):
                    for i in range(layout.vectors):
                        packed[at + i * layout.lanes] = vector(words[4 * i : 4 * i + 4])

    def _over_workgroup(self, b: Builder, largest: Sequence[Value]) -> Sequence[Value]:
        lanes = self.layout.lanes
        for bit, (_, k) in enumerate(self.layout.lane_bits):
            if k:
                largest = [maximum(it, subgroup_shuffle(it, b.lane ^ 1 << bit)) for it in largest]
        if self.subgroups == 1:
            return largest
        threads = self.subgroups * lanes
        shared = b.shared("maxima", u32, len(largest) * threads)
        for i, own in enumerate(largest):
            shared[b.subgroup * lanes + b.lane + i * threads] = own
        barrier()
        return [
            reduce(
                maximum, (shared[b.lane + (i * threads + at)] for at in range(0, threads, lanes))
            )
            for i in range(len(largest))
        ]

    def _planes(self, value: Value, factor: Value) -> list[Value]:
        """Each has the value's sign and is zero only if it is, so inf times each is inf times it.

        That is why the high one is cut toward zero.
        """
        scaled = abs(value) * factor
        planes = [scaled]
        if self.layout.planes == 2:
            high = (scaled.bitcast(u32) & 0xFFFFE000).bitcast(f32)
            planes = [high, select(magnitude_bits(scaled) < _INFINITY, scaled - high, high)]
        least = typed(127 - (24 if self.f16_subnormals else 14) << 23, u32)
        least, sign = select(magnitude_bits(value).eq(0), 0, least), value.bitcast(u32) & 1 << 31
        return [(maximum(it.bitcast(u32), least) | sign).bitcast(f32) for it in planes]


def _quad_reader(
    b: Builder, reader: DenseReader | PatchReader | WeightReader, row: Value, own_k: Value
) -> Callable[[Value], list[Value]]:
    """Four neighbours in K of a row, from `own_k` past a given k."""
    if isinstance(reader, WeightReader):
        return lambda k: _stored_quad(b, reader, row, k + own_k)
    if isinstance(reader, DenseReader):
        chunk = reader.chunk(row, own_k, 4)
        return lambda k: list(chunk.finish(chunk.load(k), k))
    pixel, dtype = Pixel(reader, row), reader.access.dtype

    def gathered(k: Value) -> list[Value]:
        words = []
        for at in (k + own_k + i for i in range(4)):
            tap = reader.tap_at(at)
            words.append(select(at < reader.k, pixel.element(pixel.load(tap), tap), 0))
        if dtype == "f16":
            words = [words[i] | words[i + 1] << 16 for i in (0, 2)]
        return list(as_vector(words, dtype, 4, reader.keeps_subnormals))

    return gathered


def _stored_quad(b: Builder, slab: WeightReader, row: Value, k: Value) -> list[Value]:
    """Of an F32 weight, counted from the corner of the dispatch's box. Each field is one quad."""
    packing, exists, height = slab.packing, k < b.param("k"), slab.packing.layout.tile_rows
    places = [packing.placements[field.name] for field in slab.format.fields]
    starts = [it.starts[run] // 16 for run in range(len(slab.format.run_starts)) for it in places]
    down, line = divmod(minimum(row, slab.rows - 1) + b.param("first_row"), height)
    block, quad = divmod((k + b.param("first_k")) // 4, len(starts))
    tile = minimum(block, slab.blocks - 1) * b.param("block_stride") + down * b.param("tile_stride")
    at = tile * (packing.tile_bytes // 16) + line * (places[0].row_stride // 16)
    return [select(exists, it, 0.0) for it in slab.words.view(f32x4)[at + lookup(starts, quad)]]
