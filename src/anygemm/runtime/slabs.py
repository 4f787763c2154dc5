"""Putting one slab of a weight on a device, in its layout."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from anygemm.kernels.setup.repack import source_table
from anygemm.layouts import Packing
from anygemm.planner.storage import plan_upload
from anygemm.runtime.pool import Allocation

if TYPE_CHECKING:
    from anygemm.runtime.engine import Engine


def upload_slab(engine: Engine, packing: Packing, raw: NDArray[np.uint8], k: int) -> Allocation:
    missing = packing.format.blocks(k) * packing.format.block_bytes - raw.shape[1]
    data = (np.pad(raw, ((0, 0), (0, missing))) if missing else raw).ravel()
    with engine:
        memory = {"w": engine.pool.take(packing.slab_bytes(len(raw), k))}
        if packing.layout.repacks:
            memory |= {"raw": engine.upload(data), "table": engine.upload(source_table(packing))}
        elif k:
            engine.backend.write(memory["w"].buffer, 0, data)
        if codebook := packing.format.codebook:
            engine.backend.write(
                memory["w"].buffer, packing.codebook_at(len(raw), k), codebook.data
            )
        engine.backend.run(engine.bind(plan_upload(packing, len(raw), k, engine.caps), memory))
        engine.backend.flush()
    return memory["w"]
