"""bfloat16, which NumPy has only from ml_dtypes. That is imported when it is first needed."""

from functools import cache
from typing import Any

import numpy as np

from anygemm.core.op import DType


@cache
def bfloat16() -> DType:
    import ml_dtypes

    dtype: DType = np.dtype(ml_dtypes.bfloat16)
    return dtype


@cache
def is_bfloat16(dtype: Any) -> bool:
    """Of NumPy's types or PyTorch's."""
    return str(dtype) in ("bfloat16", "torch.bfloat16")


def is_float(dtype: DType) -> bool:
    return dtype.kind == "f" or is_bfloat16(dtype)
