"""The exact product of two matrices of bytes."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from anygemm.core.op import U8, Array, Arrays, Rng, TensorSpec
from anygemm.core.ops.elementwise import StridedOp
from anygemm.core.views import View

K_GRAIN = 16


@dataclass(frozen=True)
class IntegerMatmul(StridedOp):
    """x0 [batch, M, K] by x1 [batch, N, K] into int32. A uint8 counts as 128 less than it is.

    Rows are contiguous. K, and where each row starts, are multiples of `K_GRAIN`.
    """

    @property
    def work(self) -> int:
        batch, m, n = self.y.view.shape
        return batch * m * n * self.xs[0].view.shape[2]

    def summary(self) -> str:
        return f"integer product into {list(self.y.view.shape)}"

    def miniature(self, config: Any) -> Self:
        def small(spec: TensorSpec, *shape: int) -> TensorSpec:
            return spec._replace(view=View.contiguous((2, *shape)))

        m = min(self.y.view.shape[1], 67)
        xs = small(self.xs[0], m, 80), small(self.xs[1], 67, 80)
        return replace(self, y=small(self.y, m, 67), xs=xs)

    def example(self, rng: Rng) -> Arrays:
        return {
            name: rng.integers(256, size=it.view.shape).astype(it.dtype)
            for name, it in self.inputs.items()
        }

    def reference(self, arrays: Arrays) -> dict[str, Array]:
        x, w = (arrays[name] - 128.0 * (it.dtype == U8) for name, it in self.inputs.items())
        return {"y": np.matmul(x, w.swapaxes(1, 2))}
