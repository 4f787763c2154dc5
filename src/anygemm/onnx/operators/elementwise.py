"""Operators on single elements. They only extend a formula, which runs when something needs it."""

from functools import reduce
from math import prod
from typing import Any

import numpy as np

from anygemm.core.functions import UFUNCS, saturated
from anygemm.core.op import BOOL, F16, F32, I8, I64, U8, Array, DType
from anygemm.graph.builder import Builder, foldable
from anygemm.graph.values import Lazy, Value
from anygemm.onnx.graph import TYPES, Node
from anygemm.onnx.operators.base import Operator, any_value, one_of, require_within

_CASTS = {F32: "to_f32", F16: "to_f16", I8: "to_i8", U8: "to_u8", BOOL: "to_bool"}
_LOW, _HIGH = np.int64(-(2**31)), np.int64(2**31 - 1)
_BOUNDS: dict[str, tuple[Any, Any]] = {
    "minimum": (None, _HIGH),
    "maximum": (_LOW, None),
    **dict.fromkeys(("equal", "less", "less_equal", "greater", "greater_equal"), (_LOW, _HIGH)),
}
"""A bound beyond int32, in which the device holds int64, means what the end of int32 does."""


def compute(g: Builder, function: str, *values: Value, dtype: DType | None = None) -> Value:
    """On the host if all the values are there, and else on the device."""
    alike = values[1:] if function == "where" else values
    if any(value.dtype != alike[0].dtype for value in alike):
        raise ValueError(f"the types {', '.join(str(it.dtype) for it in alike)} differ")
    dtype = dtype or alike[0].dtype
    arrays = foldable(prod(np.broadcast_shapes(*(value.shape for value in values))), *values)
    if arrays and function in UFUNCS:
        return np.asarray(UFUNCS[function](*arrays), dtype)
    if alike[0].dtype == I64 and function in _BOUNDS:
        values = tuple(
            it if isinstance(it, Lazy) else np.clip(it, *_BOUNDS[function]) for it in values
        )
    result = g.elementwise(function, *values, dtype=dtype)
    wraps = dtype in (I8, U8) and function not in ("where", "maximum", "minimum")
    return g.elementwise(_CASTS[dtype], result) if wraps else result  # a formula has 32 bits


def cast(g: Builder, x: Value, dtype: DType) -> Value:
    if x.dtype == dtype:
        return x
    if arrays := foldable(x.size, x):
        rounds = x.dtype.kind == "f" and dtype.kind in "iu"
        return saturated(arrays[0], dtype) if rounds else arrays[0].astype(dtype)
    return g.elementwise(_CASTS.get(dtype, "to_i32"), x, dtype=dtype)


def _simple(function: str, kinds: str, dtype: DType | None = None) -> Operator:
    def trace(g: Builder, node: Node, *values: Value) -> Value:
        return compute(g, function, *values, dtype=dtype)

    return Operator(trace, kinds=kinds, folds=function in UFUNCS)


def _of_many(function: str) -> Operator:
    def trace(g: Builder, node: Node, *values: Value) -> Value:
        if all(it.dtype == F16 and not isinstance(it, Lazy) for it in values):  # to round once
            return cast(g, trace(g, node, *(cast(g, it, F32) for it in values)), F16)
        return reduce(lambda a, b: compute(g, function, a, b), values)

    return Operator(trace, kinds="fi", folds=True)


def _number(number: float, like: Value) -> Array:
    return np.array(number, like.dtype)


def shared(x: Value) -> Value:
    """For an operator that uses a value twice: no step may then take on just one of the uses."""
    if isinstance(x, Lazy):
        x.producer = None
    return x


def _power(g: Builder, node: Node, x: Value, y: Value) -> Value:
    if x.dtype.kind != "f" and y.dtype.kind != "f":
        return compute(g, "power", x, cast(g, y, x.dtype))
    if isinstance(x, Lazy) and not isinstance(y, Lazy) and y.size == 1 and y.ndim <= x.ndim:
        if y.item() == 0.5 and x.dtype.kind == "f":
            return compute(g, "sqrt", x)
        if y.item() in (1, 2, 3, 4):
            return reduce(lambda a, b: g.elementwise("multiply", a, b), [shared(x)] * int(y.item()))
    # In f32, since an exponent of another type may not fit f16.
    return cast(g, compute(g, "power", cast(g, x, F32), cast(g, y, F32)), x.dtype)


def _clip(
    g: Builder, node: Node, x: Value, low: Value | None = None, high: Value | None = None
) -> Value:
    require_within(x, min=low, max=high)
    x = x if low is None else compute(g, "maximum", x, low)
    return x if high is None else compute(g, "minimum", x, high)


def _relu(g: Builder, node: Node, x: Value) -> Value:
    return g.elementwise("relu", x) if x.dtype.kind == "f" else _clip(g, node, x, _number(0, x))


def _leaky(g: Builder, node: Node, x: Value, slope: Value | None = None) -> Value:
    slope = _number(node.get("alpha", 0.01), x) if slope is None else slope
    negative = compute(g, "less", shared(x), _number(0, x), dtype=BOOL)
    return compute(g, "where", negative, compute(g, "multiply", x, slope), x)


