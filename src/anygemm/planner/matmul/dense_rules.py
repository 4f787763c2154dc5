"""Which kernel and config suit a dense product.

The scoreboard's part `dense` checks these rules.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from math import inf, prod

from anygemm.core.caps import Caps
from anygemm.core.ops.matmul import DenseMatmul
from anygemm.kernels import CONVOLUTION_KERNELS, DENSE_KERNELS
from anygemm.kernels.matmul.dense.base import DenseKernel
from anygemm.kernels.matmul.dense.cores import DenseOnCores
from anygemm.kernels.matmul.dense.depthwise import Depthwise
from anygemm.kernels.matmul.dense.direct import DenseDirect
from anygemm.kernels.matmul.dense.matrix import DenseMatrix
from anygemm.kernels.matmul.dense.packed import DensePacked
from anygemm.kernels.matmul.dense.pipelined import Pipelined
from anygemm.kernels.matmul.dense.repacked import Repacked, Split
from anygemm.kernels.matmul.dense.subgroup16 import Subgroup16
from anygemm.planner.devices import builds_fragments, has_narrow_subgroups, processors
from anygemm.planner.family import Choice
from anygemm.planner.matmul import dense_pipelining, dense_slicing, dense_streaming
from anygemm.planner.matmul.costs import Cost, moving, nanoseconds, overlapped, workgroups
from anygemm.planner.matmul.quantized_rules import by_time, tiles_for

_ARC_WORKGROUPS = 320  # published as enough to fill an Arc A770; not measured here

_Costs = dict[tuple[int, ...], Cost]
# block_m, block_n, tokens, rows, teams, block_k. The last two fit every device.
_PACKED = {
    (64, 128, 8, 8, 1, 16): Cost(13.2, 43.85, 25),
    (64, 64, 8, 4, 1, 16): Cost(10.5, 25.31, 16),
    (32, 32, 4, 4, 2, 32): Cost(4.0, 7.58, 30),
    (32, 64, 4, 4, 1, 16): Cost(7.9, 13.78, 19),
}
# It has no registers to spare for loads of single elements.
_PACKED_ALIGNED = {(128, 96, 8, 12, 2, 32): Cost(0.0, 70.5, 85)}
# block_m, block_n, subgroups, subgroups_m, block_k, buffers. They are fitted on an H200 to the
# first 240 shapes of the benchmark's sweep, and were kept out of 36 for what each added.
_DIRECT: _Costs = {
    (192, 64, 4, 4, 64, 2): Cost(6.67, 5.52, 130, 2),
    (128, 64, 4, 4, 64, 2): Cost(3.78, 5.62, 110, 2),
    (64, 96, 4, 4, 64, 1): Cost(3.84, 6.00, 80, 3),
    (64, 64, 4, 4, 64, 1): Cost(2.52, 4.22, 80, 4),
    (64, 32, 4, 4, 128, 1): Cost(1.81, 2.96, 90, 4),
}
# Where w lies along N, the largest block spills. Along K, a shallow one reads half cache lines.
_DIRECT_ALONG_N: _Costs = {(128, 128, 4, 4, 32, 2): Cost(9.90, 6.98, 100, 2)}
_DIRECT_ALONG_K: _Costs = {(256, 128, 8, 8, 64, 2): Cost(0.0, 23.0, 145)}
_MATRIX: _Costs = {
    (128, 128, 4, 2, 64, 1): Cost(5.61, 9.82, 140, 2),
    (96, 128, 4, 2, 64, 1): Cost(4.35, 7.82, 140, 2),
    (64, 128, 4, 2, 64, 1): Cost(3.43, 6.52, 120, 2),
    (64, 64, 4, 2, 64, 1): Cost(1.73, 4.65, 100, 4),
    (32, 64, 4, 2, 64, 1): Cost(1.54, 3.40, 70, 5),
    (32, 32, 4, 2, 64, 1): Cost(2.46, 2.12, 60, 3),
}
# Unaligned rows take twice the registers to prefetch, and a large, deep block then spills.
_MATRIX_UNALIGNED: _Costs = {
    (128, 128, 4, 2, 32, 2): Cost(14.77, 8.47, 170, 2),
    (96, 128, 4, 2, 64, 1): Cost(11.69, 8.05, 120, 2),
    (64, 128, 4, 2, 64, 1): Cost(7.98, 6.93, 100, 2),
    (64, 64, 4, 2, 64, 1): Cost(4.96, 5.59, 80, 3),
    (32, 32, 4, 2, 64, 1): Cost(3.49, 2.90, 70, 5),
}
# The same, and then `ahead` and `early`, fitted to 40 shapes. The largest block's time turns by a
# tenth on how NVIDIA's compiler orders its loop: time it again after any change to the kernel.
_LARGEST = 256, 128, 8, 8, 64, 2, 1, 0
_PIPELINED: _Costs = {
    _LARGEST: Cost(0.0, 18.51, 170),
    (128, 128, 4, 4, 64, 2, 2, 0): Cost(2.85, 8.70, 170, 2),
    (256, 64, 8, 8, 64, 2, 0, 1): Cost(0.0, 10.99, 190),
    (192, 64, 4, 4, 64, 2, 0, 1): Cost(2.38, 6.62, 170, 2),
    (128, 64, 4, 4, 64, 2, 0, 1): Cost(2.00, 5.17, 160, 2),
    (64, 64, 4, 4, 64, 2, 0, 1): Cost(1.03, 4.48, 120, 3),
}
# Half an H200's cache. Bands save 2% at 4096³ and 16% at M = 16384, and cost a smaller x 1%.
_CACHED_BYTES, _BAND = 25_000_000, 8
_PIPELINED_ONE_STEP: _Costs = {(128, 64, 4, 4, 64, 1): Cost(4.45, 6.63, 60, 4)}
# As `_DIRECT`, and then `ahead` and `refill`. They are fitted to eight shapes from 512³ to 4096³.
_REPACKED: _Costs = {
    (256, 128, 8, 8, 64, 2, 4, 0): Cost(0.0, 19.3, 220),
    (192, 96, 4, 4, 64, 2, 2, 1): Cost(12.24, 5.06, 220, 2),
    (128, 128, 4, 4, 64, 2, 4, 2): Cost(7.71, 6.74, 240, 2),
    (192, 64, 4, 4, 64, 2, 4, 1): Cost(7.68, 3.98, 260, 2),
    (128, 64, 4, 4, 64, 2, 4, 1): Cost(7.04, 2.43, 260, 2),
    (64, 64, 4, 4, 64, 2, 4, 1): Cost(5.91, 2.59, 200, 4),
    (64, 32, 4, 4, 32, 2, 2, 0): Cost(10.06, 1.91, 120, 4),  # for the least devices; as 64 × 64
}
_SPLIT: _Costs = {
    (256, 64, 8, 8, 64, 2, 2, 2): Cost(0.0, 29.0, 160),
    (128, 64, 4, 4, 32, 2, 2, 0): Cost(12.11, 8.78, 120, 2),
    (128, 32, 4, 4, 64, 2, 2, 1): Cost(11.51, 4.35, 100, 3),
    (64, 32, 4, 4, 32, 2, 2, 0): Cost(11.22, 2.80, 100, 5),
}
_REPACKING = 3000, 0.043  # nanoseconds for the passes, and for each byte of one multiprocessor
_SPLITS = (1, 2, 3, 4, 6, 8, 16, 32)  # few, since each is a pipeline
_MANY_SPLITS = (128, 512, 1024)  # for a result of a few tiles
_THIN = 32  # tokens or rows; fewer leave part of every tile idle
_LEAST_SPLIT_STEPS = 4
_MOST_SUMS = 128  # in one lane

# These two are reasoned from the kernels' shapes, and not measured.
_MOST_GATHERED = 32  # elements that a lane prefetches, each in a register of its own
_FEW_FILTERS = 4  # in a group; they would fill an eighth of the smallest tile

_GATHERING = 1.3  # how much longer `packed` takes for 3 × 3 patches than for a matrix
_MOST_UNROLLED_TAPS = 49  # unrolling wins on an H200 up to 7 × 7, the most that was timed


def ranking(problem: DenseMatmul, caps: Caps) -> dict[str, str]:
    """Every kernel, best first, with what it is best at. One that no rule places comes last."""
    suits = (
        Subgroup16.title() in caps.traits.favoured
        and problem.x.column_stride == problem.w.at.row_stride == 1
        and next(iter(_packed(problem, caps))).splits == 1
    )
    plain = ["subgroup16", "packed"] if suits else ["packed", "subgroup16"]
    if caps.kind == "cpu":  # its matrices are emulated, and slower than plain arithmetic
        order = [*plain, "matrix", "direct"]
    elif builds_fragments(caps):
        order = ["direct", "matrix"][:: 1 if _direct_wins(problem, caps) else -1] + plain
    else:
        order = ["matrix", *plain, "direct"]
    leading = _leaders(problem, caps, order)
    order = [*dict.fromkeys([*leading, *order, "streamed", *DENSE_KERNELS])]
    if problem.w.patches:
        order.insert(0 if problem.m <= _FEW_FILTERS else len(order), "depthwise")
        if problem.m < _FEW_FILTERS and dense_slicing.suits_depthwise(problem, caps):
            order.insert(0, "sliced")
    return {name: CONVOLUTION_KERNELS[name].use for name in order}


def _leaders(problem: DenseMatmul, caps: Caps, tiled: list[str]) -> list[str]:
    """Those of the other kernels that are faster than the first of `tiled` that may run."""
    rounds = problem.precision not in ("f32", "split")
    halves = rounds and problem.x.dtype == problem.w.at.dtype == "f16"
    rival = tiled[0] if halves and caps.tiles and tiled[0] in _MODELS else "packed"
    names = [rival]
    if min(problem.m, problem.w.n) < _THIN and not problem.w.patches:
        names.append("streamed")
    if dense_slicing.suits(problem, caps):
        names.append("sliced")
    if halves and caps.traits.timed and caps.tiles and not dense_pipelining.refusal(problem):
        names.append("pipelined")
    # Its gain over the other matrix kernels is small, so it counts only where it was timed.
    gains = caps.traits.timed or not halves
    if problem.precision != "f32" and caps.kind != "cpu" and builds_fragments(caps) and gains:
        names.append("repacked" if rounds else "split")
    times = {name: min(_MODELS[name](problem, caps).values(), default=inf) for name in names}
    if problem.w.patches and "sliced" in times:  # the others' models leave out their gathering
        times["sliced"] /= _GATHERING
    for name in times.keys() - {"streamed"}:  # whose own model has it
        times[name] = overlapped(times[name], moving(problem, caps))
    return sorted((name for name in names if times[name] < times[rival]), key=times.__getitem__)


def _direct_wins(problem: DenseMatmul, caps: Caps) -> bool:
    """Its lanes load x and store y for themselves, which pays only if both are in whole vectors."""
    x, y = problem.x, problem.y
    vectors = x.column_stride == y.column_stride == 1 and not y.row_stride % 4
    direct, matrix = (
        min(times(problem, caps).values(), default=inf) for times in (_direct, _matrix)
    )
    return vectors and _aligned(problem) and direct < matrix


def _aligned(problem: DenseMatmul) -> bool:
    """Whether x and w come in whole vectors of f16. Patches are gathered, however they lie."""
    operands = [problem.x] if problem.w.patches else [problem.x, problem.w.at]
    return not any(max(abs(it.row_stride), abs(it.column_stride)) % 8 for it in operands)


def _timed(
    kernels: Iterable[tuple[DenseKernel, Cost]], problem: DenseMatmul, caps: Caps
) -> dict[Choice, float]:
    """Each kernel under each split of K that suits it, and its modelled time, fastest first."""
    gathers = problem.w.patches
    return by_time(
        {
            Choice(kernel, splits): nanoseconds(problem, caps, kernel, cost, splits, kernel.depth)
            for kernel, cost in kernels
            if not gathers or kernel.block_n * kernel.depth <= _MOST_GATHERED * kernel.invocations
            for splits in _SPLITS + _MANY_SPLITS * (workgroups(problem, 64, 64) <= 8)
            if splits == 1 or problem.w.k >= splits * _LEAST_SPLIT_STEPS * kernel.depth
        }
    )


def _packed(problem: DenseMatmul, caps: Caps) -> dict[Choice, float]:
    on_gpu = caps.kind != "cpu"  # a CPU driver compiles slowly
    shapes = (_PACKED_ALIGNED if _aligned(problem) and not problem.w.patches else {}) | _PACKED
    kernels = [
        (DensePacked(*shape[:4], 1, *shape[4:], unrolled=on_gpu), cost)
        for shape, cost in list(shapes.items())[0 if on_gpu else -1 :]
    ]
    return _timed(kernels, problem, caps)


def _on_cores(
    kind: type[DenseOnCores], shapes: _Costs, problem: DenseMatmul, caps: Caps
) -> dict[Choice, float]:
    times: dict[Choice, float] = {}
    size = caps.subgroup_size
    assert size
    for tile in tiles_for(caps, 16):
        kernels = [
            (kind(m, n, tile, size, subgroups, *rest), cost)
            for (m, n, subgroups, *rest), cost in shapes.items()
            if m * n <= _MOST_SUMS * subgroups * size
        ]
        times |= _timed(kernels, problem, caps)
    return times


def _direct(problem: DenseMatmul, caps: Caps) -> dict[Choice, float]:
    along_k = problem.w.at.column_stride == 1 and not problem.w.patches
    large = _DIRECT_ALONG_K if along_k else _DIRECT_ALONG_N
    return _on_cores(DenseDirect, _DIRECT | large, problem, caps)


def _pipelined(problem: DenseMatmul, caps: Caps) -> dict[Choice, float]:
    shapes = _PIPELINED if problem.w.k > Pipelined.block_k else _PIPELINED_ONE_STEP
    if 2 * problem.m * problem.w.k > _CACHED_BYTES:
        shapes = {(*it, _BAND) if it == _LARGEST else it: cost for it, cost in shapes.items()}
    narrowest = replace(caps, tiles=tuple(tiles_for(caps, 8)[:1]))
    return _on_cores(Pipelined, shapes, problem, narrowest)


def _narrow_shapes(caps: Caps) -> _Costs:
    """At most 16 sums a lane, which Intel's compiler holds. Each borrows its block's costs."""
    assert caps.subgroup_size
    return {
        (m, n, invocations // caps.subgroup_size, 4, 32, 1): _MATRIX[m, n, 4, 2, 64, 1]
        for m, n, invocations in ((64, 128, 512), (64, 64, 256), (32, 32, 128))
    }


def _matrix(problem: DenseMatmul, caps: Caps) -> dict[Choice, float]:
    if has_narrow_subgroups(caps):
        return _on_cores(DenseMatrix, _narrow_shapes(caps), problem, caps)
    if caps.kind != "cpu":
        shapes = _MATRIX if _aligned(problem) else _MATRIX_UNALIGNED
        return _on_cores(DenseMatrix, shapes, problem, caps)
    shallow = 32, 32, 4, 2, caps.tiles[0].k, 1
    return _on_cores(DenseMatrix, {shallow: _MATRIX[32, 32, 4, 2, 64, 1]}, problem, caps)


def _repacked(
    kind: type[Repacked], shapes: _Costs, problem: DenseMatmul, caps: Caps
) -> dict[Choice, float]:
    """f32 is read twice, and each item of a batch is rewritten even if it repeats."""
    planes, sides = 1 + (kind is Split), ((problem.x, problem.m), (problem.w.at, problem.w.n))
    row_bytes = sum(rows * (2 * planes + (8 if at.dtype == "f32" else 2)) for at, rows in sides)
    items = prod(axis.size for axis in problem.batch)
    passes = _REPACKING[0] + _REPACKING[1] * items * row_bytes * problem.w.k / processors(caps)
    widest = replace(caps, tiles=tuple(tiles_for(caps, 16)[:1]))
    return {it: time + passes for it, time in _on_cores(kind, shapes, problem, widest).items()}


def _subgroup16(problem: DenseMatmul, caps: Caps) -> Iterator[Choice]:
    """Eight tokens an invocation if x loads as vectors and enough workgroups remain; else four."""
    x, enough = problem.x, 2 * caps.multiprocessors if caps.multiprocessors else _ARC_WORKGROUPS
    vectors = x.column_stride == 1 and not (problem.w.k % 4 or x.row_stride % 4 or x.offset % 4)
    tokens = 64 if vectors and workgroups(problem, 64, 64) >= enough else 32
    for size in (16, caps.subgroup_size or 0, 0):
        yield Choice(Subgroup16(tokens, 64, size))


def _depthwise(problem: DenseMatmul, caps: Caps) -> Iterator[Choice]:
    """Four pixels an invocation share each load of a tap, if they leave enough workgroups."""
    assert problem.w.patches
    area = problem.w.patches.taps.area
    wide = problem.w.n > 192 and workgroups(problem, 1, 256) >= 4 * processors(caps)
    yield Choice(Depthwise(1, 256 if wide else 64, area if area <= _MOST_UNROLLED_TAPS else 1))


_MODELS: dict[str, Callable[[DenseMatmul, Caps], dict[Choice, float]]] = {
    "direct": _direct,
    "matrix": _matrix,
    "packed": _packed,
    "pipelined": _pipelined,
    "repacked": partial(_repacked, Repacked, _REPACKED),
    "split": partial(_repacked, Split, _SPLIT),
    "sliced": dense_slicing.timed,
    "streamed": dense_streaming.timed,
}
CANDIDATES: dict[str, Callable[[DenseMatmul, Caps], Iterable[Choice]]] = {
    **_MODELS,
    "depthwise": _depthwise,
    "sliced": dense_slicing.candidates,
    "subgroup16": _subgroup16,
}


def candidates(name: str, problem: DenseMatmul, caps: Caps) -> Iterable[Choice]:
    """A kernel's configs, best first. One with no rule has its fields' defaults."""
    if name in CANDIDATES:
        return CANDIDATES[name](problem, caps)
    return [Choice(DENSE_KERNELS[name].default())]
