"""The functions of single elements. Floats are f32; integers and truth values are i32."""

import math
import operator
from collections.abc import Callable
from typing import Any

from anygemm.core.functions import HASH_ROUNDS
from anygemm.core.terms import Call, Read, Term
from anygemm.kernels.elementwise.angles import arctan, polynomial, sine
from anygemm.kernels.matmul.parts.functions import ACTIVATIONS
from anygemm.lang import (
    Value,
    Var,
    exp,
    f32,
    fma,
    i32,
    inverse_sqrt,
    loop,
    maximum,
    minimum,
    select,
    typed,
    u32,
)
from anygemm.lang.halves import narrow, widen

INFINITY, NAN = 0x7F800000, 0x7FC00000
_POWER_BITS = 6  # of a whole exponent that is multiplied out; the error grows with the exponent


def from_bits(bits: int) -> Value:
    """The way to write infinity or NaN, which no constant may be."""
    return typed(bits, u32).bitcast(f32)


def is_nan(x: Value) -> Value:
    return x.bitcast(u32) & 0x7FFFFFFF > INFINITY  # a driver may take x != x to be false


def _truth(condition: Value) -> Value:
    return select(condition, typed(1, i32), 0)


def larger(a: Value, b: Value) -> Value:
    """Keeps a NaN, which the device's own maximum drops."""
    return select((a < b) | is_nan(b) if a.type.is_float else a < b, b, a)


def smaller(a: Value, b: Value) -> Value:
    return select((b < a) | is_nan(b) if a.type.is_float else b < a, b, a)


def _abs(x: Value) -> Value:
    return abs(x) if x.type.is_float else select(x < 0, 0 - x, x)


def _divide(a: Value, b: Value) -> Value:
    """Integers round toward zero."""
    if a.type.is_float:
        scale = select(abs(b) > 2.0**126, typed(0.25, f32), 1.0)  # else 1 / b may be flushed
        return a * scale / (b * scale)
    quotient = (_abs(a).bitcast(u32) / maximum(_abs(b).bitcast(u32), 1)).bitcast(i32)
    return select(a ^ b < 0, 0 - quotient, quotient)


def _remainder(a: Value, b: Value) -> Value:
    """With the sign of a. For floats it is long division of the mantissas, which is exact."""
    if not a.type.is_float:
        return a - _divide(a, b) * b
    sizes = [it.bitcast(u32) & 0x7FFFFFFF for it in (a, b)]
    high, low = exponents = [maximum(it >> 23, 1) for it in sizes]
    above, below = (it - (at - 1 << 23) for it, at in zip(sizes, exponents, strict=True))
    below = maximum(below, 1)
    rest = Var(above % below)
    with loop(low, high, 8) as at:
        rest.value = (rest.value << minimum(high - at, 8)) % below
    size = rest.value.to(f32) * ((low + 104 >> 1) << 23).bitcast(f32)  # × 2^(low − 150), in halves
    size *= ((low + 105 >> 1) << 23).bitcast(f32)
    result = select(sizes[0] < sizes[1], a, _with_sign_of(a, size))
    undefined = (sizes[0] >= INFINITY) | sizes[1].eq(0) | is_nan(b)
    return select(undefined, from_bits(NAN), result)


def _modulo(a: Value, b: Value) -> Value:
    """With the sign of b."""
    rest = _remainder(a, b)
    if not a.type.is_float:
        return select(rest.ne(0) & (rest ^ b < 0), rest + b, rest)
    differ = (rest.bitcast(i32) << 1).ne(0) & (rest.bitcast(i32) ^ b.bitcast(i32) < 0)
    return _with_sign_of(b, select(differ, rest + b, rest))


def _with_sign_of(x: Value, size: Value) -> Value:
    return (size.bitcast(u32) & 0x7FFFFFFF | x.bitcast(u32) & 0x80000000).bitcast(f32)


def _left_shift(x: Value, count: Value) -> Value:
    return select(count.bitcast(u32) < 32, x << (count.bitcast(u32) & 31), 0)


def _hash(counter: Value, key: Value) -> Value:
    word = counter.bitcast(u32)
    for _ in range(2):
        word += key.bitcast(u32)
        for shift, factor in HASH_ROUNDS:
            word = (word ^ word >> shift) * factor
    return word.bitcast(i32)


