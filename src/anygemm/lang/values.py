"""Typed values with Python's operators, and the functions that combine them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any

from anygemm.lang.ir import Op
from anygemm.lang.types import MatrixType, Type, boolean, f32x2, i32, u32

open_blocks: ContextVar[list[list[Op]]] = ContextVar("open_blocks")
"""The blocks being traced, innermost last."""

_RIGHT_IDENTITY = {"add": 0, "sub": 0, "or": 0, "xor": 0, "shl": 0, "shr": 0, "mul": 1, "div": 1}
_INTEGERS = ("u32", "i32")
_FLOATS = ("f32", "f16")
_KINDS = {
    **dict.fromkeys(("add", "sub", "mul", "min", "max", "lt", "le"), _INTEGERS + _FLOATS),
    **dict.fromkeys(("eq", "ne", "subgroup_add", "subgroup_max"), _INTEGERS + _FLOATS),
    **dict.fromkeys(("and", "or", "xor"), (*_INTEGERS, "bool")),
    **dict.fromkeys(("neg", "abs", "exp", "exp2", "inverse_sqrt", "fma"), _FLOATS),
    "div": ("u32", *_FLOATS),
    "mod": ("u32",),
}


class Value:
    """A scalar or vector that exists when the kernel runs. Python numbers take its type."""

    __slots__ = ("op", "type")

    def __init__(self, op: Op) -> None:
        assert isinstance(op.type, Type)
        self.op = op
        self.type: Type = op.type

    def __bool__(self) -> bool:
        raise TypeError("a kernel value is unknown while tracing: use `when` or `select`")

    def __add__(self, other: Operand) -> Value:
        return _binary("add", self, other)

    def __sub__(self, other: Operand) -> Value:
        return _binary("sub", self, other)

    def __rsub__(self, other: Operand) -> Value:
        return _apply("sub", other, self)

    def __mul__(self, other: Operand) -> Value:
        return _binary("mul", self, other)

    def __truediv__(self, other: Operand) -> Value:
        return _binary("div", self, other)

    def __mod__(self, other: Operand) -> Value:
        return _binary("mod", self, other)

    def __divmod__(self, other: Operand) -> tuple[Value, Value]:
        return self / other, self % other

    def __and__(self, other: Operand) -> Value:
        return _binary("and", self, other)

    def __or__(self, other: Operand) -> Value:
        return _binary("or", self, other)

    def __xor__(self, other: Operand) -> Value:
        return _binary("xor", self, other)

    __radd__, __rmul__, __floordiv__ = __add__, __mul__, __truediv__

    def __lshift__(self, count: Index) -> Value:
        return self._shift("shl", count)

    def __rshift__(self, count: Index) -> Value:
        return self._shift("shr", count)

    def __neg__(self) -> Value:
        return _apply("neg", self)

    def __abs__(self) -> Value:
        return _apply("abs", self)

    def __lt__(self, other: Operand) -> Value:
        return _compare("lt", self, other)

    def __le__(self, other: Operand) -> Value:
        return _compare("le", self, other)

    def __gt__(self, other: Operand) -> Value:
        return _compare("lt", other, self)

    def __ge__(self, other: Operand) -> Value:
        return _compare("le", other, self)

    def eq(self, other: Operand) -> Value:
        return _compare("eq", self, other)

    def ne(self, other: Operand) -> Value:
        return _compare("ne", self, other)

    def __getitem__(self, component: int) -> Value:
        if not 0 <= component < self.type.width:
            raise IndexError(f"{self.type} has no component {component}")
        if self.type.width == 1:
            return self
        return Value(emit("extract", self.type.scalar, self.op, attr=component))

    def __iter__(self) -> Iterator[Value]:
        return (self[component] for component in range(self.type.width))

    def to(self, target: Type) -> Value:
        """The same number in another type."""
        if target.width != self.type.width or "bool" in (target.kind, self.type.kind):
            raise TypeError(f"cannot convert {self.type} to {target}")
        return self if target == self.type else Value(emit("convert", target, self.op))

    def bitcast(self, target: Type) -> Value:
        """The same bits in another type."""
        if target.nbytes != self.type.nbytes or "bool" in (target.kind, self.type.kind):
            raise TypeError(f"cannot bitcast {self.type} to {target}")
        return self if target == self.type else Value(emit("bitcast", target, self.op))

    def _shift(self, name: str, count: Index) -> Value:
        if self.type not in (u32, i32):
            raise TypeError(f"cannot shift {self.type}")
        if isinstance(count, int) and count == 0:
            return self
        return Value(emit(name, self.type, self.op, typed(count, u32).op))


Operand = Value | int | float
Index = Value | int


def emit(name: str, result: Type | MatrixType | None, *args: Op, attr: Any = None) -> Op:
    """Append an operation to the block being traced."""
    op = Op(name, result, args, attr)
    open_blocks.get()[-1].append(op)
    return op


def typed(operand: Operand, target: Type) -> Value:
    """`operand` as a value of type `target`; a scalar is repeated to fill a vector."""
    if not isinstance(operand, Value):
        if isinstance(operand, float) and not target.is_float:
            raise TypeError(f"{operand} is no {target}")
        number = float(operand) if target.is_float else operand
        if target.kind == "u32":
            number = int(operand) & 0xFFFFFFFF
        operand = Value(emit("const", target.scalar, attr=number))
    if operand.type == target:
        return operand
    if operand.type == target.scalar:
        return vector([operand] * target.width)
    raise TypeError(f"expected {target}, got {operand.type}")


def _unify(operands: Sequence[Operand]) -> tuple[Type, list[Op]]:
    types = [operand.type for operand in operands if isinstance(operand, Value)]
    if not types:
        raise TypeError("Python numbers alone have no type: use `typed`")
    widest = max(types, key=lambda candidate: candidate.width)
    return widest, [typed(operand, widest).op for operand in operands]


def _apply(name: str, *operands: Operand, result: Type | None = None) -> Value:
    common, args = _unify(operands)
    if common.kind not in _KINDS[name] or (result and common.width != 1):
        raise TypeError(f"`{name}` does not take {common}")
    return Value(emit(name, result or common, *args))


def _binary(name: str, a: Value, b: Operand) -> Value:
    if isinstance(b, int) and _RIGHT_IDENTITY.get(name) == b:
        return a  # unrolled index arithmetic is full of these
    return _apply(name, a, b)


def _compare(name: str, a: Operand, b: Operand) -> Value:
    return _apply(name, a, b, result=boolean)


def vector(components: Sequence[Value]) -> Value:
    """Two or four scalars as a vector; one scalar as itself."""
    scalar = components[0].type.scalar
    if len(components) == 1:
        return typed(components[0], scalar)
    if len(components) not in (2, 4):
        raise TypeError(f"a vector has two or four components, not {len(components)}")
    args = [typed(component, scalar).op for component in components]
    return Value(emit("vector", Type(scalar.kind, len(args)), *args))


def minimum(a: Operand, b: Operand) -> Value:
    return _apply("min", a, b)


def maximum(a: Operand, b: Operand) -> Value:
    return _apply("max", a, b)


def fma(a: Operand, b: Operand, c: Operand) -> Value:
    return _apply("fma", a, b, c)


def count_ones(word: Value) -> Value:
    return Value(emit("count_ones", u32, typed(word, u32).op))


def exp(a: Value) -> Value:
    return _apply("exp", a)


def exp2(a: Value) -> Value:
    return _apply("exp2", a)


def inverse_sqrt(a: Value) -> Value:
    return _apply("inverse_sqrt", a)


def select(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    common, args = _unify((if_true, if_false))
    return Value(emit("select", common, typed(condition, boolean).op, *args))


def unpack_half(word: Value) -> Value:
    """The two f16 of a word as f32x2, on any device."""
    return Value(emit("unpack_half", f32x2, typed(word, u32).op))


def pack_half(pair: Value) -> Value:
    """An f32x2 rounded to two f16 in a word, on any device."""
    return Value(emit("pack_half", u32, typed(pair, f32x2).op))


def dot4(a: Value, b: Value) -> Value:
    """The dot product of two words of four signed bytes each."""
    return Value(emit("dot4", i32, typed(a, u32).op, typed(b, u32).op))


def subgroup_add(a: Value) -> Value:
    return _apply("subgroup_add", a)


def subgroup_max(a: Value) -> Value:
    return _apply("subgroup_max", a)


def subgroup_shuffle(a: Value, lane: Index) -> Value:
    """`a` as another lane of the subgroup has it."""
    return Value(emit("subgroup_shuffle", a.type, a.op, typed(lane, u32).op))
