"""MatMul and Gemm."""

import numpy as np

from anygemm.core.terms import Call, Read
from anygemm.core.views import View
from anygemm.graph.attention import recognised
from anygemm.graph.builder import Builder
from anygemm.graph.fusion import scale_of
from anygemm.graph.steps import MatmulStep
from anygemm.graph.values import Lazy, Placed, Value
from anygemm.onnx.graph import Node
from anygemm.onnx.operators.base import Operator, any_value


def _factor(g: Builder, x: Value) -> tuple[Placed, float]:
    """An operand, and a number that multiplies it, which alpha takes for nothing."""
    if isinstance(x, Lazy) and isinstance(x.term, Call) and x.term.function == "multiply":
        for operand, number in (x.term.arguments, x.term.arguments[::-1]):
            if isinstance(operand, Read) and (scale := scale_of(number)):
                return g.place(Lazy(x.shape, x.dtype, operand), narrow=True), scale
    return g.place(x, narrow=True), 1.0


def product(
    g: Builder,
    a: Value,
    b: Value,
    c: Value | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    precision: str | None = None,
) -> Value:
    if a.shape[-1] != b.shape[-2:][0] or a.dtype != b.dtype:
        raise ValueError("the types, or the axes that are summed over, differ")
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    shape = (*batch, *a.shape[-2:-1], *b.shape[1:][-1:])
    if c is None and alpha == 1 and (attended := recognised(g, a, b)) is not None:
        return attended
    (x, x_scale), (w, w_scale) = _factor(g, a), _factor(g, b)
    bias = None if c is None or not beta else g.place(g.broadcast(c, shape))
    out = Placed.fresh(g.held(a.dtype, narrow=True), shape)
    step = MatmulStep(
        out, x, bias, w, alpha * x_scale * w_scale, beta, precision=precision or g.precision
    )
    return g.emit(step, a.dtype)


def gemm(g: Builder, node: Node, a: Value, b: Value, c: Value | None = None) -> Value:
    if b.ndim != 2:
        raise ValueError("its second input must be a matrix")
    if node.get("transA") and a.ndim > 1:
        a = g.rearranged(a, View.transposed)
    b = g.transpose(b, [1, 0]) if node.get("transB") else b
    return product(g, a, b, c, node.get("alpha", 1.0), node.get("beta", 1.0))


OPERATORS = {
    "MatMul": Operator(lambda g, node, a, b: product(g, a, b), kinds="f"),
    "Gemm": Operator(gemm, any_value("alpha", "beta", "transA", "transB"), "f"),
}
