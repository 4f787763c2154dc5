"""Cooperative matrices."""

from __future__ import annotations

from collections.abc import Sequence

from anygemm.lang.ir import Op
from anygemm.lang.types import MatrixType, u32
from anygemm.lang.values import Index, Operand, Value, emit, typed


class Matrix:
    """A matrix that the lanes of one subgroup hold between them."""

    __slots__ = ("op", "type")

    def __init__(self, op: Op) -> None:
        assert isinstance(op.type, MatrixType)
        self.op = op
        self.type: MatrixType = op.type

    @staticmethod
    def splat(of: MatrixType, fill: Operand) -> Matrix:
        return Matrix(emit("matrix_splat", of, typed(fill, of.scalar).op))

    @staticmethod
    def build(of: MatrixType, elements: Sequence[Value]) -> Matrix:
        """A matrix from all of this lane's elements, in the driver's order."""
        return Matrix(emit("matrix_build", of, *(typed(e, of.scalar).op for e in elements)))

    @staticmethod
    def length(of: MatrixType) -> Value:
        """How many elements each lane holds."""
        return Value(emit("matrix_length", u32, attr=of))

    def __mul__(self, other: Matrix) -> Matrix:
        """Element by element."""
        if other.type != self.type:
            raise TypeError(f"expected {self.type}, got {other.type}")
        return Matrix(emit("matrix_mul", self.type, self.op, other.op))

    def __getitem__(self, element: Index) -> Value:
        if isinstance(element, int):
            return Value(emit("extract", self.type.scalar, self.op, attr=element))
        return Value(emit("matrix_element", self.type.scalar, self.op, typed(element, u32).op))


def muladd(a: Matrix, b: Matrix, total: Matrix) -> Matrix:
    """`a @ b + total` on the matrix cores."""
    left, right, result = a.type, b.type, total.type
    shapes_fit = (left.rows, left.columns, right.columns) == (
        result.rows,
        right.rows,
        result.columns,
    )
    if (left.use, right.use, result.use) != ("a", "b", "sum") or not shapes_fit:
        raise TypeError(f"cannot multiply {left} by {right} into {result}")
    return Matrix(emit("matrix_muladd", result, a.op, b.op, total.op))
