"""`matrix_ceiling`: cooperative-matrix products of f16 into f32 sums, in registers only.

A subgroup loads a few tiles once, then adds every A times every B to a sum of its own, over and
over. The sums are independent, so no product waits for the one before.
"""

from dataclasses import dataclass
from itertools import product

import numpy as np
from numpy.typing import NDArray

from anygemm.core.caps import MatrixTile
from anygemm.kernels.matmul.parts.fragments import matrix_types, zero_accumulators
from anygemm.lang import Builder, Program, f16, f32, loop, muladd

_STEPS = 4  # in one iteration, so that counting them costs next to nothing


@dataclass(frozen=True)
class MatrixCeiling:
    """`given` holds the A tiles and then the B tiles; `found`, every subgroup's sums."""

    name = "matrix_ceiling"
    tile: MatrixTile
    subgroup_size: int
    subgroups: int
    rows: int  # A tiles
    columns: int  # B tiles

    def __str__(self) -> str:
        tile = f"{self.tile.m}x{self.tile.n}x{self.tile.k}"
        return f"{self.rows * self.columns} sums of {tile}, {self.subgroups} subgroups"

    @property
    def invocations(self) -> int:
        return self.subgroups * self.subgroup_size

    @property
    def flops(self) -> int:
        """Of one workgroup in one iteration."""
        sums = self.subgroups * self.rows * self.columns
        return 2 * self.tile.m * self.tile.n * self.tile.k * sums * _STEPS

    def given(self) -> NDArray[np.uint8]:
        return np.concatenate([each.ravel() for each in self._tiles()]).astype("<f2").view(np.uint8)

    def expected(self, iterations: int) -> NDArray[np.float32]:
        """What each workgroup writes."""
        a, b = self._tiles()
        sums = (a[:, None] @ b[None]).ravel() * iterations * _STEPS
        return np.tile(sums, self.subgroups).astype("<f4")

    def program(self) -> Program:
        of_a, of_b, _ = matrix_types(self.tile)
        m, n, k = self.tile.m, self.tile.n, self.tile.k
        with Builder(self.name, self.invocations, subgroup_size=self.subgroup_size) as b:
            given, found = b.buffer("given", f16), b.buffer("found", f32, writable=True)
            given[0]  # the validation layer takes a buffer with only matrix loads for a written one
            left = [given.load_matrix(of_a, i * m * k, k) for i in range(self.rows)]
            starts = [(self.rows * m + j * n) * k for j in range(self.columns)]
            right = [given.load_matrix(of_b, start, n) for start in starts]
            sums = zero_accumulators(self.tile, self.rows, self.columns)
            places = list(product(range(self.rows), range(self.columns)))
            with loop(0, b.param("iterations")):
                for i, j in places * _STEPS:
                    sums[i][j].value = muladd(left[i], right[j], sums[i][j].value)
            first = (b.workgroup[0] * self.subgroups + b.subgroup) * len(places)
            for place, (i, j) in enumerate(places):
                found.store_matrix(sums[i][j].value, (first + place) * (m * n), n)
        return b.program

    def _tiles(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Small positive integers, so that sums are exact and none is zero."""
        rng, tile = np.random.default_rng(0), self.tile
        return (
            rng.integers(1, 3, (self.rows, tile.m, tile.k)),
            rng.integers(1, 3, (self.columns, tile.k, tile.n)),
        )
