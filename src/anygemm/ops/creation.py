"""Tensors that are made on their device."""

from collections.abc import Iterable, Sequence
from math import prod
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from anygemm.core.errors import ArgumentError
from anygemm.core.op import TensorSpec
from anygemm.core.views import View
from anygemm.ops.eager import Place, copy_into
from anygemm.ops.shapes import checked_axis, reshape, wholes
from anygemm.ops.tensor import Tensor
from anygemm.ops.types import held_type, promoted
from anygemm.runtime import discovery
from anygemm.runtime.device import Device
from anygemm.runtime.internals import engine_of


def empty(
    shape: int | Sequence[int], dtype: DTypeLike = np.float32, device: Device | str | None = None
) -> Tensor:
    """A Tensor whose values are undefined."""
    sizes, held, target = wholes("A shape", shape), held_type(dtype), discovery.device(device)
    if min(sizes, default=0) < 0:
        raise ArgumentError(f"A shape has no negative size, and this is {shape!r}.")
    engine = engine_of(target)
    memory = engine.allocate(prod(sizes) * held.itemsize)
    return Tensor(target, engine, memory, TensorSpec(View.contiguous(sizes), held))


def zeros(
    shape: int | Sequence[int], dtype: DTypeLike = np.float32, device: Device | str | None = None
) -> Tensor:
    """A Tensor of zeros. In a recording, each run clears it."""
    t = empty(shape, dtype, device)
    t[...] = 0
    return t


def concatenate(tensors: Iterable[ArrayLike | Tensor], axis: int | None = 0) -> Any:
    """As `np.concatenate` gives it, with a copy for each Tensor."""
    given = tensors if isinstance(tensors, Iterable | Tensor) else ()
    named = [(f"tensors[{at}]", it) for at, it in enumerate(given)]
    if not named:
        raise ArgumentError("`concatenate` takes a list of one Tensor or more.")
    place = Place(named)
    parts = [place.tensor(it, what) for what, it in named]
    if axis is None:
        parts, axis = [reshape(it, -1) for it in parts], 0
    axis = checked_axis(axis, parts[0].ndim)
    if len({(it.ndim, it.shape[:axis], it.shape[axis + 1 :]) for it in parts}) > 1:
        shapes = ", ".join(str(it.shape) for it in parts)
        raise ArgumentError(f"The shapes {shapes} differ on another axis than {axis}.")
    shape, start = list(parts[0].shape), 0
    shape[axis] = sum(it.shape[axis] for it in parts)
    dtype = promoted([it.dtype for it in parts])
    y = place.allocated(TensorSpec(View.contiguous(tuple(shape)), dtype))
    for part in parts:
        copy_into(y[(*[slice(None)] * axis, slice(start, start + part.shape[axis]))], part)
        start += part.shape[axis]
    return place.result(y)
