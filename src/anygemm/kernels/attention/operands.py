"""What every attention kernel knows of its op, and how it finds tokens, keys and values."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from anygemm.core.ops.attention import HEADER, PAGE, Temperature
from anygemm.kernels.elementwise.access import Access, Halves, Port
from anygemm.lang import (
    Builder,
    Index,
    Memory,
    Value,
    f32,
    maximum,
    minimum,
    select,
    typed,
    u32,
    u32x2,
    u32x4,
    vector,
)
from anygemm.lang.halves import narrow_pair, widen

GATHERED = "gathered"
"""The one binding of the operands for which a device has no other."""

Tokens = Literal["batched", "own", "looked up", "singles"]
"""How a workgroup's number leads to a run: contiguous keys have one for each of the batch; in a
page table, a token has the row of its own number, or looks its row up, or is found by its row."""


@dataclass(frozen=True)
class Form:
    """All of an op that its programs depend on. Counts of tokens and positions are parameters."""

    heads: int
    kv_heads: int
    size: int
    value_size: int
    accesses: tuple[tuple[str, Access], ...]
    tokens: Tokens
    storage: Literal["f16", "q8_0", "any"]  # of keys and values; f16 is in aligned octets
    causal: bool
    window: int | None
    factor: float
    softcap: float | None
    epsilon: float | None  # of the heads' norms
    norms_values: bool
    temperature: Temperature | None
    span: int  # the elements that rope turns
    adjacent: bool
    halves: Halves
    pinnable: tuple[int, ...]  # sizes of subgroups
    fixed: tuple[tuple[str, int], ...]  # parameters, since a program may have only 32
    appends: bool = False  # the kernel that attends also caches k and v
    split: bool = False  # results go to "parts", for `Join`
    gathered: tuple[str, ...] = ()

    @property
    def group(self) -> int:
        """The query heads that share a key head."""
        return self.heads // self.kv_heads

    @property
    def paged(self) -> bool:
        return self.tokens != "batched"

    @property
    def packed(self) -> bool:
        """Whether a loaded octet is one u32x4."""
        return self.storage != "any"

    def among(self, *names: str) -> tuple[str, ...]:
        """Those of these operands that the op has."""
        return tuple(name for name in names if name in dict(self.accesses))

    @property
    def result_operands(self) -> tuple[str, ...]:
        return ("parts",) if self.split else self.among("y", "sinks", "gate")

    def head_blocks(self, block: int) -> int:
        """Of so many query heads; none spans two key heads."""
        return self.kv_heads * -(-self.group // block)

    @property
    def step_operands(self) -> tuple[str, ...]:
        """Of a kernel that appends as it attends."""
        new = self.among("k", "v", "k_norm") if self.appends else ()
        return *self.attending_operands, *new

    @property
    def attending_operands(self) -> tuple[str, ...]:
        keys = ("cache", "page_table") if self.paged else ("k", "v")
        return (*self.among("q", "q_norm", "rope", "mask", *keys), *self.result_operands)


class Ports:
    """A program's buffers, each declared when it is first used."""

    def __init__(self, b: Builder, form: Form, writes: Sequence[str]) -> None:
        self.b, self.form, self._writes = b, form, writes
        self._buffers: dict[str, Memory] = {}
        b.fix(**dict(form.fixed), **({} if form.split else {"splits": 1}))

    def words(self, name: str) -> Memory:
        name = GATHERED if name in self.form.gathered else name
        if name not in self._buffers:
            self._buffers[name] = self.b.buffer(name, u32, writable=name in self._writes)
        return self._buffers[name]

    def access(self, name: str) -> Access:
        return dict(self.form.accesses)[name]

    def __getitem__(self, name: str) -> Port:
        return Port(self.b, name, self.access(name), self.form.halves, words=self.words(name))

    def element(self, name: str, indices: Sequence[Value], column: Value) -> Value:
        port = self[name]
        if self.access(name).along_row == "wide":
            return port.element(port.row(indices) + column)
        return port.read(port.row(indices), column, 1)[0]

    def quad(self, name: str, indices: Sequence[Value], column: Value, size: int) -> list[Value]:
        """Four neighbours of a row of `size`. Those past its end repeat some other."""
        port = self[name]
        if size % 4:
            return [self.element(name, indices, minimum(column + i, size - 1)) for i in range(4)]
        return port.read(port.row(indices), minimum(column, size - 4), 4)

    def listed(self, at: Value) -> Value:
        """A number of the page table."""
        return self.words("page_table")[self.b.param("page_table_offset") + at]


