"""The norm and rope of queries and keys, and `append`, which puts keys and values in the cache.

A norm is one factor for a whole head, so it is applied after the rope, and its sum runs meanwhile.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

from anygemm.kernels.attention.operands import Form, Ports, Token, packed, token_of, unpacked
from anygemm.kernels.elementwise.functions import log_of_one_plus
from anygemm.lang import (
    Builder,
    Index,
    Memory,
    Program,
    Value,
    barrier,
    f32,
    fma,
    inverse_sqrt,
    maximum,
    minimum,
    opaque,
    select,
    typed,
    u32,
    u32x2,
    u32x4,
    vector,
    when,
)
from anygemm.lang.halves import widen

_INVOCATIONS = 128
_ROUNDER = 1.5 * 2**23  # a sum with it has the nearest whole number in its low bits


class Quad(NamedTuple):
    """Four elements of a head, turned and weighted; zeros past its end."""

    values: list[Value]
    squares: Value  # of the elements as they were given

    def scaled(self, form: Form, squares: Value | None) -> list[Value]:
        """`squares` is the sum over the head, if it has a norm."""
        values = self.values
        if form.epsilon is not None and squares is not None:
            factor = inverse_sqrt(fma(squares, 1 / form.size, form.epsilon))
            values = [x * factor for x in values]
        return within_f16(values) if form.paged else values


def is_normed(form: Form, name: str) -> bool:
    return form.norms_values if name == "v" else form.epsilon is not None


def turned(io: Ports, name: str, head: Sequence[Value], column: Value, position: Value) -> Quad:
    """From "q", "k" or "v". `column` is a multiple of 4."""
    form, normed = io.form, bool(io.form.among(f"{name}_norm"))

    def weighted(at: Value, given: list[Value]) -> list[Value]:
        if not normed:
            return list(given)
        weights = io.quad(f"{name}_norm", [], at, form.size)
        return [x * weight for x, weight in zip(given, weights, strict=True)]

    def element(at: Value) -> Value:
        x = io.element(name, head, at)
        return x * io.element(f"{name}_norm", [], at) if normed else x

    given = io.quad(name, head, column, form.size)
    values, span, half = weighted(column, given), form.span, form.span // 2
    if span and name != "v":
        if half % 4:
            own = [minimum(column + i, span - 1) for i in range(4)]
            seconds = [(at & 1).ne(0) if form.adjacent else at >= half for at in own]
            step = 1 if form.adjacent else half
            firsts = [select(it, at - step, at) for it, at in zip(seconds, own, strict=True)]
            others = [element(first * 2 + step - at) for first, at in zip(firsts, own, strict=True)]
            others = [select(it, x, -x) for it, x in zip(seconds, others, strict=True)]
            pairs = firsts if form.adjacent else [first * 2 for first in firsts]
            turns = [io.element("rope", [position], at + i) for at in pairs for i in (0, 1)]
        elif form.adjacent:
            others = [-values[1], values[0], -values[3], values[2]]
            four = io.quad("rope", [position], column, span)
            turns = four[:2] * 2 + four[2:] * 2
        else:
            second = column >= half
            other = select(second, column - half, column + half)
            others = weighted(other, io.quad(name, head, other, form.size))
            others = [select(second, x, -x) for x in others]
            pair = minimum(column, other) * 2
            turns = [x for at in (0, 4) for x in io.quad("rope", [position], pair + at, span)]
        for i, (x, y) in enumerate(zip(values, others, strict=True)):
            moved = fma(y, turns[2 * i + 1], x * turns[2 * i])
            values[i] = moved if span == form.size else select(column + i < span, moved, x)
    if form.temperature and name == "q":
        steps = (position // form.temperature.interval).to(f32)
        factor = fma(log_of_one_plus(steps), form.temperature.scale, 1.0)
        values = [x * factor for x in values]
    squares = typed(0.0, f32)
    for x in given:
        squares = fma(x, x, squares)
    inside = [column + (i if form.size % 4 else 0) < form.size for i in range(4)]
    values = [select(it, x, 0.0) for it, x in zip(inside, values, strict=True)]
    return Quad(values, select(inside[0], squares, 0.0))


def within_f16(values: Sequence[Value]) -> list[Value]:
    """NaN for what f16 cannot hold: an infinite score may vanish in a softmax, and a NaN cannot."""
    nan = opaque(0x7FC00000).bitcast(f32)  # a driver may fold a constant NaN away
    return [select(abs(x) > 65504.0, nan, x) for x in values]


def head_sums(b: Builder, squares: Sequence[Value], first: Value, count: int) -> list[Value]:
    """Each of `squares`, summed over `count` invocations from `first`."""
    width = b.program.invocations
    shared = b.shared("squares", f32, len(squares) * width)
    for i, own in enumerate(squares):
        shared[b.invocation + i * width] = own
    barrier()
    starts = (first + i * width for i in range(len(squares)))
    return [sum((shared[at + i] for i in range(1, count)), shared[at]) for at in starts]


class NewLines:
    """Keys and values in shared memory, as f16, on their way into the cache."""

    def __init__(self, io: Ports, token: Token, heads: int) -> None:
        self._io, self._run, self._position = io, token.run, token.position
        self._quads, self._page = io.form.size // 4, token.run.pages(token.position, 1)
        self._shared: Memory = io.b.shared("new", u32x2, 2 * heads * self._quads)

    def put(self, name: str, nth: Index, quad: Value, values: Sequence[Value]) -> None:
        """Of the `nth` of these heads."""
        self._shared[quad + self._start(name, nth)] = packed(self._io.form, values)

    def octet(self, name: str, nth: Index, octet: Value) -> Value:
        at = octet * 2 + self._start(name, nth)
        return vector([*self._shared[at], *self._shared[at + 1]])

    def cache(self, name: str, nth: Index, head: Value, octet: Value) -> None:
        io, run, words = self._io, self._run, self.octet(name, nth, octet)
        line = run.line(self._page, self._position, typed(0, u32), head)
        if io.form.storage == "f16":
            io.words("cache").view(u32x4)[run.cached_at(name, line) + octet] = words
            return
        both = packed(io.form, [self._scale(name, nth, octet // 8 * 8 + at) for at in (0, 4)])
        scale = widen(both >> octet // 4 % 2 * 16, io.form.halves.subnormals)[0]
        factor = select(scale.eq(0.0), 0.0, typed(1.0, f32) / scale)
        clamped = (minimum(maximum(x * factor, -127.0), 127.0) for x in unpacked(io.form, words))
        codes = [((x + _ROUNDER).bitcast(u32) & 0xFF) << i % 4 * 8 for i, x in enumerate(clamped)]
        at_codes, at_scales = run.coded_at(name, line)
        pair = [reduce(Value.__or__, four) for four in (codes[:4], codes[4:])]
        io.words("cache").view(u32x2)[at_codes + octet] = vector(pair)
        with when((octet % 8).eq(0)):
            io.words("cache")[at_scales + octet // 8] = both

    def _scale(self, name: str, nth: Index, first: Value) -> Value:
        """Of four octets. Magnitudes are compared as bits, in which a NaN is the largest."""
        octets = (minimum(first + i, self._quads // 2 - 1) for i in range(4))
        words = [word for octet in octets for word in self.octet(name, nth, octet)]
        largest = reduce(maximum, (word >> at & 0x7FFF for word in words for at in (0, 16)))
        return widen(largest, self._io.form.halves.subnormals)[0] * (1 / 127)

    def _start(self, name: str, nth: Index) -> Index:
        return (nth * 2 + (name == "v")) * self._quads


@dataclass(frozen=True)
class Append:
    """An invocation takes a quad of a key and of its value. The grid is (blocks, tokens, 1)."""

    name = "append"
    form: Form

    @property
    def operands(self) -> tuple[str, ...]:
        return self.form.among("k", "v", "k_norm", "rope", "cache", "page_table")

    @property
    def _block(self) -> int:
        """The heads of a workgroup."""
        return min(_INVOCATIONS // (self.form.size // 4), self.form.kv_heads)

    @property
    def width(self) -> int:
        return -(-self.form.kv_heads // self._block)

    def program(self) -> Program:
        form, quads = self.form, self.form.size // 4
        with Builder(self.name, self._block * quads, f16_subnormals=form.halves.subnormals) as b:
            io = Ports(b, form, ["cache"])
            token, (own, quad) = token_of(io), divmod(b.invocation, quads)
            number = b.workgroup[0] * self._block + own
            head = minimum(number, form.kv_heads - 1)
            new, indices = NewLines(io, token, self._block), [*token.indices, head]
            given = {name: turned(io, name, indices, quad * 4, token.position) for name in "kv"}
            normed = {name: it.squares for name, it in given.items() if is_normed(form, name)}
            sums = head_sums(b, list(normed.values()), own * quads, quads) if normed else []
            squares = dict(zip(normed, sums, strict=True))
            for name, it in given.items():
                new.put(name, own, quad, it.scaled(form, squares.get(name)))
            barrier()
            with when((number < form.kv_heads) & token.run.length.ne(0)):
                for i, name in enumerate("kv"):
                    with when((quad // (quads // 2)).eq(i)):
                        new.cache(name, own, head, quad % (quads // 2))
        return b.program
