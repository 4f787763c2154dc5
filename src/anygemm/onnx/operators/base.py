"""What the table says of an operator."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from math import prod
from typing import Any

import numpy as np

from anygemm.graph.values import Lazy, Value

RUN_NUMBER = "\0run"
"""An input that counts the runs, so that random numbers are new in each."""

Allowed = Callable[[Any], bool] | None
"""Which values of an attribute are supported; None for all."""


@dataclass(frozen=True)
class Operator:
    trace: Callable[..., Value | list[Value]]
    """Takes a `Builder`, the node and its inputs. Raises ValueError for shapes that do not fit."""
    attributes: Mapping[str, Allowed] = field(default_factory=dict)
    kinds: str = "fib"
    """Of its first input: floats, integers, bool."""
    on_host: Collection[int] = ()
    """The inputs that it needs as arrays. One that is on the device costs a stop."""
    folds: bool = False
    """Given arrays, it gives arrays, and so may be part of the arithmetic on shapes."""
    outputs: int | None = 1
    inputs: int | None = None
    """How many it takes, where a node may have more."""
    reads_values: bool = True
    counts_along: int | None = None
    """If its size on this axis depends on data: it gives a padded result, and the true size."""


def any_value(*names: str) -> dict[str, Allowed]:
    return dict.fromkeys(names)


def one_of(*values: Any) -> Allowed:
    return lambda value: isinstance(value, int | float | str) and value in values


def axis_of(axis: int, ndim: int) -> int:
    if not -ndim <= axis < ndim:
        raise ValueError(f"there is no axis {axis} among {ndim}")
    return axis % ndim


def require_within(x: Value, **operands: Value | None) -> None:
    """These may broadcast to the input's shape, and not widen it."""
    for name, it in operands.items():
        if it is not None and prod(np.broadcast_shapes(x.shape, it.shape)) > x.size:
            raise ValueError(f"its {name} of shape {it.shape} would widen its input of {x.shape}")


def integers(value: Value | None) -> list[int]:
    """The numbers in an input that its operator asks to have on the host."""
    assert not isinstance(value, Lazy)
    if value is None or not value.size:
        return []
    require_integers(value, "sizes, axes and bounds")
    return [int(number) for number in np.ravel(value)]


def require_integers(value: Value, what: str) -> None:
    if value.dtype.kind != "i":
        raise ValueError(f"{what} must be integers, not {value.dtype}")
