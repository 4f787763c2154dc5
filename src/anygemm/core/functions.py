"""What each function of single elements means, in NumPy."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from anygemm.core.op import I8, I32, U8, Array, DType


def _sigmoid(z: Array) -> Any:
    return np.exp(-np.logaddexp(0, -z))


def _divide(a: Array, b: Array) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def saturated(floats: Array, dtype: DType) -> Array:
    """As on the device. What NumPy gives out of range depends on the processor."""
    wide, limits = np.nan_to_num(floats.astype(np.float64)), np.iinfo(dtype)
    return np.where(wide >= limits.max, limits.max, np.maximum(wide, limits.min).astype(dtype))


def _to_byte(x: Array, dtype: DType) -> Array:
    """Floats saturate, and integers wrap."""
    return saturated(x, dtype) if x.dtype.kind == "f" else x.astype(dtype)


ACTIVATIONS: dict[str, Callable[[Array], Any]] = {
    "relu": lambda z: np.maximum(z, 0),
    "gelu": lambda z: z / 2 * np.vectorize(math.erfc, otypes=[float])(-z / math.sqrt(2)),
    "gelu_tanh": lambda z: z / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (z + 0.044715 * z**3))),
    "silu": lambda z: z * _sigmoid(z),
    "sigmoid": _sigmoid,
}

UFUNCS: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(np, name)
        for names in (
            ("add", "subtract", "multiply", "power", "maximum", "minimum", "negative", "abs"),
            ("floor", "ceil", "reciprocal", "sqrt", "exp", "log", "tanh", "where", "rint"),
            ("equal", "less", "less_equal", "greater", "greater_equal"),
        )
        for name in names
    },
    **{name: getattr(np, f"logical_{name}") for name in ("and", "or", "xor", "not")},
    "divide": _divide,
    "remainder": np.fmod,
    "modulo": np.mod,
    "is_nan": np.isnan,
}
"""Those that NumPy computes quickly, so that a graph may fold them on the host."""

FUNCTIONS: dict[str, Callable[..., Any]] = {
    **ACTIVATIONS,
    **UFUNCS,
    "erf": np.vectorize(math.erf, otypes=[float]),
    "nan_to_zero": lambda x: np.where(np.isnan(x), 0.0, x),
    "to_f32": lambda x: x.astype(np.float64),
    "to_f16": lambda x: x.astype(np.float16).astype(np.float64),
    "to_i32": lambda x: saturated(x, I32),
    "to_i8": lambda x: _to_byte(x, I8),
    "to_u8": lambda x: _to_byte(x, U8),
    "to_bool": lambda x: x != 0,
}
