"""Operations whose result depends on nothing but one invocation's arguments."""

from operator import itemgetter
from typing import Any

import numpy as np

from anygemm.backends.simulator.errors import SimulationError
from anygemm.backends.simulator.floats import Halves, fma_f32, fma_in_f64
from anygemm.backends.simulator.workgroups import DTYPES, Function, Scalars, Workgroups, type_of
from anygemm.lang import Type
from anygemm.lang.ir import Op

_ELEMENTWISE: dict[str, Function] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "mod": np.remainder,
    "min": np.fmin,  # GPUs drop a NaN operand, so a kernel must not count on its spreading
    "max": np.fmax,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "count_ones": lambda word: np.bitwise_count(word).astype(np.uint32),
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "neg": np.negative,
    "abs": np.abs,
    "exp": np.exp,
    "exp2": np.exp2,
    "inverse_sqrt": lambda a: np.reciprocal(np.sqrt(a)),
    "fma": fma_f32,
}


def lower_arithmetic(op: Op, halves: Halves) -> Function:
    """The function of an operation's arguments that gives its value."""
    source, result = type_of(op.args[0]), type_of(op)
    match op.name:
        case "vector":
            return lambda *components: components
        case "extract":
            return itemgetter(op.attr)
        case "select":
            return np.where if result.width == 1 else _select_vector
        case "bitcast":
            return _bitcast(source, result)
        case "unpack_half":
            return lambda word: tuple(map(halves.widen, _split(word)))
        case "pack_half":
            return lambda pair: _join(*map(halves.narrow, pair))
        case "dot4":
            return _dot4
        case "convert":
            return _on_components(_convert(source, result, halves), result)
        case name if name in _ELEMENTWISE:
            return _on_components(_elementwise(name, source, result, halves), result)
    raise SimulationError(f"unknown operation `{op.name}`")


def may_be_undefined(op: Op) -> bool:
    """Whether this is a shift or integer division whose second argument needs checking."""
    if op.name in ("shl", "shr"):
        return op.args[1].name != "const" or op.args[1].attr >= 32
    if op.name in ("div", "mod") and not type_of(op).is_float:
        return op.args[1].name != "const" or op.args[1].attr == 0
    return False


def guarded(op: Op, function: Function) -> Function:
    """`function` behind the check that `may_be_undefined` calls for; takes the workgroups first."""

    def shift(groups: Workgroups, a: Scalars, count: Scalars) -> Any:
        if (bits := groups.first_active(count >= 32, count)) is not None:
            raise SimulationError(f"shift by {bits} bits")
        return function(a, count)

    def divide(groups: Workgroups, a: Any, b: Any) -> Any:
        for divisor in b if isinstance(b, tuple) else (b,):
            if groups.first_active(divisor == 0, divisor) is not None:
                raise SimulationError("integer division by zero")
        return function(a, b)

    return shift if op.name in ("shl", "shr") else divide


def _on_components(function: Function, result: Type) -> Function:
    return function if result.width == 1 else lambda *vectors: tuple(map(function, *vectors))


def _elementwise(name: str, source: Type, result: Type, halves: Halves) -> Function:
    function = _ELEMENTWISE[name]
    if source.kind == "f16":
        # f32 has over twice the digits of f16, so rounding twice is the same as rounding once.
        wide = fma_in_f64 if name == "fma" else function
        if result.kind == "bool":
            return lambda *args: wide(*map(halves.widen, args))
        return lambda *args: halves.narrow(wide(*map(halves.widen, args)))
    if name == "div":
        return _times_reciprocal if source.is_float else np.floor_divide
    if name in ("shl", "shr") and source.kind == "i32":
        return lambda a, count: function(a, count.view(np.int32))
    return function


def _times_reciprocal(a: Scalars, b: Scalars) -> Scalars:
    """A GPU divides so, and may flush the reciprocal of a huge divisor."""
    return np.where(abs(b) > 2.0**126, a * (0 / b), a / b)


def _select_vector(
    condition: Scalars, a: tuple[Scalars, ...], b: tuple[Scalars, ...]
) -> tuple[Scalars, ...]:
    return tuple(np.where(condition, x, y) for x, y in zip(a, b, strict=True))


def _convert(source: Type, result: Type, halves: Halves) -> Function:
    dtype = DTYPES[result.kind]
    if result.kind == "f16":
        return halves.narrow
    if source.kind == "f16":
        return lambda a: halves.widen(a).astype(dtype, copy=False)
    return lambda a: a.astype(dtype)


def _bitcast(source: Type, result: Type) -> Function:
    dtype = DTYPES[result.kind]
    if source.width == result.width:
        return _on_components(lambda a: a.view(dtype), result)
    if result.kind == "f16":
        if source.width == 1:
            return _split
        return lambda words: tuple(half for word in words for half in _split(word))
    if result.width == 1:
        return lambda pair: _join(*pair).view(dtype)
    return lambda halves: tuple(word.view(dtype) for word in map(_join, halves[::2], halves[1::2]))


def _split(word: Scalars) -> tuple[Scalars, Scalars]:
    bits = word.view(np.uint32)
    return bits.astype(np.uint16).view(np.float16), (bits >> 16).astype(np.uint16).view(np.float16)


def _join(low: Scalars, high: Scalars) -> Scalars:
    word: Scalars = low.view(np.uint16) | high.view(np.uint16).astype(np.uint32) << 16
    return word


def _dot4(a: Scalars, b: Scalars) -> Scalars:
    a, b = a.view(np.int32), b.view(np.int32)
    total: Scalars = (a >> 24) * (b >> 24)
    for shift in (8, 16, 24):
        total += (a << shift >> 24) * (b << shift >> 24)
    return total
