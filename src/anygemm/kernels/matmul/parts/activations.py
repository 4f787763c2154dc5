"""Reading x as the caller gave it: f32 or f16, with any strides."""

from dataclasses import dataclass

from anygemm.core.ops.matmul import FloatType
from anygemm.lang import Builder, Index, Memory, Value, f32, f32x4, minimum, select, u32, u32x2
from anygemm.lang.halves import widen


@dataclass(frozen=True)
class Input:
    dtype: FloatType
    aligned: bool
    """Rows are contiguous, start on a multiple of four elements, and hold whole blocks."""


def read_element(b: Builder, words: Memory, dtype: FloatType, index: Value) -> Value:
    """One element of a buffer of u32, as f32."""
    if dtype == "f32":
        return words[index].bitcast(f32)
    return widen(words[index >> 1] >> (index & 1) * 16, b.program.f16_subnormals)[0]


class InputReader:
    """The buffer `x`. Tokens past the end read as the last."""

    def __init__(self, b: Builder, spec: Input) -> None:
        self._b, self._spec = b, spec
        self._words = b.buffer("x", u32)
        self._tokens, self._k = b.param("m"), b.param("k")
        self._offset, self._row_stride = b.param("x_offset"), b.param("x_row_stride")

    def row(self, token: Value, further: Index = 0) -> Value:
        """Where a token starts, or an element `further` on, for `octet`."""
        start = self._offset + minimum(token, self._tokens - 1) * self._row_stride + further
        return start >> 2 if self._spec.aligned else start

    def _quad(self, row: Value, k: Value, further: int) -> list[Value]:
        at = row + (k >> 2) + further // 4
        if self._spec.dtype == "f32":
            return list(self._words.view(f32x4)[at])
        exact = self._b.program.f16_subnormals
        return [value for word in self._words.view(u32x2)[at] for value in widen(word, exact)]

    def octet(self, row: Value, k: Value, further: int = 0, *, inside: bool = False) -> list[Value]:
        """Eight f32 from `k + further`, a multiple of 8. Past K they are zero.

        `inside` promises that they lie in a block of the row, which saves a check.
        """
        if not self._spec.aligned:
            return [self._element(row, k + (further + i)) for i in range(8)]
        if inside:
            return self._quad(row, k, further) + self._quad(row, k, further + 4)
        exists, safe = k + further < self._k, minimum(k + further, self._k - 8)
        return [select(exists, x, 0.0) for x in self.octet(row, safe, inside=True)]

    def _element(self, row: Value, k: Value) -> Value:
        at = row + minimum(k, self._k - 1) * self._b.param("x_column_stride")
        return select(k < self._k, read_element(self._b, self._words, self._spec.dtype, at), 0.0)
