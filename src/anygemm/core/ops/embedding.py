"""Rows of a weight, by their numbers."""

from typing import Any, NamedTuple

from anygemm.core.op import I32, Array, Arrays, Precision, Rng, Stored, TensorSpec
from anygemm.core.ops.matmul import DTYPES, LEAST_TOKENS, Strided, packed_rows, shrunk_weight
from anygemm.core.views import View


class Embedding(NamedTuple):
    """y = w[ids], where y is M × K."""

    m: int
    w: Stored
    ids: Strided  # M × 1 of i32, which lie as f32 would
    y: Strided

    @property
    def inputs(self) -> dict[str, TensorSpec | Stored]:
        ids = View((self.m,), (self.ids.row_stride,), self.ids.offset)
        return {"ids": TensorSpec(ids, I32), "w": self.w}

    @property
    def outputs(self) -> dict[str, TensorSpec]:
        y = View((self.m, self.w.k), (self.y.row_stride, self.y.column_stride), self.y.offset)
        return {"y": TensorSpec(y, DTYPES[self.y.dtype])}

    @property
    def work(self) -> int:
        return LEAST_TOKENS * self.m * self.w.k

    def summary(self) -> str:
        w = self.w
        return f"{self.m} rows of {w.format} [{w.n}, {w.k}], layout {w.layout}"

    def miniature(self, config: Any) -> "Embedding":
        m, w = min(self.m, 3), shrunk_weight(self.w, 17)
        return Embedding(m, w, Strided("f32", 0, 1, 1), packed_rows(self.y, m, w.k))

    def example(self, rng: Rng) -> Arrays:
        return {"ids": rng.integers(self.w.n, size=self.m)}

    def reference(self, arrays: Arrays) -> dict[str, Array]:
        return {"y": arrays["w"][arrays["ids"]]}

    def tolerance(self, arrays: Arrays, precision: Precision) -> float:
        return 0.0