def _floor(x: Value) -> Value:
    fractional = abs(x) < 2.0**23
    whole = select(fractional, x, 0.0).to(i32).to(f32)
    return select(fractional, select(x < whole, whole - 1.0, whole), x)


def _to_integer(x: Value) -> Value:
    """Saturates, and gives 0 for NaN. Each back end has a rule of its own for those."""
    if not x.type.is_float:
        return x.to(i32)
    fits = x.bitcast(u32) & 0x7FFFFFFF < 0x4F000000  # the bits of 2³¹
    limit = x.bitcast(i32) >> 31 ^ 0x7FFFFFFF
    return select(fits, select(fits, x, 0.0).to(i32), select(is_nan(x), 0, limit))


def _to_byte(x: Value, least: int) -> Value:
    """Floats saturate, and integers wrap."""
    if x.type.is_float:
        return smaller(larger(_to_integer(x), typed(least, i32)), typed(least + 255, i32))
    return (x - least & 0xFF) + least


def _rint(x: Value) -> Value:
    """Halves go to the even neighbour. Adding and taking away 2²³ would be optimised out."""
    fractional = abs(x) < 2.0**23
    size = select(fractional, abs(x), 0.0)
    whole = size.to(i32)
    rest = size - whole.to(f32)
    whole += select(rest.eq(0.5), whole & 1, _truth(rest > 0.5))
    return select(fractional, _with_sign_of(x, whole.to(f32)), x)


def _split(x: Value) -> tuple[Value, Value]:
    """A positive x as m × 2^e, with m from √½ to √2. By its bits: a device may flush subnormals."""
    bits = x.bitcast(i32)
    subnormal = bits < 1 << 23
    bits = select(subnormal, bits.to(f32).bitcast(i32) - (149 << 23), bits)
    exponent = bits - 0x3F3504F3 >> 23  # the bits of √½
    return (bits - (exponent << 23)).bitcast(f32), exponent


def _shifted(x: Value, exponent: Value) -> Value:
    """x × 2^exponent, if both that and x are normal."""
    return (x.bitcast(i32) + (exponent << 23)).bitcast(f32)


def _with_edges(x: Value, result: Value, at_zero: Value) -> Value:
    """Completes a function of positive numbers that grows without bound."""
    bits = x.bitcast(i32)
    result = select(bits < 0, from_bits(NAN), select(bits < INFINITY, result, x))
    return select((bits << 1).eq(0), at_zero, result)


def _sqrt(x: Value) -> Value:
    """A step of Newton's method from a root of 12 bits, which is all that a square's root has.

    Such a root squares exactly, so the step is then zero even where an fma rounds twice.
    """
    mantissa, exponent = _split(x)
    square = _shifted(mantissa, exponent & 1)
    inverse = inverse_sqrt(square)
    root = ((square * inverse).bitcast(u32) + (1 << 11) & 0xFFFFF000).bitcast(f32)
    root = fma(fma(-root, root, square), inverse * 0.5, root)
    return _with_edges(x, _shifted(root, exponent >> 1), x)


def log(x: Value) -> Value:
    """log m is 2 atanh((m − 1) / (m + 1))."""
    mantissa, exponent = _split(x)
    s = (mantissa - 1.0) / (mantissa + 1.0)
    series = s * polynomial(s * s, [2 / odd for odd in (1, 3, 5, 7, 9)])
    return _with_edges(x, fma(exponent.to(f32), math.log(2), series), -from_bits(INFINITY))


def log_of_one_plus(x: Value) -> Value:
    near = x * polynomial(x, [(-1) ** n / (n + 1) for n in range(6)])
    return select(abs(x) < 1 / 16, near, log(x + 1.0))


def _exp_less_one(x: Value) -> Value:
    near = x * polynomial(x, [1 / math.factorial(n + 1) for n in range(8)])
    return select(abs(x) < 0.5, near, exp(x) - 1.0)


def _whole_power(x: Value, count: Value, bits: int = _POWER_BITS) -> Value:
    result = typed(1, x.type)
    for bit in range(bits):
        result = select((count & 1 << bit).ne(0), result * x, result)
        x = x * x
    return result


