"""From a dense kernel and its split of K to dispatches that keep within the device's limits."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product
from math import prod

import numpy as np

from anygemm.core.caps import Caps
from anygemm.core.errors import SizeError
from anygemm.core.op import TensorSpec
from anygemm.core.ops.matmul import (
    DTYPES,
    MOST_BATCH_AXES,
    BatchAxis,
    DenseMatmul,
    Strided,
    dense_work,
)
from anygemm.core.plan import Dispatch, Extent
from anygemm.core.views import View
from anygemm.kernels.matmul.add_splits import AddSplits
from anygemm.kernels.matmul.base import Product
from anygemm.kernels.matmul.dense.add_many_splits import AddManySplits
from anygemm.kernels.matmul.dense.base import ONE_BITS, DenseKernel, DenseOperands
from anygemm.kernels.matmul.dense.chunks import ChunkAccess, Loads
from anygemm.kernels.matmul.dense.patches import PatchAccess
from anygemm.kernels.matmul.dense.sliced import Sliced
from anygemm.kernels.matmul.parts.output import Output
from anygemm.planner.cutting import (
    MOST_SCRATCH_BYTES,
    Window,
    binding_room,
    fitting_box,
    halved,
    window,
)
from anygemm.planner.devices import submission_work
from anygemm.planner.family import Choice, Listed, Schedule

_AXES = ("outer", "inner", "m", "n", "k")
_ROLES = ("outer", "inner", "row", "column", "down", "across")
_EPILOGUE = ("bias", "residual", "y")  # the operands of the pass that writes the result
_OWN_AXES = {"x": ("m", "k"), "w": ("n", "k"), **dict.fromkeys(_EPILOGUE, ("m", "n"))}
_TOO_WIDE = (
    "One filter, or the rows of one channel that it covers,",
    "Use contiguous operands, a narrower image or a smaller dilation.",
)
_ONE_WORKGROUP = {"outer": 1, "inner": 1, "m": 128, "n": 128}  # cutting further saves no time
MOST_UNROLLED_SPLITS = 32
# Additions in one running f32 sum. Its error grows as their root, from 1.1e-6 at 4,096.
_LONGEST_SUM, LONGEST_SPLIT_SUM = 1 << 16, 1 << 12

Box = Mapping[str, range]


class DenseSchedule:
    """The batch, M, N and K are cut into boxes whose operands each fit one binding.

    A cut in K is one more split: its boxes write partial results, and one pass adds them all.
    Patches are cut in K between channels, and each box binds its channels whole.
    """

    def __init__(self, problem: DenseMatmul, caps: Caps, choice: Choice) -> None:
        assert isinstance(choice.kernel, DenseKernel)
        self._problem, self._caps, self._kernel = problem, caps, choice.kernel
        x, w, k = problem.x, problem.w.at, problem.w.k
        self._patches = problem.w.patches
        self._taps = self._patches.taps.area if self._patches else 1
        batch = [BatchAxis(1, 0, 0, 0)] * (MOST_BATCH_AXES - len(problem.batch)) + [*problem.batch]
        if not k:  # nothing is read, but a first element is always fetched
            x, w = Strided(x.dtype, 0, 0, 0), Strided(w.dtype, 0, 0, 0)
            batch = [axis._replace(x=0, w=0) for axis in batch]
        given = {"x": x, "w": w, "y": problem.y, "bias": problem.bias, "residual": problem.residual}
        self._operands = {name: operand for name, operand in given.items() if operand}
        self._strides = {
            name: (
                *(getattr(axis, name) for axis in batch),
                operand.row_stride,
                operand.column_stride,
            )
            for name, operand in self._operands.items()
        }
        self._sizes = dict(
            zip(_AXES, (batch[0].size, batch[1].size, problem.m, problem.w.n, k), strict=True)
        )
        longest = LONGEST_SPLIT_SUM if problem.precision == "split" else _LONGEST_SUM
        self._chosen_splits, self._most_k = choice.splits, longest * self._kernel.chains
        wanted = (*map(self._sizes.__getitem__, _AXES[:4]), k // self._taps)
        specs = {name: self._on_all_axes(name, wanted) for name in self._operands}
        *piece, channels = fitting_box(wanted, specs, caps, *_TOO_WIDE)
        self._piece = dict(zip(_AXES, (*piece, channels * self._taps), strict=True))
        while axis := self._axis_to_cut():
            unit = self._taps if axis == "k" else 1
            self._piece[axis] = unit * halved(self._piece[axis] // unit)

    def _on_all_axes(self, name: str, shape: tuple[int, ...]) -> TensorSpec:
        """K counts channels, and the axes that follow it lie within one."""
        own = dict(zip((*_AXES[:2], *_OWN_AXES[name]), self._strides[name], strict=True))
        strides = [own.get(axis, 0) for axis in _AXES]
        if name == "w" and (image := self._patches):
            shape += image.height, image.width
            strides += image.down_stride, image.across_stride
        elif self._patches:
            shape += (self._taps,)
            strides[-1:] = strides[-1] * self._taps, strides[-1]
        return TensorSpec(View(shape, tuple(strides)), DTYPES[self._operands[name].dtype])

    @property
    def _split_k(self) -> int:
        depth = self._kernel.depth
        k = self._piece["k"]
        splits = min(max(self._chosen_splits, -(-k // self._most_k)), self._caps.max_grid)
        return -(-k // (splits * depth)) * depth

    @property
    def _box_splits(self) -> int:
        return -(-self._piece["k"] // self._split_k)

    @property
    def splits(self) -> int:
        return self._box_splits * len(self._cuts("k"))

    @property
    def scratch_bytes(self) -> int:
        return self._partial_bytes

    @property
    def _partial_bytes(self) -> int:
        results = prod(self._piece[axis] for axis in _AXES[:4])
        return -(-self.splits * results // 4) * 16 if self.splits > 1 else 0

    def _cuts(self, axis: str) -> list[range]:
        size, step = self._sizes[axis], self._piece[axis]
        return [range(at, min(at + step, size)) for at in range(0, max(size, axis == "k"), step)]

    def _axis_to_cut(self) -> str | None:
        """Once a box fits its bindings, the axis that most helps with the next limit it breaks."""
        piece, caps, grid = self._piece, self._caps, self._grid(self._piece)
        if self.splits > 1:  # the pass that adds them takes a workgroup a token
            adder = AddSplits if self.splits <= MOST_UNROLLED_SPLITS else AddManySplits
            if piece["m"] > caps.max_grid:
                return "m"
            if piece["n"] > caps.max_grid * adder.block_n:
                return "n"
            if piece["outer"] * piece["inner"] > caps.max_grid:
                return self._largest(_AXES[:2])
        if grid[0] > caps.max_grid:
            return self._largest(_AXES[:4]) if self._kernel.spans_batch else "m"
        if grid[1] > caps.max_grid:
            return "n"
        if grid[2] > caps.max_grid:
            return self._largest(_AXES[:2])
        each = dense_work(piece["m"], piece["n"], piece["k"])
        if piece["outer"] * piece["inner"] * each > submission_work(caps):
            wide = [axis for axis, least in _ONE_WORKGROUP.items() if piece[axis] > least]
            return self._largest(wide or ["k"])
        if self._partial_bytes > min(binding_room(caps), MOST_SCRATCH_BYTES):
            return self._largest(_AXES[:4])
        return None

    def _largest(self, axes: Sequence[str]) -> str:
        axis = max(axes, key=self._piece.__getitem__)
        if self._piece[axis] == (self._taps if axis == "k" else 1):
            raise SizeError(
                f"K is too long for the limits of {self._caps.name}. Split it and add the products."
            )
        return axis

    def _window(self, name: str, box: Box) -> Window:
        operand, image = self._operands[name], self._patches if name == "w" else None
        ranges, strides = (
            [box[axis] for axis in (*_AXES[:2], *_OWN_AXES[name])],
            self._strides[name],
        )
        if image:
            channels = range(box["k"].start // self._taps, box["k"].stop // self._taps)
            ranges[-1:] = channels, range(image.height), range(image.width)
            strides += image.down_stride, image.across_stride
        view = View((), strides, operand.offset).part(ranges)
        bound = window(name, TensorSpec(view, DTYPES[operand.dtype]), self._caps, _ROLES)
        if image:
            bound.params.update(height=image.height, width=image.width, top=image.top)
            bound.params.update(out_width=image.out_width, first_pixel=box["n"].start)
        return bound

    def _in_chunks(self, name: str, along: int, size: int) -> bool:
        """Whether chunks of `size` along an operand's rows (0) or columns (1) are aligned."""
        axes = dict(zip((*_AXES[:2], *_OWN_AXES[name]), self._strides[name], strict=True))
        axis = _OWN_AXES[name][along]
        others = [
            stride for other, stride in axes.items() if other != axis and self._sizes[other] > 1
        ]
        numbers = self._operands[name].offset, self._sizes[axis], self._piece[axis], *others
        return axes[axis] == 1 and not any(number % size for number in numbers)

    def _access(self, name: str) -> ChunkAccess | PatchAccess:
        if name == "w" and self._patches:
            taps, dtype = self._patches.taps, self._operands[name].dtype
            return PatchAccess(dtype, taps, self._ragged, self._in_windows)
        return self._chunks(name)

    @property
    def _in_windows(self) -> bool:
        if not isinstance(self._kernel, Sliced) or self._kernel.block_k % self._taps:
            return False
        whole = not any(len(k) % self._kernel.block_k for k in self._cuts("k"))
        return whole and not self._piece["n"] % 4 and self._problem.has_aligned_rows

    def _chunks(self, name: str) -> ChunkAccess:
        operand, forced = self._operands[name], self._kernel.along_k[name == "w"]
        lies_along_k = (
            abs(operand.column_stride) <= abs(operand.row_stride) or not operand.row_stride
        )
        along_k = lies_along_k if forced is None else forced
        contiguous = (operand.column_stride if along_k else operand.row_stride) == 1
        loads: Loads = "shifted" if contiguous and operand.dtype == "f16" else "single"
        if self._in_chunks(name, along_k, self._kernel.chunk):
            loads = "aligned"
        return ChunkAccess(operand.dtype, along_k, loads, self._ragged)

    @property
    def _ragged(self) -> bool:
        return any(not k or len(k) % self._kernel.depth for k in self._cuts("k"))

    def dispatches(self) -> Iterator[Dispatch]:
        problem, caps = self._problem, self._caps
        in_fours = self._in_chunks("y", 1, 4)
        output = Output.of(problem, caps, in_fours)
        output = replace(output, in_shifted_fours=not in_fours and problem.y.column_stride == 1)
        if in_fours and output.residual == "f32" and self._in_chunks("residual", 1, 4):
            output = replace(output, residual_in_fours=True)
        factors = np.array([problem.alpha, problem.beta], np.float32).view(np.uint32).tolist()
        for ranges in product(*map(self._cuts, _AXES[:4])):
            box = dict(zip(_AXES, ranges, strict=False))
            outer, inner, m, n = map(len, ranges)
            buffers, params = {}, {"inner": inner, "m": m, "n": n, "y_split_stride": 0}
            params["batch"] = outer * inner
            params |= dict(zip(("alpha", "beta"), factors, strict=True))
            for name in sorted(self._operands.keys() & _EPILOGUE):
                buffers[name], own = self._window(name, box)
                params |= own
            if self.splits == 1:
                yield from self._products({**box, "k": self._cuts("k")[0]}, output, buffers, params)
                continue
            partial, each = Extent("scratch", 0, self._partial_bytes), outer * inner * m * n
            strides = {"split": each, "outer": inner * m * n, "inner": m * n, "row": n, "column": 1}
            packed = {**params, **{f"y_{role}_stride": stride for role, stride in strides.items()}}
            packed["alpha"] = ONE_BITS
            in_fours = not (self._sizes["n"] % 4 or self._piece["n"] % 4)
            partials = Output(
                dense=True, batched=output.batched, in_fours=in_fours, in_shifted_fours=not in_fours
            )
            for i, k in enumerate(self._cuts("k")):
                own = {**packed, "y_offset": i * self._box_splits * each}
                yield from self._products({**box, "k": k}, partials, {"y": partial}, own)
            adder = (
                AddSplits(self.splits, output, caps.f16_subnormals)
                if self.splits <= MOST_UNROLLED_SPLITS
                else AddManySplits(output, caps.f16_subnormals)
            )
            params |= {"splits": 1, "partials": self.splits}
            yield Dispatch(
                adder,
                {**buffers, "partial": partial},
                params,
                (-(-n // adder.block_n), m, outer * inner),
            )

    def _shares(self, box: Box) -> dict[str, int]:
        return {"k": len(box["k"]), "split_k": self._split_k, "splits": self._box_splits}

    def _grid(self, sizes: Mapping[str, int]) -> tuple[int, int, int]:
        items = sizes["outer"] * sizes["inner"]
        return self._kernel.grid(sizes["m"], sizes["n"], items, self._box_splits)

    def _products(
        self, box: Box, output: Output, buffers: Mapping[str, Extent], params: Mapping[str, int]
    ) -> Iterator[Dispatch]:
        x, w, subnormals = self._window("x", box), self._window("w", box), self._caps.f16_subnormals
        operands = DenseOperands(self._chunks("x"), self._access("w"), output, subnormals)
        yield Dispatch(
            Product(self._kernel, operands),
            {**buffers, "x": x.extent, "w": w.extent},
            {**params, **x.params, **w.params, **self._shares(box)},
            self._grid({axis: len(own) for axis, own in box.items()}),
        )


def transposed_schedule(problem: DenseMatmul, caps: Caps, choice: Choice) -> Schedule:
    """Computes y.T, with x and w in each other's places."""
    turned, other = DenseSchedule(problem.transposed(), caps, choice), {"x": "w", "w": "x"}
    dispatches = (
        replace(
            it,
            buffers={
                name: extent._replace(operand=other.get(extent.operand, extent.operand))
                for name, extent in it.buffers.items()
            },
        )
        for it in turned.dispatches()
    )
    return Listed(tuple(dispatches), turned.splits, turned.scratch_bytes)
