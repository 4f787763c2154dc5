"""Cooperative matrices: held whole, and dealt out to lanes when a program looks inside."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from anygemm.backends.simulator.errors import SimulationError
from anygemm.backends.simulator.floats import EXACT_HALVES
from anygemm.backends.simulator.memory import Memory, opaque
from anygemm.backends.simulator.workgroups import DTYPES, Function, Mask, Scalars, Workgroups
from anygemm.core.caps import ElementOrder, MatrixTile
from anygemm.lang import MatrixType
from anygemm.lang.ir import MatrixAccess, Op


class MatrixCores:
    """The tiles that subgroups of one size can multiply."""

    def __init__(self, tiles: Sequence[MatrixTile], lanes: int) -> None:
        self._lanes = lanes
        self._shapes = {(tile.m, tile.n, tile.k) for tile in tiles}
        self._orders: dict[MatrixType, ElementOrder] = {}
        for tile in tiles:
            assert tile.orders is not None
            self._orders[MatrixType("f16", tile.m, tile.k, "a")] = tile.orders.a
            self._orders[MatrixType("f16", tile.k, tile.n, "b")] = tile.orders.b
            self._orders[MatrixType("f32", tile.m, tile.n, "sum")] = tile.orders.sum

    def length(self, of: MatrixType) -> int:
        """How many elements each lane holds."""
        return len(self._fragment(of).places)

    def lower(self, op: Op) -> Function:
        """The function of the memory and an operation's arguments that carries it out."""
        types = [value.type for value in (op, *op.args) if isinstance(value.type, MatrixType)]
        fragment, *_ = [self._fragment(of) for of in types]
        match op.name:
            case "matrix_splat":
                return fragment.splat
            case "matrix_build":
                if len(op.args) != len(fragment.places):
                    raise SimulationError(
                        f"`matrix_build` has {len(op.args)} elements; "
                        f"a lane holds {len(fragment.places)}"
                    )
                return fragment.build
            case "extract":
                fragment.check_element(op.attr)
                return lambda _, matrix: fragment.extract(matrix, op.attr)
            case "matrix_element":
                return fragment.element
            case "matrix_mul":
                return lambda _, a, b: a * b
            case "matrix_load":
                return _Transfer(fragment.type, op.attr).load
            case "matrix_store":
                return _Transfer(fragment.type, op.attr).store
        _, a, b, _ = types
        if (a.rows, b.columns, a.columns) not in self._shapes:
            raise SimulationError(f"the device has no tile {a.rows}×{b.columns}×{a.columns}")
        return _muladd

    def _fragment(self, of: MatrixType) -> "_Fragment":
        if of not in self._orders:
            raise SimulationError(
                f"no tile has a {of.rows}×{of.columns} {of.kind} `{of.use}` at {self._lanes} lanes"
            )
        return _fragment(of, self._orders[of], self._lanes)


def _muladd(memory: Memory, a: Scalars, b: Scalars, total: Scalars) -> Scalars:
    memory.groups.active_subgroups("`matrix_muladd`")
    result: Scalars = np.matmul(a, b) + total
    return result


def _as_f32(elements: Scalars) -> Scalars:
    return EXACT_HALVES.widen(elements) if elements.dtype == np.float16 else elements


