"""`read_ceiling`: adds up a buffer's words, as fast as memory delivers them.

A workgroup takes one contiguous stretch. Neighbouring lanes load neighbouring 16 bytes, and all
of an iteration's loads are issued before the first is used.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from anygemm.lang import Builder, Program, Var, loop, typed, u32, u32x4


@dataclass(frozen=True)
class ReadCeiling:
    """`found` holds each invocation's sum."""

    name = "read_ceiling"
    invocations: int
    loads: int  # in flight, in each lane
    iterations: int

    def __str__(self) -> str:
        return f"{self.iterations} iterations of {self.loads} loads, {self.invocations} invocations"

    @property
    def nbytes(self) -> int:
        """What one workgroup reads."""
        return 16 * self.invocations * self.loads * self.iterations

    def expected(self, given: NDArray[np.uint8]) -> NDArray[np.uint32]:
        words = given.view("<u4").reshape(-1, self.loads * self.iterations, self.invocations, 4)
        return np.ravel(words.sum(axis=1, dtype=np.uint32).sum(axis=-1, dtype=np.uint32))

    def program(self) -> Program:
        with Builder(self.name, self.invocations) as b:
            given, found = b.buffer("given", u32x4), b.buffer("found", u32, writable=True)
            stretch, iteration = self.nbytes // 16, self.invocations * self.loads
            start, total = b.workgroup[0] * stretch + b.invocation, Var(typed(0, u32))
            with loop(0, stretch, iteration) as offset:
                loaded = [given[start + offset + i] for i in range(0, iteration, self.invocations)]
                total.value = sum((word for words in loaded for word in words), total.value)
            found[b.workgroup[0] * self.invocations + b.invocation] = total.value
        return b.program
