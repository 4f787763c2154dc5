"""Buffers and shared arrays as a program sees them: loads, stores, atomics and barriers."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from anygemm.backends.base import Bytes
from anygemm.backends.simulator.errors import SimulationError
from anygemm.backends.simulator.races import SharedHistory, StoreHistory, active_only
from anygemm.backends.simulator.workgroups import DTYPES, Function, Mask, Scalars, Workgroups
from anygemm.lang import Program, Type
from anygemm.lang.ir import Array, Op


def opaque(element: Type) -> np.dtype[Any]:
    """A dtype that moves a whole element as one item, and changes no bit of it."""
    nbytes = DTYPES[element.kind].itemsize * element.width
    return np.dtype(f"u{nbytes}" if nbytes <= 8 else f"V{nbytes}")


def store_grains(program: Program) -> dict[int, int]:
    """For each binding that has plain stores, the bytes of the narrowest."""
    grains: dict[int, int] = {}
    for op in program.walk():
        if op.name in ("store", "matrix_store"):
            array = op.attr if op.name == "store" else op.attr.array
            if array.binding is not None:
                grains[array.binding] = min(array.element.nbytes, grains.get(array.binding, 16))
    return grains


class Memory:
    """All that a run of workgroups can reach.

    Indices are arrays over [workgroup, subgroup, any], and elements are `opaque`. An accessor is
    a number within the workgroup: an invocation's, or a higher one for a subgroup acting as one.
    """

    def __init__(
        self,
        groups: Workgroups,
        shared: Sequence[Array],
        bindings: Sequence[Bytes],
        stores: Mapping[int, StoreHistory],
    ) -> None:
        self.groups, self._bindings, self._stores = groups, bindings, stores
        self.each_invocation = groups.seating.invocation.astype(np.int32)
        self.each_subgroup = groups.seating.subgroup.astype(np.int32) + groups.seating.invocations
        self._rows = np.arange(groups.count).reshape(-1, 1, 1)
        # By identity, since hashing an `Array` would cost more than a small access.
        self._shared = {
            id(a): np.zeros((groups.count, a.length), opaque(a.element)) for a in shared
        }
        self._histories = {id(array): SharedHistory(array, groups.count) for array in shared}
        self._views: dict[int, Scalars] = {}

    def load(self, array: Array, index: Scalars, accessor: Scalars, mask: Mask) -> Scalars:
        if array.binding is not None:
            elements = self._view(array)
            try:
                return elements.take(index)  # which checks the bounds at no cost
            except IndexError:
                return elements.take(_within(array, len(elements), index, mask, "load"))
        index = _within(array, array.length, index, mask, "load")
        self._histories[id(array)].read(index, accessor, mask)
        elements = self._shared[id(array)]
        if len(index) == 1:
            return elements.take(index.squeeze(0), axis=1)
        return elements.take(index + self._rows * array.length)

    def store(
        self, array: Array, index: Scalars, values: Scalars, accessor: Scalars, mask: Mask
    ) -> None:
        if array.binding is not None:
            elements = self._view(array)
            index = _within(array, len(elements), index, mask, "store")
            accessor = accessor + self.groups.numbers * (2 * self.groups.seating.invocations)
            index, values, accessor = active_only(mask, index, values, accessor)
            self._stores[array.binding].store(array, index, accessor)
            elements[index] = values
            return
        index = _within(array, array.length, index, mask, "store")
        self._histories[id(array)].write(index, accessor, mask)
        places, values = active_only(mask, index + self._rows * array.length, values)
        self._shared[id(array)].reshape(-1)[places] = values

    def atomic(self, combine: np.ufunc, array: Array, index: Scalars, bits: Scalars) -> None:
        elements, mask = self._view(array), self.groups.mask
        index = _within(array, len(elements), index, mask, "atomic")
        # Repeating an `and` or an `or` changes nothing, so a uniform one is done only once.
        index, bits = active_only(mask, index, bits)
        combine.at(elements, index, bits)

    def arrive(self, array: Array, index: Scalars) -> Scalars:
        """In a shuffled order, since a GPU keeps to none."""
        counters, mask = self._view(array), self.groups.mask
        index = _within(array, len(counters), index, mask, "atomic")
        shape = np.broadcast_shapes(self._rows.shape, self.each_invocation.shape)
        index, before = np.broadcast_to(index, shape), np.zeros(shape, np.uint32)
        arriving = np.argwhere(np.broadcast_to(True if mask is None else mask, shape))
        for at in np.random.default_rng(0).permutation(arriving):
            before[*at] = counters[index[*at]]
            counters[index[*at]] += 1
        return before

    def barrier(self) -> None:
        arrived = self.groups.active_workgroups("a barrier")
        for history in self._histories.values():
            history.barrier(arrived)

    def _view(self, array: Array) -> Scalars:
        elements = self._views.get(id(array))
        if elements is None:
            assert array.binding is not None
            bound = self._bindings[array.binding]
            whole = len(bound) - len(bound) % array.element.nbytes
            elements = self._views[id(array)] = bound[:whole].view(opaque(array.element))
        return elements


def _within(array: Array, length: int, index: Scalars, mask: Mask, access: str) -> Scalars:
    """`index`, made harmless in inactive invocations."""
    if index.max() < length:
        return index
    outside = index >= length
    (faults,) = active_only(outside if mask is None else outside & mask, index)
    if len(faults):
        raise SimulationError(
            f"{access} of `{array.name}`[{faults[0]}] is out of bounds: "
            f"it has {length} elements of {array.element}"
        )
    return np.where(outside, 0, index)


def lower_access(op: Op) -> Function:
    """The function of the memory and an operation's arguments that carries it out."""
    array: Array = op.attr
    dtype, width, item = DTYPES[array.element.kind], array.element.width, opaque(array.element)

    def load(memory: Memory, index: Scalars) -> Scalars | tuple[Scalars, ...]:
        loaded = memory.load(array, index, memory.each_invocation, memory.groups.mask).view(dtype)
        return loaded if width == 1 else tuple(loaded[:, :, c::width] for c in range(width))

    def store(memory: Memory, index: Scalars, value: Any) -> None:
        if width == 1:
            items = value.view(item)
        else:
            components = np.stack(np.broadcast_arrays(*value), axis=3)
            items = np.ascontiguousarray(components).view(item)[..., 0]
        memory.store(array, index, items, memory.each_invocation, memory.groups.mask)

    if op.name in ("load", "store"):
        return load if op.name == "load" else store
    if array.binding is None or array.element != Type("u32"):
        raise SimulationError(f"`{op.name}` needs a buffer of u32, which `{array.name}` is not")
    if op.name == "arrive":
        return lambda memory, index: memory.arrive(array, index)
    combine = np.bitwise_and if op.name == "atomic_and" else np.bitwise_or
    return lambda memory, index, bits: memory.atomic(combine, array, index, bits)
