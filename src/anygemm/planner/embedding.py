"""From a look-up of a weight's rows to dispatches that keep within the device's limits."""

from collections.abc import Iterator
from itertools import accumulate

from anygemm.core.caps import Caps
from anygemm.core.ops.embedding import Embedding
from anygemm.core.plan import Dispatch, Extent
from anygemm.formats import FORMATS
from anygemm.kernels.matmul.parts.output import Output
from anygemm.kernels.matmul.parts.weights import k_tile_count, slab_params
from anygemm.kernels.rowwise.embedding import EmbeddingKernel
from anygemm.layouts import find_packing
from anygemm.planner.cutting import boxes, fitting_box, window


def plan_embedding(lookup: Embedding, caps: Caps) -> Iterator[Dispatch]:
    """Ids go in chunks, and each chunk to every slab, since the host may not know the ids."""
    w = lookup.w
    packing = find_packing(FORMATS[w.format], w.layout)
    shader = EmbeddingKernel(packing, _output(lookup, caps), caps.f16_subnormals)
    k_tiles = k_tile_count(packing.format, w.k, shader.lanes)
    operands = {"ids": lookup.ids.part(range(1), range(1)), "out": lookup.outputs["y"]}
    chunk = fitting_box((min(lookup.m, caps.max_grid),), operands, caps)
    for (tokens,) in boxes((lookup.m,), chunk):
        ids = window("ids", lookup.ids.part(tokens, range(1)), caps)
        y = window("y", lookup.y.part(tokens, range(w.k)), caps)
        common = {**ids.params, **y.params, "y_split_stride": 0}
        common |= {"m": len(tokens), "k": w.k, "k_tiles": k_tiles, "table_rows": w.n}
        for slab, (rows, stop) in enumerate(zip(w.slabs, accumulate(w.slabs), strict=True)):
            table = Extent(f"w{slab}", 0, packing.slab_bytes(rows, w.k))
            params = {**common, **slab_params(packing, rows, w.k), "first_row": stop - rows}
            buffers = {"ids": ids.extent, "y": y.extent, "w": table}
            yield Dispatch(shader, buffers, params, (len(tokens), max(k_tiles, 1), 1))


def _output(lookup: Embedding, caps: Caps) -> Output:
    y = lookup.y
    aligned = all(size % 4 == 0 for size in (y.offset, y.row_stride, lookup.w.k))
    halves = y.dtype == "f16"
    if halves and not caps.f16:  # fours would leave the rounding to the driver
        return Output("f16")
    return Output(y.dtype, stores_halves=halves, in_fours=aligned and y.column_stride == 1)
