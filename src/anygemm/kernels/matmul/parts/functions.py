"""The activation functions, as shaders compute them."""

from collections.abc import Callable
from functools import partial
from operator import truediv

from anygemm.lang import Value, exp, f32, fma, inverse_sqrt, select, typed

_Quotient = Callable[[Value, Value], Value]


def _quick_quotient(top: Value, positive: Value) -> Value:
    """A few last places less exact than a division, which is most of a sigmoid's time on NVIDIA."""
    root = inverse_sqrt(positive)
    return top * (root * root)


def _sigmoid(x: Value, quotient: _Quotient) -> Value:
    decay = exp(-abs(x))  # never overflows
    return quotient(select(x < 0.0, decay, 1.0), decay + 1.0)


def _gelu(x: Value, quotient: _Quotient) -> Value:
    """x Φ(x), with erfc by Abramowitz and Stegun's 7.1.26, whose error is under 1.5e-7."""
    z = abs(x) * 0.5**0.5
    t = quotient(typed(1.0, f32), fma(z, 0.3275911, 1.0))
    series = typed(1.061405429, f32)
    for coefficient in (-1.453152027, 1.421413741, -0.284496736, 0.254829592):
        series = fma(series, t, coefficient)
    tail = series * t * exp(-(z * z)) * 0.5
    return x * select(x < 0.0, tail, 1.0 - tail)


def _built_on(quotient: _Quotient) -> dict[str, Callable[[Value], Value]]:
    sigmoid = partial(_sigmoid, quotient=quotient)
    return {
        "relu": lambda x: select(x < 0.0, 0.0, x),
        "gelu": partial(_gelu, quotient=quotient),
        "gelu_tanh": lambda x: x * sigmoid(x * fma(x * x, 0.0713548163, 1.5957691216)),
        "silu": lambda x: x * sigmoid(x),
        "sigmoid": sigmoid,
    }


ACTIVATIONS = _built_on(truediv)
GATES = _built_on(_quick_quotient)
"""The same inside a product, where no wait for memory hides their time."""
