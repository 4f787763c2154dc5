"""`probe`: finds the element order of a cooperative matrix, which no specification fixes.

Each matrix is loaded from a table of its own indices, and every lane writes out what it got.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from anygemm.core.caps import ElementOrder, FragmentOrders, MatrixTile
from anygemm.kernels.matmul.parts.fragments import matrix_types
from anygemm.lang import Builder, Matrix, MatrixType, Program, f16, f32, loop, minimum, u32

_MOST_ELEMENTS = 64  # in one lane; more counts as irregular


@dataclass(frozen=True)
class Probe:
    """One workgroup. `found` is [matrix][lane][count, then the elements' indices]."""

    name = "probe"
    tile: MatrixTile
    subgroup_size: int

    @property
    def found_bytes(self) -> int:
        return 4 * 3 * self.subgroup_size * (1 + _MOST_ELEMENTS)

    def inputs(self) -> dict[str, NDArray[np.uint8]]:
        count = max(of.rows * of.columns for of in matrix_types(self.tile))
        return {
            "f16": np.arange(count, dtype="<f2").view(np.uint8),
            "f32": np.arange(count, dtype="<f4").view(np.uint8),
        }

    def program(self) -> Program:
        with Builder(self.name, self.subgroup_size, subgroup_size=self.subgroup_size) as b:
            indices = {"f16": b.buffer("f16", f16), "f32": b.buffer("f32", f32)}
            for table in indices.values():
                # The validation layer takes a buffer with only matrix loads for a written one.
                table[0]
            found = b.buffer("found", u32, writable=True)
            for which, of in enumerate(matrix_types(self.tile)):
                matrix, count = indices[of.kind].load_matrix(of, 0, of.columns), Matrix.length(of)
                start = (b.lane + which * self.subgroup_size) * (1 + _MOST_ELEMENTS)
                found[start] = count
                with loop(0, minimum(count, _MOST_ELEMENTS)) as element:
                    found[start + 1 + element] = matrix[element].to(f32).to(u32)
        return b.program

    def orders(self, found: NDArray[np.uint8]) -> FragmentOrders | None:
        """The orders in what the program wrote, if all three are regular."""
        tables = found.view("<u4").astype(np.int64).reshape(3, self.subgroup_size, -1)
        a, b, total = map(_fit, matrix_types(self.tile), tables)
        return FragmentOrders(a, b, total) if a and b and total else None


def _fit(of: MatrixType, table: NDArray[np.int64]) -> ElementOrder | None:
    """Regular means that each bit of a lane's id sets one bit of the index, or none."""
    count = int(table[0, 0])
    held = table[:, 1 : 1 + count]
    if not 0 < count <= _MOST_ELEMENTS or set(held.ravel()) != set(range(of.rows * of.columns)):
        return None
    steps = [int(held[1 << bit, 0]) for bit in range(len(held).bit_length() - 1)]
    order = ElementOrder(
        tuple(divmod(step, of.columns) for step in steps),
        tuple(divmod(int(index), of.columns) for index in held[0]),
    )
    rebuilt = np.array([[order.place(lane, e) for e in range(count)] for lane in range(len(held))])
    regular = (
        np.array_equal(rebuilt @ (of.columns, 1), held)
        and all(step.bit_count() <= 1 for step in steps)
        and len(set(held[0])) == count
        and not (held[0] & sum(steps)).any()
    )
    return order if regular else None
