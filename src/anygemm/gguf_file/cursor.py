"""Reads a header's numbers and strings in order, and never past the end of the file."""

import mmap
import struct
from collections import Counter
from pathlib import Path

from anygemm.core.errors import FormatError
from anygemm.gguf_file.limits import MAX_HEADER_BYTES

_U64 = struct.Struct("<Q")
_HEADER = "the size of the header"


class TruncatedError(FormatError):
    """More bytes could mend it."""


def truncated(path: Path, expected: str, actual: int) -> FormatError:
    return TruncatedError(
        f"{path} is truncated: expected {expected}, but the file has {actual:,} bytes. "
        "Finish the download, or download it again."
    )


def damaged(path: Path, problem: str) -> FormatError:
    return FormatError(f"{path} is damaged: {problem}. Download or convert it again.")


def decode_text(data: bytes) -> str:
    # Some vocabularies hold tokens that are not UTF-8. Escapes keep them distinct and printable.
    return data.decode("utf-8", "backslashreplace")


class Cursor:
    """A position in a file's bytes. `what` names the thing being read, for an error message.

    `totals` holds what has been counted so far, in this shard and those before it.
    """

    def __init__(self, data: bytes | mmap.mmap, path: Path, totals: Counter[str]) -> None:
        self.data = data
        self.path = path
        self.position = 0
        self._totals = totals

    def skip(self, size: int, what: str) -> None:
        end = self.position + size
        if end > len(self.data):
            raise truncated(self.path, f"at least {end:,} bytes to hold {what}", len(self.data))
        self.count(size, MAX_HEADER_BYTES, _HEADER)
        self.position = end

    def take(self, size: int, what: str) -> bytes:
        self.skip(size, what)
        return self.data[self.position - size : self.position]

    def u32(self, what: str) -> int:
        return int.from_bytes(self.take(4, what), "little")

    def u64(self, what: str) -> int:
        return int.from_bytes(self.take(8, what), "little")

    def check(self, value: int, limit: int, what: str) -> int:
        if value > limit:
            raise damaged(self.path, f"{what} is {value:,}, above the limit of {limit:,}")
        return value

    def count(self, more: int, limit: int, what: str) -> int:
        self._totals[what] = self.check(self._totals[what] + more, limit, what)
        return more

    def string(self, limit: int, what: str) -> str:
        size = self.check(self.u64(what), limit, f"the length of {what}")
        return decode_text(self.take(size, what))

    def skip_strings(self, count: int, limit: int, what: str) -> None:
        """Opening a model is mostly this loop, so it makes as few calls as it can."""
        data, position, unpack = self.data, self.position, _U64.unpack_from
        end = min(len(data), position + MAX_HEADER_BYTES - self._totals[_HEADER])
        for _ in range(count):
            size = unpack(data, position)[0] if position + 8 <= end else 0
            if size > limit or position + 8 + size > end:
                self.skip(position - self.position, what)
                self.string(limit, f"a string in {what}")  # raises, with the reason
            position += 8 + size
        self.skip(position - self.position, what)
