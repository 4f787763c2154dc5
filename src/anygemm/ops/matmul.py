"""`matmul` and `gemm`: dense products by NumPy's rules."""

from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from anygemm.core.errors import ArgumentError
from anygemm.core.op import Array, TensorSpec
from anygemm.core.ops.matmul import DenseMatmul
from anygemm.core.plan import Plan
from anygemm.ops.arrays import float_array, real_array
from anygemm.ops.batching import broadcast_shape
from anygemm.ops.dense import NO_EPILOGUE, DenseArguments, DenseCall, Epilogue, describe, result
from anygemm.ops.operands import described, resident
from anygemm.ops.widening import takes_bfloat16
from anygemm.runtime.device import Device
from anygemm.runtime.internals import engine_of
from anygemm.runtime.tensor import BaseTensor

_LARGEST_F32 = float(np.finfo(np.float32).max)


@takes_bfloat16("a", "b")
def matmul(
    a: ArrayLike | BaseTensor,
    b: ArrayLike | BaseTensor,
    *,
    out: Array | BaseTensor | None = None,
    device: Device | str | None = None,
    precision: str | None = None,
    kernel: str | None = None,
) -> Any:
    """a @ b, as `np.matmul` gives it.

    Arrays give an array. Any Tensor gives a Tensor, at once, and the work follows on its device.
    """
    operands = DenseArguments((("a", a), ("b", b)), out, device, precision, kernel)
    return operands.run(describe_product(*operands.factors, operands.out, precision, kernel))


@takes_bfloat16("a", "b", "c")
def gemm(
    a: ArrayLike | BaseTensor,
    b: ArrayLike | BaseTensor,
    c: ArrayLike | BaseTensor | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    trans_a: bool = False,
    trans_b: bool = False,
    *,
    out: Array | BaseTensor | None = None,
    device: Device | str | None = None,
    precision: str | None = None,
    kernel: str | None = None,
) -> Any:
    """alpha × a @ b + beta × c, where `trans_a` and `trans_b` swap an operand's last two axes.

    `c` broadcasts to the result, and is not read if beta is 0. Only `out=c` changes it.
    """
    scales = checked_scale("alpha", alpha), checked_scale("beta", beta)
    flips = checked_flag("trans_a", trans_a), checked_flag("trans_b", trans_b)
    # As in NumPy, a Python number has no say in the result's type.
    number = isinstance(c, int | float) and not isinstance(c, np.generic)
    if number:
        c = float_array(c, "c", warn=False)
        beside = next(
            (t for t in (a, b) if isinstance(t, BaseTensor) and engine_of(t).captures), None
        )
        if beside is not None:  # a recording takes no arrays, and a number cannot change
            engine = engine_of(beside)
            c = BaseTensor(beside.device, engine, resident(c, engine), described(c))
    elif c is not None and not beta and not isinstance(c, BaseTensor):
        unread = real_array(c, "c")  # only its shape and type count
        c = np.broadcast_to(unread.dtype.type(0), unread.shape)
    named = (("a", a), ("b", b)) if c is None else (("a", a), ("b", b), ("c", c))
    operands = DenseArguments(named, out, device, precision, kernel, reads_addend=bool(beta))
    call = describe_product(
        *operands.factors, operands.out, precision, kernel, operands.addend, number, scales, flips
    )
    return operands.run(call)


@takes_bfloat16("a", "b", plans=True)
def explain(
    a: ArrayLike | BaseTensor,
    b: ArrayLike | BaseTensor,
    out: Array | BaseTensor | None,
    device: Device | str | None,
    precision: str | None,
    kernel: str | None,
) -> Plan[DenseMatmul]:
    """The plan that `matmul` would run for these arguments."""
    operands = DenseArguments((("a", a), ("b", b)), out, device, precision, kernel)
    return operands.plan(describe_product(*operands.factors, operands.out, precision, kernel))


def checked_scale(what: str, value: Any) -> float:
    # Python's integers compare exactly, however large; NumPy's floats would narrow the limit.
    number = (
        value.item() if isinstance(value, np.generic | np.ndarray) and not value.ndim else value
    )
    if not isinstance(number, float | int) or not abs(number) <= _LARGEST_F32:
        raise ArgumentError(f"{what} must be a real number that float32 can hold, not {value!r}.")
    return float(number)


def checked_flag(what: str, value: Any) -> bool:
    # BLAS writes "N" for no transpose, which would count as true.
    if not isinstance(value, int | np.bool_ | np.integer):
        raise ArgumentError(f"{what} must be True or False, not {value!r}.")
    return bool(value)


@lru_cache(maxsize=2048)
def describe_product(
    a: TensorSpec,
    b: TensorSpec,
    out: TensorSpec | None,
    precision: str | None,
    kernel: str | None,
    c: TensorSpec | None = None,
    c_is_number: bool = False,
    scales: tuple[float, float] = (1.0, 1.0),
    flips: tuple[bool, bool] = (False, False),
    epilogue: Epilogue = NO_EPILOGUE,
) -> DenseCall:
    left, right = (
        view.transposed() if flip and len(view.shape) > 1 else view
        for (view, _), flip in zip((a, b), flips, strict=True)
    )
    shape = _result_shape(left.shape, right.shape, flips)
    typed = (a, b, c) if c and not c_is_number else (a, b)
    y = result(shape, np.result_type(*(dtype for _, dtype in typed)), out)
    if c and broadcast_shape(c.view.shape, shape) != shape:
        raise ArgumentError(
            f"c has shape {c.view.shape}, which does not broadcast to the result's {shape}."
        )

    # Both factors get the result's axes and then K. A vector brings no axis of its own.
    if len(right.shape) > 1:
        right = right.transposed()
        if len(left.shape) > 1:
            left, right = left.indexed(np.s_[..., None, :]), right.indexed(np.s_[..., None, :, :])
    terms = (*shape, left.shape[-1])
    addend = TensorSpec(c.view.broadcast(shape), c.dtype) if c and scales[1] else None
    factors = (
        TensorSpec(left.broadcast(terms), a.dtype),
        TensorSpec(right.broadcast(terms), b.dtype),
    )
    return describe(y, *factors, addend, precision, kernel, scales, epilogue=epilogue.fitted(shape))


def _result_shape(
    a: tuple[int, ...], b: tuple[int, ...], flips: tuple[bool, bool]
) -> tuple[int, ...]:
    a_note, b_note = (" once transposed" if flip else "" for flip in flips)
    both = f"a has shape {a}{a_note} and b {b}{b_note}"
    if not a or not b:
        raise ArgumentError(f"{both}: each needs at least one axis.")
    if a[-1] != (k := b[-2:][0]):
        raise ArgumentError(f"{both}: the axes that are summed over differ, {a[-1]} and {k}.")
    batch = broadcast_shape(a[:-2], b[:-2])
    if batch is None:
        raise ArgumentError(f"{both}: their batch axes do not broadcast.")
    return *batch, *a[-2:-1], *b[1:][-1:]
