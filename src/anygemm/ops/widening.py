"""Products of bfloat16. The device widens each operand to f32, exactly, and rounds the result."""

import sys
from collections.abc import Callable, Sequence
from functools import wraps
from inspect import signature
from typing import Any, ParamSpec, TypeVar

import numpy as np

from anygemm.core.bfloat16 import bfloat16, is_bfloat16
from anygemm.core.errors import ArgumentError
from anygemm.core.op import F32, TensorSpec
from anygemm.core.views import View
from anygemm.ops.arrays import real_array
from anygemm.ops.compact import compacted, recipe
from anygemm.ops.eager import Place, converted, copy_into, is_number, viewed
from anygemm.ops.operands import downloaded, require_together, require_writable
from anygemm.runtime.internals import spec_of
from anygemm.runtime.tensor import BaseTensor
from anygemm.runtime.weight import Weight

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def takes_bfloat16(
    *operands: str, plans: bool = False
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """For a product, or with `plans` for its `explain`. Two factors come first, then an addend."""

    def decorate(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        @wraps(function)
        def product(*args: Arguments.args, **options: Arguments.kwargs) -> Any:
            if "ml_dtypes" not in sys.modules and "torch" not in sys.modules:  # saves a microsecond
                return function(*args, **options)
            for it in (*args, *options.values()) if options else args:
                if (dtype := getattr(it, "dtype", F32)) is not F32 and is_bfloat16(dtype):
                    call = signature(function).bind(*args, **options)
                    call.apply_defaults()
                    return _widened_call(function, call.arguments, operands, plans)
            return function(*args, **options)

        return product

    return decorate


def _is_narrow(operand: Any) -> bool:
    return is_bfloat16(getattr(operand, "dtype", None))


def _widened_call(
    function: Callable[..., Any], given: dict[str, Any], names: Sequence[str], plans: bool
) -> Any:
    out, device = given["out"], given["device"]
    named = [(it, given[it]) for it in names if given[it] is not None and not is_number(given[it])]
    typed = [it for _, it in named]
    if isinstance(weight := given[names[1]], Weight):  # then x alone decides the result
        require_together(weight, "the weight", (*named, ("out", out)), device)
        typed, device = typed[:1], weight.device
    place = Place([*named, ("out", out)], device)
    if given["precision"] is None and any(_is_narrow(given[it]) for it in names[:2]):
        given["precision"] = "f16"
    for name, operand in named:
        if _is_narrow(operand):
            given[name] = _widened(place, operand, name, plans)
    if _is_narrow(out):
        require_writable(out, ())
        given["out"] = place.allocated(TensorSpec(View.contiguous(out.shape), F32))
    try:
        y = function(**given)
    except ArgumentError as error:
        error.add_note("bfloat16 is widened to float32, and is named so here.")
        raise
    if plans or not isinstance(y, BaseTensor) or y is out:
        return y
    if isinstance(out, BaseTensor):
        copy_into(out, y)
        return out
    of_numpy = all(isinstance(it, np.ndarray) for it in typed)  # whose own matmul gives float32
    if out is not None or (all(map(_is_narrow, typed)) and not of_numpy):
        y = converted(y, bfloat16())
    stays = out is None and any(isinstance(it, BaseTensor) for it in typed)
    return y if stays else downloaded(y, out)


def _widened(place: Place, operand: Any, what: str, plans: bool) -> BaseTensor:
    """In the order of its memory, and with no broadcast axis expanded."""
    if isinstance(operand, BaseTensor):
        key, order, view = recipe(operand.shape, spec_of(operand).view.strides)
        distinct: Any = viewed(operand, spec_of(operand[key]).view.permuted(*order))
    else:
        distinct, view = compacted(real_array(operand, what))
    y = place.allocated(TensorSpec(View.contiguous(distinct.shape), F32))
    if not plans:
        copy_into(y, place.tensor(distinct, what))
    return viewed(y, view)
