"""Shapes and axes as NumPy takes them."""

import operator
from math import prod
from typing import Any

import numpy as np

from anygemm.core.errors import ArgumentError
from anygemm.core.op import Shape
from anygemm.ops.eager import converted, viewed
from anygemm.planner.cutting import reshaped
from anygemm.runtime.internals import spec_of
from anygemm.runtime.tensor import BaseTensor


def wholes(what: str, given: Any) -> tuple[int, ...]:
    """One integer or a sequence of them."""
    try:
        return tuple(map(operator.index, given if np.iterable(given) else (given,)))
    except TypeError:
        raise ArgumentError(f"{what} takes integers, not {given!r}.") from None


def checked_axes(given: Any, ndim: int) -> tuple[int, ...]:
    axes = wholes("axis", given)
    if not all(-ndim <= it < ndim for it in axes) or len({it % ndim for it in axes}) < len(axes):
        raise ArgumentError(f"{given!r} does not name distinct axes of a Tensor that has {ndim}.")
    return tuple([it % ndim for it in axes])


def checked_axis(given: Any, ndim: int) -> int:
    if np.iterable(given):
        raise ArgumentError(f"axis takes one integer here, not {given!r}.")
    return checked_axes(given, ndim)[0]


def reshape(t: BaseTensor, given: Any) -> BaseTensor:
    """A view if strides allow one, and else a copy."""
    shape: Shape = wholes("A shape", given)
    size = prod(t.shape)
    if shape.count(-1) == 1 and (known := -prod(shape)) > 0:
        shape = tuple([size // known if it == -1 else it for it in shape])
    if prod(shape) != size or min(shape, default=0) < 0:
        raise ArgumentError(f"A Tensor of shape {t.shape} cannot take the shape {given!r}.")
    if view := reshaped(spec_of(t).view, shape):
        return viewed(t, view)
    return reshape(converted(t, t.dtype), shape)


def transpose(t: BaseTensor, given: Any) -> BaseTensor:
    axes = checked_axes(given, t.ndim)
    if len(axes) != t.ndim:
        raise ArgumentError(f"The axes {given!r} are not all of a Tensor of shape {t.shape}.")
    return viewed(t, spec_of(t).view.permuted(*axes))
