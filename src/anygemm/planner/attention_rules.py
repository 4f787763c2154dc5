"""Which configs of each attention kernel to try, best first. Thresholds are from an H200."""

from collections.abc import Callable, Iterator
from itertools import product

from anygemm.core.caps import Caps
from anygemm.core.ops.attention import PAGE, Attention, Contiguous, Paged
from anygemm.core.powers import power_above
from anygemm.kernels.attention.group import STRETCH, AttendGroup
from anygemm.kernels.attention.packed import AttendPacked
from anygemm.kernels.attention.plain import TURN, Attend
from anygemm.kernels.attention.prompt import AttendPrompt
from anygemm.kernels.attention.sliced import AttendSliced
from anygemm.kernels.attention.staged import AttendStaged
from anygemm.kernels.attention.step import AttendStep
from anygemm.kernels.base import Config
from anygemm.planner.devices import processors
from anygemm.planner.devices.families import gpu_family
from anygemm.planner.family import Choice

LEAST = Attend(1, 16)  # it must run, whatever the device
MOST_SLICED_WORK = 1 << 28  # it saves waiting, and multiplies slower than the larger kernels
_MOST_SPLITS = 32
_DEEPEST_UNSPLIT = 512  # for heads of 128; up to here, a join costs more than splitting saves
_DEEPEST_SMALL = 256  # up to here, wider heads gain more by a short shader than by loads at once
_MOST_REREAD = 2**18  # heads × positions in a step; past these, a group's heads share their loads


def chunk_tokens(op: Attention) -> int:
    """The fewest tokens that lie in runs of several."""
    return op.tokens - (op.kv.shape.singles if isinstance(op.kv, Paged) else 0)


def takes_blocks(op: Attention, caps: Caps) -> bool:
    """Whether tokens had better share their loads. Register tiles gain less by it than matrices."""
    tokens = chunk_tokens(op)
    if step_lanes(caps) and not (caps.tiles and op.allows_f16):
        return tokens > 64 or (tokens >= 16 and tokens * op.depth > 32768)
    return tokens > 16 or (tokens > 2 and tokens * op.depth > 8192)


def takes_groups(op: Attention, caps: Caps) -> bool:
    """At no great depth: a few drafts, whose `append` it saves, or a step of many sequences."""
    has_drafts = bool(op.k and op.band and chunk_tokens(op)) and op.tokens <= STRETCH
    rows, count = op.tokens * op.heads, _processors(caps)
    is_wide = not (chunk_tokens(op) or op.heads % (4 * op.kv_heads)) and 2 < rows / count <= 4
    return (
        (has_drafts or is_wide)
        and op.depth <= _DEEPEST_UNSPLIT
        and op.size <= 128
        and caps.kind != "cpu"
    )


def has_few_rows(op: Attention, caps: Caps) -> bool:
    """Too few to fill the device, or even a workgroup, in the blocks of `attend_prompt`."""
    if op.depth > 2 * _DEEPEST_UNSPLIT:
        return chunk_tokens(op) * op.heads <= 64 * op.kv_heads
    return op.batch * chunk_tokens(op) * op.heads <= 32 * _processors(caps)


def step_lanes(caps: Caps) -> int | None:
    """Where no size can be pinned, the least that the GPU's family has."""
    if caps.subgroup_size is None or caps.subgroup_size in caps.pinnable_sizes:
        return caps.subgroup_size
    family = gpu_family(caps.vendor, caps.name)
    return min(family.caps.get("pinnable_sizes", ()), default=None) if family else None


def _processors(caps: Caps) -> int:
    """Splits are rounded down to a power of two, so a guess is rounded up."""
    return caps.multiprocessors or power_above(processors(caps))


def _splits(most: int) -> int:
    return 1 << max(1, min(most, _MOST_SPLITS)).bit_length() - 1


