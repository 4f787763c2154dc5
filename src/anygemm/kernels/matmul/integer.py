"""`integer`: a register-tiled product of bytes into int32, four to an instruction where it can."""

from dataclasses import dataclass
from functools import reduce
from operator import add, mul

from anygemm.lang import (
    Builder,
    Memory,
    Program,
    Value,
    Var,
    barrier,
    dot4,
    i32,
    loop,
    minimum,
    select,
    typed,
    u32,
    u32x4,
    vector,
    when,
)

DOWN, ACROSS, ROWS = 8, 16, 4  # a workgroup's invocations, and the rows of w that each takes
_DEPTH = 4  # vectors of 16 bytes in a K tile
_PITCH = _DEPTH + 1  # keeps neighbouring rows in different banks


@dataclass(frozen=True)
class IntegerKernel:
    """The grid is (blocks of N, blocks of M, batch). K and the factors' places count vectors."""

    name = "integer"
    tokens: int  # for each invocation
    unsigned: tuple[bool, ...]
    packed_dot: bool

    def program(self) -> Program:
        with Builder(self.name, DOWN * ACROSS) as b:
            heights = DOWN * self.tokens, ACROSS * ROWS
            firsts = b.workgroup[1] * heights[0], b.workgroup[0] * heights[1]
            x, w = tiles = [
                b.shared(it, u32x4, n * _PITCH) for it, n in zip("xw", heights, strict=True)
            ]
            factors = [b.buffer(name, u32).view(u32x4) for name in ("x0", "x1")]
            down, across = divmod(b.invocation, ACROSS)
            totals = [[Var(typed(0, i32)) for _ in range(ROWS)] for _ in range(self.tokens)]
            with loop(0, b.param("k"), _DEPTH) as k:
                for side in (0, 1):
                    self._stage(b, side, factors[side], tiles[side], firsts[side], heights[side], k)
                barrier()
                with loop(0, _DEPTH) as step:
                    rows = [w[(across + j * ACROSS) * _PITCH + step] for j in range(ROWS)]
                    for i, own in enumerate(totals):
                        token = x[(down + i * DOWN) * _PITCH + step]
                        for total, row in zip(own, rows, strict=True):
                            total.value = reduce(add, map(self._dot, token, row), total.value)
                barrier()

            y = b.buffer("y", u32, writable=True)
            start = b.param("y_offset") + b.workgroup[2] * b.param("y_batch_stride")
            for i, own in enumerate(totals):
                for j, total in enumerate(own):
                    m, n = firsts[0] + down + i * DOWN, firsts[1] + across + j * ACROSS
                    with when((m < b.param("x0_rows")) & (n < b.param("x1_rows"))):
                        y[start + m * b.param("y_row_stride") + n] = total.value.bitcast(u32)
        return b.program

    def _stage(
        self,
        b: Builder,
        side: int,
        source: Memory,
        tile: Memory,
        first: Value,
        height: int,
        k: Value,
    ) -> None:
        """As signed bytes, with zeros past the end of K."""
        name, (own, step) = f"x{side}", divmod(b.invocation, _DEPTH)
        start = b.param(f"{name}_offset") + b.workgroup[2] * b.param(f"{name}_batch_stride")
        start += minimum(k + step, b.param("k") - 1)
        for line in (own + at for at in range(0, height, DOWN * ACROSS // _DEPTH)):
            row = minimum(first + line, b.param(f"{name}_rows") - 1)
            loaded = source[start + row * b.param(f"{name}_row_stride")]
            words = [word ^ 0x80808080 * self.unsigned[side] for word in loaded]
            with when(line < height):
                tile[line * _PITCH + step] = vector(
                    [select(k + step < b.param("k"), it, 0) for it in words]
                )

    def _dot(self, a: Value, b: Value) -> Value:
        if self.packed_dot:
            return dot4(a, b)
        left, right = ([(it << at).bitcast(i32) >> 24 for at in (0, 8, 16, 24)] for it in (a, b))
        return sum(map(mul, left, right), typed(0, i32))
