"""A model's matrices and vectors, each loaded when its function first asks for it."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from anygemm.core.op import Array
from anygemm.gguf_file.file import GgufFile
from anygemm.graph.memory import Workspace
from anygemm.ops.weights import weight
from anygemm.runtime.device import Device
from anygemm.runtime.weight import Weight


class Joined(NamedTuple):
    """Matrices of one format that share an input, one above the other."""

    weight: Weight
    bias: Array | None
    heights: tuple[int, ...]


class Weights:
    """The first pass that is built asks for everything, so only that one needs the file open."""

    def __init__(
        self, file: GgufFile, device: Device, workspace: Workspace, loaded: Callable[[int], None]
    ) -> None:
        self.names = frozenset(file.tensors)
        self._file, self._device, self._workspace, self._loaded = file, device, workspace, loaded
        self._matrices: dict[tuple[str, ...], list[Joined]] = {}
        self._vectors: dict[tuple[str, ...], Array] = {}

    def matrices(self, *names: str) -> list[Joined]:
        """Joined as far as their formats are equal. The names lack their ".weight"."""
        if names not in self._matrices:
            groups = groupby(names, lambda name: self._file.tensors[f"{name}.weight"].format)
            self._matrices[names] = [self._joined(list(alike)) for _, alike in groups]
        return self._matrices[names]

    def vector(self, *names: str) -> Array:
        """Tensors end to end, as f32."""
        if names not in self._vectors:
            self._vectors[names] = self._workspace.keep(np.concatenate([*map(self._values, names)]))
        return self._vectors[names]

    def _joined(self, names: Sequence[str]) -> Joined:
        infos = [self._file.tensors[f"{name}.weight"] for name in names]
        parts = [self._file.raw(info.name) for info in infos]
        raw, heights = np.concatenate(parts) if len(parts) > 1 else parts[0], tuple(map(len, parts))
        joined = weight(raw, infos[0].format, (len(raw), infos[0].shape[1]), self._device)
        self._loaded(raw.nbytes)
        bias = np.concatenate(
            [
                self._values(f"{name}.bias") if f"{name}.bias" in self.names else np.zeros(n, "f4")
                for name, n in zip(names, heights, strict=True)
            ]
        )
        return Joined(joined, self._workspace.keep(bias) if bias.any() else None, heights)

    def _values(self, name: str) -> Array:
        raw, format = self._file.raw(name), self._file.tensors[name].format
        if format == "F32":
            return raw.view("<f4")
        import gguf  # slow to import, and seldom needed here

        return gguf.dequantize(raw, gguf.GGMLQuantizationType[format])
