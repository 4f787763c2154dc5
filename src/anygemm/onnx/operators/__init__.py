"""The table of operators. To add one, write its function and a line in its family's table."""

from anygemm.onnx.operators import (
    attention,
    composed,
    conv_transpose,
    einsum,
    elementwise,
    grid_sample,
    indexing,
    microsoft_attention,
    microsoft_fusions,
    nbits,
    norms,
    ordering,
    products,
    quantized,
    random,
    recurrent,
    reductions,
    resize,
    shapes,
    sources,
    windows,
)
from anygemm.onnx.operators.base import Operator

OPERATORS: dict[str, Operator] = {
    name: operator
    for family in (
        *(attention, microsoft_attention, microsoft_fusions, nbits, quantized),
        *(elementwise, indexing, products, reductions, resize, shapes, sources, windows),
        *(composed, conv_transpose, einsum, grid_sample, norms, ordering, random, recurrent),
    )
    for name, operator in family.OPERATORS.items()
}

FUSED: dict[str, Operator] = {
    "anygemm.Silu": Operator(lambda g, node, x: g.elementwise("silu", x)),
    "anygemm.NanToZero": Operator(lambda g, node, x: g.elementwise("nan_to_zero", x)),
    "anygemm.First": Operator(
        lambda g, node, x, count: g.slice(x, node.get("axis") % x.ndim, slice(count.item())),
        on_host=[1],
    ),
    "anygemm.RmsNormalize": Operator(
        lambda g, node, x: g.along_rows("rms", x, x.ndim - 1, node.get("epsilon"))
    ),
    "anygemm.GeluTanh": Operator(lambda g, node, x: g.elementwise("gelu_tanh", x)),
    "anygemm.Normalize": Operator(
        lambda g, node, x: g.along_rows("norm", x, x.ndim - 1, node.get("epsilon"))
    ),
}
"""Those that only `rewrites` and `tracing` make."""
