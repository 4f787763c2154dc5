"""`add_slots`: the weighted sum of a token's experts, in the order of its slots."""

from dataclasses import dataclass

from anygemm.kernels.matmul.parts.output import Output, OutputWriter
from anygemm.lang import Builder, Program, f32, f32x4, minimum

_INVOCATIONS = 64


@dataclass(frozen=True)
class AddSlots:
    """`partial` lies as [token][slot][row]. The grid is (row blocks, tokens, 1)."""

    name = "add_slots"
    slots: int
    y: Output
    f16_subnormals: bool

    @property
    def block_n(self) -> int:
        return _INVOCATIONS * (4 if self.y.in_fours else 1)

    def program(self) -> Program:
        width = self.block_n // _INVOCATIONS
        with Builder(self.name, _INVOCATIONS, f16_subnormals=self.f16_subnormals) as b:
            partial, shares = (
                b.buffer("partial", f32x4 if width > 1 else f32),
                b.buffer("shares", f32),
            )
            y, n, token = OutputWriter(b, self.y), b.param("n"), b.workgroup[1]
            row = b.workgroup[0] * self.block_n + b.invocation * width
            residuals, start = y.fetch_four_residuals(token, row), b.param("partial_offset")
            first, *others = (
                partial[(start + pair * n + minimum(row, n - width)) // width]
                * shares[b.param("shares_offset") + pair]
                for pair in (token * self.slots + slot for slot in range(self.slots))
            )
            if self.y.in_fours:
                y.write_four(token, row, list(sum(others, first)), residuals)
            else:
                y.write(token, row, sum(others, first))
        return b.program
