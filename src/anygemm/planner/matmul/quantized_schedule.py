"""From a kernel and its split of K to dispatches that keep within the device's limits."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate

import numpy as np

from anygemm.core.caps import Caps
from anygemm.core.errors import SizeError
from anygemm.core.ops.matmul import Glu, QuantizedMatmul, RmsNorm, Strided
from anygemm.core.plan import Dispatch, Extent
from anygemm.formats import FORMATS
from anygemm.kernels.matmul.add_splits import AddSplits
from anygemm.kernels.matmul.base import Kernel, Operands, Product
from anygemm.kernels.matmul.parts.activations import Input
from anygemm.kernels.matmul.parts.output import Output
from anygemm.kernels.matmul.parts.weights import k_tile_count, slab_params
from anygemm.kernels.matmul.quantized.direct import Direct
from anygemm.kernels.matmul.quantized.prepare import Prepare
from anygemm.layouts import find_packing
from anygemm.planner.cutting import MOST_SCRATCH_BYTES, fitting_box, window
from anygemm.planner.devices import submission_work
from anygemm.planner.family import Choice
from anygemm.planner.matmul.costs import joins_splits
from anygemm.planner.matmul.quantized_rules import prepare_shader

_CACHED_BYTES = 32 << 20  # of prepared x, which an H200's cache keeps while the weights pass
_BAND_BLOCKS = 8


def lies_in_fours(operand: Strided) -> bool:
    return operand.column_stride == 1 and not (operand.offset % 4 or operand.row_stride % 4)


def input_of(problem: QuantizedMatmul) -> Input:
    x, prologue = problem.x, problem.prologue
    aligned = lies_in_fours(x) and problem.w.k % FORMATS[problem.w.format].block == 0
    if isinstance(prologue, Glu):
        return Input(x.dtype, aligned and not prologue.up % 4, glu=prologue.activation)
    read = Input(x.dtype, aligned, norm=prologue is not None)
    if problem.post_norm:
        return replace(read, post_norm=True, gain=problem.post_norm.has_gain)
    return read


class QuantizedSchedule:
    """Tokens go in chunks. Each chunk is prepared once, then multiplied by every slab."""

    def __init__(self, problem: QuantizedMatmul, caps: Caps, choice: Choice) -> None:
        assert isinstance(choice.kernel, Kernel)
        self._problem, self._caps, self._kernel = problem, caps, choice.kernel
        w, residual = problem.w, problem.residual
        format = FORMATS[w.format]
        self._packing = find_packing(format, w.layout)
        self._order = choice.kernel.prepared(format)
        self._k_tiles = k_tile_count(format, w.k, choice.kernel.lanes)
        self._split_k_tiles = max(1, -(-self._k_tiles // choice.splits))
        self.splits = max(1, -(-self._k_tiles // self._split_k_tiles))  # none is left empty

        self._input = input_of(problem)
        self._in_fours = not any(rows % 4 for rows in w.slabs)
        self._output = Output.of(problem, caps, self._in_fours and lies_in_fours(problem.y))
        if residual and residual.dtype == "f32" and lies_in_fours(residual):
            self._output = replace(self._output, residual_in_fours=self._output.in_fours)

        self._widest = max(w.slabs, default=0)
        self._chunk = self._chunk_tokens()
        prepared = self._order.nbytes(self._chunk, self._k_tiles) if self._order else 0
        partial = 4 * self.splits * self._chunk * self._widest if self.splits > 1 else 0
        self._prepared = Extent("scratch", 0, -(-prepared // 16) * 16)
        self._partial = Extent("scratch", -(-prepared // 256) * 256, partial)
        self.scratch_bytes = self._partial.offset + partial
        self._joins = self.splits > 1 and joins_splits(choice.kernel, problem, caps)
        blocks = -(-self._chunk // self._kernel.block_m) * -(-self._widest // self._kernel.block_n)
        self._counters = Extent("scratch", -(-self.scratch_bytes // 256) * 256, 4 * blocks)
        if self._joins:
            self.scratch_bytes = self._counters.offset + self._counters.size

    def _chunk_tokens(self) -> int:
        problem, caps, block = self._problem, self._caps, self._kernel.block_m
        token_axis = self._order or self.splits > 1  # those passes take a workgroup a token
        tokens = min(max(problem.m, 1), caps.max_grid * (1 if token_axis else block))
        room = min(caps.max_binding_bytes, MOST_SCRATCH_BYTES) - 16
        if self._order:
            tokens = min(tokens, room // self._order.nbytes(block, self._k_tiles) * block)
        if self.splits > 1:
            tokens = min(tokens, room // (4 * self.splits * max(self._widest, 1)))
        tokens = min(
            tokens, max(submission_work(caps) // max(self._widest * problem.w.k, 1), block)
        )
        if not tokens:
            raise SizeError(f"its scratch memory would pass {room:,} bytes")
        widths = {"x": problem.w.k} | dict.fromkeys(("y", "residual", "bias"), self._widest)
        operands = {
            name: at.part(range(tokens), range(width))
            for name, width in widths.items()
            if (at := getattr(problem, name))
        }
        (tokens,) = fitting_box((tokens,), operands, caps)
        return tokens // block * block if block < tokens < problem.m else tokens

    def dispatches(self) -> Iterator[Dispatch]:
        m, slabs = self._problem.m, self._problem.w.slabs
        for first in range(0, m if slabs else 0, self._chunk):
            tokens = range(first, min(first + self._chunk, m))
            buffers, params = self._inputs(tokens)
            buffers |= {"prepared": self._prepared, "partial": self._partial}
            params |= {"m": len(tokens), "k": self._problem.w.k, "k_tiles": self._k_tiles}
            if self._order:
                params["x_scales"] = self._order.scales_at(len(tokens), self._k_tiles)
                shader = prepare_shader(
                    self._input, self._order, self._k_tiles, self._caps, len(tokens)
                )
                if self._joins:
                    assert isinstance(shader, Prepare)
                    shader, buffers["counters"] = replace(shader, clears=True), self._counters
                    params["counters"] = self._counters.size // 4
                yield Dispatch(shader, buffers, params, shader.grid(len(tokens), self._k_tiles))
            for slab, bottom in enumerate(accumulate(slabs)):
                for band in self._bands(tokens, buffers, params):
                    yield from self._product(slab, range(bottom - slabs[slab], bottom), *band)

    def _bands(
        self, tokens: range, buffers: dict[str, Extent], params: dict[str, int]
    ) -> Iterator[tuple[range, dict[str, Extent], dict[str, int]]]:
        """A dispatch for each, with no barrier between, so that x leaves memory only once."""
        kernel, order = self._kernel, self._order
        if (
            not isinstance(kernel, Direct)
            or self.splits > 1
            or self._prepared.size <= _CACHED_BYTES
        ):
            yield tokens, buffers, params
            return
        assert order
        for first in range(0, len(tokens), _BAND_BLOCKS * kernel.block_m):
            own = tokens[first : first + _BAND_BLOCKS * kernel.block_m]
            words = order.scales_at(first, self._k_tiles)  # those of the tokens before
            prepared = Extent("scratch", 4 * words, self._prepared.size - 4 * words)
            moved = {"m": len(own), "x_scales": params["x_scales"] - words + first}
            inputs, places = self._inputs(own)
            yield own, buffers | inputs | {"prepared": prepared}, params | places | moved

    def _inputs(self, tokens: range) -> tuple[dict[str, Extent], dict[str, int]]:
        """The buffers and parameters of x and its prologue."""
        at, prologue, k = self._problem.x, self._problem.prologue, self._problem.w.k
        x = window("x", at.part(tokens, range(k)), self._caps)
        buffers, params = {"x": x.extent}, dict(x.params)
        if post_norm := self._problem.post_norm:
            buffers |= {name: x.extent._replace(operand=name) for name in ("stream", "joined")}
            buffers |= {"post_norm": Extent("post_norm", 0, 4 * k), "gain": Extent("gain", 0, 16)}
            params["post_epsilon"] = int(np.float32(post_norm.epsilon).view(np.uint32))
        if isinstance(prologue, RmsNorm):
            buffers["norm"] = Extent("norm", 0, -(-k // 4) * 16)
            params["epsilon"] = int(np.float32(prologue.epsilon).view(np.uint32))
        elif prologue:
            ups = at._replace(offset=at.offset + prologue.up)
            up = window("x", ups.part(tokens, range(k)), self._caps)
            buffers["up"], params["up_offset"] = up.extent, up.params["x_offset"]
        return buffers, params

    def _product(
        self,
        slab: int,
        rows: range,
        tokens: range,
        buffers: dict[str, Extent],
        params: dict[str, int],
    ) -> Iterator[Dispatch]:
        problem, caps, kernel = self._problem, self._caps, self._kernel
        m, n = len(tokens), len(rows)
        y = window("y", problem.y.part(tokens, rows), caps)
        start = problem.w.place * self._packing.pitch(n, problem.w.k)
        w = Extent(f"w{slab}", start, self._packing.slab_bytes(n, problem.w.k))
        buffers = {**buffers, "w": w, "y": y.extent}
        params = {**params, **y.params, **slab_params(self._packing, n, problem.w.k)}
        params |= {"split_k_tiles": self._split_k_tiles, "y_split_stride": m * n}
        if problem.bias:
            bias = window("bias", problem.bias.part(range(1), rows), caps)
            buffers["bias"] = bias.extent
            params |= bias.params
        if problem.residual:
            residual = window("residual", problem.residual.part(tokens, rows), caps)
            buffers["residual"] = residual.extent
            params |= residual.params

        x = None if self._order else self._input
        output = self._output if self.splits == 1 else Output(in_fours=self._in_fours)
        operands = Operands(self._packing, x, output, caps.f16_subnormals)
        row_blocks, shares = kernel.cut(m, n, self._split_k_tiles, self.splits)
        grid, params = (-(-m // kernel.block_m), row_blocks, self.splits), params | shares
        if self._joins:
            operands = replace(operands, y=replace(output, to_join=True), joined=self._output)
            params |= {"splits": self.splits, "token_blocks": grid[0], "y_split_stride": 0}
        shader = Product(kernel, operands)
        if self.splits == 1 or self._joins:
            yield Dispatch(shader, buffers, params, grid)
            return
        dense = {"y_offset": 0, "y_row_stride": n, "y_column_stride": 1}
        yield Dispatch(shader, {**buffers, "y": self._partial}, {**params, **dense}, grid)
        adder = AddSplits(self.splits, self._output, caps.f16_subnormals)
        if isinstance(kernel, Direct) and self.splits <= 4 and n >= 1024:
            adder = replace(
                adder, invocations=128, block_n=1024
            )  # starting workgroups would bound it
        yield Dispatch(adder, buffers, params, (-(-n // adder.block_n), m, 1))
