"""`explain`: the plan of a call."""

from collections.abc import Callable
from inspect import signature
from typing import Any

from numpy.typing import ArrayLike

from anygemm.core.errors import ArgumentError
from anygemm.core.op import Array
from anygemm.core.ops.matmul import Matmul
from anygemm.core.plan import Plan
from anygemm.ops import attention, conv, linear, matmul
from anygemm.runtime.device import Device
from anygemm.runtime.tensor import BaseTensor
from anygemm.runtime.weight import Weight

_PLANNERS: dict[Callable[..., Any], Callable[..., Plan[Any]]] = {
    linear.linear: linear.explain,
    matmul.matmul: matmul.explain,
    conv.conv2d: conv.explain,
    attention.attention: attention.explain,
}
"""Each takes all of its function's arguments by name."""


def explain(*arguments: Any, **options: Any) -> Plan[Any]:
    """The plan that a call would run, as in `explain(conv2d, x, w, stride=2)`. Nothing runs.

    With no function named, it is `linear` if the second operand is a Weight, and else `matmul`.
    """
    if not arguments or not callable(function := arguments[0]):
        return _product(*arguments, **options)
    if function not in _PLANNERS:
        known = ", ".join(it.__name__ for it in _PLANNERS)
        name = getattr(function, "__name__", type(function).__name__)
        raise ArgumentError(f"`explain` cannot plan `{name}`. Name one of anygemm's {known}.")
    call = signature(function).bind(*arguments[1:], **options)
    call.apply_defaults()
    return _PLANNERS[function](**call.arguments)


def _product(
    x: ArrayLike | BaseTensor,
    w: ArrayLike | BaseTensor | Weight,
    bias: ArrayLike | BaseTensor | None = None,
    activation: str | None = None,
    *,
    experts: ArrayLike | BaseTensor | None = None,
    out: Array | BaseTensor | None = None,
    device: Device | str | None = None,
    precision: str | None = None,
    kernel: str | None = None,
) -> Plan[Matmul]:
    if isinstance(w, Weight):
        return linear.explain(
            x,
            w,
            bias,
            activation,
            experts=experts,
            out=out,
            device=device,
            precision=precision,
            kernel=kernel,
        )
    if experts is not None:
        raise ArgumentError("With `experts`, w must be a Weight of shape (experts, n, k).")
    if bias is not None or activation is not None:
        raise ArgumentError(
            "With a bias or an activation, w must be a Weight: `matmul` has neither."
        )
    return matmul.explain(x, w, out, device, precision, kernel)
