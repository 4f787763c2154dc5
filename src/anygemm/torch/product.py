"""The product with a frozen weight, and its gradient, as one differentiable function."""

from typing import Any

import numpy as np
import torch

from anygemm.core.op import F32, Array, TensorSpec
from anygemm.core.views import View
from anygemm.ops.arrays import float_array
from anygemm.ops.embedding import embedding
from anygemm.ops.linear import linear
from anygemm.ops.matmul import gemm, matmul
from anygemm.ops.operands import allocated
from anygemm.ops.tensor import asarray
from anygemm.runtime.internals import engine_of
from anygemm.runtime.weight import Weight

_DECODED_BYTES = 16 << 20  # of the weight at one time


class Product(torch.autograd.Function):
    """x @ w.T, or x @ w if `reverse`, for a matrix x, in float32. Each is the other's gradient."""

    @staticmethod
    def forward(ctx: Any, x: Any, w: Weight, precision: str | None, reverse: bool) -> Any:
        ctx.settings = w, precision, not reverse
        values = float_array(x.detach().resolve_neg(), "x")
        y = _times_rows(values, w) if reverse else linear(values, w, precision=precision)
        return torch.from_numpy(y)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, None, None, None]:
        return Product.apply(gradient, *ctx.settings), None, None, None


def _times_rows(x: Array, w: Weight) -> Array:
    """x @ w. No kernel sums down a weight's columns, so its rows are decoded, a few at a time.

    They are decoded to f32, since gradients are often too small for f16.
    """
    n, k = w.shape
    if not (len(x) and n and k):
        return np.zeros((len(x), k), np.float32)
    step = min(max(_DECODED_BYTES // (4 * k), 1), n)
    source, ids = asarray(x, w.device), asarray(np.arange(n, dtype=np.int32), w.device)
    decoded = allocated(w.device, engine_of(w), TensorSpec(View.contiguous((step, k)), F32), source)
    total = matmul(source[:, :step], embedding(ids[:step], w, out=decoded))
    for first in range(step, n, step):
        rows = embedding(ids[first : first + step], w, out=decoded[: n - first])
        gemm(source[:, first : first + step], rows, total, out=total)
    values: Array = total.numpy()
    return values
