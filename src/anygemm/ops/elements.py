"""Functions of single elements, with NumPy's broadcasting. Each call is one `Elementwise` op."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from anygemm.core.bfloat16 import is_float
from anygemm.core.errors import ArgumentError
from anygemm.core.op import BOOL, F32, I32, DType, TensorSpec
from anygemm.core.ops.elementwise import Elementwise
from anygemm.core.terms import Call, Number, Read, Term
from anygemm.core.views import View
from anygemm.ops.batching import broadcast_shape
from anygemm.ops.eager import Place, collides, copy_into, is_number, run, spread
from anygemm.ops.types import Typed, cast, promoted
from anygemm.runtime.internals import spec_of
from anygemm.runtime.tensor import BaseTensor

_OF_FLOATS = "divide", "exp", "tanh", "gelu", "gelu_tanh", "silu", "sigmoid"
_COMPARISONS = "less", "less_equal", "greater", "greater_equal"
_OF_TRUTHS = "and", "or", "xor", "not"
_AMONG_TRUTHS = {"add": "or", "multiply": "and"}
_OPERANDS = "the first operand", "the second operand", "the third operand"


def exp(t: ArrayLike | BaseTensor) -> Any:
    """e to the power of each element."""
    return apply("exp", t)


def tanh(t: ArrayLike | BaseTensor) -> Any:
    """The hyperbolic tangent of each element."""
    return apply("tanh", t)


def relu(t: ArrayLike | BaseTensor) -> Any:
    """max(t, 0)."""
    return apply("relu", t)


def gelu(t: ArrayLike | BaseTensor, approximate: str = "none") -> Any:
    """t × Φ(t), or with `approximate="tanh"` its usual approximation."""
    if approximate not in ("none", "tanh"):
        raise ArgumentError(f'approximate must be "none" or "tanh", not {approximate!r}.')
    return apply("gelu" if approximate == "none" else "gelu_tanh", t)


def silu(t: ArrayLike | BaseTensor) -> Any:
    """t × sigmoid(t)."""
    return apply("silu", t)


def sigmoid(t: ArrayLike | BaseTensor) -> Any:
    """1 / (1 + exp(−t))."""
    return apply("sigmoid", t)


def where(
    condition: ArrayLike | BaseTensor, a: ArrayLike | BaseTensor, b: ArrayLike | BaseTensor
) -> Any:
    """`a` where the condition holds, and `b` elsewhere."""
    return apply("where", condition, a, b)


def apply(function: str, *operands: Any, out: BaseTensor | None = None) -> Any:
    place = Place(tuple(zip(_OPERANDS, operands, strict=False)))
    given: list[Any] = [
        it if is_number(it) else place.tensor(it, what)
        for what, it in zip(_OPERANDS, operands, strict=False)
    ]
    typed: Any = tuple([type(it) if is_number(it) else it.dtype for it in given])
    types = _types(function, typed)
    xs = [
        place.number(it, dtype) if is_number(it) else it
        for it, dtype in zip(given, types, strict=True)
    ]
    specs = tuple(map(spec_of, xs))
    if out is None:
        op = _described(function, specs, types, None)
        run(op, y := place.allocated(op.y), xs)
        return place.result(y)
    op = _described(function, specs, types, spec_of(out))
    if any(collides(out, x) for x in xs):
        copy_into(out, apply(function, *operands))
    else:
        run(op, out, xs)
    return out


@lru_cache(maxsize=512)
def _types(function: str, operands: Sequence[Typed]) -> tuple[DType, ...]:
    """What each operand is converted to."""
    if function == "where":
        return BOOL, *[promoted(operands[1:])] * 2
    common = promoted(operands, floats=function in _OF_FLOATS)
    if function in _OF_TRUTHS and common != BOOL:
        raise ArgumentError(f"&, |, ^ and ~ take Tensors of bool, and not of {common}.")
    if function in ("subtract", "negative") and common == BOOL:
        raise ArgumentError("As in NumPy, bool has no minus. Use ^ or ~, or `.astype` first.")
    if function == "power" and not is_float(common):
        raise ArgumentError(f"** takes floats, and not {common}. Use `.astype(np.float32)` first.")
    if function in _COMPARISONS and not is_float(common):
        common = I32  # a byte may be compared with any integer
    return (common,) * len(operands)


@lru_cache(maxsize=2048)
def _described(
    function: str, xs: tuple[TensorSpec, ...], types: tuple[DType, ...], out: TensorSpec | None
) -> Elementwise:
    shape: tuple[int, ...] | None = ()
    for x in xs:
        shape = None if shape is None else broadcast_shape(shape, x.view.shape)
    if shape is None:
        shapes = " and ".join(str(x.view.shape) for x in xs)
        raise ArgumentError(f"The shapes {shapes} do not broadcast.")
    dtype = BOOL if function in _COMPARISONS else types[-1]
    reads = [cast(Read(i), x.dtype, types[i]) for i, x in enumerate(xs)]
    y = out or TensorSpec(View.contiguous(shape), dtype)
    kinds = [F32 if is_float(it) else it for it in (dtype, y.dtype)]
    if y.view.shape != shape or not np.can_cast(kinds[0], kinds[1], "same_kind"):
        raise ArgumentError(
            f"The result is {dtype} {shape}, which does not fit in place of {y.dtype} "
            f"{y.view.shape}. Write `t = t + u` rather than `t += u`."
        )
    term = cast(_formula(function, reads, types[-1]), dtype, y.dtype)
    return Elementwise(y, tuple(spread(x, shape) for x in xs), term)


def _formula(function: str, reads: Sequence[Term], dtype: DType) -> Term:
    if function == "relu" and not is_float(dtype):
        return Call("maximum", (*reads, Number(0, is_float=False)))
    return Call(_AMONG_TRUTHS.get(function, function) if dtype == BOOL else function, tuple(reads))
