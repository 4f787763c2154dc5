"""One GGUF file on disk, mapped and checked. A model is one of these, or several shards."""

import mmap
import stat
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from anygemm.core.errors import FormatError, MissingFileError, UnreadableFileError
from anygemm.gguf_file import limits
from anygemm.gguf_file.cursor import Cursor, damaged, truncated
from anygemm.gguf_file.foreign import describe_foreign
from anygemm.gguf_file.metadata import Metadata, read_metadata
from anygemm.gguf_file.tensors import TensorEntry, read_tensor_table

_MAGIC = b"GGUF"
_VERSIONS = (2, 3)  # laid out alike; 3 only added big-endian files
_DEFAULT_ALIGNMENT = 32


@dataclass(frozen=True, eq=False)
class Container:
    path: Path
    metadata: Metadata
    entries: dict[str, TensorEntry]
    header: NDArray[np.uint8]
    data: NDArray[np.uint8]  # the data section; the mapping lives as long as any view of this
    mapping: mmap.mmap

    def require_whole(self) -> None:
        """Reading a page that the file has lost since it was mapped would end the process."""
        if (size := self.mapping.size()) < len(self.mapping):
            raise truncated(self.path, f"the {len(self.mapping):,} bytes that it opened with", size)

    def raw(self, name: str) -> NDArray[np.uint8]:
        self.require_whole()
        entry = self.entries[name]
        info = entry.info
        if entry.row_bytes is None:
            raise FormatError(
                f"The tensor {name!r} in {self.path} has the unknown {info.format}. Upgrade the "
                "gguf package and anygemm, or use another quantisation of the model."
            )
        flat = self.data[entry.offset : entry.offset + info.nbytes]
        return flat.reshape(*info.shape[:-1], entry.row_bytes)


def read_container(path: Path, totals: Counter[str]) -> Container:
    data = _map(path)
    cursor = Cursor(data, path, totals)
    metadata, entries = read_header(cursor)
    alignment = _alignment(metadata, cursor)
    _check_size(cursor, entries.values(), alignment)
    whole, start = np.frombuffer(data, np.uint8), _round_up(cursor.position, alignment)
    return Container(path, metadata, entries, whole[: cursor.position], whole[start:], data)


def read_header(cursor: Cursor) -> tuple[Metadata, dict[str, TensorEntry]]:
    _check_version(cursor)
    tensors = cursor.count(cursor.u64("the header"), limits.MAX_TENSORS, "the number of tensors")
    keys = cursor.count(cursor.u64("the header"), limits.MAX_KEYS, "the number of metadata keys")
    metadata = read_metadata(cursor, keys)
    return metadata, read_tensor_table(cursor, tensors, _alignment(metadata, cursor))


def _map(path: Path) -> mmap.mmap:
    try:
        # Asked before opening, because opening a pipe would wait for its writer.
        regular = stat.S_ISREG(path.stat().st_mode)
        if regular:
            with path.open("rb") as file:
                head = file.read(1024)
                if head and _MAGIC.startswith(head[:4]):  # a cut inside the magic is truncation
                    return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            raise FormatError(f"{path} is not a GGUF file: {describe_foreign(head)}")
    except (FileNotFoundError, NotADirectoryError):
        raise MissingFileError(f"There is no file {path}. Check the path.") from None
    except OSError as error:
        raise UnreadableFileError(
            f"Cannot map {path} into memory: {error.strerror}. Check its permissions, or copy it "
            "to a local disk."
        ) from error
    kind = "a folder" if path.is_dir() else "not a regular file"
    raise UnreadableFileError(f"{path} is {kind}. Give the path of a .gguf file.")


def _check_version(cursor: Cursor) -> None:
    cursor.skip(len(_MAGIC), "the header")
    field = cursor.take(4, "the header")
    version = int.from_bytes(field, "little")
    if version in _VERSIONS:
        return
    if int.from_bytes(field, "big") in (1, *_VERSIONS):
        raise FormatError(
            f"{cursor.path} has big-endian byte order, and anygemm reads only little-endian. "
            "Download the little-endian file, or convert this one with gguf-convert-endian."
        )
    remedy = "Download a newer conversion of the model" if version < 2 else "Upgrade anygemm"
    raise FormatError(
        f"{cursor.path} is GGUF version {version}, and anygemm reads versions 2 and 3. {remedy}."
    )


def _alignment(metadata: Metadata, cursor: Cursor) -> int:
    alignment = metadata.get("general.alignment", _DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment < 1:
        problem = f"general.alignment is {alignment!r:.40}, not a positive integer"
        raise damaged(cursor.path, problem)
    return cursor.check(alignment, limits.MAX_ALIGNMENT, "general.alignment")


def _check_size(cursor: Cursor, entries: Iterable[TensorEntry], alignment: int) -> None:
    start = _round_up(cursor.position, alignment)
    end = max((start + e.offset + e.info.nbytes for e in entries), default=cursor.position)
    padded, actual = _round_up(end, alignment), len(cursor.data)
    # Some writers leave out the last padding, but a file that ends inside it was cut.
    if actual < padded and actual != end:
        raise truncated(cursor.path, f"{padded:,} bytes", actual)


def _round_up(size: int, alignment: int) -> int:
    return size + -size % alignment
