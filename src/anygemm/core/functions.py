"""What each function of single elements means, in NumPy."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from anygemm.core.op import I8, I32, U8, Array, DType

HASH_ROUNDS = (16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)
"""MurmurHash3's finaliser: a shift that is folded in, and then a factor."""


def _sigmoid(z: Array) -> Any:
    return np.exp(-np.logaddexp(0, -z))


def _divide(a: Array, b: Array) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _power(a: Array, b: Array) -> Any:
    """A negative power of an integer rounds toward zero."""
    if a.dtype.kind == "f":
        return np.power(a, b)
    return np.where((b < 0) & (abs(a) != 1), 0, np.power(a, np.where(b < 0, b & 1, b)))


def _hash(counter: Array, key: Array) -> Array:
    word = counter.astype(np.uint32)
    for _ in range(2):
        word = word + key.astype(np.uint32)
        for shift, factor in HASH_ROUNDS:
            word = (word ^ word >> shift) * np.uint32(factor)
    return word.astype(I32)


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
            ("add", "subtract", "multiply", "maximum", "minimum", "negative", "abs"),
            ("floor", "ceil", "reciprocal", "sqrt", "exp", "log", "tanh", "where", "rint"),
            ("sin", "cos", "arctan", "log1p", "expm1", "left_shift", "right_shift"),
            ("equal", "less", "less_equal", "greater", "greater_equal"),
        )
        for name in names
    },
    **{name: getattr(np, f"bitwise_{name}") for name in ("and", "or", "xor")},
    "not": np.logical_not,
    "power": _power,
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
    "hash": _hash,
    "nan_to_zero": lambda x: np.where(np.isnan(x), 0.0, x),
    "to_f32": lambda x: x.astype(np.float64),
    "to_f16": lambda x: x.astype(np.float16).astype(np.float64),
    "to_i32": lambda x: saturated(x, I32),
    "to_i8": lambda x: _to_byte(x, I8),
    "to_u8": lambda x: _to_byte(x, U8),
    "to_bool": lambda x: x != 0,
}
