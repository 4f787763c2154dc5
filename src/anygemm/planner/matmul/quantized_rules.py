"""Which kernel and config suit a product by a stored weight.

Thresholds come from an H100 or H200, unless they say otherwise.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from operator import itemgetter

from anygemm.core.caps import Caps, MatrixTile
from anygemm.core.op import Precision
from anygemm.core.ops.matmul import QuantizedMatmul, RmsNorm
from anygemm.core.powers import power_above
from anygemm.formats import FORMATS
from anygemm.kernels import KERNELS
from anygemm.kernels.matmul.base import Kernel, Order
from anygemm.kernels.matmul.parts.activations import Input
from anygemm.kernels.matmul.parts.prepared import PreparedOrder
from anygemm.kernels.matmul.parts.weights import k_tile_count
from anygemm.kernels.matmul.quantized.direct import Direct
from anygemm.kernels.matmul.quantized.few_rows import FewRows
from anygemm.kernels.matmul.quantized.matvec import MatVec
from anygemm.kernels.matmul.quantized.matvec_int8 import MatVecInt8
from anygemm.kernels.matmul.quantized.one_pass import OnePass
from anygemm.kernels.matmul.quantized.one_pass_int8 import OnePassInt8
from anygemm.kernels.matmul.quantized.one_token import OneToken
from anygemm.kernels.matmul.quantized.packed import Packed
from anygemm.kernels.matmul.quantized.packed_f16 import PackedF16
from anygemm.kernels.matmul.quantized.packed_int8 import PackedInt8
from anygemm.kernels.matmul.quantized.prepare import SQUARED_TOGETHER, Prepare
from anygemm.kernels.matmul.quantized.prepare_joining import PrepareJoining
from anygemm.kernels.matmul.quantized.prepare_slices import PrepareSlices
from anygemm.kernels.matmul.quantized.slice_tiles import SliceTiles
from anygemm.kernels.matmul.quantized.slices import SliceOrder
from anygemm.kernels.matmul.quantized.staged import Staged
from anygemm.planner.devices import builds_fragments, has_narrow_subgroups, processors
from anygemm.planner.family import Choice
from anygemm.planner.matmul import fragment_costs, slice_costs
from anygemm.planner.matmul.costs import Cost, nanoseconds, preparing, repeating

LEAST_BLOCK_N = 4
"""No rule gives a workgroup fewer rows, so a slab of this many times the grid's limit fits."""

# Each kernel's class, its configs and the splits of K that were timed with them.
FRAGMENT_KERNELS: dict[
    str, tuple[type[OnePass | FewRows | Direct], fragment_costs.Costs, tuple[int, ...]]
] = {
    "one_pass": (OnePass, fragment_costs.ONE_PASS, (1,)),
    "few_rows": (FewRows, fragment_costs.FEW_ROWS, (1, 2, 4, 8)),
    "direct": (Direct, fragment_costs.DIRECT, (1, 2, 3, 4, 6, 8, 12, 16)),
}

_HELD_K = 4096, 16384  # what `one_token` has room for; the shorter leaves more cache

# block_m, block_n, invocations, subgroups_m, block_k. Xe2's compiler spills past 16 sums a lane.
_NARROW_STAGED = (64, 128, 512, 4, 64), (32, 64, 128, 2, 32), (16, 64, 128, 1, 32)


def ranking(problem: QuantizedMatmul, caps: Caps) -> dict[str, str]:
    """Every kernel, best first, with what it is best at. One that no rule places comes last."""
    m = problem.m
    order = ["staged", *FRAGMENT_KERNELS]
    if builds_fragments(caps):
        least = {name: min(_on_fragments(name, problem, caps).values()) for name in order[1:]}
        order = [*sorted(least, key=least.__getitem__), "staged"]
    in_bytes = ["one_pass_int8", "matvec_int8"][:: 1 if m == 1 else -1]
    # A CPU has no f16 or matrix cores to gain from, and lavapipe takes minutes to compile `staged`.
    floats = ["packed", "packed_f16"] if caps.kind == "cpu" else ["packed_f16", "packed"]
    few, many = [*in_bytes, "matvec"], ["packed_int8", *floats]
    plain = few + many if m <= 8 or _is_router(problem, caps) else many + few
    order = plain + order if caps.kind == "cpu" else order + plain
    if m <= 4 and not decodes_on_matrices(caps):
        order = few + order
    elif m <= 8 and not builds_fragments(caps):
        order = ["matvec_int8", *order]
    return {name: KERNELS[name].use for name in [*order, *KERNELS]}


