"""A tuning table: what measurement chose for some problems, as plain data."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

from anygemm.core.caps import Caps
from anygemm.core.op import Op
from anygemm.planner.families import family_of
from anygemm.planner.family import Bucket, Choice

KERNEL_VERSION = 1
"""Raise it when kernels change so much that what was measured before would mislead."""

_MOST_VALUE = 1 << 14  # of a config's field or of splits; a file may hold anything


class Shape(NamedTuple):
    """Weights that share a layout."""

    format: str
    n: int
    k: int


def bucket_of(op: Op) -> Bucket:
    bucket = family_of(op).bucket(op)
    assert bucket, "there is nothing to tune"
    return bucket


class Entry(NamedTuple):
    """A choice by names and numbers, which a later release can read whatever its kernels are."""

    kernel: str
    config: Mapping[str, int | str]
    splits: int = 1

    @staticmethod
    def of(choice: Choice) -> "Entry":
        return Entry(choice.kernel.name, choice.kernel.describe(), choice.splits)

    def choice(self, op: Op, caps: Caps) -> Choice | str:
        """The choice that it names, or why it names none. Fields left out take their defaults."""
        kind = family_of(op).kernels.get(self.kernel)
        if kind is None:
            return f"there is no kernel {self.kernel!r}"
        lanes = size if isinstance(size := self.config.get("subgroup_size"), int) else None
        tiles = {f"{tile.m}x{tile.n}x{tile.k}": tile for tile in caps.at(lanes).tiles}
        names = {it.name for it in fields(kind)}
        values: dict[str, Any] = {k: v for k, v in self.config.items() if k not in kind.retired}
        for name, value in values.items():
            if name == "tile":
                if not isinstance(value, str) or value not in tiles:
                    return "the device has no such cooperative matrix"
                values[name] = tiles[value]
            elif name not in names or isinstance(value, str) or not 0 <= value <= _MOST_VALUE:
                return f"{self.kernel} takes no {name} of {value!r}"
        if not 1 <= self.splits <= _MOST_VALUE:
            return f"K cannot be split {self.splits} ways"
        try:
            return Choice(kind(**values), self.splits)
        except TypeError:
            return f"its fields are not those of {self.kernel}"


@dataclass(frozen=True)
class Table:
    """Where it has no entry that can run, the table `below` decides, and at last the rules."""

    entries: Mapping[Bucket, Entry] = field(default_factory=dict)
    layouts: Mapping[Shape, str] = field(default_factory=dict)
    title: str = "your tuning table"
    below: "Table | None" = None

    @staticmethod
    def of(choices: Iterable[tuple[Op, Choice]]) -> "Table":
        return Table({bucket_of(problem): Entry.of(choice) for problem, choice in choices})

    def updated(self, newer: "Table") -> "Table":
        entries, layouts = {**self.entries, **newer.entries}, {**self.layouts, **newer.layouts}
        return replace(self, entries=entries, layouts=layouts)

    def entries_for(self, op: Op) -> Iterator[tuple[str, Entry]]:
        """Each with its table's title, in order of priority."""
        bucket = family_of(op).bucket(op) if self.entries else None
        if bucket and (entry := self.entries.get(bucket)):
            yield self.title, entry
        if self.below:
            yield from self.below.entries_for(op)

    def layout_for(self, shape: Shape) -> str | None:
        return self.layouts.get(shape) or (self.below.layout_for(shape) if self.below else None)
