"""`add_splits`: the last pass of split-K. It adds the partial results in a fixed order."""

from dataclasses import dataclass

from anygemm.kernels.matmul.parts.output import Output, OutputWriter
from anygemm.lang import Builder, Program, f32, f32x4, minimum

_INVOCATIONS = 64


@dataclass(frozen=True)
class AddSplits:
    """Partials lie as [split][batch][token][row]. The grid is (row blocks, tokens, batch)."""

    name = "add_splits"
    block_n = 4 * _INVOCATIONS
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
            starts = [(each * split + own) * n for split in range(self.splits)]
            first = b.workgroup[0] * self.block_n
            if self.y.in_fours:
                row, fours = first + b.invocation * 4, partial.view(f32x4)
                residuals = y.fetch_four_residuals(token, row)
                total, *others = (fours[start + minimum(row, n - 4) >> 2] for start in starts)
                y.write_four(token, row, list(sum(others, total)), residuals)
            else:
                rows = [first + b.invocation + at for at in range(0, self.block_n, _INVOCATIONS)]
                # Every load is issued before the first branch.
                parts = [[partial[start + minimum(row, n - 1)] for start in starts] for row in rows]
                for row, (total, *rest) in zip(rows, parts, strict=True):
                    y.write(token, row, sum(rest, total))
        return b.program
