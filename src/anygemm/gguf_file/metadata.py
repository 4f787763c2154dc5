"""The header's keys and values. Arrays are checked at once, and decoded on first access."""

import struct
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from anygemm.gguf_file import limits
from anygemm.gguf_file.cursor import Cursor, damaged

# The specification's value types. Numbers map to their `struct` codes.
_STRING, _ARRAY = 8, 9
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))


@dataclass(frozen=True)
class _EncodedArray:
    """A copy of an array's bytes, so that metadata outlives the file's mapping."""

    data: bytes
    path: Path

    def decode(self) -> list[Any]:
        return _read_array(Cursor(self.data, self.path, Counter()), "an array")


class Metadata(Mapping[str, Any]):
    """A read-only mapping to plain Python numbers, strings and lists."""

    def __init__(self, values: dict[str, Any]) -> None:
        self._values = values

    def __getitem__(self, key: str) -> Any:
        value = self._values[key]
        if isinstance(value, _EncodedArray):
            value = self._values[key] = value.decode()
        return value

    def __contains__(self, key: object) -> bool:
        return key in self._values  # the inherited one would decode the value

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return f"<GGUF metadata with the keys {list(self)}>"


def read_metadata(cursor: Cursor, count: int) -> Metadata:
    values: dict[str, Any] = {}
    for _ in range(count):
        key = cursor.string(limits.MAX_NAME_BYTES, "a metadata key")
        if key in values:
            raise damaged(cursor.path, f"the metadata key {key!r} appears twice")
        what = f"the value of {key!r}"
        value_type = _read_type(cursor, what)
        if value_type == _ARRAY:
            start = cursor.position
            _skip_array(cursor, what, depth=1)
            values[key] = _EncodedArray(cursor.data[start : cursor.position], cursor.path)
        else:
            (values[key],) = _read_values(cursor, value_type, 1, what)
    return Metadata(values)


def _read_type(cursor: Cursor, what: str) -> int:
    value_type = cursor.u32(what)
    if value_type not in _NUMBERS and value_type not in (_STRING, _ARRAY):
        raise damaged(cursor.path, f"{what} has the unknown type {value_type}")
    return value_type


def _read_array_head(cursor: Cursor, what: str) -> tuple[int, int]:
    value_type = _read_type(cursor, what)
    count = cursor.check(cursor.u64(what), limits.MAX_ITEMS, f"the length of {what}")
    return value_type, cursor.count(count, limits.MAX_ITEMS, "the number of items in arrays")


def _skip_array(cursor: Cursor, what: str, depth: int) -> None:
    """Makes every check that decoding would, so that a later access cannot fail."""
    cursor.check(depth, limits.MAX_NESTING, f"the nesting of {what}")
    value_type, count = _read_array_head(cursor, what)
    if value_type == _STRING:
        cursor.skip_strings(count, limits.MAX_STRING_BYTES, what)
    elif value_type == _ARRAY:
        for _ in range(cursor.count(count, limits.MAX_INNER_ARRAYS, "the number of inner arrays")):
            _skip_array(cursor, what, depth + 1)
    else:
        cursor.skip(struct.calcsize(f"<{count}{_NUMBERS[value_type]}"), what)


def _read_array(cursor: Cursor, what: str) -> list[Any]:
    return _read_values(cursor, *_read_array_head(cursor, what), what)


def _read_values(cursor: Cursor, value_type: int, count: int, what: str) -> list[Any]:
    if value_type == _STRING:
        return [cursor.string(limits.MAX_STRING_BYTES, what) for _ in range(count)]
    if value_type == _ARRAY:
        return [_read_array(cursor, what) for _ in range(count)]
    numbers = struct.Struct(f"<{count}{_NUMBERS[value_type]}")
    return list(numbers.unpack(cursor.take(numbers.size, what)))