class RunInfo:
    """Neighbouring tokens of one sequence, and that sequence's keys and values."""

    def __init__(self, io: Ports, number: Value) -> None:
        self._io, self._form, b = io, io.form, io.b
        self._batch = [] if io.form.paged else [number]
        if io.form.paged:
            self._row = number * b.param("row_length")
            header = [io.listed(self._row + i) for i in range(HEADER)]
        else:
            header = [typed(0, u32), b.param("tokens"), b.param("start"), b.param("length")]
        self.first, self.count, self.start, self.length = header

    def indices(self, nth: Value) -> list[Value]:
        """A token's, on the axes before the heads."""
        return [*self._batch, self.first + nth]

    def position(self, nth: Value) -> Value:
        """That of padding is 0, which every table has."""
        position = self.start + nth
        return select(position < self.length, position, 0) if self._form.paged else position

    def seen(self, position: Value) -> tuple[Value, Value]:
        """The first position that a token sees, and the one after its last."""
        window = self._form.window
        low = maximum(position + 1, window) - window if window else typed(0, u32)
        return low, minimum(position + 1, self.length) if self._form.causal else self.length

    def pages(self, first: Value, turn: int) -> list[Value]:
        """Those of `turn` positions from a multiple of it. They wait for no other load."""
        if not self._form.paged:
            return []
        last = self._io.b.param("row_length") - 1
        columns = (minimum(first // PAGE + (HEADER + i), last) for i in range(-(-turn // PAGE)))
        return [self._io.listed(self._row + column) for column in columns]

    def line(self, pages: Sequence[Value], first: Value, offset: Value, head: Value) -> list[Value]:
        """Where a head's key and value lie, `offset` positions after the first of a turn."""
        form = self._form
        if not form.paged:
            return [*self._batch, first + offset, head]
        page, within = pages[0], offset % PAGE if pages[1:] else first % PAGE + offset
        for i, later in enumerate(pages[1:], 1):
            page = select(offset >= i * PAGE, later, page)
        return [page * (2 * form.kv_heads) + head, within]

    def cached_at(self, name: str, line: Sequence[Value]) -> Value:
        """The number of the first octet of a line's "k" or "v" in an f16 cache."""
        (block, within), octets = line, self._form.size // 8
        key = (block * PAGE + within) * octets + self._io.b.param("cache_offset") // 8
        return key + (name == "v") * self._form.kv_heads * PAGE * octets

    def coded_at(self, name: str, line: Sequence[Value]) -> tuple[Value, Value]:
        """In a q8_0 cache: the numbers of the first octet of codes and the first word of scales."""
        (block, within), size = line, self._form.size
        codes, scales = size // 4, -(-size // 64)
        block += (name == "v") * self._form.kv_heads
        start = block * (PAGE * (codes + scales)) + self._io.b.param("cache_offset")
        return start // 2 + within * (codes // 2), start + within * scales + PAGE * codes

    def blank(self) -> list[Value]:
        """Zeros, in the form that `load` gives."""
        return [typed(0, u32x4)] if self._form.packed else [typed(0.0, f32)] * 8

    def load(self, name: str, line: Sequence[Value], octet: Index) -> list[Value]:
        """An octet of "k" or "v" as it lies, so that nothing waits for it yet."""
        io, form = self._io, self._form
        if form.storage == "q8_0":
            (codes, scales), cache, at = self.coded_at(name, line), io.words("cache"), octet
            shift = typed(at, u32) // 4 % 2 * 16
            return [vector([*cache.view(u32x2)[codes + at], cache[scales + at // 8], shift])]
        if form.paged:
            return [io.words("cache").view(u32x4)[self.cached_at(name, line) + octet]]
        if form.packed:
            return [io.words(name).view(u32x4)[io[name].row(line) // 8 + octet]]
        size, column = form.size if name == "k" else form.value_size, typed(octet, u32) * 8
        return [x for at in (0, 4) for x in io.quad(name, line, column + at, size)]

    def widened(self, loaded: Sequence[Value]) -> list[Value]:
        """Eight f32."""
        if self._form.storage != "q8_0":
            return unpacked(self._form, loaded[0]) if self._form.packed else list(loaded)
        *codes, scales, shift = loaded[0]
        scale = widen(scales >> shift, self._form.halves.subnormals)[0]
        # A byte in the mantissa of 2**23 is quicker than a conversion.
        biased = ((word ^ 0x80808080) >> at & 0xFF for word in codes for at in (0, 8, 16, 24))
        return [((it | 0x4B000000).bitcast(f32) - (2.0**23 + 128)) * scale for it in biased]


def packed(form: Form, values: Sequence[Value]) -> Value:
    """Four or eight f32 as words of f16."""
    pairs = zip(values[::2], values[1::2], strict=True)
    return vector([narrow_pair(low, high, form.halves.subnormals) for low, high in pairs])


def unpacked(form: Form, words: Value) -> list[Value]:
    return [x for word in words for x in widen(word, form.halves.subnormals)]


class Token(NamedTuple):
    run: RunInfo
    indices: list[Value]
    position: Value
    seat: Value  # its place among the parts
    exists: Value | None  # a row of the page table may be unused


def token_of(io: Ports) -> Token:
    """The grid's second axis counts tokens, and its third the batch."""
    b, kind = io.b, io.form.tokens
    number, nth = b.workgroup[1] + b.param("first_token"), typed(0, u32)
    if kind == "batched":
        batch = b.workgroup[2] + b.param("first_run")
        run, seat = RunInfo(io, batch), batch * b.param("tokens") + number
        return Token(run, [batch, number], run.position(number), seat, None)
    if kind == "singles":
        run = RunInfo(io, b.param("chunks") + number)
        return Token(run, [run.first], run.start, number, run.count.ne(0))
    if kind == "own":
        run = RunInfo(io, number)
    else:
        run = RunInfo(io, io.listed(b.param("rows_end") + number))
        nth = number - run.first
    return Token(run, [number], run.position(nth), number, None)
