"""A large product from an array to an array, in bands of rows.

While the device multiplies one band, the host receives the one before it and sends the next.
"""

from collections.abc import Callable, Mapping, Sequence

from anygemm.backends.base import Bytes
from anygemm.core.ops.matmul import ITEM_BYTES, DenseMatmul, Strided
from anygemm.runtime.engine import Engine
from anygemm.runtime.pool import Allocation

BAND_BYTES = 16 << 20  # of x or of y; one of each fits Vulkan's staging ring
LEAST_SIDE = 1024  # of N and K; a narrower product is a small part of its transfers
ROWS_TOGETHER = 256  # whole blocks of any kernel
_MOST_BANDS = 16  # each has a plan of its own


def bands_of(problem: DenseMatmul) -> tuple[DenseMatmul, ...]:
    """The problem alone, unless it is large and the rows of x and of y lie end to end."""
    m, (n, k, _, patches) = problem.m, problem.w
    in_rows = problem.x[1:] == (0, k, 1) and problem.y[1:] == (0, n, 1)
    if problem.batch or patches or not in_rows or min(n, k) < LEAST_SIDE:
        return (problem,)
    row_bytes = max(k * ITEM_BYTES[problem.x.dtype], n * ITEM_BYTES[problem.y.dtype])
    count = min(max(m * row_bytes // BAND_BYTES, 1), _MOST_BANDS)
    rows = -(-m // (count * ROWS_TOGETHER)) * ROWS_TOGETHER

    def lowered(at: Strided, top: int) -> Strided:
        return at._replace(offset=at.offset + top * at.row_stride)

    return tuple(
        problem._replace(
            m=min(rows, m - top),
            x=lowered(problem.x, top),
            y=lowered(problem.y, top),
            bias=problem.bias and lowered(problem.bias, top),
        )
        for top in range(0, m, rows)
    )


def run_bands(
    engine: Engine,
    bands: Sequence[DenseMatmul],
    others: Mapping[str, Allocation],
    x: Bytes,
    y: Bytes,
) -> None:
    """`others` are the operands but x and y, which are the host's and do not overlap."""
    memory = {**others, "x": engine.allocate(len(x)), "y": engine.allocate(len(y))}

    def part(name: str, whole: Bytes, band: DenseMatmul) -> tuple[object, int, Bytes]:
        at = band.placement(name)
        start, step = (it * ITEM_BYTES[at.dtype] for it in (at.offset, at.row_stride))
        return memory[name].buffer, start, whole[start : start + band.m * step]

    receive: Callable[[], None] = lambda: None  # noqa: E731
    with engine:
        try:
            for band in bands:
                engine.backend.write(*part("x", x, band))
                engine.run(band, memory)
                engine.backend.flush()
                receive()
                receive = engine.backend.start_read(*part("y", y, band))
        finally:  # after Ctrl-C too, or y would be written at some later call
            receive()
