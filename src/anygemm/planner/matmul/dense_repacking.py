"""The schedule of the dense kernels that read their operands from scratch, as fragments."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from anygemm.core.caps import Caps
from anygemm.core.errors import SizeError
from anygemm.core.ops.matmul import Dense, DenseMatmul, QuantizedMatmul, Strided
from anygemm.core.plan import Dispatch, Extent
from anygemm.formats import FORMATS
from anygemm.kernels.matmul.base import Product
from anygemm.kernels.matmul.dense.chunks import ChunkAccess
from anygemm.kernels.matmul.dense.patches import PatchAccess
from anygemm.kernels.matmul.dense.repacked import Repacked, RepackedOperands
from anygemm.kernels.matmul.dense.to_fragments import FragmentLayout, ToFragments
from anygemm.kernels.matmul.parts.output import Output
from anygemm.kernels.matmul.parts.weights import slab_params
from anygemm.layouts import Packing, find_packing
from anygemm.planner.cutting import MOST_SCRATCH_BYTES, Window, binding_room
from anygemm.planner.devices import processors
from anygemm.planner.family import Choice, Listed, Schedule
from anygemm.planner.matmul.dense_schedule import Box, DenseSchedule

_Source = tuple[ChunkAccess | PatchAccess | Packing, Window]
_ROWS = {"x": "m", "w": "n"}
_STEPS_AHEAD = 2  # that a kernel loads past the end
_SUBGROUPS = 32  # for each multiprocessor, to keep memory busy


class RepackingSchedule(DenseSchedule):
    """Each box's x and w are rewritten first. In scratch they follow the partial results."""

    _kernel: Repacked

    def _layout(self, name: str) -> FragmentLayout:
        return self._kernel.layout(name, self._operands[name].dtype)

    def _k_tiles(self, k: int) -> int:
        return -(-k // self._kernel.depth) * self._kernel.depth // self._kernel.tile.k

    def _bytes(self, name: str) -> tuple[int, int]:
        """Of an operand's fragments, and of those with its exponents."""
        layout, piece = self._layout(name), self._piece
        blocks = piece["outer"] * piece["inner"] * -(-piece[_ROWS[name]] // layout.block)
        k_tiles = blocks * self._k_tiles(piece["k"])
        k_tiles += self._k_tiles(_STEPS_AHEAD * self._kernel.depth)
        values = 16 * k_tiles * layout.k_tile_stride
        return values, values + 4 * blocks * layout.block * self._box_splits * layout.scaled

    def _extents(self) -> dict[str, Extent]:
        extents, end = {}, self._partial_bytes
        alignment = max(self._caps.binding_alignment, 256)  # a fragment's load spans whole lines
        for name in _ROWS:
            start, size = -(-end // alignment) * alignment, self._bytes(name)[1]
            extents[name], end = Extent("scratch", start, size), start + size
        return extents

    @property
    def scratch_bytes(self) -> int:
        last = self._extents()["w"]
        return last.offset + last.size

    def _axis_to_cut(self) -> str | None:
        for name, rows in _ROWS.items():
            layout = self._layout(name)
            if self._piece[rows] > self._caps.max_grid * layout.rows:
                return rows
            if self._bytes(name)[1] > min(binding_room(self._caps), MOST_SCRATCH_BYTES):
                return self._largest(
                    ["outer", "inner", "k", *[rows] * (self._piece[rows] > layout.block)]
                )
        return super()._axis_to_cut()

    def _source(self, name: str, box: Box, ragged: bool) -> _Source:
        return replace(self._access(name), ragged=ragged), self._window(name, box)

    def _products(
        self, box: Box, output: Output, buffers: Mapping[str, Extent], params: Mapping[str, int]
    ) -> Iterator[Dispatch]:
        kernel, caps, extents = self._kernel, self._caps, self._extents()
        params = {**params, **self._shares(box), "k_tiles": self._k_tiles(len(box["k"]))}
        params |= {f"{name}_scales": self._bytes(name)[0] // 4 for name in _ROWS}
        grid = self._grid({axis: len(own) for axis, own in box.items()})
        for name, rows in _ROWS.items():
            layout = self._layout(name)
            tiles = -(-len(box[rows]) // layout.rows)
            turns = max(self._split_k // (layout.together * kernel.tile.k), 1)
            wanted = min(-(-_SUBGROUPS * processors(caps) // (tiles * grid[2])), turns)
            most = min(caps.max_subgroups, caps.max_invocations // layout.lanes)
            most = min(most, 16 if layout.scaled else 4)
            subgroups = min(next(it for it in (16, 4, 1) if it <= wanted), most)
            parts = 1 if layout.scaled else min(-(-turns // (4 * subgroups)), caps.max_grid)
            step = subgroups * layout.together * kernel.tile.k
            ragged = self._ragged or any(k % step for k in (len(box["k"]), self._split_k))
            access, bound = self._source(name, box, ragged)
            yield Dispatch(
                ToFragments(layout, access, output.batched, subgroups, caps.f16_subnormals),
                {name: bound.extent, "packed": extents[name]},
                {**bound.params, **params, "parts": parts},
                (tiles, parts, grid[2]),
            )
        x, w = map(self._layout, _ROWS)
        if x.scaled or w.scaled:
            output = replace(output, in_shifted_fours=False)
        operands = RepackedOperands(x, w, output, caps.f16_subnormals)
        yield Dispatch(Product(kernel, operands), {**buffers, **extents}, params, grid)


def slab_as_dense(op: QuantizedMatmul, slab: int) -> DenseMatmul:
    """The product by one slab of an F32 weight. Its w has the right sizes, and lies nowhere."""
    top, w = sum(op.w.slabs[:slab]), Dense(op.w.slabs[slab], op.w.k, Strided("f32", 0, 0, 0))
    moved = {
        name: at._replace(offset=at.offset + top * at.column_stride)
        for name in ("y", "bias", "residual")
        if (at := getattr(op, name))
    }
    return DenseMatmul(**{**op._asdict(), **moved, "w": w})


class _SlabSchedule(RepackingSchedule):
    def __init__(self, op: QuantizedMatmul, caps: Caps, choice: Choice, slab: int) -> None:
        super().__init__(slab_as_dense(op, slab), caps, choice)
        self._packing, self._slab = find_packing(FORMATS[op.w.format], op.w.layout), slab

    def _source(self, name: str, box: Box, ragged: bool) -> _Source:
        if name == "x":
            return super()._source(name, box, ragged)
        if box["k"].start % 4:
            raise SizeError(f"x is too scattered for the bindings of {self._caps.name}.")
        size = self._sizes["n"], self._sizes["k"]
        corner = {"first_row": box["n"].start, "first_k": box["k"].start}
        extent = Extent(f"w{self._slab}", 0, self._packing.slab_bytes(*size))
        return self._packing, Window(extent, slab_params(self._packing, *size) | corner)


def stored_schedule(op: QuantizedMatmul, caps: Caps, choice: Choice) -> Schedule:
    """For an F32 weight, a slab after another."""
    slabs = [_SlabSchedule(op, caps, choice, slab) for slab in range(len(op.w.slabs))]
    dispatches = tuple(it for slab in slabs for it in slab.dispatches())
    return Listed(dispatches, slabs[0].splits, max(slab.scratch_bytes for slab in slabs))
