"""`linear`: activations times a weight, and `explain`, its plan."""

from functools import lru_cache
from typing import Any, NamedTuple, cast, get_args

from numpy.typing import ArrayLike

from anygemm.core.errors import ArgumentError
from anygemm.core.op import Precision, Stored
from anygemm.core.ops.matmul import QuantizedMatmul, Strided
from anygemm.core.plan import Plan
from anygemm.core.views import View
from anygemm.kernels import DENSE_KERNELS, KERNELS
from anygemm.kernels.matmul.parts.output import ACTIVATIONS
from anygemm.ops.arrays import float_array, upload
from anygemm.ops.batching import pieces, result_shape
from anygemm.ops.operands import (
    Array,
    Described,
    allocated,
    described,
    downloaded,
    float_type,
    refuse_arrays_while_recording,
    require_kernel,
    require_names,
    require_one_of,
    require_together,
    require_writable,
)
from anygemm.runtime.device import Device
from anygemm.runtime.tensor import Tensor
from anygemm.runtime.weight import Weight


class LinearCall(NamedTuple):
    y: View
    problems: list[tuple[tuple[int, ...], QuantizedMatmul]]  # each with its matrix of the stack


def linear(
    x: ArrayLike | Tensor,
    w: Weight,
    bias: ArrayLike | Tensor | None = None,
    activation: str | None = None,
    *,
    out: Array | Tensor | None = None,
    device: Device | str | None = None,
    precision: str | None = None,
    kernel: str | None = None,
) -> Any:
    """activation(x[..., k] @ w.T + bias), in the dtype of `x`.

    An array gives an array. A Tensor gives a Tensor, at once, and the work follows on the device.
    """
    x, bias, call = _checked(x, w, bias, activation, out, device, precision, kernel)
    engine, to_host = w._engine, not isinstance(x if out is None else out, Tensor)
    if engine.captures:
        refuse_arrays_while_recording(engine, to_host, x, bias)

    source = x if isinstance(x, Tensor) else upload(x, w._device, engine)
    y = out if isinstance(out, Tensor) else allocated(w._device, engine, call.y, source._dtype)
    operands = {"x": source._memory, "y": y._memory}
    if bias is not None:
        held = bias if isinstance(bias, Tensor) else upload(bias, w._device, engine)
        operands["bias"] = held._memory
    for matrix, problem in call.problems:
        engine.run(problem, operands | w._slabs[matrix])
    return downloaded(y, out) if to_host else y


def explain(
    x: ArrayLike | Tensor,
    w: Weight,
    bias: ArrayLike | Tensor | None = None,
    activation: str | None = None,
    *,
    out: Array | Tensor | None = None,
    device: Device | str | None = None,
    precision: str | None = None,
    kernel: str | None = None,
) -> Plan[QuantizedMatmul]:
    """The plan that `linear` would run for these arguments; print it. Nothing runs."""
    *_, call = _checked(x, w, bias, activation, out, device, precision, kernel)
    if not call.problems:
        raise ArgumentError(f"The result has shape {call.y.shape}, so there is nothing to plan.")
    return w._engine.plan(call.problems[0][1])


def _checked(
    x: Any,
    w: Any,
    bias: Any,
    activation: str | None,
    out: Any,
    device: Device | str | None,
    precision: str | None,
    kernel: str | None,
) -> tuple[Array | Tensor, Array | Tensor | None, LinearCall]:
    """x and the bias as Tensors or float arrays, and the products that the call comes to."""
    if not isinstance(w, Weight):
        raise ArgumentError(
            f"w must be a Weight, not {type(w).__name__}. Make one with `anygemm.weight`, or with "
            "a GGUF file's `weight`; or use `anygemm.matmul`."
        )
    require_names((activation, precision, kernel))
    operands = ("x", x), ("bias", bias), ("out", out)
    require_together(w, "the weight", operands, device)
    if out is not None:
        require_writable(out, operands[:2])
    x = x if isinstance(x, Tensor) else float_array(x, "x")
    bias = bias if bias is None or isinstance(bias, Tensor) else float_array(bias, "bias")
    call = describe(
        described(x),
        w._stored,
        w._batch,
        None if bias is None else described(bias),
        None if out is None else described(out),
        activation,
        precision,
        kernel,
    )
    return x, bias, call


@lru_cache(maxsize=2048)
def describe(
    x: Described,
    w: Stored,
    stack: tuple[int, ...],
    bias: Described | None,
    out: Described | None,
    activation: str | None,
    precision: str | None,
    kernel: str | None,
) -> LinearCall:
    """Everything that follows from shapes, types and names alone, so that it can be cached."""
    require_one_of("activation", activation, ACTIVATIONS)
    require_one_of("precision", precision, get_args(Precision))
    require_kernel(kernel, KERNELS, DENSE_KERNELS, "dense operands, as in `anygemm.matmul`")
    dtype, shape = float_type("x", x), result_shape(x[0].shape, (*stack, w.n, w.k))
    if out and (out[0].shape, out[1]) != (shape, x[1]):
        raise ArgumentError(f"out must be {x[1]} {shape}, and it is {out[1]} {out[0].shape}.")
    if bias and bias[0].shape != (w.n,):
        raise ArgumentError(
            f"bias must have shape ({w.n},), one for each row of the weight, not {bias[0].shape}."
        )
    added = (
        Strided(float_type("bias", bias), bias[0].offset, 0, bias[0].strides[0]) if bias else None
    )
    level = cast(Precision, precision or ("f32" if (dtype, w.format) == ("f32", "F32") else "f16"))
    y = out[0] if out else View.contiguous(shape)
    return LinearCall(
        y,
        [
            (
                piece.matrix,
                QuantizedMatmul(piece.m, w, piece.x, piece.y, added, activation, level, kernel),
            )
            for piece in pieces(x[0], dtype, y, dtype, stack)
        ],
    )