def _in_blocks(op: Attention, tokens: int, config: Config, rows: int, wanted: int) -> Choice:
    """Split for about `wanted` workgroups of so many rows."""
    workgroups = op.batch * op.kv_heads * -(-tokens * op.heads // (op.kv_heads * rows))
    splits = _splits(min(max(op.depth // 256, 8), wanted // workgroups))
    deepest = _DEEPEST_UNSPLIT // (2 if isinstance(config, AttendPacked) else 1)
    return Choice(config, splits if op.depth > deepest else 1)


def _plain(op: Attention, tokens: int, caps: Caps) -> Iterator[Choice]:
    """Heads that share a workgroup share their loads, which pays once there are enough of those."""
    turns, count, tokens = -(-op.depth // TURN), _processors(caps), op.batch * tokens
    splits = _splits(min(2 * turns - 1, 4 * count // (tokens * op.kv_heads)))
    block = min(op.heads // op.kv_heads, 4, 512 // max(op.size, op.value_size))
    while block > 1 and tokens * splits * op.heads // block < count:
        block //= 2
    for loads in (64, 32, 16):
        for own in dict.fromkeys((block, max(block // 2, 1), 1)):
            yield Choice(Attend(own, loads), splits)


def _step(op: Attention, tokens: int, caps: Caps) -> Iterator[Choice]:
    """One wave of workgroups."""
    lanes, octets, count = step_lanes(caps) or 0, power_above(op.size // 8), _processors(caps)
    rows, depth = op.batch * tokens * op.heads, op.depth * max(octets // 16, 1)
    is_deep = depth > _DEEPEST_UNSPLIT
    is_shared = is_deep and rows > op.heads and octets <= 32 and rows * depth > _MOST_REREAD
    most_shared = 4 if caps.traits.registers is None else 2  # Mesa's compilers spill with 4
    block = most_shared if is_shared else 2 if rows > 2 * count else 1
    team = min(max(octets // 2, 1) if block > 1 or depth > 256 or octets > 16 else octets, lanes)
    own = octets // team  # in a lane
    block = min(block, op.heads // op.kv_heads, max(8 // own, 1))
    unroll = max(min((8 if block == 1 else 4) // own, PAGE * team // lanes), 1)
    room = (16 if block <= 2 else 8) * count * block // rows  # subgroups, as registers allow
    is_full = block == 1 and depth // 128 > room // 8 and (octets > 16 or room < 32)
    most = min(16 if is_full or 128 < depth <= _DEEPEST_UNSPLIT else 8, 512 // lanes)
    splits = _splits(min(depth // 128, room // most)) if is_deep else 1
    widest = min(octets, lanes)
    if block == 1 and octets > 16 and op.depth <= _DEEPEST_SMALL and splits <= 2:
        team, unroll, splits = widest, 2, 1
    shapes = (block, team, unroll), (min(block, 2), widest, 4), (1, widest, 2), (1, widest, 1)
    for shape in shapes:
        for subgroups in (16, 8, 4, 2, 1):
            if subgroups <= max(min(most, room), 4):
                yield Choice(AttendStep(lanes, subgroups, *shape), splits)


def _group(op: Attention, tokens: int, caps: Caps) -> Iterator[Choice]:
    block = min(op.heads // op.kv_heads, 4)
    workgroups = tokens * op.kv_heads * -(-op.heads // (op.kv_heads * block))
    most = min(op.depth // 256, _processors(caps) // workgroups)
    for tile, subgroups in product(caps.tiles, (8, 4)):
        splits = _splits(most) if op.depth > _DEEPEST_UNSPLIT else 1
        yield Choice(AttendGroup(tile, subgroups, block), splits)


def _prompt(op: Attention, tokens: int, caps: Caps) -> Iterator[Choice]:
    assert caps.subgroup_size
    for tile in sorted(caps.tiles, key=lambda it: it.m == it.n == it.k, reverse=True):
        for subgroups, turn in ((8, 64), (4, 32), (2, 16)):
            config = AttendPrompt(tile, caps.subgroup_size, subgroups, turn)
            yield _in_blocks(op, tokens, config, tile.m * subgroups, _processors(caps))


def _staged(op: Attention, tokens: int, caps: Caps) -> Iterator[Choice]:
    """Two small workgroups on a multiprocessor overlap their phases, which one large cannot."""
    assert caps.subgroup_size
    size, rows = max(op.size, op.value_size), power_above(tokens * op.heads // op.kv_heads)
    is_short = op.depth <= 2 * _DEEPEST_UNSPLIT and has_few_rows(op, caps)
    rows = min(32 if size > 128 or is_short else 64, rows)
    widths = (128, 64, 32) if rows == 64 or size > 128 else (64, 32)
    for tile in sorted(caps.tiles, key=lambda it: it.m * it.n * it.k, reverse=True):
        heights = dict.fromkeys(max(rows // tile.m >> i, 1) for i in range(4))
        for slices in dict.fromkeys(-(-size // width) for width in widths):
            for row_groups, turn in product(heights, (32, 16)):
                config = AttendStaged(tile, caps.subgroup_size, row_groups, slices, turn)
                yield _in_blocks(op, tokens, config, config.rows, 2 * _processors(caps))


def _packed(op: Attention, tokens: int, caps: Caps) -> Iterator[Choice]:
    """Wide slices do the least besides multiplying, and narrow ones even out a short prompt."""
    size, is_long = max(op.size, op.value_size), op.depth > 1024 and tokens > 64
    for width, height in ((32, 2), (16, 2), (8, 2), (8, 1))[not is_long :]:
        slices = max(-(-size // width), height)
        if size <= 32 and isinstance(op.kv, Contiguous):  # so small a head leaves room for more
            yield _in_blocks(
                op,
                tokens,
                AttendPacked(128 // slices, slices, height, 16, 8),
                128 // slices * height,
                2 * _processors(caps),
            )
        for invocations, turn in ((128, 8), (128, 4), (64, 4)):
            config = AttendPacked(max(invocations // slices, 1), slices, height, turn, turn)
            yield _in_blocks(op, tokens, config, config.rows, 2 * _processors(caps))


def _sliced(op: Attention, tokens: int, caps: Caps) -> Iterator[Choice]:
    """The most queries to a workgroup that leave few multiprocessors idle."""
    heights = (2, 1) if caps.traits.registers is None else (1,)  # Mesa's compilers spill with 2
    is_large = op.batch * op.heads * tokens >= 24 * processors(caps)
    for height, teams, row_groups in product(heights, (16, 8, 4), (16, 8)[not is_large :]):
        yield Choice(AttendSliced(row_groups, teams, height))


CANDIDATES: dict[str, Callable[[Attention, int, Caps], Iterator[Choice]]] = {
    AttendPrompt.name: _prompt,
    AttendStaged.name: _staged,
    AttendPacked.name: _packed,
    AttendSliced.name: _sliced,
    AttendGroup.name: _group,
    AttendStep.name: _step,
    Attend.name: _plain,
}
"""From an op, the tokens of it that the kernel takes, and the device."""
