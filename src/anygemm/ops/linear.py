"""`linear`: activations times a weight, and `explain`, its plan."""

from collections.abc import Collection
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple, cast, get_args

import numpy as np
from numpy.typing import ArrayLike, NDArray

from anygemm.core.errors import ArgumentError, DeviceError
from anygemm.core.plan import Plan
from anygemm.core.problem import FloatType, Precision, Problem, Stored, Strided
from anygemm.kernels import KERNELS
from anygemm.kernels.parts.output import ACTIVATIONS
from anygemm.ops.arrays import float_array, upload
from anygemm.ops.batching import pieces, result_shape
from anygemm.runtime import discovery
from anygemm.runtime.device import Device
from anygemm.runtime.tensor import Tensor
from anygemm.runtime.views import View
from anygemm.runtime.weight import Weight

_FLOAT_TYPES: dict[np.dtype[Any], FloatType] = {np.dtype("f4"): "f32", np.dtype("f2"): "f16"}

Array = NDArray[Any]
Described = tuple[View, np.dtype[Any]]


class _Call(NamedTuple):
    y: View
    problems: list[tuple[tuple[int, ...], Problem]]  # each with its matrix of the stack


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
    x, bias = _checked(x, w, bias, out, device, (activation, precision, kernel))
    call = _call(x, w, bias, activation, out, precision, kernel)
    engine, to_host = w._engine, not isinstance(x if out is None else out, Tensor)
    if engine.captures and (to_host or isinstance(x, np.ndarray) or isinstance(bias, np.ndarray)):
        engine.refuse_while_recording("A product on NumPy arrays")

    source = x if isinstance(x, Tensor) else upload(x, w._device, engine)
    if isinstance(out, Tensor):
        y = out
    else:
        memory = engine.allocate(prod(call.y.shape) * x.dtype.itemsize)
        y = Tensor(w._device, engine, memory, x.dtype, call.y)
    operands = [source._memory, y._memory]
    if bias is not None:
        operands.append(
            (bias if isinstance(bias, Tensor) else upload(bias, w._device, engine))._memory
        )
    for matrix, problem in call.problems:
        engine.multiply(problem, operands + w._slabs[matrix])

    if isinstance(out, np.ndarray):
        out[...] = y.numpy()
        return out
    return y.numpy() if to_host else y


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
) -> Plan:
    """The plan that `linear` would run for these arguments; print it. Nothing runs."""
    x, bias = _checked(x, w, bias, out, device, (activation, precision, kernel))
    call = _call(x, w, bias, activation, out, precision, kernel)
    if not call.problems:
        raise ArgumentError(f"The result has shape {call.y.shape}, so there is nothing to plan.")
    return w._engine.plan(call.problems[0][1])


def _checked(
    x: Any, w: Any, bias: Any, out: Any, device: Device | str | None, names: tuple[Any, ...]
) -> tuple[Array | Tensor, Array | Tensor | None]:
    """x and the bias as Tensors or float arrays, once everything is known to be in one place."""
    if not isinstance(w, Weight):
        raise ArgumentError(
            f"w must be a Weight, not {type(w).__name__}. Make one with `anygemm.weight`, or with "
            "a GGUF file's `weight`."
        )
    if device is not None and (asked := discovery.device(device)) is not w._device:
        raise ArgumentError(f"The weight is on {w._device}, not on {asked}. Upload it there.")
    for name in names:
        if name is not None and not isinstance(name, str):
            raise ArgumentError(
                f"Give an activation, precision or kernel by name, not as {name!r}."
            )
    for what, operand in (("x", x), ("bias", bias), ("out", out)):
        if isinstance(operand, Tensor) and operand._engine is not w._engine:
            if operand._device is w._device:
                raise DeviceError(
                    f"{w._device} was closed after {what} or the weight was made. Make it again."
                )
            raise ArgumentError(
                f"{what} is on {operand._device} and the weight on {w._device}. "
                "Move it with `anygemm.asarray(t, device=w.device)`."
            )
    if isinstance(out, Tensor):
        _refuse_overlap(out, x, "x")
        _refuse_overlap(out, bias, "bias")
    elif out is not None and not (isinstance(out, np.ndarray) and out.flags.writeable):
        raise ArgumentError("out must be a Tensor or a writable NumPy array.")
    return (
        x if isinstance(x, Tensor) else float_array(x, "x"),
        bias if bias is None or isinstance(bias, Tensor) else float_array(bias, "bias"),
    )


def _refuse_overlap(out: Tensor, operand: Any, what: str) -> None:
    if (
        isinstance(operand, Tensor)
        and operand._memory is out._memory
        and out._view.overlaps(operand._view)
    ):
        raise ArgumentError(f"out overlaps {what}, which is still being read. Use another tensor.")


def _described(operand: Array | Tensor) -> Described:
    """Host arrays are contiguous once uploaded."""
    if isinstance(operand, Tensor):
        return operand._view, operand._dtype
    return View.contiguous(operand.shape), operand.dtype


def _call(
    x: Array | Tensor,
    w: Weight,
    bias: Array | Tensor | None,
    activation: str | None,
    out: Array | Tensor | None,
    precision: str | None,
    kernel: str | None,
) -> _Call:
    return _describe(
        _described(x),
        w._stored,
        w._batch,
        None if bias is None else _described(bias),
        None if out is None else _described(out),
        activation,
        precision,
        kernel,
    )


@lru_cache(maxsize=2048)
def _describe(
    x: Described,
    w: Stored,
    stack: tuple[int, ...],
    bias: Described | None,
    out: Described | None,
    activation: str | None,
    precision: str | None,
    kernel: str | None,
) -> _Call:
    """Everything that follows from shapes, types and names alone, so that it can be cached."""
    _require_one_of("activation", activation, ACTIVATIONS)
    _require_one_of("precision", precision, get_args(Precision))
    _require_one_of("kernel", kernel, KERNELS)
    dtype, shape = _float_type("x", x), result_shape(x[0].shape, (*stack, w.n, w.k))
    if out and (out[0].shape, out[1]) != (shape, x[1]):
        raise ArgumentError(f"out must be {x[1]} {shape}, and it is {out[1]} {out[0].shape}.")
    if bias and bias[0].shape != (w.n,):
        raise ArgumentError(
            f"bias must have shape ({w.n},), one for each row of the weight, not {bias[0].shape}."
        )
    added = (
        Strided(_float_type("bias", bias), bias[0].offset, 0, bias[0].strides[0]) if bias else None
    )
    level = cast(Precision, precision or ("f32" if (dtype, w.format) == ("f32", "F32") else "f16"))
    y = out[0] if out else View.contiguous(shape)
    return _Call(
        y,
        [
            (piece.matrix, Problem(piece.m, w, piece.x, piece.y, added, activation, level, kernel))
            for piece in pieces(x[0], dtype, y, dtype, stack)
        ],
    )


def _require_one_of(what: str, name: str | None, known: Collection[str]) -> None:
    if name is not None and name not in known:
        raise ArgumentError(f"There is no {what} {name!r}. Use {', '.join(known)} or None.")


def _float_type(what: str, operand: Described) -> FloatType:
    if operand[1] not in _FLOAT_TYPES:
        raise ArgumentError(f"{what} is a Tensor of {operand[1]}. Upload it as float32 or float16.")
    return _FLOAT_TYPES[operand[1]]
