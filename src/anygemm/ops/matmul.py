"""`matmul`, `gemm` and the `@` of Tensors: dense products by NumPy's rules."""

from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from anygemm.core.errors import ArgumentError
from anygemm.core.ops.matmul import DenseMatmul
from anygemm.core.plan import Plan
from anygemm.ops.arrays import float_array, real_array, upload
from anygemm.ops.batching import broadcast_shape
from anygemm.ops.dense import NO_EPILOGUE, DenseArguments, DenseCall, Epilogue, describe, result
from anygemm.ops.operands import Array, Described
from anygemm.runtime.device import Device
from anygemm.runtime.tensor import Tensor

_LARGEST_F32 = float(np.finfo(np.float32).max)


def matmul(
    a: ArrayLike | Tensor,
    b: ArrayLike | Tensor,
    *,
    out: Array | Tensor | None = None,
    device: Device | str | None = None,
    precision: str | None = None,
    kernel: str | None = None,
) -> Any:
    """a @ b, as `np.matmul` gives it.

    Arrays give an array. Any Tensor gives a Tensor, at once, and the work follows on its device.
    """
    operands = DenseArguments((("a", a), ("b", b)), out, device, precision, kernel)
    return operands.run(describe_product(*operands.factors, operands.out, precision, kernel))


Tensor._matmul = matmul


def gemm(
    a: ArrayLike | Tensor,
    b: ArrayLike | Tensor,
    c: ArrayLike | Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    trans_a: bool = False,
    trans_b: bool = False,
    *,
    out: Array | Tensor | None = None,
    device: Device | str | None = None,
    precision: str | None = None,
    kernel: str | None = None,
) -> Any:
    """alpha × a @ b + beta × c, where `trans_a` and `trans_b` swap an operand's last two axes.

    `c` broadcasts to the result, and is not read if beta is 0. Only `out=c` changes it.
    """
    scales = checked_scale("alpha", alpha), checked_scale("beta", beta)
    flips = _flag("trans_a", trans_a), _flag("trans_b", trans_b)
    # As in NumPy, a Python number has no say in the result's type.
    number = isinstance(c, int | float) and not isinstance(c, np.generic)
    if number:
        c = float_array(c, "c", warn=False)
        beside = next((t for t in (a, b) if isinstance(t, Tensor) and t._engine.captures), None)
        if beside is not None:  # a recording takes no arrays, and a number cannot change
            c = upload(c, beside._device, beside._engine)
    elif c is not None and not beta and not isinstance(c, Tensor):
        unread = real_array(c, "c")  # only its shape and type count
        c = np.broadcast_to(unread.dtype.type(0), unread.shape)
    named = (("a", a), ("b", b)) if c is None else (("a", a), ("b", b), ("c", c))
    operands = DenseArguments(named, out, device, precision, kernel, reads_addend=bool(beta))
    call = describe_product(
        *operands.factors, operands.out, precision, kernel, operands.addend, number, scales, flips
    )
    return operands.run(call)


def explain(
    a: ArrayLike | Tensor,
    b: ArrayLike | Tensor,
    out: Array | Tensor | None,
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


def _flag(what: str, value: Any) -> bool:
    # BLAS writes "N" for no transpose, which would count as true.
    if not isinstance(value, int | np.bool_ | np.integer):
        raise ArgumentError(f"{what} must be True or False, not {value!r}.")
    return bool(value)


@lru_cache(maxsize=2048)
def describe_product(
    a: Described,
    b: Described,
    out: Described | None,
    precision: str | None,
    kernel: str | None,
    c: Described | None = None,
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
    if c and broadcast_shape(c[0].shape, shape) != shape:
        raise ArgumentError(
            f"c has shape {c[0].shape}, which does not broadcast to the result's {shape}."
        )

    # Both factors get the result's axes and then K. A vector brings no axis of its own.
    if len(right.shape) > 1:
        right = right.transposed()
        if len(left.shape) > 1:
            left, right = left.indexed(np.s_[..., None, :]), right.indexed(np.s_[..., None, :, :])
    terms = (*shape, left.shape[-1])
    addend = (c[0].broadcast(shape), c[1]) if c and scales[1] else None
    factors = (left.broadcast(terms), a[1]), (right.broadcast(terms), b[1])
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
