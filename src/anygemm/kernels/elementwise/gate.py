"""`gate`: silu(gate) × up, where a token's row holds all of its gate and then all of its up."""

from dataclasses import dataclass

from anygemm.kernels.matmul.parts.functions import ACTIVATIONS
from anygemm.lang import Builder, Program, f32x4, vector, when

_INVOCATIONS = 128


@dataclass(frozen=True)
class Gate:
    """The grid is (tokens, blocks of a row, 1)."""

    name = "gate"
    block = 4 * _INVOCATIONS

    def program(self) -> Program:
        with Builder(self.name, _INVOCATIONS) as b:
            both, out = b.buffer("both", f32x4), b.buffer("out", f32x4, writable=True)
            quads, quad = b.param("k") // 4, b.workgroup[1] * _INVOCATIONS + b.invocation
            row = b.workgroup[0] * quads
            with when(quad < quads):
                gate, up = both[2 * row + quad], both[2 * row + quads + quad]
                out[row + quad] = vector([ACTIVATIONS["silu"](x) for x in gate]) * up
        return b.program
