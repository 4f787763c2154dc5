"""`add_norm`: adds a branch to the residual stream, and gives the sum's RMS norm. All in f32."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

from anygemm.kernels.matmul.parts.prepared import PreparedOrder, narrow_octet
from anygemm.kernels.matmul.parts.scaling import exponent_for, factor_of, magnitude_bits
from anygemm.lang import (
    Builder,
    Memory,
    Program,
    Value,
    barrier,
    f32,
    f32x4,
    inverse_sqrt,
    maximum,
    select,
    typed,
    u32,
    u32x2,
    u32x4,
    vector,
    when,
)

_TEAM = 16  # invocations whose numbers one of them gathers


class _Octet(NamedTuple):
    item: Value
    first_k: Value  # past the row in padding, whose values are zero
    values: list[Value]
    gained: list[Value]


@dataclass(frozen=True)
class AddNorm:
    """A workgroup holds one token in registers. The grid is (tokens, 1, 1).

    With an `order` it is also the next product's pre-pass, and `out` is that one's prepared x.
    """

    name = "add_norm"
    width: int  # a multiple of 8
    invocations: int  # a multiple of `_TEAM`
    adds: bool
    f16_subnormals: bool
    order: PreparedOrder | None = None
    k_tiles: int = 0  # of a row, in that order

    @property
    def _items(self) -> int:
        return self.k_tiles * self.order.k_tile_octets if self.order else self.width // 8

    def program(self) -> Program:
        with Builder(self.name, self.invocations, f16_subnormals=self.f16_subnormals) as b:
            residual = b.buffer("stream", f32x4, writable=self.adds)
            row = (b.param("first_token") + b.workgroup[0]) * (self.width // 4)
            octets = self._read(b, residual, row)
            first, *others = (x * x for octet in octets for x in octet.values)
            largest = reduce(maximum, (magnitude_bits(x) for it in octets for x in it.gained))
            squares, largest = _gathered(b, sum(others, first), largest)
            scale = inverse_sqrt(squares * (1 / self.width) + b.param("epsilon").bitcast(f32))
            if self.adds:
                for octet in octets:
                    self._store(residual, row, octet.first_k, octet.values)
            if self.order:
                self._write_prepared(b, self.order, octets, scale, largest.bitcast(f32) * scale)
            else:
                out, own = b.buffer("out", f32x4, writable=True), b.workgroup[0] * (self.width // 4)
                for octet in octets:
                    self._store(out, own, octet.first_k, [x * scale for x in octet.gained])
        return b.program

    def _read(self, b: Builder, residual: Memory, row: Value) -> list[_Octet]:
        branch = b.buffer("branch", f32x4) if self.adds else None
        norm_weight, order, octets = b.buffer("constants", f32x4), self.order, []
        for item in (b.invocation + first for first in range(0, self._items, self.invocations)):
            first_k = order.first_k(*order.place(item)) if order else item * 8
            inside = first_k < self.width
            columns = [select(inside, first_k // 4, 0) + i for i in (0, 1)]
            fours = [
                residual[row + at] + branch[row + at] if branch else residual[row + at]
                for at in columns
            ]
            values = [select(inside, x, 0.0) for four in fours for x in four]
            factors = [
                gain for at in columns for gain in norm_weight[b.param("weight_at") // 4 + at]
            ]
            gained = [x * gain for x, gain in zip(values, factors, strict=True)]
            octets.append(_Octet(item, first_k, values, gained))
        return octets

    def _store(self, rows: Memory, row: Value, first_k: Value, values: Sequence[Value]) -> None:
        with when(first_k < self.width):
            for i in (0, 1):
                rows[row + first_k // 4 + i] = vector(values[4 * i : 4 * i + 4])

    def _write_prepared(
        self,
        b: Builder,
        order: PreparedOrder,
        octets: Sequence[_Octet],
        scale: Value,
        largest: Value,
    ) -> None:
        out, token = b.buffer("out", u32x4, writable=True), b.workgroup[0]
        exponent = exponent_for(magnitude_bits(largest))
        for octet in octets:
            narrowed = narrow_octet([x * scale for x in octet.gained], factor_of(exponent))
            with when(octet.item < self._items):
                out[order.at(token, typed(self.k_tiles, u32), *order.place(octet.item))] = narrowed
        with when(b.invocation < order.parts):
            out.view(u32)[b.param("x_scales") + token * order.parts + b.invocation] = exponent


def _gathered(b: Builder, total: Value, largest: Value) -> tuple[Value, Value]:
    """The sum of the one and the maximum of the other over the workgroup, in two rounds."""
    threads = b.program.invocations
    teams, shared = threads // _TEAM, b.shared("gathered", u32x2, threads + threads // _TEAM)

    def joined(places: Sequence[Value | int]) -> Value:
        pairs = [shared[at] for at in places]
        first, *others = (pair[0].bitcast(f32) for pair in pairs)
        return vector([sum(others, first).bitcast(u32), reduce(maximum, (it[1] for it in pairs))])

    shared[b.invocation] = vector([total.bitcast(u32), largest])
    barrier()
    with when(b.invocation < teams):
        shared[b.invocation + threads] = joined([b.invocation + i * teams for i in range(_TEAM)])
    barrier()
    both = joined(range(threads, threads + teams))
    return both[0].bitcast(f32), both[1]
