"""An open GGUF model, whether it is one file or several shards."""

import difflib
import os
import zlib
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from anygemm.core.errors import ArgumentError, FormatError, MissingTensorError
from anygemm.formats import FORMATS
from anygemm.gguf_file.container import Container
from anygemm.gguf_file.shards import read_shards
from anygemm.gguf_file.tensors import TensorInfo, type_number
from anygemm.ops import weights
from anygemm.runtime.device import Device
from anygemm.runtime.internals import pickle_as
from anygemm.runtime.recipes import Recipe, fingerprint
from anygemm.runtime.weight import Weight


def open_gguf(path: str | os.PathLike[str]) -> "GgufFile":
    """Opens a GGUF file, or a split model by any of its shards. No tensor is read until used."""
    if not isinstance(path, str | os.PathLike) or "\0" in os.fsdecode(path):
        raise ArgumentError(f"open_gguf takes the path of a .gguf file, and got {path!r:.60}.")
    return GgufFile(Path(os.path.expanduser(os.fsdecode(path))))


def _weight_in(path: str, name: str) -> Weight:
    with open_gguf(path) as file:
        return file.weight(name)


class _Tensors(dict[str, TensorInfo]):
    """Answers a name that is not there with the nearest ones that are."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def __missing__(self, name: object) -> TensorInfo:
        close = difflib.get_close_matches(str(name), self, n=3)
        hint = f"Did you mean {' or '.join(map(repr, close))}? " if close else ""
        raise MissingTensorError(
            f"{self._path} has no tensor {name!r}. {hint}`anygemm inspect` lists them all."
        )


class GgufFile:
    """Made by `open_gguf`. Its metadata, its table and all that it returned outlive `close`."""

    def __init__(self, path: Path) -> None:
        shards = read_shards(path)
        self._path, self._absolute = path, str(path.absolute())
        self._metadata = shards[0].metadata
        self._tensors = _Tensors(path)
        for shard in shards:
            self._tensors.update((name, entry.info) for name, entry in shard.entries.items())
        self._shards: list[Container] | None = shards
        self._shard_of = {name: at for at, shard in enumerate(shards) for name in shard.entries}

    @property
    def metadata(self) -> Mapping[str, Any]:
        """The header's keys, with plain Python numbers, strings and lists as values."""
        return self._metadata

    @property
    def tensors(self) -> Mapping[str, TensorInfo]:
        """Every tensor by name, in the file's order."""
        return MappingProxyType(self._tensors)

    def raw(self, name: str) -> NDArray[np.uint8]:
        """The tensor's bytes as [..., row_bytes]: a read-only view of the file, not a copy."""
        if self._shards is None:
            raise ArgumentError(
                f"{self._path} is closed. Read {name!r} inside the `with` block, or open it again."
            )
        if not isinstance(name, str):
            raise ArgumentError(f"A tensor is asked for by its name, and {name!r:.60} is not one.")
        info = self._tensors[name]
        return self._shards[self._shard_of[info.name]].raw(name)

    def weight(
        self, name: str, device: Device | str | None = None, layout: str | None = None
    ) -> Weight:
        """Uploads the tensor to `device`, still quantised, for use with `linear`."""
        raw, info = self.raw(name), self._tensors[name]
        if info.format not in FORMATS:
            raise FormatError(
                f"The tensor {name!r} in {self._path} is {info.format}, type "
                f"{type_number(info.format)}, and anygemm cannot multiply by that format. `raw` "
                "gives its bytes; llama-quantize converts a model to another format."
            )
        made = weights.weight(raw, info.format, info.shape, device=device, layout=layout)
        path = self._absolute
        pickle_as(made, Recipe(partial(_weight_in, path, name), path, fingerprint([raw])))
        return made

    def _fingerprint(self) -> int:
        """Of the headers whole, since one changed key makes another model."""
        assert self._shards is not None
        for shard in self._shards:
            shard.require_whole()
        headers = np.array([zlib.crc32(shard.header.data) for shard in self._shards], np.uint32)
        return fingerprint([headers, *(shard.data for shard in self._shards)])

    def close(self) -> None:
        """Lets go of the file, which is unmapped as soon as no view from `raw` is left."""
        self._shards = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = "closed" if self._shards is None else "open"
        return f"<GgufFile {str(self._path)!r}, {len(self._tensors)} tensors, {state}>"


def identity_of(file: GgufFile) -> tuple[str, int]:
    """An open file's absolute path and fingerprint, for a `Recipe`."""
    return file._absolute, file._fingerprint()  # noqa: SLF001