def _power(x: Value, y: Value) -> Value:
    """Small whole exponents are multiplied out, since exp(2 log 10) falls short of 100."""
    if not x.type.is_float:
        return select((y < 0) & _abs(x).ne(1), 0, _whole_power(x, y, 31))
    size = select(abs(x).eq(1.0), 1.0, exp(y * log(abs(x))))
    odd = (y - _floor(y * 0.5) * 2.0).eq(1.0)
    signed = select(odd & (x.bitcast(i32) < 0), -size, size)
    result = select(x < 0.0, select(_floor(y).eq(y), signed, from_bits(NAN)), signed)
    count = select(abs(y) < 2.0**_POWER_BITS, abs(y), 0.0).to(i32)
    whole = _whole_power(select(y < 0.0, typed(1.0, f32) / x, x), count)
    return select(count.to(f32).eq(abs(y)) | x.eq(1.0), whole, result)


def tanh(x: Value) -> Value:
    decay = exp(abs(x) * -2.0)
    far = (1.0 - decay) / (decay + 1.0)
    near = x * polynomial(x * x, (1.0, -1 / 3, 2 / 15, -17 / 315, 62 / 2835))  # `far` cancels
    return select(abs(x) < 0.25, near, select(x < 0.0, -far, far))


def _erf(x: Value) -> Value:
    """Taylor's series near zero, and Abramowitz and Stegun's 7.1.26 beyond."""
    terms = [2 / math.pi**0.5 * (-1) ** n / math.factorial(n) / (2 * n + 1) for n in range(6)]
    t = typed(1.0, f32) / fma(abs(x), 0.3275911, 1.0)
    tail = polynomial(t, (0.0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429))
    far = 1.0 - tail * exp(-(x * x))
    return select(abs(x) < 0.5, x * polynomial(x * x, terms), select(x < 0.0, -far, far))


FUNCTIONS: dict[str, Callable[..., Value]] = {
    **ACTIVATIONS,
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": _divide,
    "remainder": _remainder,
    "modulo": _modulo,
    "power": _power,
    "maximum": larger,
    "minimum": smaller,
    "negative": lambda x: -x if x.type.is_float else 0 - x,
    "abs": _abs,
    "floor": _floor,
    "ceil": lambda x: -_floor(-x),
    "rint": _rint,
    "reciprocal": lambda x: typed(1.0, f32) / x,
    "sqrt": _sqrt,
    "exp": exp,
    "log": log,
    "log1p": log_of_one_plus,
    "expm1": _exp_less_one,
    "sin": sine,
    "cos": lambda x: sine(x, quarter_turns=1),
    "arctan": arctan,
    "tanh": tanh,
    "erf": _erf,
    "equal": lambda a, b: _truth(a.eq(b)),
    "less": lambda a, b: _truth(a < b),
    "less_equal": lambda a, b: _truth(a <= b),
    "greater": lambda a, b: _truth(a > b),
    "greater_equal": lambda a, b: _truth(a >= b),
    "is_nan": lambda x: _truth(is_nan(x)),
    "nan_to_zero": lambda x: select(is_nan(x), 0.0, x),
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "left_shift": _left_shift,
    "right_shift": lambda x, count: x >> minimum(count.bitcast(u32), 31),
    "hash": _hash,
    "not": lambda x: x ^ 1,
    "where": lambda condition, a, b: select(condition.ne(0), a, b),
    "to_f32": lambda x: x.to(f32),
    "to_f16": lambda x: widen(narrow(x.to(f32)), keeps_subnormals=False)[0],
    "to_i32": _to_integer,
    "to_i8": lambda x: _to_byte(x, -128),
    "to_u8": lambda x: _to_byte(x, 0),
    "to_bool": lambda x: _truth(x.ne(0)),
}


def evaluate(term: Term, read: Callable[[Any], Value]) -> Value:
    if isinstance(term, Call):
        return FUNCTIONS[term.function](*(evaluate(it, read) for it in term.arguments))
    if isinstance(term, Read):
        return read(term.source)
    return typed(term.bits, u32).bitcast(f32 if term.is_float else i32)
