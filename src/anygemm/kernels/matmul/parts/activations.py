"""Reading x as the caller gave it: f32 or f16, with any strides, and through any prologue."""

from collections.abc import Sequence
from dataclasses import dataclass

from anygemm.core.ops.matmul import FloatType
from anygemm.kernels.matmul.parts.functions import GATES
from anygemm.lang import (
    Builder,
    Memory,
    Value,
    Var,
    f32,
    f32x4,
    fma,
    inverse_sqrt,
    loop,
    minimum,
    select,
    typed,
    u32,
    u32x2,
)
from anygemm.lang.halves import widen


@dataclass(frozen=True)
class Input:
    dtype: FloatType
    aligned: bool
    """Rows are contiguous, start on a multiple of four elements, and hold whole blocks."""
    glu: str | None = None  # the gate's activation
    norm: bool = False
    post_norm: bool = False
    gain: bool = False  # of the post-norm


def read_element(b: Builder, words: Memory, dtype: FloatType, index: Value) -> Value:
    """One element of a buffer of u32, as f32."""
    if dtype == "f32":
        return words[index].bitcast(f32)
    return widen(words[index >> 1] >> (index & 1) * 16, b.program.f16_subnormals)[0]


def add_squares(values: Sequence[Value], total: Value) -> Value:
    for value in values:
        total = fma(value, value, total)
    return total


class InputReader:
    """The buffer `x`, and `up` or `norm`. Tokens past the end read as the last.

    A GLU is applied as x is read. A norm is left to the kernel, in two steps: `weighted` at once,
    and `norm_scale` when it has seen the whole row.
    """

    def __init__(self, b: Builder, spec: Input) -> None:
        self._b, self._spec, self.has_norm = b, spec, spec.norm
        words = b.buffer("x", u32)
        self._tokens, self._k = b.param("m"), b.param("k")
        self._offset, self._token_at = b.param("x_offset"), b.stride("x_row_stride")
        self._x = Rows(b, words, spec, self._k)
        if spec.glu:
            self._up = Rows(b, b.buffer("up", u32), spec, self._k)
        if spec.norm:
            weight = Input("f32", spec.aligned)
            self._weight = Rows(b, b.buffer("norm", u32), weight, self._k, contiguous=True)

    def row(self, token: Value) -> Value:
        """Where a token starts, for `octet`."""
        return self._place(self._offset + self._token_at(minimum(token, self._tokens - 1)))

    def _place(self, element: Value) -> Value:
        return element >> 2 if self._spec.aligned else element

    def octet(self, row: Value, k: Value, further: int = 0, *, inside: bool = False) -> list[Value]:
        """Eight f32 from `k + further`, a multiple of 8. Past K they are zero.

        `inside` promises that they lie in a block of the row, which saves a check.
        """
        values = self._x.octet(row, k, further, inside)
        if not self._spec.glu:
            return values
        apart = self._place(self._b.param("up_offset")) - self._place(self._offset)
        ups, activated = (
            self._up.octet(row + apart, k, further, inside),
            GATES[self._spec.glu],
        )
        return [activated(gate) * up for gate, up in zip(values, ups, strict=True)]

    def weighted(
        self, octet: Sequence[Value], k: Value, further: int = 0, *, inside: bool = False
    ) -> list[Value]:
        """An octet from that place, times the norm's weight."""
        weights = self._weight.octet(typed(0, u32), k, further, inside)
        return [value * weight for value, weight in zip(octet, weights, strict=True)]

    def norm_scale(self, squares: Value) -> Value:
        """From the sum of a row's squares."""
        return inverse_sqrt(squares / self._k.to(f32) + self._b.param("epsilon").bitcast(f32))

    def share_of_squares(self, row: Value, together: int) -> Value:
        """An invocation's, where a workgroup sums a row. It loads `together` octets at a time."""
        step, first = 8 * self._b.program.invocations, self._b.invocation * 8

        def added(k: Value, total: Value) -> Value:
            octets = [self.octet(row, k, i * step) for i in range(together)]
            return add_squares([value for octet in octets for value in octet], total)

        # The first stand before the loop, so that they wait for memory with the caller's loads.
        total = Var(added(first, typed(0.0, f32)))
        with loop(first + together * step, self._k, together * step) as k:
            total.value = added(k, total.value)
        return total.value


@dataclass(frozen=True)
class Rows:
    b: Builder
    words: Memory
    spec: Input
    length: Value
    contiguous: bool = False  # else it has the strides of x

    def octet(self, row: Value, k: Value, further: int, inside: bool) -> list[Value]:
        if not self.spec.aligned:
            return [self._element(row, k + (further + i)) for i in range(8)]
        if inside:
            return self._quad(row, k, further) + self._quad(row, k, further + 4)
        exists, safe = k + further < self.length, minimum(k + further, self.length - 8)
        return [select(exists, x, 0.0) for x in self.octet(row, safe, 0, True)]

    def _quad(self, row: Value, k: Value, further: int) -> list[Value]:
        at = row + (k >> 2) + further // 4
        if self.spec.dtype == "f32":
            return list(self.words.view(f32x4)[at])
        exact = self.b.program.f16_subnormals
        return [value for word in self.words.view(u32x2)[at] for value in widen(word, exact)]

    def _element(self, row: Value, k: Value) -> Value:
        column = minimum(k, self.length - 1)
        at = row + (column if self.contiguous else column * self.b.param("x_column_stride"))
        return select(k < self.length, read_element(self.b, self.words, self.spec.dtype, at), 0.0)