class _Fragment:
    """How one type of matrix is spread over the lanes."""

    def __init__(self, of: MatrixType, order: ElementOrder, lanes: int) -> None:
        self.type, self._lanes, self._dtype = of, lanes, DTYPES[of.kind]
        held = [[order.place(lane, e) for lane in range(lanes)] for e in range(len(order.elements))]
        self.places = np.array(held) @ (of.columns, 1)  # [element, lane], into the flat matrix
        covered, self._holders = np.unique(self.places, return_index=True)
        if not np.array_equal(covered, np.arange(of.rows * of.columns)):
            raise SimulationError(f"the profile's element order does not cover {of}")
        self._has_copies = self.places.size > len(covered)

    def splat(self, memory: Memory, fill: Scalars) -> Scalars:
        return self.build(memory, *[fill] * len(self.places), what="`matrix_splat`")

    def build(self, memory: Memory, *elements: Scalars, what: str = "`matrix_build`") -> Scalars:
        mask = memory.groups.active_subgroups(what)
        outer = max(e.shape[0] for e in elements), max(e.shape[1] for e in elements)
        held = np.empty((*outer, len(elements), self._lanes), self._dtype)
        for number, element in enumerate(elements):
            held[:, :, number] = element
        bits = held.reshape(*outer, -1).view(f"u{held.itemsize}")
        matrix = bits.take(self._holders, axis=2)
        if self._has_copies:
            differ = matrix.take(self.places.ravel(), axis=2) != bits
            if (differ if mask is None else differ & mask).any():
                raise SimulationError(f"{what} gives copies of one element differing values")
        return _as_f32(matrix.view(self._dtype)).reshape(*outer, self.type.rows, self.type.columns)

    def check_element(self, element: int) -> None:
        if not 0 <= element < len(self.places):
            raise SimulationError(
                f"matrix element {element} is out of bounds: a lane holds {len(self.places)}"
            )

    def extract(self, matrix: Scalars, element: int) -> Scalars:
        flat = matrix.reshape(*matrix.shape[:2], -1)
        held: Scalars = flat.take(self.places[element], axis=2)
        return held.astype(self._dtype, copy=False)

    def element(self, memory: Memory, matrix: Scalars, element: Scalars) -> Scalars:
        groups, length = memory.groups, len(self.places)
        if (outside := groups.first_active(element >= length, element)) is not None:
            self.check_element(outside)
        places = self.places[element % length, groups.seating.lane]
        flat = matrix.reshape(*matrix.shape[:2], -1)
        return np.take_along_axis(flat, places, axis=2).astype(self._dtype, copy=False)


_fragment = cache(_Fragment)


class _Transfer:
    """A matrix load or store, which moves lines: rows, or columns if it is column-major."""

    def __init__(self, of: MatrixType, access: MatrixAccess) -> None:
        self._array, self._column_major = access.array, access.column_major
        self._dtype = DTYPES[of.kind]
        self._shape = (of.columns, of.rows) if access.column_major else (of.rows, of.columns)
        lines, line_bytes = self._shape[0], self._shape[1] * self._dtype.itemsize
        self._alignment = min(16, line_bytes)
        self._lines = np.arange(lines).reshape(-1, 1)
        self._along_line = np.arange(line_bytes // access.array.element.nbytes)

    def load(self, memory: Memory, index: Scalars, stride: Scalars) -> Scalars:
        places, mask = self._places(memory.groups, index, stride, "`matrix_load`")
        items = memory.load(self._array, places, memory.each_subgroup, mask)
        lines = _as_f32(items.view(self._dtype)).reshape(*items.shape[:2], *self._shape)
        # NumPy multiplies small matrices much faster when they are row-major.
        return np.ascontiguousarray(lines.swapaxes(2, 3)) if self._column_major else lines

    def store(self, memory: Memory, index: Scalars, stride: Scalars, matrix: Scalars) -> None:
        places, mask = self._places(memory.groups, index, stride, "`matrix_store`")
        lines = matrix.swapaxes(2, 3) if self._column_major else matrix
        flat = np.ascontiguousarray(lines, self._dtype).reshape(*matrix.shape[:2], -1)
        items = flat.view(opaque(self._array.element))
        memory.store(self._array, places, items, memory.each_subgroup, mask)

    def _places(
        self, groups: Workgroups, index: Scalars, stride: Scalars, what: str
    ) -> tuple[Scalars, Mask]:
        mask = groups.active_subgroups(what)
        index = self._checked(groups, index, what, "index")
        stride = self._checked(groups, stride, what, "stride")
        places = index[..., None] + (stride[..., None] * self._lines + self._along_line)
        return places.reshape(*places.shape[:2], -1), mask

    def _checked(self, groups: Workgroups, count: Scalars, what: str, role: str) -> Scalars:
        """The one index or stride of each subgroup."""
        array, leader = self._array, count[:, :, :1]
        if count.shape[2] > 1 and (odd := groups.first_active(count != leader, count)) is not None:
            raise SimulationError(
                f"{what} of `{array.name}`: {role} {odd} is not uniform in the subgroup"
            )
        step = self._alignment // array.element.nbytes
        if step > 1 and (odd := groups.first_active(leader % step != 0, leader)) is not None:
            raise SimulationError(
                f"{what} of `{array.name}`: {role} {odd}, in {array.element}, "
                f"is not aligned to {self._alignment} bytes"
            )
        return leader
