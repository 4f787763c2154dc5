"""`add_splits`: the last pass of split-K. It adds the partial results in a fixed order."""

from dataclasses import dataclass

from anygemm.kernels.parts.output import Output, OutputWriter
from anygemm.lang import Builder, Program, f32, minimum

_INVOCATIONS, _EACH = 128, 2


@dataclass(frozen=True)
class AddSplits:
    """Partials lie as [split][batch][token][row]. The grid is (row blocks, tokens, batch)."""

    name = "add_splits"
    block_n = _INVOCATIONS * _EACH
    splits: int
    y: Output
    f16_subnormals: bool

    def program(self) -> Program:
        with Builder(self.name, _INVOCATIONS, f16_subnormals=self.f16_subnormals) as b:
            partial, y = b.buffer("partial", f32), OutputWriter(b, self.y)
            m, n, token = b.param("m"), b.param("n"), b.workgroup[1]
            # The rows of one split, and this token's among them.
            each, own = (
                (m * b.param("batch"), m * b.workgroup[2] + token) if self.y.dense else (m, token)
            )
            first = b.workgroup[0] * self.block_n + b.invocation
            rows = [first + i * _INVOCATIONS for i in range(_EACH)]
            # Every load is issued before the first branch.
            parts = [
                [
                    partial[(each * split + own) * n + minimum(row, n - 1)]
                    for split in range(self.splits)
                ]
                for row in rows
            ]
            for row, (total, *others) in zip(rows, parts, strict=True):
                y.write(token, row, sum(others, total))
        return b.program
