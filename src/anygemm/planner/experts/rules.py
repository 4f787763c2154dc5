"""Which kernel and config suit a routed product, if experts are chosen about evenly.

Thresholds come from an H200, with 8 of 128 experts of 1536 × 2048 and of 2048 × 768.
"""

from collections.abc import Iterator
from math import ceil, sqrt

from anygemm.core.caps import Caps
from anygemm.core.ops.experts import RoutedMatmul
from anygemm.core.ops.matmul import QuantizedMatmul
from anygemm.formats import FORMATS
from anygemm.kernels.experts.one_pair import OnePair
from anygemm.kernels.matmul.base import Kernel
from anygemm.kernels.matmul.parts.spans import SPAN
from anygemm.kernels.matmul.parts.weights import k_tile_count
from anygemm.kernels.matmul.quantized.matvec import MatVec
from anygemm.kernels.matmul.quantized.matvec_int8 import MatVecInt8
from anygemm.kernels.matmul.quantized.one_pass_int8 import OnePassInt8
from anygemm.kernels.matmul.quantized.packed_f16 import PackedF16
from anygemm.kernels.matmul.quantized.packed_int8 import PackedInt8
from anygemm.planner.devices import processors
from anygemm.planner.family import Choice
from anygemm.planner.matmul import quantized_rules
from anygemm.planner.matmul.quantized_rules import fragment_config

_DISPATCH, _WEIGHT = 2800, 0.0225  # nanoseconds; the second of one multiprocessor
_LEAST_SHARING = 2  # pairs for each expert, where every token of a block costs its arithmetic


def _chosen(op: RoutedMatmul) -> float:
    """The experts that have a token."""
    return float(op.matrices * (1 - max(1 - op.slots / op.matrices, 0) ** op.m))


def _sharing(op: RoutedMatmul) -> float:
    return op.m * op.slots / _chosen(op)


def typical(op: RoutedMatmul) -> QuantizedMatmul:
    """A plain product with the rows of all chosen experts, and tokens enough for most of them."""
    mean = _sharing(op)
    m = 1 if mean < _LEAST_SHARING else int(mean) if mean < 9 else ceil(mean + sqrt(mean))
    n = op.w.n * (op.m * op.slots if m == 1 else round(_chosen(op)))
    w = op.w._replace(n=n, slabs=(n,), banks=())
    return QuantizedMatmul(m, w, op.x, op.y, precision=op.precision, prologue=op.prologue)


def ranking(op: RoutedMatmul, caps: Caps) -> dict[str, str]:
    uses = {**quantized_rules.ranking(typical(op), caps), OnePair.name: OnePair.use}
    return {**{it.name: it.use for it in _on_fragments(op, caps)}, **uses}


def candidates(name: str, op: RoutedMatmul, caps: Caps) -> Iterator[Choice]:
    if name == OnePair.name:
        yield from map(Choice, _one_pair(op, caps))
        return
    yield from (Choice(it) for it in _on_fragments(op, caps) if it.name == name)
    yield from (Choice(it) for it in _off_matrices(op, caps) if it.name == name)
    yield from quantized_rules.candidates(name, typical(op), caps)


def _k_tiles(op: RoutedMatmul) -> int:
    return max(k_tile_count(FORMATS[op.w.format], op.w.k, 4), 1)


def _off_matrices(op: RoutedMatmul, caps: Caps) -> Iterator[Kernel]:
    """Many experts give so many rows that a workgroup can take more of them, and less of K."""
    mean, m = _sharing(op), typical(op).m
    if m == 1 and _may_sum(op):
        yield MatVec(1, 16, rows=2, k_groups=op.slots * max(8 // op.slots, 1))
    if caps.kind == "cpu":  # whose driver takes long to compile the larger ones
        return
    is_busy, is_long = typical(op).w.n > 256 * processors(caps), _k_tiles(op) >= 8
    groups = 1 + is_long if is_busy else 4
    if m == 1:
        yield OnePassInt8(1, 64 // groups, rows=2, k_groups=groups)
        yield MatVecInt8(1, 64 // groups, rows=2, k_groups=groups)
        if is_long and caps.traits.timed:  # elsewhere four rows may spill
            yield MatVec(1, 32, rows=4, k_groups=4 if is_busy else 8)
    elif m <= 8 and is_busy:
        yield MatVecInt8(2, 64, rows=2, k_groups=1) if m < 6 else MatVecInt8(4, 64, 4, 2)
    elif 24 <= mean <= 40:
        yield from (kind(40, 128, 10, 4) for kind in (PackedInt8, PackedF16))


def _may_sum(op: RoutedMatmul) -> bool:
    """Whether a kernel with a group along K for each slot would need no pass to sum them."""
    return op.routing.summed and op.slots <= 16 and not op.bias and len(op.w.banks) == 1


def _on_fragments(op: RoutedMatmul, caps: Caps) -> Iterator[Kernel]:
    """Best first; none where the rules of plain products serve."""
    mean, count = _sharing(op), processors(caps)
    if not quantized_rules.decodes_on_matrices(caps) or mean > 128:
        return
    k_tiles = _k_tiles(op)
    repeated = _WEIGHT * (op.m * op.slots - _chosen(op)) * op.w.n * op.w.k / count
    is_sparse = mean < _LEAST_SHARING and repeated < 6 * _DISPATCH
    if is_sparse and _may_sum(op) and op.m * op.w.n > 40 * count:
        yield from _one_pair(op, caps)
    if repeated < _DISPATCH * (1 + op.routing.summed):
        yield _pair_by_pair(op, caps, k_tiles)
    elif mean <= 4:
        groups = 4 if k_tiles >= 8 and _chosen(op) * op.w.n < 400 * count else 1
        yield fragment_config("few_rows", (8, 64 // groups, 8, 4, 0, 4 // groups), caps)
    else:
        tokens = min(ceil((mean + 1.25 * sqrt(mean)) / 8) * 8, 48)
        yield fragment_config("direct", (tokens, 128 if tokens > 16 else 64, 8, 4, 2), caps)


def _one_pair(op: RoutedMatmul, caps: Caps) -> Iterator[Kernel]:
    """It wins where it sums the slots, with about a workgroup for each multiprocessor."""
    if not (caps.subgroup_size and caps.tiles):
        return
    tile, block_k = quantized_rules.tiles_for(caps, 8)[0], -(-op.w.k // SPAN) * SPAN
    slots, groups = (op.slots, min(32 // op.slots, 4)) if _may_sum(op) else (1, 8)
    block_n = 16 * groups * (1 + (op.m * op.w.n > 16 * groups * processors(caps)))
    yield OnePair(1, block_n, tile, caps.subgroup_size, slots * groups, groups, block_k, slots)


def _pair_by_pair(op: RoutedMatmul, caps: Caps, k_tiles: int) -> Kernel:
    """The fewer the rows, the more of K is in work at once."""
    rows = op.m * op.w.n / processors(caps)  # of one slot, for each multiprocessor
    if _may_sum(op):
        block_n = 16 if rows <= 40 else 32 if rows <= 80 else 64
        each = min(max((24 if rows <= 16 else 8) // op.slots, 1), k_tiles)
        return fragment_config("one_pass", (1, block_n, 8, op.slots * each), caps)
    rows *= op.slots
    groups = 8 if rows <= 96 else 4
    # Where it can be done, all workgroups are resident at once, even at 128 registers a lane.
    block_n = next((it for it in (16, 32, 48) if rows * groups <= 16 * it), 32)
    return fragment_config("one_pass", (1, block_n, 8, min(groups, k_tiles)), caps)
