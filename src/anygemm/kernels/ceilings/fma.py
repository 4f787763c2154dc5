"""`fma_ceiling`: f32 multiply-adds in registers only.

Each lane runs independent chains of `x = x * factor + step`. The factor is 1, which makes the
result easy to check, and the driver cannot know that, so it can neither hoist nor fold anything.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from anygemm.lang import Builder, Program, Var, f32, fma, loop, opaque

_IN_AN_ITERATION = 256  # counting an iteration takes about three issue slots from these
_ONE = 0x3F800000


@dataclass(frozen=True)
class FmaCeiling:
    """`given` is [step, then each chain's start][invocation]; `found`, the sum of the chains."""

    name = "fma_ceiling"
    invocations: int
    chains: int  # divides 256

    def __str__(self) -> str:
        return f"{self.chains} chains, {self.invocations} invocations"

    @property
    def flops(self) -> int:
        """Of one workgroup in one iteration."""
        return 2 * _IN_AN_ITERATION * self.invocations

    def given(self) -> NDArray[np.uint8]:
        return self._numbers().astype("<f4").ravel().view(np.uint8)

    def expected(self, iterations: int) -> NDArray[np.float32]:
        """What each workgroup writes."""
        numbers = self._numbers()
        return np.array(numbers[1:].sum(axis=0) + numbers[0] * iterations * _IN_AN_ITERATION, "<f4")

    def program(self) -> Program:
        with Builder(self.name, self.invocations) as b:
            given, found = b.buffer("given", f32), b.buffer("found", f32, writable=True)
            step, *starts = (
                given[b.invocation + row * self.invocations] for row in range(1 + self.chains)
            )
            factor, chains = opaque(_ONE).bitcast(f32), [Var(start) for start in starts]
            with loop(0, b.param("iterations")):
                for chain in chains * (_IN_AN_ITERATION // self.chains):
                    chain.value = fma(chain.value, factor, step)
            first, *others = (chain.value for chain in chains)
            found[b.workgroup[0] * self.invocations + b.invocation] = sum(others, first)
        return b.program

    def _numbers(self) -> NDArray[np.int64]:
        return np.random.default_rng(0).integers(1, 4, (1 + self.chains, self.invocations))
