"""Dispatches for a transformer's norms, rotation, attention and gate.

Buffers go by the names of `llm/steps.py`: "residual" is the residual, "branch" what is added to it,
"x" the next product's input, "gate_up" the gate and up, and "scratch" what lives for one product.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from anygemm.core.caps import Caps
from anygemm.core.ops.matmul import Matmul
from anygemm.core.plan import Dispatch, Extent, Plan
from anygemm.kernels.attention.cache import Heads
from anygemm.kernels.attention.flash_decode import TURN, FlashDecode, JoinAttention
from anygemm.kernels.attention.flash_prefill import FlashPrefill
from anygemm.kernels.attention.rope import Rope
from anygemm.kernels.elementwise.gate import Gate
from anygemm.kernels.matmul.quantized.prepare import Prepare
from anygemm.kernels.rowwise.add_norm import AddNorm
from anygemm.planner.devices import builds_fragments, processors

Sizes = Mapping[str, int]
"""The bytes of each named buffer."""

_MOST_ATTENTION_SPLITS = 32


def _whole(sizes: Sizes, *same: str, **renamed: str) -> dict[str, Extent]:
    names = {name: name for name in same} | renamed
    return {own: Extent(name, 0, sizes[name]) for own, name in names.items()}


def _bits(number: float) -> int:
    return int(np.float32(number).view(np.uint32))


def _only_pre_pass(product: Plan[Matmul]) -> Prepare | None:
    """A product's first dispatch, if that prepares all of its x."""
    first, *others = (dispatch.shader for dispatch in product.dispatches)
    alone = not any(isinstance(other, Prepare) for other in others)
    return first if isinstance(first, Prepare) and alone else None


def plan_norm(
    tokens: range, width: int, adds: bool, weight_at: int, epsilon: float, sizes: Sizes, caps: Caps
) -> Dispatch:
    """From some tokens of "residual" to the first rows of "x"."""
    most = min(caps.max_invocations, 64 if caps.kind == "cpu" else 512)
    shader = AddNorm(width, min(-(-width // 256) * 32, most), adds, caps.f16_subnormals)
    params = {"first_token": tokens.start, "weight_at": weight_at, "epsilon": _bits(epsilon)}
    buffers = _whole(sizes, "branch", "constants", stream="residual", out="x")
    return Dispatch(shader, buffers, params, (len(tokens), 1, 1))


def after_norm(norm: Dispatch, product: Plan[Matmul]) -> list[Dispatch]:
    """Both; the norm takes the place of the product's pre-pass, if it has one."""
    first, *others = product.dispatches
    assert isinstance(norm.shader, AddNorm)
    prepare = _only_pre_pass(product)
    if not prepare or prepare.order.parts > norm.shader.invocations:
        return [norm, first, *others]
    shader = replace(norm.shader, order=prepare.order, k_tiles=first.params["k_tiles"])
    buffers = {**norm.buffers, "out": first.buffers["prepared"]}
    params = {**norm.params, "x_scales": first.params["x_scales"]}
    return [Dispatch(shader, buffers, params, norm.grid), *others]


def after_gate(product: Plan[Matmul], sizes: Sizes) -> list[Dispatch]:
    """The gate, from "gate_up", and the product of its result; in the pre-pass, if there is one."""
    (first, *others), m, k = product.dispatches, product.problem.m, product.problem.w.k
    if prepare := _only_pre_pass(product):
        buffers = {**first.buffers, **_whole(sizes, x="gate_up")}
        params = {**first.params, "x_row_stride": 2 * k}
        return [Dispatch(replace(prepare, gated=True), buffers, params, first.grid), *others]
    grid = m, -(-k // Gate.block), 1
    return [
        Dispatch(Gate(), _whole(sizes, both="gate_up", out="x"), {"k": k}, grid),
        first,
        *others,
    ]


def plan_rotation(
    m: int, shader: Rope, context: int, weight_at: int, epsilon: float, sizes: Sizes
) -> Dispatch:
    params = {"context": context, "weight_at": weight_at, "epsilon": _bits(epsilon)}
    grid = m, -(-shader.heads.count // shader.block), 1
    return Dispatch(shader, _whole(sizes, "qkv", "constants", "cache", "places"), params, grid)


def attention_splits(m: int, depth: int, heads: Heads, caps: Caps) -> int:
    """A power of two, for tokens that see up to `depth` positions."""
    iterations, wanted = -(-depth // TURN), 4 * processors(caps) // (m * heads.keys)
    most = max(1, min(2 * iterations - 1, wanted, _MOST_ATTENTION_SPLITS))
    return 1 << most.bit_length() - 1


def attention_scratch(m: int, splits: int, heads: Heads) -> int:
    return 4 * m * heads.queries * splits * (heads.size + 2) if splits > 1 else 0


def plan_attention(
    m: int, splits: int, heads: Heads, context: int, sizes: Sizes, caps: Caps
) -> list[Dispatch]:
    """From "qkv" and "cache" to "x", for tokens of any sequences."""
    # Heads that share a workgroup share their loads, which pays once there are enough workgroups.
    block = min(heads.group, 4, 512 // heads.size)
    while block > 1 and m * splits * heads.queries // block < processors(caps):
        block //= 2
    shader = FlashDecode(heads, block, splits > 1, caps.f16_subnormals)
    params, grid = {"context": context, "splits": splits}, (m, heads.keys * shader.blocks, splits)
    buffers = _whole(sizes, "qkv", "cache", "places", out="x")
    if splits == 1:
        return [Dispatch(shader, buffers, params, grid)]
    parts = Extent("scratch", 0, attention_scratch(m, splits, heads))
    return [
        Dispatch(shader, {**buffers, "out": parts}, params, grid),
        Dispatch(
            JoinAttention(heads, splits), {**buffers, "parts": parts}, {}, (m, heads.queries, 1)
        ),
    ]


def plan_prompt_attention(
    m: int, heads: Heads, context: int, sizes: Sizes, caps: Caps
) -> Dispatch | None:
    """The same on the matrix cores, for consecutive tokens; None where that cannot run or loses."""
    usable = builds_fragments(caps) and FlashPrefill.name not in dict(caps.set_aside)
    for tile in caps.tiles if usable else ():
        assert caps.subgroup_size
        shader = FlashPrefill(heads, tile, caps.subgroup_size, 8, 64, caps.f16_subnormals)
        if m >= tile.m and shader.fits(caps):
            params = {"m": m, "context": context, "workgroups": shader.workgroups(m)}
            buffers = _whole(sizes, "qkv", "cache", "places", out="x")
            return Dispatch(shader, buffers, params, (params["workgroups"], heads.keys, 1))
    return None
