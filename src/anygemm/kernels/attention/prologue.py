"""The norm and rope of queries and keys, and `append`, which puts keys and values in the cache.

A norm is one factor for a whole head, so it is applied after the rope, and its sum runs meanwhile.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from anygemm.kernels.attention.operands import Form, Ports, Token, token_of
from anygemm.lang import (
    Builder,
    Program,
    Value,
    barrier,
    f32,
    fma,
    inverse_sqrt,
    minimum,
    opaque,
    select,
    typed,
    u32x2,
    vector,
    when,
)
from anygemm.lang.halves import narrow_pair

_INVOCATIONS = 128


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


def turned(io: Ports, name: str, head: Sequence[Value], column: Value, position: Value) -> Quad:
    """From "q" or "k". `column` is a multiple of 4."""
    form, normed = io.form, io.form.epsilon is not None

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
    if span:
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


def packed(form: Form, values: Sequence[Value]) -> Value:
    """Four or eight f32 as words of f16."""
    pairs = zip(values[::2], values[1::2], strict=True)
    return vector([narrow_pair(low, high, form.halves.subnormals) for low, high in pairs])


def head_sums(b: Builder, squares: Sequence[Value], first: Value, count: int) -> list[Value]:
    """Each of `squares`, summed over `count` invocations from `first`."""
    width = b.program.invocations
    shared = b.shared("squares", f32, len(squares) * width)
    for i, own in enumerate(squares):
        shared[b.invocation + i * width] = own
    barrier()
    starts = (first + i * width for i in range(len(squares)))
    return [sum((shared[at + i] for i in range(1, count)), shared[at]) for at in starts]


def place_in_cache(io: Ports, token: Token, name: str, head: Value) -> Value:
    """The number of the first quad of a token's "k" or "v"."""
    run, position = token.run, token.position
    line = run.line(run.pages(position, 1), position, typed(0, position.type), head)
    return run.cached_at(name, line) * 2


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
            places = {name: place_in_cache(io, token, name, head) + quad for name in "kv"}
            key = turned(io, "k", [*token.indices, head], quad * 4, token.position)
            value = io.quad("v", [*token.indices, head], quad * 4, form.size)
            normed = form.epsilon is not None
            squares = head_sums(b, [key.squares], own * quads, quads)[0] if normed else None
            with when((number < form.kv_heads) & token.run.length.ne(0)):
                cache = io.words("cache").view(u32x2)
                cache[places["k"]] = packed(form, key.scaled(form, squares))
                cache[places["v"]] = packed(form, within_f16(value))
        return b.program
