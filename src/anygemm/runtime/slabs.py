"""Putting one slab of a weight on a device, in its layout."""

import numpy as np
from numpy.typing import NDArray

from anygemm.kernels.setup.repack import source_table
from anygemm.layouts import Packing
from anygemm.planner.storage import plan_upload
from anygemm.runtime.binder import Binder
from anygemm.runtime.pool import Allocation


def upload_slab(binder: Binder, packing: Packing, raw: NDArray[np.uint8], k: int) -> Allocation:
    missing = packing.format.blocks(k) * packing.format.block_bytes - raw.shape[1]
    data = (np.pad(raw, ((0, 0), (0, missing))) if missing else raw).ravel()
    with binder:
        memory = {"w": binder.pool.take(packing.slab_bytes(len(raw), k))}
        if packing.layout.repacks:
            memory |= {"raw": binder.upload(data), "table": binder.upload(source_table(packing))}
        elif k:
            binder.backend.write(memory["w"].buffer, 0, data)
        if codebook := packing.format.codebook:
            binder.backend.write(
                memory["w"].buffer, packing.codebook_at(len(raw), k), codebook.data
            )
        binder.backend.run(binder.bind(plan_upload(packing, len(raw), k, binder.caps), memory))
        binder.backend.flush()
    return memory["w"]
