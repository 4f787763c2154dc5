"""Arithmetic and shuffles across the active lanes of a subgroup."""

import numpy as np

from anygemm.backends.simulator.errors import SimulationError
from anygemm.backends.simulator.floats import Halves
from anygemm.backends.simulator.workgroups import DTYPES, Function, Scalars, Workgroups, type_of
from anygemm.lang.ir import Op


def lower_subgroup(op: Op, halves: Halves) -> Function:
    """The function of the workgroups and an operation's arguments that gives its value."""
    result = type_of(op)
    function = (
        _shuffle if op.name == "subgroup_shuffle" else _reduction(op.name, result.kind, halves)
    )
    if result.width == 1:
        return function
    return lambda groups, vector, *rest: tuple(function(groups, a, *rest) for a in vector)


def _reduction(name: str, kind: str, halves: Halves) -> Function:
    if kind == "f16":
        wide = _reduction(name, "f32", halves)
        return lambda groups, a: halves.narrow(wide(groups, halves.widen(a)))
    dtype = DTYPES[kind]
    combine = np.add if name == "subgroup_add" else np.fmax
    lowest = -np.inf if kind == "f32" else np.iinfo(dtype).min
    identity = dtype.type(0 if name == "subgroup_add" else lowest)

    def reduce(groups: Workgroups, a: Scalars) -> Scalars:
        if groups.mask is not None:
            a = np.where(groups.mask, a, identity)
        total: Scalars = combine.reduce(_all_lanes(groups, a), axis=2, dtype=dtype, keepdims=True)
        return total

    return reduce


def _shuffle(groups: Workgroups, a: Scalars, lane: Scalars) -> Scalars:
    lanes = groups.seating.lanes
    if (outside := groups.first_active(lane >= lanes, lane)) is not None:
        raise SimulationError(f"shuffle from lane {outside} of a subgroup of {lanes}")
    lane = lane % lanes
    if groups.mask is not None:
        idle = ~_from_lane(groups, groups.mask, lane)
        if (inactive := groups.first_active(idle, lane)) is not None:
            raise SimulationError(f"shuffle from lane {inactive}, which is inactive")
    return _from_lane(groups, a, lane)


def _from_lane(groups: Workgroups, a: Scalars, lane: Scalars) -> Scalars:
    if lane.shape[:2] == (1, 1):
        return _all_lanes(groups, a).take(lane.ravel(), axis=2)
    return np.take_along_axis(_all_lanes(groups, a), lane, axis=2)


def _all_lanes(groups: Workgroups, a: Scalars) -> Scalars:
    return np.broadcast_to(a, (*a.shape[:2], groups.seating.lanes))
