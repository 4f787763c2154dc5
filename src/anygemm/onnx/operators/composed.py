"""Operators on single elements that are formulas of several functions."""

import math
from collections.abc import Callable

import numpy as np

from anygemm.core.op import BOOL
from anygemm.graph.builder import Builder
from anygemm.graph.values import Value
from anygemm.onnx.graph import Node
from anygemm.onnx.operators.base import Operator, any_value
from anygemm.onnx.operators.formulas import Formula, in_f32

_HUGE = 2.0**40  # beside its square, 1 is nothing


def _of_floats(formula: Callable[..., Formula], **defaults: float) -> Operator:
    """It computes in f32, and takes the attributes in the order of their defaults."""

    def trace(g: Builder, node: Node, x: Value) -> Value:
        settings = (node.get(name, default) for name, default in defaults.items())
        return formula(in_f32(g, x), *settings).to(x.dtype).value

    return Operator(trace, any_value(*defaults), "f")


def _cosh(x: Formula) -> Formula:
    """exp(|x|) overflows first, and so may any product, whose factors WebGPU can reorder."""
    size = abs(x)
    half = (0.5 * size.call("exp")).where(size < 64, (size - math.log(2)).call("exp"))
    return half + 0.5 * (-size).call("exp")


def _sinh(x: Formula) -> Formula:
    far = _cosh(x) - (-abs(x)).call("exp")
    return (0.5 * (x.call("expm1") - (-x).call("expm1"))).where(
        abs(x) < 1, (-far).where(x < 0, far)
    )


def _asinh(x: Formula) -> Formula:
    size = abs(x)
    near = (size + x * x / (1 + (1 + x * x).call("sqrt"))).call("log1p")
    size = near.where(size < _HUGE, size.call("log") + math.log(2))
    return (-size).where(x < 0, size)


def _acosh(x: Formula) -> Formula:
    near = (x - 1 + (x - 1).call("sqrt") * (x + 1).call("sqrt")).call("log1p")
    return near.where(x < _HUGE, x.call("log") + math.log(2))


def _softplus(x: Formula) -> Formula:
    return x.call("maximum", 0) + (-abs(x)).call("exp").call("log1p")


def _elu(x: Formula, alpha: float) -> Formula:
    return (alpha * x.call("expm1")).where(x < 0, x)


def _shrink(x: Formula, limit: float, bias: float) -> Formula:
    return (x + bias).where(x < -limit, (x - bias).where(x > limit, 0))


def _sign(g: Builder, node: Node, value: Value) -> Value:
    x = Formula(g, value)
    return (
        (x if value.dtype.kind == "u" else x.like(-1)).where(x < 0, x.like(1).where(x > 0, x)).value
    )


def _is_inf(g: Builder, node: Node, value: Value) -> Value:
    x, found = Formula(g, value), Formula(g, np.broadcast_to(np.array(False, BOOL), value.shape))
    for name, end in (("detect_positive", np.inf), ("detect_negative", -np.inf)):
        found = found | x.equals(end) if node.get(name, 1) else found
    return found.value


def _mean(g: Builder, node: Node, *values: Value) -> Value:
    first, *others = (in_f32(g, it) for it in values)
    return (sum(others, first) / len(values)).to(values[0].dtype).value


def _inverted(g: Builder, node: Node, x: Value) -> Value:
    return Formula(g, x).call("xor", 255 if x.dtype.kind == "u" else -1).value


OPERATORS = {
    "Tan": _of_floats(lambda x: x.call("sin") / x.call("cos")),
    "Asin": _of_floats(lambda x: (x / ((1 - x) * (1 + x)).call("sqrt")).call("arctan")),
    "Acos": _of_floats(lambda x: 2 * ((1 - x) / (1 + x)).call("sqrt").call("arctan")),
    "Sinh": _of_floats(_sinh),
    "Cosh": _of_floats(_cosh),
    "Asinh": _of_floats(_asinh),
    "Acosh": _of_floats(_acosh),
    "Atanh": _of_floats(lambda x: 0.5 * (x.call("log1p") - (-x).call("log1p"))),
    "Softplus": _of_floats(_softplus),
    "Softsign": _of_floats(lambda x: x / (1 + abs(x))),
    "Mish": _of_floats(lambda x: x * _softplus(x).call("tanh")),
    "Swish": _of_floats(lambda x, alpha: x * (alpha * x).call("sigmoid"), alpha=1.0),
    "Elu": _of_floats(_elu, alpha=1.0),
    "Celu": _of_floats(
        lambda x, alpha: (alpha * (x / alpha).call("expm1")).where(x < 0, x), alpha=1.0
    ),
    "Selu": _of_floats(
        lambda x, alpha, gamma: gamma * _elu(x, alpha), alpha=1.6732632, gamma=1.050701
    ),
    "ThresholdedRelu": _of_floats(lambda x, alpha: x.where(x > alpha, 0), alpha=1.0),
    "Shrink": _of_floats(_shrink, lambd=0.5, bias=0.0),
    "Sign": Operator(_sign, kinds="fi", folds=True),
    "IsInf": Operator(_is_inf, any_value("detect_positive", "detect_negative"), "f"),
    "Mean": Operator(_mean, kinds="f"),
    "BitwiseNot": Operator(_inverted, kinds="i", folds=True),
}