def _hard_sigmoid(g: Builder, node: Node, x: Value, slope: float = 0.2) -> Value:
    scaled = compute(g, "multiply", x, _number(node.get("alpha", slope), x))
    shifted = compute(g, "add", scaled, _number(node.get("beta", 0.5), x))
    return _clip(g, node, shifted, _number(0, x), _number(1, x))


def _hard_swish(g: Builder, node: Node, x: Value) -> Value:
    return compute(g, "multiply", shared(x), _hard_sigmoid(g, node, x, 1 / 6))


def _gelu(g: Builder, node: Node, x: Value) -> Value:
    return g.elementwise("gelu_tanh" if node.get("approximate") == "tanh" else "gelu", x)


def _mod(g: Builder, node: Node, a: Value, b: Value) -> Value:
    return compute(g, "remainder" if node.get("fmod") else "modulo", a, b)


def _shift(g: Builder, node: Node, x: Value, count: Value) -> Value:
    return compute(g, f"{node.get('direction').lower()}_shift", x, count)


def _batch_norm(g: Builder, node: Node, x: Value, *statistics: Value) -> Value:
    per_channel = (*x.shape[1:2], *[1] * (x.ndim - 2))  # a vector is one channel
    gain, shift, mean, variance = (g.reshape(cast(g, it, F32), per_channel) for it in statistics)
    padded = compute(g, "add", variance, _number(node.get("epsilon", 1e-5), variance))
    scale = compute(g, "divide", gain, compute(g, "sqrt", padded))
    scaled = compute(g, "multiply", compute(g, "subtract", cast(g, x, F32), mean), scale)
    return cast(g, compute(g, "add", scaled, shift), x.dtype)


def _dropout(g: Builder, node: Node, x: Value, ratio: Any = None, training: Any = None) -> Value:
    if training is not None and training.item():
        raise ValueError("it is in training mode, and anygemm does only inference")
    return x


_FOR_FLOAT8 = any_value("saturate", "round_mode")

OPERATORS = {
    "Add": _simple("add", "fi"),
    "Sub": _simple("subtract", "fi"),
    "Mul": _simple("multiply", "fi"),
    "Div": _simple("divide", "fi"),
    "Neg": _simple("negative", "fi"),
    "Abs": _simple("abs", "fi"),
    "Floor": _simple("floor", "f"),
    "Ceil": _simple("ceil", "f"),
    "Reciprocal": _simple("reciprocal", "f"),
    "Sqrt": _simple("sqrt", "f"),
    "Exp": _simple("exp", "f"),
    "Log": _simple("log", "f"),
    "Log1p": _simple("log1p", "f"),
    "Expm1": _simple("expm1", "f"),
    "Round": _simple("rint", "f"),
    "Sin": _simple("sin", "f"),
    "Cos": _simple("cos", "f"),
    "Atan": _simple("arctan", "f"),
    "Tanh": _simple("tanh", "f"),
    "Erf": _simple("erf", "f"),
    "Sigmoid": _simple("sigmoid", "f"),
    "Equal": _simple("equal", "fib", BOOL),
    "Less": _simple("less", "fi", BOOL),
    "LessOrEqual": _simple("less_equal", "fi", BOOL),
    "Greater": _simple("greater", "fi", BOOL),
    "GreaterOrEqual": _simple("greater_equal", "fi", BOOL),
    "IsNaN": _simple("is_nan", "f", BOOL),
    "And": _simple("and", "b"),
    "Or": _simple("or", "b"),
    "Xor": _simple("xor", "b"),
    "Not": _simple("not", "b"),
    "BitwiseAnd": _simple("and", "i"),
    "BitwiseOr": _simple("or", "i"),
    "BitwiseXor": _simple("xor", "i"),
    "BitShift": Operator(_shift, {"direction": one_of("LEFT", "RIGHT")}, "i", folds=True),
    "Where": _simple("where", "b"),
    "Sum": _of_many("add"),
    "Max": _of_many("maximum"),
    "Min": _of_many("minimum"),
    "Mod": Operator(_mod, any_value("fmod"), "fi", folds=True),
    "Pow": Operator(_power, kinds="fi", folds=True),
    "Clip": Operator(_clip, kinds="fi", folds=True),
    "Relu": Operator(_relu, kinds="fi"),
    "LeakyRelu": Operator(_leaky, any_value("alpha"), "f"),
    "PRelu": Operator(_leaky, kinds="fi"),
    "HardSigmoid": Operator(_hard_sigmoid, any_value("alpha", "beta"), "f"),
    "HardSwish": Operator(_hard_swish, kinds="f"),
    "Gelu": Operator(_gelu, {"approximate": one_of("none", "tanh")}, "f"),
    "BatchNormalization": Operator(
        _batch_norm, {**any_value("epsilon", "momentum"), "training_mode": one_of(0)}, "f"
    ),
    "Cast": Operator(
        lambda g, node, x: cast(g, x, TYPES[node.get("to")]),
        {"to": None, **_FOR_FLOAT8},
        folds=True,
    ),
    "CastLike": Operator(lambda g, node, x, like: cast(g, x, like.dtype), _FOR_FLOAT8, folds=True),
    "Identity": Operator(lambda g, node, x: x, folds=True),
    "Dropout": Operator(_dropout, any_value("ratio", "seed"), "f", on_host=[2]),
}
