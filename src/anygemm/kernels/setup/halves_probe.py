"""`halves_probe`: whether a driver's own conversions between f16 and f32 are exact.

WebGPU allows them to flush subnormals and to round either way. Most drivers do neither, and there
kernels can drop the arithmetic that makes up for it.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from anygemm.lang import Builder, Program, f32x2, pack_half, u32, u32x4, unpack_half, vector

# Subnormals of both signs, the ends of their range, ties, and values on each side of a tie.
_SUBNORMAL = [1, -1, 3, -700, 1023, 1024, 0.75, -0.25, 1.5, 2.5, -2.75, 1023.75]
_NORMAL = [1024.25, 1024.5, 1024.75, 1025.5, -1024.75, -1025.5, 65519, 65521]
_VALUES = np.concatenate([np.multiply(_SUBNORMAL, 2.0**-24), _NORMAL]).astype("<f4")


@dataclass(frozen=True)
class HalvesProbe:
    """One workgroup. Each invocation narrows a pair of f32 and widens a pair of f16."""

    name = "halves_probe"
    found_bytes = 8 * len(_VALUES)

    def inputs(self) -> dict[str, NDArray[np.uint8]]:
        with np.errstate(over="ignore"):
            return {"wide": _VALUES.view(np.uint8), "narrow": _VALUES.astype("<f2").view(np.uint8)}

    def program(self) -> Program:
        with Builder(self.name, len(_VALUES) // 2) as b:
            narrowed = pack_half(b.buffer("wide", f32x2)[b.invocation])
            widened = [x.bitcast(u32) for x in unpack_half(b.buffer("narrow", u32)[b.invocation])]
            found = b.buffer("found", u32x4, writable=True)
            found[b.invocation] = vector([*widened, narrowed, narrowed])
        return b.program

    def are_exact(self, found: NDArray[np.uint8]) -> bool:
        words, halves = found.view("<u4").reshape(-1, 4), self.inputs()["narrow"].view("<f2")
        return np.array_equal(words[:, 2], halves.view("<u4")) and np.array_equal(
            words[:, :2].ravel(), halves.astype("<f4").view("<u4")
        )
