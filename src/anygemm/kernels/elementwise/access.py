"""Reading and writing strided operands of any type, one or four elements at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from anygemm.lang import Builder, Memory, Value, f16, f16x2, f32, i32, u32, u32x2, u32x4, vector
from anygemm.lang.halves import narrow, narrow_bfloat16, narrow_pair, widen

ElementType = Literal["f32", "f16", "bf16", "i32", "i8", "u8", "bool"]
_BYTES = "i8", "u8", "bool"
INVOCATIONS = 128  # what every device allows


@dataclass(frozen=True)
class Access:
    """What a program must know of an operand. Sizes are parameters, so shapes share programs."""

    dtype: ElementType
    along_row: Literal["wide", "still", "strided"] = "strided"
    """Wide: four neighbours are one aligned access. Still: the last axis has a stride of zero."""


@dataclass(frozen=True)
class Halves:
    """What the device can do with f16."""

    stores: bool
    subnormals: bool


def workgroup_number(b: Builder) -> Value:
    """The grid has two axes only because one may be too short."""
    return b.workgroup[1] * b.param("grid_width") + b.workgroup[0]


def unravel(b: Builder, number: Value, axes: int) -> list[Value]:
    """Indices from a flat number, by the parameters `size1` and on."""
    indices = []
    for axis in range(axes - 1, 0, -1):
        quotient = number // b.param(f"size{axis}")
        indices.append(number - quotient * b.param(f"size{axis}"))
        number = quotient
    return [number, *reversed(indices)] if axes else []


class Port:
    """One operand of a program, in a buffer of its own unless `words` are given."""

    def __init__(
        self,
        b: Builder,
        name: str,
        access: Access,
        halves: Halves,
        writable: bool = False,
        words: Memory | None = None,
    ) -> None:
        self._b, self._name, self._access, self._halves = b, name, access, halves
        self._words = words or b.buffer(name, u32, writable=writable)
        self._type = f32 if access.dtype in ("f32", "f16", "bf16") else i32

    def row(self, indices: Sequence[Value]) -> Value:
        """Where a row starts, from its indices on the axes before the last."""
        at = self._b.param(f"{self._name}_offset")
        for axis, index in enumerate(indices):
            at += index * self._b.param(f"{self._name}_stride{axis}")
        return at

    def read(self, row: Value, column: Value, width: int) -> list[Value]:
        if self._access.along_row == "still":
            return [self.element(row)] * width
        if self._access.along_row == "strided":
            return [self.element(row + (column + i) * self._step()) for i in range(width)]
        at = row + column >> 2
        if self._access.dtype == "f16":
            pairs = self._words.view(u32x2)[at]
            return [x for word in pairs for x in widen(word, self._halves.subnormals)]
        if self._access.dtype == "bf16":
            pairs = self._words.view(u32x2)[at]
            return [it.bitcast(f32) for word in pairs for it in (word << 16, word & 0xFFFF0000)]
        if self._access.dtype in _BYTES:
            word = self._words[at]
            return [self._low_byte(word >> 8 * i) for i in range(4)]
        return [word.bitcast(self._type) for word in self._words.view(u32x4)[at]]

    def element(self, at: Value) -> Value:
        if self._access.dtype == "f16":
            return widen(self._words[at >> 1] >> (at & 1) * 16, self._halves.subnormals)[0]
        if self._access.dtype == "bf16":
            return (self._words[at >> 1] >> (at & 1) * 16 << 16).bitcast(f32)
        if self._access.dtype in _BYTES:
            return self._low_byte(self._words[at >> 2] >> (at & 3) * 8)
        return self._words[at].bitcast(self._type)

    def write(self, row: Value, column: Value, values: Sequence[Value]) -> None:
        if self._access.along_row != "wide":
            for i, value in enumerate(values):
                self.store(row + (column + i) * self._step(), value)
            return
        at = row + column >> 2
        if self._access.dtype == "f16":
            pairs = [narrow_pair(values[i], values[i + 1], self._halves.subnormals) for i in (0, 2)]
            self._words.view(u32x2)[at] = vector(pairs)
        elif self._access.dtype == "bf16":
            bits = [narrow_bfloat16(value) for value in values]
            self._words.view(u32x2)[at] = vector([bits[i] | bits[i + 1] << 16 for i in (0, 2)])
        elif self._access.dtype in _BYTES:
            first, *others = ((it.bitcast(u32) & 0xFF) << 8 * i for i, it in enumerate(values))
            self._words[at] = sum(others, first)
        else:
            self._words.view(u32x4)[at] = vector([value.bitcast(u32) for value in values])

    def store(self, at: Value, value: Value) -> None:
        if self._access.dtype in _BYTES:
            self._words.store_bits(at >> 2, (at & 3) * 8, 0xFF, value.bitcast(u32) & 0xFF)
        elif self._access.dtype == "bf16":
            self._words.store_bits(at >> 1, (at & 1) * 16, 0xFFFF, narrow_bfloat16(value))
        elif self._access.dtype != "f16":
            self._words[at] = value.bitcast(u32)
        elif self._halves.stores:
            word = narrow_pair(value, value, self._halves.subnormals)
            self._words.view(f16)[at] = word.bitcast(f16x2)[0]
        else:
            self._words.store_bits(at >> 1, (at & 1) * 16, 0xFFFF, narrow(value))

    def _low_byte(self, word: Value) -> Value:
        if self._access.dtype == "i8":
            return (word << 24).bitcast(i32) >> 24
        return (word & (1 if self._access.dtype == "bool" else 0xFF)).bitcast(i32)

    def _step(self) -> Value:
        return self._b.param(f"{self._name}_step")
