"""The configs of `streamed`, and a model of their time, fitted on an H200 to 40 products."""

from collections.abc import Iterable, Iterator
from itertools import product
from math import ceil, prod

from anygemm.core.caps import Caps
from anygemm.core.ops.matmul import ITEM_BYTES, DenseMatmul, Strided
from anygemm.kernels.matmul.dense.streamed import Streamed
from anygemm.planner.devices import processors
from anygemm.planner.family import Choice
from anygemm.planner.matmul.costs import adding, moving, overlapped
from anygemm.planner.matmul.quantized_rules import by_time

# k_lanes and k_first, by how the larger operand lies.
_ALONG_K: tuple[tuple[int, int], ...] = (4, 1), (32, 1), (128, 1)
_ACROSS: tuple[tuple[int, int], ...] = (8, 0), (32, 0)
_ALONE = 1, 0
_SHORT_K = 32
_WORKGROUPS = 4, 16  # for each multiprocessor, which splits of K may aim at
_LINE = 128  # bytes

# Nanoseconds of a multiprocessor for a workgroup: in itself, and for each sum and load of a lane.
_STEP = 5, 3, 3.7
_SETUP = 54, 8.7
_EXCHANGE = 3.7  # for each sum and halving of its lanes
_READ, _WRITE = 0.5, 8.4  # for each cache line under an access of 32 lanes
# Nanoseconds that a round of workgroups waits: to start, for each step, and for each load in it.
_WAIT = 320, 64, 34
_CACHED_NANOSECONDS = 9000  # of `moving`; larger operands wait twice as long


def turns(problem: DenseMatmul) -> bool:
    """Whether `streamed` computes y.T, so that its stores run along memory."""
    y = problem.y
    return not problem.w.patches and problem.m > 1 and y.row_stride == 1 != y.column_stride


def timed(problem: DenseMatmul, caps: Caps) -> dict[Choice, float]:
    problem = problem.transposed() if turns(problem) else problem
    return by_time({it: _nanoseconds(problem, caps, it) for it in _choices(problem, caps)})


def _workgroups(problem: DenseMatmul, kernel: Streamed) -> int:
    items = prod(axis.size for axis in problem.batch)
    return max(kernel.grid(problem.m, problem.w.n, items, 1)[0], 1)


def _choices(problem: DenseMatmul, caps: Caps) -> Iterator[Choice]:
    m, w = problem.m, problem.w
    larger = problem.x if m > w.n else w.at
    along_k = larger.column_stride == 1 and not w.patches
    # One row at a time is best along K, where its neighbours would only share x.
    rows = (
        [4] if w.patches else [1] if w.n == 1 or (m == 1 and along_k) else [4, 1][: 1 + (w.n < 4)]
    )
    tokens = [1] if m == 1 else [4] if w.k > _SHORT_K else [4, 1]
    lanes = _ALONG_K if along_k else _ACROSS
    if not along_k and max(m, w.n) > 64 and moving(problem, caps) > _CACHED_NANOSECONDS:
        lanes = lanes[:1]  # the other reads half lines, which only the cache gives at full speed
    if w.k <= _SHORT_K or (w.k <= 8 * _SHORT_K and not along_k):
        lanes += (_ALONE,)
    if w.k <= 8 * _SHORT_K and min(m, w.n) > 4:  # adding up so many sums would take longer
        lanes = (_ALONE,)
    for block_m, block_n, own in product(tokens, rows, lanes):
        kernel = Streamed(block_m, block_n, *own)
        if kernel.depth > max(w.k, 4):
            continue
        wanted = (it * processors(caps) // _workgroups(problem, kernel) for it in (0, *_WORKGROUPS))
        for splits in {max(min(it, w.k // (2 * kernel.depth)), 1) for it in wanted}:
            yield Choice(kernel, 1 << splits.bit_length() - 1)  # few, since each is a pipeline


def _lines(at: Strided, axes: Iterable[tuple[int, int]]) -> int:
    """The cache lines under an access of 32 lanes, which lie along axes of a count and a stride."""
    apart, span = 1, 1
    for count, stride in axes:
        if (step := abs(stride) * ITEM_BYTES[at.dtype]) < _LINE:
            span = max(span, count * step)
        else:
            apart *= count
    return apart * -(-span // _LINE)


def _loads(at: Strided, rows: int, size: int, k: int) -> int:
    """For `rows` of an operand that has `size`, and a quad of K."""
    along_k = at.column_stride == 1 and not (k % 4 or (at.row_stride % 4 and size > 1))
    along_rows = at.row_stride == 1 and not (rows % 4 or size % 4 or at.column_stride % 4)
    if along_k or along_rows:
        return rows
    shifted = at.dtype == "f16" and (at.column_stride == 1 or (at.row_stride, rows % 4) == (1, 0))
    return rows * (2 if shifted else 4)


def _nanoseconds(problem: DenseMatmul, caps: Caps, choice: Choice) -> float:
    kernel, splits = choice
    x, w, y, (m, n, k) = problem.x, problem.w.at, problem.y, (problem.m, *problem.w[:2])
    tokens, rows, sums = kernel.block_m, kernel.block_n, kernel.block_m * kernel.block_n
    # How 32 neighbouring lanes spread over K, N, M and the batch.
    deep = min(kernel.k_lanes, 32) if kernel.k_first else ceil(32 * kernel.k_lanes / kernel.threads)
    across = min(32 // deep, -(-n // rows)) or 1
    down = min(-(-32 // (deep * across)), -(-m // tokens)) or 1
    items = -(-32 // (deep * across * down))
    item = problem.batch[-1][1:4] if problem.batch else (0, 0, 0)

    loads = lines = 0
    for at, side, size, count, apart in (
        (x, tokens, m, down, item[0]),
        (w, rows, n, across, item[1]),
    ):
        own = _loads(at, side, size, k)
        axes = (count, side * at.row_stride), (deep, 4 * at.column_stride), (items, apart)
        loads, lines = loads + own, lines + own * _lines(at, axes)
    stores = tokens if y.column_stride == 1 and not (rows % 4 or n % 4) else sums
    axes = (down, tokens * y.row_stride), (across, rows * y.column_stride), (items, item[2])
    written = stores * _lines(y, axes)

    steps = -(-k // (splits * kernel.depth))
    busiest = -(-_workgroups(problem, kernel) * splits // processors(caps))
    exchanged = sums * (kernel.k_lanes.bit_length() - 1)
    step = _STEP[0] + _STEP[1] * sums + _STEP[2] * loads
    issuing = busiest * (steps * step + _SETUP[0] + _SETUP[1] * sums + _EXCHANGE * exchanged)
    caching = busiest * (steps * _READ * lines + _WRITE * written)
    memory, rounds = moving(problem, caps), -(-busiest // (16 if sums <= 4 else 7))
    latency = _WAIT[1] + _WAIT[2] * loads
    if memory > _CACHED_NANOSECONDS:
        latency *= 2
        if n > m and not problem.batch:  # later tokens read w again, unless they run at once
            memory *= min(-(-m // tokens), rounds) or 1
    waiting = rounds * (_WAIT[0] + steps * latency)
    return overlapped(issuing, caching, waiting, memory) + adding(problem, caps, splits)
