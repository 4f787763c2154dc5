"""`explain`: the plan of a product of either kind."""

from numpy.typing import ArrayLike

from anygemm.core.errors import ArgumentError
from anygemm.core.op import Array
from anygemm.core.ops.matmul import Matmul
from anygemm.core.plan import Plan
from anygemm.ops import linear, matmul
from anygemm.runtime.device import Device
from anygemm.runtime.tensor import BaseTensor
from anygemm.runtime.weight import Weight


def explain(
    x: ArrayLike | BaseTensor,
    w: ArrayLike | BaseTensor | Weight,
    bias: ArrayLike | BaseTensor | None = None,
    activation: str | None = None,
    *,
    out: Array | BaseTensor | None = None,
    device: Device | str | None = None,
    precision: str | None = None,
    kernel: str | None = None,
) -> Plan[Matmul]:
    """The plan that `linear` would run if `w` is a Weight, or else `matmul`. Nothing runs."""
    if isinstance(w, Weight):
        return linear.explain(
            x, w, bias, activation, out=out, device=device, precision=precision, kernel=kernel
        )
    if bias is not None or activation is not None:
        raise ArgumentError(
            "With a bias or an activation, w must be a Weight: `matmul` has neither."
        )
    return matmul.explain(x, w, out, device, precision, kernel)
