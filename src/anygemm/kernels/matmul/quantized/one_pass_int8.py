"""`one_pass_int8`: `matvec_int8` that rounds x itself, which saves a dispatch.

While a K tile's weights are on their way, the workgroup takes its x through any prologue into
shared memory. Each octet has a scale of its own, so that one invocation can round it.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass

from anygemm.formats.quads import Scale, Scaled
from anygemm.kernels.matmul.base import Operands
from anygemm.kernels.matmul.parts.activations import InputReader
from anygemm.kernels.matmul.parts.norm import RunningNorm
from anygemm.kernels.matmul.parts.output import OutputWriter
from anygemm.kernels.matmul.parts.weights import (
    Decoder,
    KRange,
    RunPlace,
    WeightReader,
    WeightStream,
)
from anygemm.kernels.matmul.quantized.matvec import MatVec
from anygemm.kernels.matmul.quantized.slices import (
    LARGEST_BYTE,
    Int8Kernel,
    byte_sum,
    dot,
    largest_of,
    to_bytes,
)
from anygemm.lang import (
    Builder,
    Value,
    Var,
    barrier,
    f32,
    fma,
    i32,
    typed,
    u32,
    u32x4,
    vector,
    when,
)
from anygemm.lang.tables import lookup

_MOST_OCTETS = 8  # of a run
_HEADROOM = 2.0**19  # 32 products of bytes add up to less, so a group's sum is within its x


@dataclass(frozen=True)
class OnePassInt8(Int8Kernel, MatVec):
    name, gain = "one_pass_int8", _HEADROOM / LARGEST_BYTE
    use = "multiplies bytes four at a time with no pre-pass, for very few tokens"

    @property
    def lanes(self) -> int:
        return self.parts

    @property
    def _line(self) -> int:
        """An octet of every run, padded against bank conflicts."""
        return self.lanes + 1

    @property
    def shared_bytes(self) -> int:
        return super().shared_bytes + 16 * self.block_m * _MOST_OCTETS * self._line

    @property
    def rows_sharing_x(self) -> int:
        return self.block_n

    @property
    def norm_bytes(self) -> int:
        return super().norm_bytes + 4 * self.block_m * self.invocations

    def trace(self, b: Builder, operands: Operands) -> None:
        assert operands.x is not None
        w, x = WeightReader(b, operands.packing), InputReader(b, operands.x)
        y, format, tokens = OutputWriter(b, operands.y), w.format, range(self.block_m)
        norm = RunningNorm(b, x, len(tokens), self.parts, len(tokens)) if x.has_norm else None
        staged = b.shared("staged", u32x4, self.block_m * _MOST_OCTETS * self._line)
        first_token, first_row = b.workgroup[0] * self.block_m, b.workgroup[1] * self.block_n
        x_rows, lane = (
            [x.row(first_token + token) for token in tokens],
            b.invocation // self.row_lanes,
        )
        rows = [first_row + row for row in self.own_rows(b)]
        octets = len(format.octets)

        def stage(k_tile: Value, item: Value) -> None:
            run, octet = divmod(item, octets)
            k = RunPlace.of(format, k_tile, self.lanes, run).first_k(format)
            k += lookup(format.octets, octet)
            for token, row in enumerate(x_rows):
                values = norm.octet(row, k, 0, token, inside=False) if norm else x.octet(row, k)
                staged[(octet + token * octets) * self._line + run] = _rounded(values)

        stream = WeightStream(w, rows, self.lanes, lane, KRange.of_split(b), prefetch=self.ahead)
        accumulators = [[Var(typed(0.0, f32)) for _ in tokens] for _ in rows]
        residual = y.fetch_residual(first_token, first_row, self.block_m, self.block_n)
        with stream.each_k_tile() as k_tile:
            k_tile.fetch_all()
            for left in range(self.lanes * octets, 0, -self.invocations):
                with when(b.invocation < left) if left < self.invocations else nullcontext():
                    stage(k_tile.index, b.invocation + (self.lanes * octets - left))
            barrier()
            for token in tokens:
                xs = [staged[lane + (i + token * octets) * self._line] for i in range(octets)]
                for totals, decoder in zip(accumulators, k_tile.decoders, strict=True):
                    totals[token].value = _add_run(xs, decoder, totals[token].value)
            barrier()

        squares = self._squares(b, norm) if norm else []
        self.write(b, y, accumulators, residual, norm, squares)

    def _squares(self, b: Builder, norm: RunningNorm) -> list[Value]:
        """Each token's, summed over the invocations of this one's part."""
        shared = b.shared("own_squares", f32, self.block_m * self.invocations)
        for token in range(self.block_m):
            shared[b.invocation * self.block_m + token] = norm.squares(token)
        barrier()
        first = b.invocation // self.row_lanes * (self.row_lanes * self.block_m)
        places = range(self.block_m, self.row_lanes * self.block_m, self.block_m)
        return [
            sum((shared[first + (at + token)] for at in places), shared[first + token])
            for token in range(self.block_m)
        ]


def _rounded(octet: Sequence[Value]) -> Value:
    """Two words of bytes, their scale and their sum."""
    largest = largest_of(octet)
    words, scale = to_bytes(octet, largest), largest.bitcast(f32) * (1 / _HEADROOM)
    return vector([*words, scale.bitcast(u32), byte_sum(words, (0, 1)).bitcast(u32)])


def _add_run(x: Sequence[Value], decoder: Decoder, total: Value) -> Value:
    """What depends on x alone is alike for all rows, and drivers merge it."""
    dots: dict[Scale, Value] = {}
    x_sums: dict[Scale, tuple[Value, int]] = {}
    for octet, rounded in enumerate(x):
        *xs, x_scale, x_sum = rounded
        low, high = decoder.quads(octet)
        assert isinstance(low, Scaled)
        assert isinstance(high, Scaled)
        (first, less), (second, _), scale = low.signed_bytes(), high.signed_bytes(), low.scale
        x_scale, x_sum = x_scale.bitcast(f32), x_sum.bitcast(i32)
        start = x_sum * -less if less and scale.offset is None else None
        dots[scale] = _added(dot(xs, (first, second), (0, 1), start), x_scale, dots.get(scale))
        if scale.offset is not None:
            x_sums[scale] = _added(x_sum, x_scale, x_sums.get(scale, (None,))[0]), less
    for scale, product in dots.items():
        total = scale.add_steps(product, 0, total)
        if scale.offset is not None:
            x_sum, less = x_sums[scale]
            total = fma(x_sum, fma(scale.step, -float(less), scale.offset), total)
    return total


def _added(count: Value, scale: Value, total: Value | None) -> Value:
    return count.to(f32) * scale if total is None else fma(count.to(f32), scale, total)
