"""What the dense kernel `pipelined` demands of a product, and of the boxes that it is cut into."""

from anygemm.core.caps import Caps
from anygemm.core.errors import SizeError
from anygemm.core.ops.matmul import DenseMatmul
from anygemm.kernels.matmul.dense.pipelined import Pipelined
from anygemm.planner.family import Choice
from anygemm.planner.matmul.dense_schedule import DenseSchedule

_DEMAND = "it takes only x along K and w along N, both in aligned vectors of 16 bytes"


def refusal(problem: DenseMatmul) -> str | None:
    x, w = problem.x, problem.w
    forwards = w.k and x.row_stride >= 0 and w.at.column_stride >= 0
    numbers = [w.k, w.n, x.offset, x.row_stride, w.at.offset, w.at.column_stride]
    numbers += [stride for axis in problem.batch for stride in (axis.x, axis.w)]
    in_vectors = x.column_stride == w.at.row_stride == 1 and not any(it % 8 for it in numbers)
    return None if forwards and in_vectors and not w.patches else _DEMAND


class PipelinedSchedule(DenseSchedule):
    def __init__(self, problem: DenseMatmul, caps: Caps, choice: Choice) -> None:
        super().__init__(problem, caps, choice)
        kernel = choice.kernel
        assert isinstance(kernel, Pipelined)
        if any(self._chunks(name).loads != "aligned" for name in ("x", "w")):
            raise SizeError(f"{_DEMAND}, and this product is cut between them.")
        if kernel.buffers == 1 and self._split_k > kernel.depth:
            raise SizeError("with one buffer, it takes only one step of K.")
        if kernel.buffers == 2 and len(self._cuts("k")[-1]) < kernel.depth:
            raise SizeError("with two buffers, it needs a whole step of K.")
