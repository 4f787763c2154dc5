"""A tuning table as JSON. Every later release must read each version that was ever written."""

import json
from typing import Any, NamedTuple, TypeVar

from anygemm.core.caps import Caps
from anygemm.core.errors import FormatError
from anygemm.planner.family import Bucket
from anygemm.planner.table import KERNEL_VERSION, Entry, Shape, Table

FORMAT_VERSION = 1

Kind = TypeVar("Kind")


class NewerFormatError(FormatError):
    """A later release wrote the file, which may therefore be sound."""


class Origin(NamedTuple):
    """What a table was measured on."""

    interface: str
    vendor: str
    gpu: str
    features: str  # what wins with a feature disabled may lose badly with it
    driver: str
    kernel_version: int

    @staticmethod
    def of(caps: Caps) -> "Origin":
        features = ",".join(caps.features)
        return Origin(caps.interface, caps.vendor, caps.name, features, caps.driver, KERNEL_VERSION)


def dump_table(origin: Origin, table: Table) -> str:
    """One line an entry, in order, so that two tables can be compared by `diff`."""
    head = {"version": FORMAT_VERSION, **origin._asdict()}
    lists = {
        "entries": [
            {"problem": bucket._asdict(), **table.entries[bucket]._asdict()}
            for bucket in sorted(table.entries)
        ],
        "layouts": [{**it._asdict(), "layout": table.layouts[it]} for it in sorted(table.layouts)],
    }
    parts = [f'  "{key}": {json.dumps(value)}' for key, value in head.items()]
    for key, items in lists.items():
        lines = ",\n".join(f"    {json.dumps(item)}" for item in items)
        parts.append(f'  "{key}": [\n{lines}\n  ]' if items else f'  "{key}": []')
    return "{\n" + ",\n".join(parts) + "\n}\n"


def parse_table(data: bytes) -> tuple[Origin, Table]:
    try:
        document = json.loads(data)
    except (ValueError, RecursionError):
        raise FormatError("it is not JSON") from None
    version = _member(document, "version", int)
    if version > FORMAT_VERSION:
        raise NewerFormatError(f"its format is version {version}")
    if version < 1:
        raise FormatError(f"there is no format version {version}")
    entries = {
        _record(Bucket, _member(item, "problem", dict)): _entry(item)
        for item in _member(document, "entries", list)
    }
    layouts = {
        _record(Shape, item): _member(item, "layout", str)
        for item in _member(document, "layouts", list)
    }
    return _record(Origin, document), Table(entries, layouts)


def _entry(item: Any) -> Entry:
    config = _member(item, "config", dict)
    if not all(isinstance(value, int | str) for value in config.values()):
        raise FormatError("a config holds something other than whole numbers and names")
    return Entry(_member(item, "kernel", str), config, _member(item, "splits", int))


def _record(kind: type[Kind], item: Any) -> Kind:
    return kind(*(_member(item, name, of) for name, of in kind.__annotations__.items()))


def _member(item: Any, name: str, kind: type[Kind]) -> Kind:
    value = item.get(name) if isinstance(item, dict) else None
    if not isinstance(value, kind):
        raise FormatError(f"{name!r} is missing or of the wrong type")
    return value
