"""Putting one slab of a weight on a device, in its layout."""

import numpy as np
from numpy.typing import NDArray

from anygemm.kernels.setup.repack import source_table
from anygemm.layouts import Packing
from anygemm.planner.storage import MOST_SLAB_BYTES, plan_bank_upload, plan_upload
from anygemm.runtime.binder import Binder
from anygemm.runtime.pool import Allocation


def upload_slab(
    binder: Binder, packing: Packing, raw: NDArray[np.uint8], k: int, on_host: bool = False
) -> Allocation:
    """`raw` is [rows, bytes], or the same slab of each matrix of a bank: [count, rows, bytes]."""
    raw = raw if raw.ndim > 2 else raw[None]
    count, rows, _ = raw.shape
    pitch, caps = packing.pitch(rows, k), binder.caps
    step = min(max(MOST_SLAB_BYTES // pitch, 1), caps.max_grid)
    with binder:
        take = binder.pool.take_on_host if on_host else binder.pool.take
        memory = {"w": take(packing.bank_bytes(count, rows, k))}
        buffer, codebook = memory["w"].buffer, packing.format.codebook
        for first in range(0, count, step):
            own = range(count)[first : first + step]
            data = _filled(
                raw[first : own.stop], packing.format.blocks(k) * packing.format.block_bytes
            )
            data = data.reshape(len(own), -1)
            if count == 1:
                dispatches = plan_upload(packing, rows, k, caps)
            else:
                data = _filled(data, -(-data.shape[1] // 16) * 16)
                dispatches = plan_bank_upload(packing, own, rows, k, data.shape[1], caps)
            if packing.layout.repacks:
                memory["raw"] = binder.upload(data.ravel())
                memory["table"] = binder.upload(source_table(packing))
            for number, matrix in zip(own, data, strict=True):
                if k and not packing.layout.repacks:
                    binder.backend.write(buffer, number * pitch, matrix.ravel())
                if codebook:
                    at = number * pitch + packing.codebook_at(rows, k)
                    binder.backend.write(buffer, at, codebook.data)
            binder.backend.run(binder.bind(dispatches, memory))
            binder.backend.flush()
    return memory["w"]


def _filled(data: NDArray[np.uint8], width: int) -> NDArray[np.uint8]:
    """With zeros after each row."""
    missing = width - data.shape[-1]
    return np.pad(data, [*[(0, 0)] * (data.ndim - 1), (0, missing)]) if missing else data
