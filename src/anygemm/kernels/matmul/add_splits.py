"""`add_splits`: the last pass of split-K. It adds the partial results in a fixed order."""

from dataclasses import dataclass

from anygemm.kernels.matmul.parts.output import Output, OutputWriter
from anygemm.lang import Builder, Program, f32, f32x4, minimum


@dataclass(frozen=True)
class AddSplits:
    """Partials lie as [split][batch][token][row]. The grid is (row blocks, tokens, batch)."""

    name = "add_splits"
    splits: int
    y: Output
    f16_subnormals: bool
    invocations: int = 64
    block_n: int = 256  # whole fours for each invocation

    def program(self) -> Program:
        with Builder(self.name, self.invocations, f16_subnormals=self.f16_subnormals) as b:
            partial, y = b.buffer("partial", f32), OutputWriter(b, self.y)
            m, n, token = b.param("m"), b.param("n"), b.workgroup[1]
            # The rows of one split, and this token's among them.
            each, own = (
                (m * b.param("batch"), m * b.workgroup[2] + token) if self.y.dense else (m, token)
            )
            starts = [(each * split + own) * n for split in range(self.splits)]
            first = b.workgroup[0] * self.block_n
            if self.y.in_fours:
                row, fours = first + b.invocation * 4, partial.view(f32x4)
                rows = [row, *(row + at for at in range(0, self.block_n, 4 * self.invocations)[1:])]
                residuals = [y.fetch_four_residuals(token, row) for row in rows]
                parts = [[fours[it + minimum(row, n - 4) >> 2] for it in starts] for row in rows]
                for row, (total, *rest), added in zip(rows, parts, residuals, strict=True):
                    y.write_four(token, row, list(sum(rest, total)), added)
            else:
                rows = [
                    first + b.invocation + at for at in range(0, self.block_n, self.invocations)
                ]
                # Every load is issued before the first branch.
                parts = [[partial[start + minimum(row, n - 1)] for start in starts] for row in rows]
                for row, (total, *rest) in zip(rows, parts, strict=True):
                    y.write(token, row, sum(rest, total))
        return b.program
