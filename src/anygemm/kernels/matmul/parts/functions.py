"""The activation functions, as shaders compute them."""

from collections.abc import Callable

from anygemm.lang import Value, exp, f32, fma, inverse_sqrt, select, typed


def _sigmoid(x: Value) -> Value:
    decay = exp(-abs(x))  # never overflows
    return select(x < 0.0, decay, 1.0) / (decay + 1.0)


def _quick_sigmoid(x: Value) -> Value:
    """A few last places less exact, with no division, which is most of its time on NVIDIA."""
    decay = exp(-abs(x))
    root = inverse_sqrt(decay + 1.0)
    return select(x < 0.0, decay, 1.0) * (root * root)


def _gelu(x: Value) -> Value:
    """x Φ(x), with erfc by Abramowitz and Stegun's 7.1.26, whose error is under 1.5e-7."""
    z = abs(x) * 0.5**0.5
    t = typed(1.0, f32) / fma(z, 0.3275911, 1.0)
    series = typed(1.061405429, f32)
    for coefficient in (-1.453152027, 1.421413741, -0.284496736, 0.254829592):
        series = fma(series, t, coefficient)
    tail = series * t * exp(-(z * z)) * 0.5
    return x * select(x < 0.0, tail, 1.0 - tail)


def _built_on(sigmoid: Callable[[Value], Value]) -> dict[str, Callable[[Value], Value]]:
    return {
        "relu": lambda x: select(x < 0.0, 0.0, x),
        "gelu": _gelu,
        "gelu_tanh": lambda x: x * sigmoid(x * fma(x * x, 0.0713548163, 1.5957691216)),
        "silu": lambda x: x * sigmoid(x),
        "sigmoid": sigmoid,
    }


ACTIVATIONS = _built_on(_sigmoid)
GATES = _built_on(_quick_sigmoid)
"""The same for a GLU inside a product, where every workgroup repeats them."""
