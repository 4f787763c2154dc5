"""`linear`: activations times a weight, and `explain`, its plan."""

from functools import lru_cache
from typing import Any, NamedTuple, cast, get_args

import numpy as np
from numpy.typing import ArrayLike

from anygemm.core.errors import ArgumentError
from anygemm.core.op import Array, Precision, Stored, TensorSpec
from anygemm.core.ops.matmul import QuantizedMatmul, Strided
from anygemm.core.plan import Plan
from anygemm.core.views import View
from anygemm.kernels import DENSE_KERNELS, ROUTED_KERNELS, STORED_KERNELS
from anygemm.kernels.matmul.parts.functions import ACTIVATIONS
from anygemm.ops import experts as routed
from anygemm.ops.arrays import float_array
from anygemm.ops.batching import pieces, result_shape
from anygemm.ops.operands import (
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
    resident,
)
from anygemm.ops.widening import takes_bfloat16
from anygemm.runtime.device import Device
from anygemm.runtime.engine import Engine
from anygemm.runtime.internals import memory_of, slabs_of, spec_of, stack_of, stored_of
from anygemm.runtime.tensor import BaseTensor
from anygemm.runtime.weight import Weight

_Operand = Array | BaseTensor


class LinearCall(NamedTuple):
    y: TensorSpec
    problems: list[tuple[tuple[int, ...], QuantizedMatmul]]  # each with its matrix of the stack


@takes_bfloat16("x", "w", "bias")
def linear(
    x: ArrayLike | BaseTensor,
    w: Weight,
    bias: ArrayLike | BaseTensor | None = None,
    activation: str | None = None,
    *,
    experts: ArrayLike | BaseTensor | None = None,
    out: Array | BaseTensor | None = None,
    device: Device | str | None = None,
    precision: str | None = None,
    kernel: str | None = None,
) -> Any:
    """activation(x[..., k] @ w.T + bias), in the dtype of `x`.

    An array gives an array. A Tensor gives a Tensor, at once, and the work follows on the device.
    With `experts`, ids [..., j] into a stack, the result is [..., j, n], and x may be [..., j, k].
    """
    engine, x, bias, ids, call = _checked(
        x, w, bias, activation, experts, out, device, precision, kernel
    )
    to_host = not isinstance(x if out is None else out, BaseTensor)
    if engine.captures:
        refuse_arrays_while_recording(engine, to_host, x, bias, ids)

    source = memory_of(x) if isinstance(x, BaseTensor) else resident(x, engine)
    y = out if isinstance(out, BaseTensor) else allocated(w.device, engine, call.y, x)
    operands = {"x": source, "y": memory_of(y)}
    if bias is not None:
        operands["bias"] = resident(bias, engine)
    if ids is not None:
        operands["ids"] = resident(ids, engine)
    for matrix, problem in call.problems:
        operands |= slabs_of(w, matrix)
        engine.run(problem, operands)
    return downloaded(y, out) if to_host else y


@takes_bfloat16("x", "w", "bias", plans=True)
def explain(
    x: ArrayLike | BaseTensor,
    w: Weight,
    bias: ArrayLike | BaseTensor | None = None,
    activation: str | None = None,
    *,
    experts: ArrayLike | BaseTensor | None = None,
    out: Array | BaseTensor | None = None,
    device: Device | str | None = None,
    precision: str | None = None,
    kernel: str | None = None,
) -> Plan[QuantizedMatmul]:
    """The plan that `linear` would run for these arguments; print it. Nothing runs."""
    engine, *_, call = _checked(x, w, bias, activation, experts, out, device, precision, kernel)
    if not call.problems:
        shape = call.y.view.shape
        raise ArgumentError(f"The result has shape {shape}, so there is nothing to plan.")
    return engine.plan(call.problems[0][1])


def _checked(
    x: Any,
    w: Any,
    bias: Any,
    activation: str | None,
    experts: Any,
    out: Any,
    device: Device | str | None,
    precision: str | None,
    kernel: str | None,
) -> tuple[Engine, _Operand, _Operand | None, _Operand | None, LinearCall]:
    """x, the bias and the ids as Tensors or arrays, and the products that the call comes to."""
    if not isinstance(w, Weight):
        raise ArgumentError(
            f"w must be a Weight, not {type(w).__name__}. Make one with `anygemm.weight`, or with "
            "a GGUF file's `weight`; or use `anygemm.matmul`."
        )
    if not (activation is precision is kernel is None):
        require_names((activation, precision, kernel))
    engine = require_together(w, "the weight", (("x", x), ("bias", bias), ("out", out)), device)
    added = target = None
    if out is not None:
        require_writable(out, (("x", x),) if bias is None else (("x", x), ("bias", bias)))
        target = spec_of(out) if isinstance(out, BaseTensor) else described(out)
    spec = spec_of(x) if isinstance(x, BaseTensor) else described(x := float_array(x, "x"))
    if bias is not None:
        bias = bias if isinstance(bias, BaseTensor) else float_array(bias, "bias")
        added = described(bias)
    ids = picks = None
    if experts is not None:
        require_together(w, "the weight", (("experts", experts),), device)
        picks = described(ids := routed.checked_ids(experts, w.shape)).view
    call = describe(
        spec, stored_of(w), stack_of(w), added, target, activation, precision, kernel, picks
    )
    return engine, x, bias, ids, call


@lru_cache(maxsize=2048)
def describe(
    x: TensorSpec,
    w: Stored,
    stack: tuple[int, ...],
    bias: TensorSpec | None,
    out: TensorSpec | None,
    activation: str | None,
    precision: str | None,
    kernel: str | None,
    ids: View | None = None,
) -> LinearCall:
    """Everything that follows from shapes, types and names alone, so that it can be cached."""
    require_one_of("activation", activation, ACTIVATIONS)
    require_one_of("precision", precision, get_args(Precision))
    known = ROUTED_KERNELS if ids else STORED_KERNELS
    require_kernel(kernel, known, DENSE_KERNELS, "dense operands, as in `anygemm.matmul`")
    dtype = float_type("x", x)
    if ids:
        shape = routed.result_shape(x.view.shape, ids.shape, w)
    else:
        shape = result_shape(x.view.shape, (*stack, w.n, w.k))
    if out and (out.view.shape, out.dtype) != (shape, x.dtype):
        raise ArgumentError(
            f"out must be {x.dtype} {shape}, and it is {out.dtype} {out.view.shape}."
        )
    level = cast(Precision, precision or ("f32" if (dtype, w.format) == ("f32", "F32") else "f16"))
    y = out.view if out else View.contiguous(shape)
    if ids:
        ops = routed.products(x, ids, w, bias, y, activation, level, kernel)
        return LinearCall(TensorSpec(y, x.dtype), [((), op) for op in ops])
    if bias and bias.view.shape != (w.n,):
        raise ArgumentError(
            f"bias must have shape ({w.n},), one for each row of the weight, not {bias.view.shape}."
        )
    added = (
        Strided(float_type("bias", bias), bias.view.offset, 0, bias.view.strides[0])
        if bias
        else None
    )
    call, options = LinearCall(TensorSpec(y, x.dtype), []), (added, activation, level, kernel)
    for matrix, m, xs, ys in pieces(x.view, dtype, y, dtype, stack):
        own = w.matrix(int(np.ravel_multi_index(matrix, stack))) if stack else w
        call.problems.append((matrix, QuantizedMatmul(m, own, xs, ys, *options)))
    return call
