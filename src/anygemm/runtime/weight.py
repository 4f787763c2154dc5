"""A weight on a device, still in its format."""

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import accumulate, chain, repeat
from math import prod
from typing import NoReturn

import numpy as np
from numpy.typing import NDArray

from anygemm.core.errors import ArgumentError
from anygemm.core.op import Stored
from anygemm.formats import FORMATS
from anygemm.layouts import find_packing
from anygemm.planner.storage import in_banks, plan_storage
from anygemm.runtime import discovery, settings
from anygemm.runtime.device import Device
from anygemm.runtime.engine import Engine
from anygemm.runtime.pool import Allocation
from anygemm.runtime.recipes import Recipe, Reopens
from anygemm.runtime.slabs import upload_slab


class Weight(Reopens):
    """An N × K matrix, or a stack of them, made by `weight` or by a GGUF file."""

    __array_ufunc__ = None  # `array @ weight` then comes to `__rmatmul__`

    def __init__(
        self,
        device: Device,
        engine: Engine,
        stored: Stored,
        raw: NDArray[np.uint8],
        on_host: bool = False,
    ) -> None:
        """Upload `raw`, of shape [..., n, row bytes], slab by slab."""
        self._device, self._engine, self._stored = device, engine, stored
        self._batch: tuple[int, ...] = raw.shape[:-2]
        self._in_file: Recipe | None = None
        self._packing = find_packing(FORMATS[stored.format], stored.layout)
        matrices, banks = raw.reshape(prod(self._batch), *raw.shape[-2:]), []
        for own in _ranges(stored.banks if self._batch else (1,)):
            parts = (matrices[own, rows] for rows in _ranges(stored.slabs))
            banks.append(
                [upload_slab(engine, self._packing, it, stored.k, on_host) for it in parts]
            )
        # The buffers of the whole, and those of each matrix of a stack.
        self._slabs: dict[tuple[int, ...], dict[str, Allocation]] = {(): _named(chain(*banks))}
        holders = chain(*map(repeat, map(_named, banks), stored.banks))
        self._slabs.update(zip(np.ndindex(self._batch), holders, strict=False))

    @property
    def device(self) -> Device:
        return self._device

    @property
    def shape(self) -> tuple[int, ...]:
        return *self._batch, self._stored.n, self._stored.k

    @property
    def format(self) -> str:
        return self._stored.format

    @property
    def layout(self) -> str:
        return self._stored.layout

    @property
    def nbytes(self) -> int:
        """The device memory it holds."""
        return sum(slab.nbytes for slab in self._slabs[()].values())

    def _describe(self) -> str:
        return f"{self.format} {list(self.shape)}, {self.layout}, on {self._device.id}"

    def _recipe(self) -> Recipe:
        return self._in_file or Recipe(partial(uploaded, self.raw(), self.format, self._stored.k))

    def __rmatmul__(self, x: object) -> NoReturn:
        raise ArgumentError("A Weight takes no `@`. `anygemm.linear(x, w)` gives x @ w.T.")

    def raw(self) -> NDArray[np.uint8]:
        """The bytes it was made from, as [n, row bytes]."""
        packing, k = self._packing, self._stored.k
        raw = np.empty((*self.shape[:-1], packing.format.row_bytes(k)), np.uint8)
        for number, index in enumerate(np.ndindex(self._batch) if raw.size else ()):
            w = self._stored.matrix(number)
            for rows, slab in zip(_ranges(w.slabs), self._slabs[index].values(), strict=True):
                into = raw[index][rows]
                start = w.place * packing.pitch(len(into), k)
                data = self._engine.download(slab, start, packing.data_bytes(len(into), k))
                into[:] = packing.unpack(data, len(into))[:, : raw.shape[-1]]
        return raw

    def dequantize(self) -> NDArray[np.float32]:
        """Its values, as float32 [n, k] on the host."""
        if not prod(self.shape):
            return np.empty(self.shape, np.float32)
        return self._packing.format.values(self.raw())


def _ranges(sizes: Sequence[int]) -> list[slice]:
    return [slice(end - size, end) for size, end in zip(sizes, accumulate(sizes), strict=True)]


def _named(buffers: Iterable[Allocation]) -> dict[str, Allocation]:
    return {f"w{number}": it for number, it in enumerate(buffers)}


def uploaded(
    raw: NDArray[np.uint8],
    format: str,
    k: int,
    device: Device | str | None = None,
    layout: str | None = None,
    on_host: bool = False,
) -> Weight:
    """From [..., n, row bytes], which the caller has checked."""
    target = discovery.device(device)
    engine = target._engine()  # noqa: SLF001
    layout = layout or settings.default_layout()
    sizes = raw.shape[-2], k
    stored = plan_storage(FORMATS[format], *sizes, layout, engine.caps, engine.table, on_host)
    if raw.ndim > 2:
        stored = in_banks(stored, prod(raw.shape[:-2]), engine.caps)
    return Weight(target, engine, stored, raw, on_host)
