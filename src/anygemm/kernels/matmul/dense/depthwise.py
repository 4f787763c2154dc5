"""`depthwise`: a convolution whose groups have too few filters to fill a tile.

A workgroup takes one filter, and each invocation sums the taps of a few pixels in f32. Neighbouring
lanes take neighbouring pixels, and the cache serves the overlap of their patches. It needs nothing
optional, takes any types, and is right for any convolution.
"""

from dataclasses import dataclass

from anygemm.kernels.matmul.dense.base import Block, DenseKernel, DenseOperands
from anygemm.kernels.matmul.dense.patches import PatchReader, Pixel
from anygemm.kernels.matmul.parts.activations import read_element
from anygemm.lang import Builder, Var, f32, fma, loop, typed
from anygemm.lang.halves import widen

_INVOCATIONS = 64


@dataclass(frozen=True)
class Depthwise(DenseKernel):
    name = "depthwise"
    use = "sums each pixel's taps by itself, for groups of very few filters"
    is_plain = True
    block_k: int  # all the taps of a channel, which are then unrolled; or 1

    @property
    def depth(self) -> int:
        return self.block_k

    @property
    def invocations(self) -> int:
        return _INVOCATIONS

    @property
    def shared_bytes(self) -> int:
        return 0

    def fault(self) -> str | None:
        if self.block_m != 1 or self.block_n % _INVOCATIONS:
            return f"the block is one filter by a multiple of {_INVOCATIONS} pixels"
        return None

    def trace(self, b: Builder, operands: DenseOperands) -> None:
        block = Block(b, self, operands)
        filters, image, halves = block.x, block.w, operands.w.dtype == "f16"
        assert isinstance(image, PatchReader) and self.depth in (1, image.access.taps.area)
        rows = [block.first_row + b.invocation + at for at in range(0, self.block_n, _INVOCATIONS)]
        pixels = [Pixel(image, row) for row in rows]
        accumulators = [Var(typed(0.0, f32)) for _ in rows]
        first = filters.start + block.first_token * filters.row_stride
        with loop(block.first_k, block.stop_k, self.depth) as k:
            for i in range(self.depth):
                tap = image.tap(k // self.depth, i) if self.depth > 1 else image.tap_at(k)
                at = first + (k + i) * filters.k_stride
                weight = read_element(b, filters.words, operands.x.dtype, at)
                for pixel, total in zip(pixels, accumulators, strict=True):
                    bits = pixel.element(pixel.load(tap), tap)
                    value = widen(bits, image.keeps_subnormals)[0] if halves else bits.bitcast(f32)
                    total.value = fma(weight, value, total.value)
        for row, total in zip(rows, accumulators, strict=True):
            block.y.write(block.first_token, row, total.value)
