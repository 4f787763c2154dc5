"""Checking what is fed against what the model declares."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from anygemm.core.errors import ArgumentError
from anygemm.core.op import I32, I64, Array
from anygemm.onnx.graph import NodeArg
from anygemm.ops.arrays import real_array
from anygemm.runtime.engine import Engine
from anygemm.runtime.internals import engine_of
from anygemm.runtime.tensor import BaseTensor

_MOST_STEERING = 64  # elements of an input that decides shapes; more would be tensor data


def checked(
    feeds: Mapping[str, Any], inputs: Sequence[NodeArg], engine: Engine
) -> dict[str, Array | BaseTensor]:
    names = [it.name for it in inputs]
    if set(feeds) != set(names):
        raise ArgumentError(
            f"The model takes a dict of the inputs {names}, and was given {list(feeds)}."
        )
    return {it.name: _checked(feeds[it.name], it, engine) for it in inputs}


def _checked(given: Any, declared: NodeArg, engine: Engine) -> Array | BaseTensor:
    what, dtype = f"The input {declared.name!r}", declared.dtype
    feed = given if isinstance(given, BaseTensor) else real_array(given, what)
    if isinstance(feed, BaseTensor):
        if engine_of(feed) is not engine:
            raise ArgumentError(
                f"{what} is on {feed.device}, which is not the session's device or was closed "
                "since. Upload it with `anygemm.asarray(..., device=session.device)`."
            )
        dtype = I32 if dtype == I64 else dtype
    elif isinstance(given, list) and np.can_cast(
        feed.dtype, I64 if dtype.kind == "u" else dtype, "same_kind"
    ):
        wide, feed = feed, feed.astype(dtype)  # Python's numbers have no type of their own
        if dtype.kind in "iu" and not np.array_equal(wide, feed):
            raise ArgumentError(
                f"{what} must be {dtype}, and its numbers, from {wide.min()} to {wide.max()}, "
                "pass that range."
            )
    if feed.dtype != dtype:
        raise ArgumentError(f"{what} must be {dtype}, and it is {feed.dtype}. Convert it first.")
    if declared.shape and (  # ONNX Runtime holds no feed to the shape of a scalar
        len(declared.shape) != feed.ndim
        or any(
            isinstance(a, int) and a != b for a, b in zip(declared.shape, feed.shape, strict=True)
        )
    ):
        raise ArgumentError(f"{what} must have shape {declared.shape}, not {list(feed.shape)}.")
    return feed


def steers(feed: Array | BaseTensor) -> bool:
    """Whether the host may work out shapes from it. Any other feed goes to the device first."""
    return not isinstance(feed, BaseTensor) and feed.size <= _MOST_STEERING


def require_indices(feeds: Mapping[str, Array | BaseTensor], bounds: Mapping[str, int]) -> None:
    """Inputs that pick from tables must stay inside them, as far as the host can see."""
    for name, entries in bounds.items():
        feed = feeds[name]
        if not isinstance(feed, BaseTensor) and not -entries <= feed.min() <= feed.max() < entries:
            raise ArgumentError(
                f"The input {name!r} runs from {feed.min()} to {feed.max()}, and picks from a "
                f"table of {entries} entries. Check that it was made for this model."
            )
