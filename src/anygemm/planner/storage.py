"""How a weight is stored: its layout, its slabs, and the dispatches that finish its upload."""

from anygemm.core.caps import Caps
from anygemm.core.errors import SizeError
from anygemm.core.op import Stored
from anygemm.core.plan import Dispatch, Extent
from anygemm.formats import FORMATS
from anygemm.formats.base import Format
from anygemm.kernels.matmul.parts.weights import k_tile_count, slab_params
from anygemm.kernels.setup.each_matrix import EachMatrix
from anygemm.kernels.setup.repack import Repack, repack_params
from anygemm.kernels.setup.row_exponents import RowExponents
from anygemm.layouts import LAYOUTS, Packing, find_packing
from anygemm.planner.devices import preferred_layout
from anygemm.planner.matmul.quantized_rules import LEAST_BLOCK_N
from anygemm.planner.table import Shape, Table

MOST_SLAB_BYTES = 256 << 20  # bounds the second copy that exists while a slab is repacked
_MOST_BANK_BYTES = 2 << 30
_MOST_FILL = 1.03  # zero rows that fill the last tile may add this much memory


def plan_storage(
    format: Format,
    n: int,
    k: int,
    layout: str | None,
    caps: Caps,
    table: Table | None = None,
    on_host: bool = False,
) -> Stored:
    """Choose a layout, unless one is given, and cut the rows into slabs that one binding holds."""
    # A table on the host is not repacked, and each of its slabs costs a look-up a dispatch.
    most_bytes = _MOST_BANK_BYTES if on_host and layout == "rows" else MOST_SLAB_BYTES
    room = min(caps.max_binding_bytes, caps.max_buffer_bytes, most_bytes)
    if layout is None and table:
        tuned = table.layout_for(Shape(format.name, n, k))
        if tuned in LAYOUTS and find_packing(format, tuned).slab_bytes(1, k) <= room:
            layout = tuned
    if layout is None:
        packing = find_packing(format, preferred_layout(caps))
        wasteful = packing.tiles(n) * packing.layout.tile_rows > n * _MOST_FILL
        layout = "rows" if wasteful or packing.slab_bytes(1, k) > room else packing.layout.name
    packing = find_packing(format, layout)
    if packing.slab_bytes(1, k) > room:
        raise SizeError(
            f"A {format.name} row of {k:,} weights needs {packing.slab_bytes(1, k):,} bytes in the "
            f"layout {layout!r}, and {caps.name} takes at most {room:,} at once. "
            "Split the weight along K and add the products."
        )
    height = packing.layout.tile_rows
    if caps.memory_bytes:  # a weight that fills the device must still upload
        room = min(room, caps.memory_bytes // 8)
    room -= 32 + format.codebook_bytes
    most = max(1, room // (packing.data_bytes(height, k) + height)) * height
    most = min(most, caps.max_grid * LEAST_BLOCK_N)
    if n <= most:
        return Stored(format.name, layout, n, k, (n,) if n else ())
    # Slabs of about equal size, in whole row blocks of every kernel where they can be.
    unit = next(unit for unit in (256, 16, 1) if unit <= most)
    count = -(-n // (most // unit * unit))
    rows = -(-n // (count * unit)) * unit
    return Stored(format.name, layout, n, k, tuple(min(rows, n - top) for top in range(0, n, rows)))


def in_banks(w: Stored, count: int, caps: Caps) -> Stored:
    """A stack of `count` such matrices, in as few banks as will do."""
    room = min(caps.max_binding_bytes, caps.max_buffer_bytes, _MOST_BANK_BYTES)
    pitch = find_packing(FORMATS[w.format], w.layout).pitch(max(w.slabs, default=0), w.k)
    most = max(room // max(pitch, 1), 1)
    return w._replace(banks=tuple(min(most, count - first) for first in range(0, count, most)))


def plan_bank_upload(
    packing: Packing, matrices: range, rows: int, k: int, raw_pitch: int, caps: Caps
) -> list[Dispatch]:
    """`plan_upload` for some matrices of a bank, which lie `raw_pitch` bytes apart in "raw"."""
    count, pitch = len(matrices), packing.pitch(rows, k)
    buffers = {
        "raw": Extent("raw", 0, count * raw_pitch),
        "w": Extent("w", matrices.start * pitch, packing.bank_bytes(count, rows, k)),
    }
    return [
        Dispatch(
            EachMatrix(it.shader),
            {**it.buffers, **buffers},
            {**it.params, "w_pitch": pitch // 16, "raw_pitch": raw_pitch // 16},
            (*it.grid[:2], count),
        )
        for it in plan_upload(packing, rows, k, caps)
    ]


def plan_upload(packing: Packing, rows: int, k: int, caps: Caps) -> list[Dispatch]:
    """What turns "raw", the file's bytes, into the slab "w"; `rows` is written there directly."""
    if not k:
        return []
    slab = Extent("w", 0, packing.slab_bytes(rows, k))
    dispatches = []
    if packing.layout.repacks:
        blocks = packing.format.blocks(k)
        grid = packing.tiles(rows), min(blocks, caps.max_grid), 1
        buffers = {
            "raw": Extent("raw", 0, -(-rows * blocks * packing.format.block_bytes // 4) * 4),
            "table": Extent("table", 0, 4 * packing.tile_bytes),
            "w": slab,
        }
        params = {**repack_params(packing, rows, k), "grid_y": grid[1]}
        dispatches.append(Dispatch(Repack(), buffers, params, grid))
    if caps.tiles:  # only the matrix kernels narrow weights
        shader = RowExponents(packing, caps.f16_subnormals)
        k_tiles = k_tile_count(packing.format, k, shader.lanes)
        params = {**slab_params(packing, rows, k), "k_tiles": k_tiles}
        dispatches.append(Dispatch(shader, {"w": slab}, params, (-(-rows // shader.block_n), 1, 1)))
    return dispatches