def decodes_on_matrices(caps: Caps) -> bool:
    """Whether fragments serve even one token. Tiles 16 wide, as AMD's are, would waste too much."""
    return builds_fragments(caps) and any(tile.n <= 8 for tile in caps.tiles)


def model_precision(caps: Caps) -> Precision | None:
    """A model's default. Under "int8", `ranking` still takes an f16 kernel where that is faster."""
    if caps.kind in ("cpu", "simulated") or not caps.int8_dot:
        return None
    faster = not decodes_on_matrices(caps) if caps.traits.int8 is None else caps.traits.int8
    return "int8" if faster else None


def _k_tiles(problem: QuantizedMatmul, lanes: int) -> int:
    return k_tile_count(FORMATS[problem.w.format], problem.w.k, lanes)


def _with_splits(
    kernel: Kernel, problem: QuantizedMatmul, wanted_workgroups: int, least_k: int = 512
) -> Choice:
    """Split K until there are enough workgroups, while each keeps `least_k` of it or more."""
    rows = max(problem.w.slabs, default=1)
    workgroups = -(-max(problem.m, 1) // kernel.block_m) * -(-rows // kernel.block_n)
    return Choice(kernel, max(1, min(wanted_workgroups // workgroups, problem.w.k // least_k, 16)))


def tiles_for(caps: Caps, tokens: int) -> list[MatrixTile]:
    """Deepest first, then the widest that the tokens fill."""
    return sorted(caps.tiles, key=lambda tile: (-tile.k, tile.n > tokens, -tile.m * tile.n))


def _is_narrow(problem: QuantizedMatmul, caps: Caps) -> bool:
    """As a router is: the usual blocks would leave most of a GPU idle, each on a long K."""
    return caps.kind != "cpu" and problem.w.n <= 2 * processors(caps) and problem.w.k >= 1024


def _is_router(problem: QuantizedMatmul, caps: Caps) -> bool:
    """Narrow, and for so few tokens that each is best taken alone, with all of K at once."""
    is_long = _k_tiles(problem, 4) > 16
    return is_long and problem.m <= 32 and _is_narrow(problem, caps) and decodes_on_matrices(caps)


def _k_groups(problem: QuantizedMatmul, caps: Caps) -> list[int]:
    """Fewer rows need more of K at once, to keep enough loads on their way."""
    most = 16 if problem.w.n <= 32 * processors(caps) else 8
    return [it for it in (16, 8) if it <= most and it < 2 * _k_tiles(problem, 4)] + [4]


def _matvec(problem: QuantizedMatmul, caps: Caps) -> Iterator[Choice]:
    if _is_router(problem, caps):
        rows = 1 if problem.m <= 8 else 2
        yield Choice(MatVec(1, 4 * rows, rows, k_groups=32))
    if _is_narrow(problem, caps) and problem.m <= 8:
        yield Choice(MatVec(1, 4, rows=1, k_groups=16))
    tokens = min(power_above(problem.m), 4)
    for groups in _k_groups(problem, caps):
        yield Choice(MatVec(tokens, 16, rows=2, k_groups=groups))
    for groups in _k_groups(problem, caps):
        yield Choice(MatVec(tokens, 8, rows=1, k_groups=groups))
    if tokens > 2:
        yield Choice(MatVec(2, 8, rows=1, k_groups=4))


def _packed(problem: QuantizedMatmul, caps: Caps) -> Iterator[Choice]:
    if _is_narrow(problem, caps) and problem.m <= 2048:
        yield _with_splits(Packed(32, 64, 4, 4), problem, 4 * processors(caps), least_k=128)
    if problem.m > 64 and problem.w.n > 64:
        yield _with_splits(Packed(128, 128, tokens=8, rows=8), problem, 2 * processors(caps))
    kernel = Packed(64, 64, tokens=8, rows=4) if problem.m > 32 else Packed(32, 64, 4, 4)
    yield _with_splits(kernel, problem, 4 * processors(caps))


def _one_pass_int8(problem: QuantizedMatmul, caps: Caps) -> Iterator[Choice]:
    for groups in _k_groups(problem, caps):
        yield Choice(OnePassInt8(1, 16, rows=2, k_groups=groups))


def _matvec_int8(problem: QuantizedMatmul, caps: Caps) -> Iterator[Choice]:
    tokens, each = min(power_above(problem.m), 8), problem.w.n // processors(caps)
    # Timed in a whole 8B step. More configs were faster one by one, and 16% slower together.
    if tokens == 8 and each >= 4 and caps.kind != "cpu":
        if each >= 32 and problem.w.n > problem.w.k:
            yield Choice(MatVecInt8(tokens, 32, rows=4, k_groups=4))
        if _k_tiles(problem, 4) > 4:
            yield Choice(MatVecInt8(tokens, 32, rows=2, k_groups=8))
    for groups in _k_groups(problem, caps):
        yield Choice(MatVecInt8(tokens, 16, rows=2, k_groups=groups))
    if tokens > 2:
        yield Choice(MatVecInt8(tokens, 8, rows=1, k_groups=4))


def _slice_tiles(
    kind: type[SliceTiles], costs: fragment_costs.Costs, problem: QuantizedMatmul, caps: Caps
) -> Iterator[Choice]:
    times = {
        Choice(kind(*key), splits): nanoseconds(problem, caps, kind(*key), cost, splits, 64)
        for key, cost in costs.items()
        for splits in slice_costs.SPLITS
        if splits == 1 or problem.w.k >= 256 * splits
    }
    if caps.kind != "cpu":  # whose driver takes long to compile those
        yield from by_time(times)
    # In f16, a thinner block would decode so often that `packed` had less to do.
    most = max(power_above(problem.m), 16)
    least = min(most, 32) if kind is PackedF16 else 1
    for key in slice_costs.SMALL:
        if least <= key[0] <= most:
            yield _with_splits(kind(*key), problem, 4 * processors(caps))


def by_time(times: Mapping[Choice, float]) -> dict[Choice, float]:
    return dict(sorted(times.items(), key=itemgetter(1)))


def fragment_config(name: str, key: tuple[int, ...], caps: Caps) -> OnePass | FewRows | Direct:
    """From a key of `fragment_costs`."""
    assert caps.subgroup_size
    block_m, block_n, width, *rest = key
    kind = FRAGMENT_KERNELS[name][0]
    return kind(block_m, block_n, tiles_for(caps, width)[0], caps.subgroup_size, *rest)


def fragment_times(
    kernel: OnePass | FewRows | Direct, cost: Cost, problem: QuantizedMatmul, caps: Caps
) -> dict[int, float]:
    """The modelled nanoseconds under each split of K that suits."""
    k_tile = 8 * len(FORMATS[problem.w.format].octets) * (kernel.lanes if kernel.tile.orders else 1)
    k_groups = 1 if isinstance(kernel, Direct) else kernel.k_groups
    before = (
        repeating(problem, caps, kernel)
        if isinstance(kernel, OnePass)
        else preparing(problem, caps)
    )
    if problem.post_norm and kernel.post_norm_bytes is None:
        before += preparing(problem, caps)
    return {
        splits: before + nanoseconds(problem, caps, kernel, cost, splits, k_tile, k_groups)
        for splits in FRAGMENT_KERNELS[kernel.name][2]
        if splits == 1 or problem.w.k >= splits * k_tile
    }


def _on_fragments(name: str, problem: QuantizedMatmul, caps: Caps) -> dict[Choice, float]:
    """A kernel's configs and their modelled times, fastest first."""
    costs = {fragment_config(name, key, caps): it for key, it in FRAGMENT_KERNELS[name][1].items()}
    # Half a tile repeats a prologue twice as often, and crowds out the products that run abreast.
    halves = not problem.prologue and decodes_on_matrices(caps)
    costs = {it: cost for it, cost in costs.items() if halves or it.block_n > 8}
    # A whole K tile ahead doubles the code, which among a model's others only a long K repays.
    if name == OnePass.name and (problem.prologue or problem.residual) and problem.w.k <= 8192:
        costs = {
            it: cost for it, cost in costs.items() if it.ahead < 8 or min(it.block_m, problem.m) > 2
        }
    return by_time(
        {
            Choice(kernel, splits): time
            for kernel, cost in costs.items()
            for splits, time in fragment_times(kernel, cost, problem, caps).items()
        }
    )


def takes_one_token(problem: QuantizedMatmul, caps: Caps) -> bool:
    """Converting x ahead takes a microsecond, which it needs many rows and items to earn back."""
    w, count = problem.w, processors(caps)
    is_large = w.n > 32 * count and w.n * w.k >= count << 18
    if not _has_large_runs(problem):
        is_large |= w.n > 64 * count and w.n * w.k >= count << 16
    elif w.k <= _HELD_K[0]:
        is_large &= w.n <= 24 * 16 * count  # in several rounds, such workgroups wait for each other
    return problem.m == 1 and is_large and w.k <= _HELD_K[-1] and decodes_on_matrices(caps)


def _has_large_runs(problem: QuantizedMatmul) -> bool:
    format = FORMATS[problem.w.format]
    return 8 * format.block_bytes >= 5 * format.block


def _one_token(problem: QuantizedMatmul, caps: Caps) -> Iterator[Choice]:
    """With a short x, two workgroups are resident, or a larger one if they hold large runs."""
    assert caps.subgroup_size
    block_k = next((it for it in _HELD_K if it >= problem.w.k), _HELD_K[-1])
    is_short, is_single = block_k == _HELD_K[0], _has_large_runs(problem)
    for subgroups in (24, 16, 8) if is_short and is_single else (16, 8):
        at_once = (2 if is_short and not is_single else 1) * processors(caps)
        sizes = caps.subgroup_size, subgroups, block_k, at_once
        yield Choice(OneToken(1, 16, tiles_for(caps, 8)[0], *sizes))


def _staged(problem: QuantizedMatmul, caps: Caps) -> Iterator[Choice]:
    """128 × 128 × 32 on 2 × 2 subgroups with one buffer is the best published for AMD's gfx1151."""
    assert caps.subgroup_size
    for tile in tiles_for(caps, problem.m):
        for m, n, invocations, *rest in _NARROW_STAGED if has_narrow_subgroups(caps) else ():
            kernel = Staged(
                m, n, tile, caps.subgroup_size, invocations // caps.subgroup_size, *rest
            )
            if m <= max(power_above(problem.m), 16):
                yield _with_splits(kernel, problem, 2 * processors(caps))
        thin = Staged(16, 64, tile, caps.subgroup_size, 4, subgroups_m=1, block_k=64)
        if problem.m <= 16 and caps.kind != "cpu" and not thin.fault():
            yield _with_splits(thin, problem, 4 * processors(caps))
        for side in (128, 64, 32):
            tokens = min(max(power_above(problem.m), 32), side)
            kernel = Staged(tokens, side, tile, caps.subgroup_size, 4, subgroups_m=2)
            # Narrow subgroups lack the registers for a large side, and a small one idles wide ones.
            if side <= 4 * caps.subgroup_size and not kernel.fault():
                yield _with_splits(kernel, problem, (2 if tokens > 32 else 4) * processors(caps))


CANDIDATES: dict[str, Callable[[QuantizedMatmul, Caps], Iterable[Choice]]] = {
    "matvec": _matvec,
    **{name: partial(_on_fragments, name) for name in FRAGMENT_KERNELS},
    "one_token": _one_token,
    "staged": _staged,
    "packed": _packed,
    "packed_f16": partial(_slice_tiles, PackedF16, slice_costs.PACKED_F16),
    "one_pass_int8": _one_pass_int8,
    "matvec_int8": _matvec_int8,
    "packed_int8": partial(_slice_tiles, PackedInt8, slice_costs.PACKED_INT8),
}


def candidates(name: str, problem: QuantizedMatmul, caps: Caps) -> Iterable[Choice]:
    """A kernel's configs, best first. One with no rule has its fields' defaults."""
    if name in CANDIDATES:
        return CANDIDATES[name](problem, caps)
    return [Choice(KERNELS[name].default())]


def takes_prologue(problem: QuantizedMatmul, caps: Caps, choice: Choice) -> bool:
    """Whether a kernel or its own pre-pass applies the prologue; else that is a pass by itself."""
    kernel, format = choice.kernel, FORMATS[problem.w.format]
    if kernel.prepared(format):
        return True
    bindings = 4 + bool(problem.bias) + bool(problem.residual)
    if not kernel.rows_sharing_x or not problem.w.k or bindings > caps.max_bindings:
        return False
    if isinstance(problem.prologue, RmsNorm) and (
        min(choice.splits, _k_tiles(problem, kernel.lanes)) > 1
        or kernel.shared_bytes_for(format) + kernel.norm_bytes > caps.max_shared_bytes
    ):
        return False
    # Only for the plain kernel do sizes decide; its check then does as the whole op does.
    return not kernel.is_plain or repeating(problem, caps, kernel) < preparing(problem, caps)


def takes_post_norm(problem: QuantizedMatmul, caps: Caps, choice: Choice) -> bool:
    """The same for a post-norm."""
    kernel, format = choice.kernel, FORMATS[problem.w.format]
    if not isinstance(kernel, Kernel) or kernel.post_norm_bytes is None:
        return False
    shared = kernel.shared_bytes_for(format) + kernel.norm_bytes + kernel.post_norm_bytes
    return (
        shared <= caps.max_shared_bytes
        and problem.w.k <= 8 * caps.max_invocations  # an octet each of four operands, in registers
        and len(problem.inputs) + len(problem.outputs) <= caps.max_bindings
        and (not problem.prologue or takes_prologue(problem, caps, choice))
    )


def prepare_shader(
    x: Input, order: Order, k_tiles: int, caps: Caps, tokens: int = 1
) -> Prepare | PrepareJoining | PrepareSlices:
    """For f16, the smallest workgroup, of a few sizes, that holds a token in registers."""
    if isinstance(order, SliceOrder):
        return PrepareSlices(x, order, caps.f16_subnormals)
    assert isinstance(order, PreparedOrder)
    size = caps.subgroup_size
    assert size
    octets = -(-k_tiles // order.parts) * order.lanes * len(order.format.octets)
    most = min(size, caps.max_subgroups, caps.max_invocations // size)
    if x.post_norm:
        turns = -(-k_tiles * order.k_tile_octets // size)  # of a subgroup
        held = -(-turns // most)
        return PrepareJoining(x, order, caps.f16_subnormals, size, -(-turns // held), held)
    subgroups = min(most, power_above(-(-octets // (2 * size))))
    held = 2 if octets <= 2 * subgroups * size else 4
    if x.glu and order.parts == 1 and octets <= 3 * (subgroups // 2) * size:
        subgroups, held = subgroups // 2, 3  # an octet past the row costs its activations too
    if x.glu and order.parts > 1 and octets <= 8 * size:
        subgroups, held = min(-(-octets // size), most), 1
    crowded = builds_fragments(caps) and 2 < tokens / processors(caps) <= 8
    if crowded and not x.glu and order.parts == 1 and 16 * size < octets <= 64 * size:
        subgroups, held = 8, -(-octets // (8 * size))  # so that more tokens are resident at once
    if x.norm and order.parts > 1:  # each part also sums the squares of the whole row
        whole = k_tiles * order.k_tile_octets
        subgroups = min(most, power_above(-(-whole // (SQUARED_TOGETHER * size))))
        held = 1
    return Prepare(x, order, caps.f16_subnormals, size, subgroups, held)
