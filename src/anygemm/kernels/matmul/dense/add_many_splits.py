"""`add_many_splits`: `add_splits` for a small result with more splits than one lane should add."""

from dataclasses import dataclass

from anygemm.kernels.matmul.parts.output import Output, OutputWriter
from anygemm.lang import Builder, Program, Var, barrier, f32, loop, minimum, select, typed, when

_LANES = 16  # that share a result's splits
_TOGETHER = 16  # loads of a lane


@dataclass(frozen=True)
class AddManySplits:
    """Partials lie as [split][batch][token][row]. The grid is (row blocks, tokens, batch)."""

    name = "add_many_splits"
    block_n = 8
    y: Output
    f16_subnormals: bool

    def program(self) -> Program:
        threads = _LANES * self.block_n
        with Builder(self.name, threads, f16_subnormals=self.f16_subnormals) as b:
            b.fix(splits=1, y_split_stride=0)
            partial, y = b.buffer("partial", f32), OutputWriter(b, self.y)
            m, n, count = b.param("m"), b.param("n"), b.param("partials")
            lane, across = divmod(b.invocation, self.block_n)
            token, row = b.workgroup[1], b.workgroup[0] * self.block_n + across
            own, each = (m * b.workgroup[2] + token) * n + minimum(row, n - 1), m * n
            each *= b.param("batch")
            total = Var(typed(0.0, f32))
            with loop(lane, count, _LANES * _TOGETHER) as first:
                splits = [first + i * _LANES for i in range(_TOGETHER)]
                parts = [partial[own + minimum(split, count - 1) * each] for split in splits]
                head, *rest = (
                    select(split < count, part, 0.0)
                    for split, part in zip(splits, parts, strict=True)
                )
                total.value = total.value + sum(rest, head)
            shared = b.shared("sums", f32, threads)
            shared[b.invocation] = total.value
            barrier()
            with when(lane.eq(0)):
                others = (shared[across + i * self.block_n] for i in range(1, _LANES))
                y.write(token, row, sum(others, total.value))
        return b.program
