"""Workgroups that run in lock step, and how their values are held.

A scalar is an array over [workgroup, subgroup, lane]. An axis along which it is known not to vary
has length 1, so uniform arithmetic costs next to nothing. A vector is a tuple of scalars, and a
matrix is an f32 array over [workgroup, subgroup, row, column]. Values are never changed in place.
Inactive invocations compute along with the rest; their results are ignored.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anygemm.backends.simulator.errors import SimulationError
from anygemm.lang import Type
from anygemm.lang.ir import Op

Scalars = NDArray[Any]
Mask = NDArray[np.bool_] | None
"""Which invocations are active; None when all are."""
Function = Callable[..., Any]
"""What an operation computes from the values of its arguments."""

DTYPES: dict[str, np.dtype[Any]] = {
    "bool": np.dtype(np.bool_),
    "u32": np.dtype(np.uint32),
    "i32": np.dtype(np.int32),
    "f32": np.dtype(np.float32),
    "f16": np.dtype(np.float16),
}


def uniform(number: float, kind: str = "u32") -> Scalars:
    """A scalar that is the same in every invocation."""
    return np.array(number).astype(DTYPES[kind]).reshape(1, 1, 1)


def type_of(op: Op) -> Type:
    """The type of a value that is known not to be a matrix."""
    assert isinstance(op.type, Type)
    return op.type


class Seating:
    """Where each invocation of a workgroup sits among its subgroups and lanes."""

    def __init__(self, invocations: int, lanes: int) -> None:
        self.invocations, self.lanes = invocations, lanes
        self.subgroups = -(-invocations // lanes)
        seats = np.arange(self.subgroups * lanes, dtype=np.uint32).reshape(1, -1, lanes)
        self.occupied: Mask = None if seats.size == invocations else seats < invocations
        # Scrambled, so that a kernel which derives lanes from the invocation index fails here.
        step = next(n for n in range(3, 2 * invocations + 4) if math.gcd(n, invocations) == 1)
        self.invocation: Scalars = (seats * step + 1) % invocations
        self.subgroup: Scalars = seats[:, :, :1] // lanes
        self.lane: Scalars = seats[:, :1, :]


class Workgroups:
    """A run of consecutive workgroups of one dispatch, and the state of their control flow."""

    def __init__(self, seating: Seating, first: int, count: int) -> None:
        self.seating, self.count = seating, count
        self.numbers = np.arange(first, first + count).reshape(-1, 1, 1)
        self.mask: Mask = seating.occupied
        self._whole_subgroups: tuple[Mask, Mask] = (None, None)

    def builtins(self, grid: tuple[int, int, int]) -> dict[str, Scalars]:
        seating = self.seating
        values = {
            "invocation": seating.invocation,
            "subgroup": seating.subgroup,
            "lane": seating.lane,
            "subgroup_size": uniform(seating.lanes),
        }
        for axis, ids in zip("zyx", np.unravel_index(self.numbers, grid[::-1]), strict=True):
            varies = (ids != ids[0]).any()
            values[f"workgroup_{axis}"] = (ids if varies else ids[:1]).astype(np.uint32)
        return values

    def narrowed(self, condition: NDArray[np.bool_]) -> Mask:
        """The mask under a condition; the very same object if the condition stops nobody."""
        if condition.all():
            return self.mask
        if self.mask is None:
            return condition
        return self.mask & condition if (self.mask & ~condition).any() else self.mask

    def first_active(self, faulty: NDArray[np.bool_], values: Scalars) -> int | None:
        """One of `values` at which an active invocation is faulty, if there is any."""
        if self.mask is not None:
            faulty = faulty & self.mask
        if not faulty.any():
            return None
        faulty, values = np.broadcast_arrays(faulty, values)
        return int(values[faulty][0])

    def active_subgroups(self, what: str) -> Mask:
        """The mask over [workgroup, subgroup, 1], for what a subgroup must reach together."""
        mask = self.mask
        if mask is None or mask.shape[2] == 1:
            return mask
        if mask is not self._whole_subgroups[0]:
            leaders = mask[:, :, :1]
            if (mask != leaders).any():
                raise SimulationError(f"{what} is reached by only some lanes of a subgroup")
            self._whole_subgroups = mask, leaders
        return self._whole_subgroups[1]

    def active_workgroups(self, what: str) -> Mask:
        """The mask over [workgroup], for what a workgroup must reach together."""
        seating = self.seating
        if self.mask is None or self.mask is seating.occupied:
            return None
        shape = (len(self.mask), seating.subgroups, seating.lanes)
        arrived = np.broadcast_to(self.mask, shape).sum(axis=(1, 2))
        if (arrived % seating.invocations).any():
            raise SimulationError(f"{what} is reached by only some invocations of a workgroup")
        return np.broadcast_to(arrived > 0, self.count)
