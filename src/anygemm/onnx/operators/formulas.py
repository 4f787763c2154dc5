"""Python's operators on a graph's values, for the operators that are made of many functions."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from anygemm.core.op import BOOL, F32, DType
from anygemm.core.terms import Read
from anygemm.graph.builder import Builder
from anygemm.graph.values import Lazy, Value
from anygemm.onnx.operators.elementwise import cast, compute, shared


def _binary(
    function: str, dtype: DType | None = None, reflected: bool = False
) -> Callable[[Formula, Formula | float], Formula]:
    def method(self: Formula, other: Formula | float) -> Formula:
        pair = (self.value, self.like(other).value)[:: -1 if reflected else 1]
        return Formula(self.g, compute(self.g, function, *pair, dtype=dtype))

    return method


class Formula:
    """A value that may be used many times. A Python number beside it takes its type."""

    def __init__(self, g: Builder, value: Value) -> None:
        self.g, self.value = g, shared(value)

    __add__ = __radd__ = _binary("add")
    __mul__ = __rmul__ = _binary("multiply")
    __sub__, __rsub__ = _binary("subtract"), _binary("subtract", reflected=True)
    __truediv__, __rtruediv__ = _binary("divide"), _binary("divide", reflected=True)
    __mod__, __and__, __or__ = _binary("modulo"), _binary("and"), _binary("or")
    __lt__, __le__ = _binary("less", BOOL), _binary("less_equal", BOOL)
    __gt__, __ge__ = _binary("greater", BOOL), _binary("greater_equal", BOOL)
    equals = _binary("equal", BOOL)

    def __neg__(self) -> Formula:
        return self.call("negative")

    def __abs__(self) -> Formula:
        return self.call("abs")

    def like(self, other: Formula | float) -> Formula:
        if isinstance(other, Formula):
            return other
        return Formula(self.g, np.array(other, self.value.dtype))

    def call(self, function: str, *others: Formula | float) -> Formula:
        values = (self.like(it).value for it in (self, *others))
        return Formula(self.g, compute(self.g, function, *values))

    def clip(self, low: float, high: float) -> Formula:
        return self.call("maximum", low).call("minimum", high)

    def where(self, condition: Formula, otherwise: Formula | float) -> Formula:
        values = condition.value, self.value, self.like(otherwise).value
        return Formula(self.g, compute(self.g, "where", *values))

    def to(self, dtype: DType) -> Formula:
        return Formula(self.g, cast(self.g, self.value, dtype))

    def kept(self) -> Formula:
        """Computed now, once, and held in its own type at any precision."""
        g, value = self.g, self.value
        if not isinstance(value, Lazy):
            return self
        placed = g.copy(value, g.held(value.dtype))
        return Formula(g, Lazy(value.shape, value.dtype, Read(placed)))


def in_f32(g: Builder, value: Value) -> Formula:
    return Formula(g, value).to(F32)
