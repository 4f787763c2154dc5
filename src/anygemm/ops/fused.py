"""Products that end in an activation and a residual, for graphs. They take Tensors, and record.

The result is activation(product + bias) + residual, or with `residual_first`,
activation(product + bias + residual). A residual broadcasts to the result, and may be `out` itself.
"""

from collections.abc import Sequence

from anygemm.core.caps import Caps
from anygemm.core.errors import ArgumentError
from anygemm.ops.conv import checked_sliding, convolution_operands
from anygemm.ops.dense import DenseArguments, Epilogue
from anygemm.ops.matmul import checked_scale, describe_product
from anygemm.ops.operands import described, require_names
from anygemm.ops.patches import describe_convolution
from anygemm.planner.cutting import binding_room
from anygemm.runtime.internals import engine_of
from anygemm.runtime.tensor import BaseTensor


def takes_residual(caps: Caps) -> bool:
    """A residual needs a fifth binding."""
    return caps.max_bindings >= 5


def convolve(
    x: BaseTensor,
    w: BaseTensor,
    bias: BaseTensor | None,
    *,
    out: BaseTensor,
    stride: Sequence[int] = (1, 1),
    pads: Sequence[int] = (0, 0, 0, 0),
    dilation: Sequence[int] = (1, 1),
    groups: int = 1,
    activation: str | None = None,
    residual: BaseTensor | None = None,
    residual_first: bool = False,
    kernel: str | None = None,
) -> BaseTensor:
    """`conv2d`, with `pads` as top, left, bottom and right."""
    sliding = checked_sliding(stride, pads, dilation, groups)
    epilogue = _epilogue(activation, residual, residual_first)
    operands = convolution_operands(x, w, bias, out, None, None, kernel, residual)
    settings = sliding, binding_room(operands.caps), None, kernel, epilogue
    operands.run(describe_convolution(*operands.factors, operands.addend, operands.out, *settings))
    return out


def multiply(
    a: BaseTensor,
    b: BaseTensor,
    c: BaseTensor | None = None,
    *,
    out: BaseTensor,
    alpha: float = 1.0,
    beta: float = 1.0,
    activation: str | None = None,
    residual: BaseTensor | None = None,
    residual_first: bool = False,
    kernel: str | None = None,
) -> BaseTensor:
    """`gemm`, whose beta × c is the bias."""
    scales = checked_scale("alpha", alpha), checked_scale("beta", beta)
    epilogue = _epilogue(activation, residual, residual_first)
    named = (("a", a), ("b", b)) if c is None else (("a", a), ("b", b), ("c", c))
    operands = DenseArguments(named, out, None, None, kernel, bool(beta), residual)
    call = describe_product(
        *operands.factors,
        operands.out,
        None,
        kernel,
        operands.addend,
        scales=scales,
        epilogue=epilogue,
    )
    operands.run(call)
    return out


def _epilogue(
    activation: str | None, residual: BaseTensor | None, residual_first: bool
) -> Epilogue:
    require_names([activation])
    if residual is None:
        return Epilogue(activation)
    if not takes_residual(caps := engine_of(residual).caps):
        raise ArgumentError(
            f"A residual needs five bindings, and {caps.name} has {caps.max_bindings}. "
            "Add it in a pass of its own."
        )
    return Epilogue(activation, described(residual), bool(residual_first))
