"""A tuning table: what measurement chose for some problems, as plain data."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from math import prod
from typing import Any, NamedTuple

from anygemm.core.caps import Caps
from anygemm.core.ops.matmul import ITEM_BYTES, Dense, Matmul, Strided
from anygemm.kernels import DENSE_KERNELS, KERNELS
from anygemm.planner.matmul.quantized_rules import Choice

KERNEL_VERSION = 1
"""Raise it when kernels change so much that what was measured before would mislead."""

_MOST_VALUE = 4096  # of a config's field or of splits; a file may hold anything


class Bucket(NamedTuple):
    """Problems that share a config. Sizes round up by so little that they share its grid too."""

    format: str
    layout: str  # for a dense w, how it lies; for patches, the filter's shape
    precision: str
    x: str  # the type, and how it lies
    y: str
    batch: int
    m: int
    n: int
    k: int


class Shape(NamedTuple):
    """Weights that share a layout."""

    format: str
    n: int
    k: int


def bucket_of(problem: Matmul) -> Bucket:
    w, batch, layout = problem.w, problem.batch, problem.w.layout
    if isinstance(w, Dense) and not w.patches:
        layout = _lie(w.at, [axis.w for axis in batch])
    return Bucket(
        w.format,
        layout,
        problem.precision,
        f"{problem.x.dtype} {_lie(problem.x, [axis.x for axis in batch])}",
        f"{problem.y.dtype} {_lie(problem.y, [axis.y for axis in batch])}",
        prod(axis.size for axis in batch),
        problem.m if problem.m < 8 else -(-problem.m // 8) * 8,
        -(-w.n // 16) * 16,
        -(-w.k // 32) * 32,
    )


def _lie(at: Strided, batch_strides: list[int]) -> str:
    """What decides how wide an operand's loads and stores can be."""
    if 1 not in (at.row_stride, at.column_stride):
        return "scattered"
    order, step = ("row", at.row_stride) if at.column_stride == 1 else ("column", at.column_stride)
    aligned = not any(it * ITEM_BYTES[at.dtype] % 16 for it in (at.offset, step, *batch_strides))
    return f"{order}-major" if aligned else f"{order}-major unaligned"


class Entry(NamedTuple):
    """A choice by names and numbers, which a later release can read whatever its kernels are."""

    kernel: str
    config: Mapping[str, int | str]
    splits: int = 1

    @staticmethod
    def of(choice: Choice) -> "Entry":
        return Entry(choice.kernel.name, choice.kernel.describe(), choice.splits)

    def choice(self, dense: bool, caps: Caps) -> Choice | str:
        """The choice that it names, or why it names none. Fields left out take their defaults."""
        kind = (DENSE_KERNELS if dense else KERNELS).get(self.kernel)
        if kind is None:
            return f"there is no kernel {self.kernel!r}"
        tiles = {f"{tile.m}x{tile.n}x{tile.k}": tile for tile in caps.tiles}
        names = {it.name for it in fields(kind)}
        values: dict[str, Any] = dict(self.config)
        for name, value in self.config.items():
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
    def of(choices: Iterable[tuple[Matmul, Choice]]) -> "Table":
        return Table({bucket_of(problem): Entry.of(choice) for problem, choice in choices})

    def updated(self, newer: "Table") -> "Table":
        entries, layouts = {**self.entries, **newer.entries}, {**self.layouts, **newer.layouts}
        return replace(self, entries=entries, layouts=layouts)

    def entries_for(self, problem: Matmul) -> Iterator[tuple[str, Entry]]:
        """Each with its table's title, in order of priority."""
        if self.entries and (entry := self.entries.get(bucket_of(problem))):
            yield self.title, entry
        if self.below:
            yield from self.below.entries_for(problem)

    def layout_for(self, shape: Shape) -> str | None:
        return self.layouts.get(shape) or (self.below.layout_for(shape) if self.below else None)
