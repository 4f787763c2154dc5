"""What every delta-net kernel knows of its op, and how it finds tokens and states."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import reduce
from math import gcd
from operator import add

from anygemm.core.ops.delta_net import NO_STATE, ROW, UNIT_EPSILON
from anygemm.kernels.elementwise.functions import log_of_one_plus
from anygemm.kernels.matmul.parts.functions import GATES
from anygemm.lang import (
    Builder,
    Index,
    Memory,
    Value,
    Var,
    exp,
    f32,
    f32x4,
    fma,
    inverse_sqrt,
    loop,
    maximum,
    minimum,
    opaque,
    select,
    typed,
    u32,
    vector,
    when,
)

_LOADED = 32  # floats
GATHERED = "gathered"
"""The one binding of the operands for which a device has no other."""


@dataclass(frozen=True)
class Form:
    """All of an op that its programs depend on. The count of key heads is a parameter."""

    size: int
    taps: int
    group: int  # the heads that share q and k
    epsilon: float
    aligned: bool  # operands can be read four floats at a time
    gathered: tuple[str, ...] = ()

    @property
    def quads(self) -> int:
        return self.size // 4

    @property
    def past(self) -> int:
        return self.taps - 1


class Ports:
    """A program's buffers, each declared when it is first used."""

    def __init__(self, b: Builder, form: Form, writes: Sequence[str]) -> None:
        self.b, self.form, self._writes = b, form, writes
        self._buffers: dict[str, Memory] = {}
        self.key_heads = b.param("key_heads")
        self.heads = self.key_heads * form.group

    def __getitem__(self, name: str) -> Memory:
        name = GATHERED if name in self.form.gathered else name
        if name not in self._buffers:
            self._buffers[name] = self.b.buffer(name, f32, writable=name in self._writes)
        return self._buffers[name]

    def place(self, name: str, column: Value, token: Value | None = None) -> Value:
        at = self.b.param(f"{name}_offset") + column
        return at if token is None else at + token * self.b.param(f"{name}_row_stride")

    def element(self, name: str, column: Value, token: Value | None = None) -> Value:
        return self[name][self.place(name, column, token)]

    def quad(self, name: str, quad: Value, token: Value | None = None) -> Value:
        at = self.place(name, quad * 4, token)
        if self.form.aligned:
            return self[name].view(f32x4)[at // 4]
        return vector([self[name][at + i] for i in range(4)])

    def result(self, quad: Value, token: Value) -> tuple[Memory, Value]:
        """Where a quad of y lies."""
        return self["y"].view(f32x4), token * self.heads * self.form.quads + quad

    def listed(self, at: Value) -> Value:
        return self["table"].view(u32)[self.place("table", at)]

    def state_row(self, state: Value, head: Value, row: Index) -> Value:
        """The number of its first float."""
        form = self.form
        return ((state * self.heads + head) * (form.size + 3 * form.past) + row) * form.size

    def rates(self, token: Value, head: Value) -> tuple[Value, Value]:
        """A token's decay and β."""
        x = self.element("alpha", head, token) + self.element("dt_bias", head)
        softplus = maximum(x, 0.0) + log_of_one_plus(exp(-abs(x)))
        beta = GATES["sigmoid"](self.element("beta", head, token))
        return exp(self.element("a", head) * softplus), beta

    def gains(self, token: Value, head: Value, quad: Value) -> Value:
        """What a quad of a head's output is multiplied by, once it is normed."""
        gate = self.quad("gate", head * self.form.quads + quad, token)
        return silu(gate) * self.quad("norm", quad)


class Row:
    """A run, as its row of the table has it."""

    def __init__(self, io: Ports, number: Value) -> None:
        numbers = [io.listed(number * ROW + i) for i in range(ROW)]
        self.first, self.count, source, self.target, self.mark, self.marked = numbers
        self._is_new = source.eq(NO_STATE)
        self.source = select(self._is_new, self.target, source)

    def old(self, loaded: Value) -> Value:
        """What was loaded from `source`, which a new sequence has not."""
        return select(self._is_new, 0.0, loaded)


class Channels:
    """Four channels of a head's q, k or v, which are `part` 0, 1 and 2."""

    def __init__(self, io: Ports, run: Row, head: Value, part: Value, quad: Value) -> None:
        self._io, self._run, self._head, self._part, self._quad = io, run, head, part, quad
        own = select(part.eq(2), head, head % io.key_heads)
        self._column = (part * io.key_heads + own) * io.form.quads + quad

    def given(self, token: Value) -> Value:
        return self._io.quad("qkv", self._column, token)

    def remembered(self, nth: Index) -> Value:
        states = self._io["state"].view(f32x4)
        return self._run.old(states[self._place(self._run.source, nth)])

    def entered(self, nth: Value) -> Value:
        """Counting from the oldest that the state remembers, and on through the run."""
        past, run = self._io.form.past, self._run
        given = self.given(run.first + minimum(maximum(nth, past) - past, run.count - 1))
        return select(nth < past, self.remembered(minimum(nth, past - 1)), given)

    def remember(self, state: Value, inputs: Sequence[Value]) -> None:
        for nth, x in enumerate(inputs):
            self._io["state"].view(f32x4)[self._place(state, nth)] = x

    def convolved(self, inputs: Sequence[Value]) -> list[Value]:
        """One result for each input but the first `past`."""
        taps = self._io.form.taps
        flat = [x for i in range(taps) for x in self._io.quad("conv", self._column * taps + i)]
        weights = [vector(flat[tap::taps]) for tap in range(taps)]
        ends = range(taps, len(inputs) + 1)
        return [silu(dot(inputs[end - taps : end], weights)) for end in ends]

    def _place(self, state: Value, nth: Index) -> Value:
        row = self._part + (nth * 3 + self._io.form.size)
        return self._io.state_row(state, self._head, row) // 4 + self._quad


def spread(b: Builder, count: int) -> Iterator[Value]:
    """Traces a `for` loop's body so that the workgroup does it once for each of `count` items."""
    width = b.program.invocations
    for first in range(0, count, width):
        with when(b.invocation < count - first) if count - first < width else nullcontext():
            yield b.invocation + first


def clamped(b: Builder, count: int) -> list[Value]:
    """The items that `spread` gives, for loads outside its branches."""
    width = b.program.invocations
    items = [b.invocation + first for first in range(0, count, width)]
    return [*items[:-1], minimum(items[-1], count - 1)] if count % width else items


def silu(x: Value) -> Value:
    return vector([GATES["silu"](it) for it in x])


def dot(xs: Iterable[Value], ys: Iterable[Value]) -> Value:
    (x, y), *rest = zip(xs, ys, strict=True)
    return reduce(lambda so_far, pair: fma(pair[0], pair[1], so_far), rest, x * y)


def total(xs: Iterable[Value]) -> Value:
    """Added in pairs, which makes the chain short."""
    own = list(xs)
    while len(own) > 1:
        own = [reduce(add, own[at : at + 2]) for at in range(0, len(own), 2)]
    return own[0]


def column_sums(memory: Memory, firsts: Sequence[Value], pitch: int, rows: int) -> list[Value]:
    """Some rows at a time, in a loop that no driver unrolls: loading all at once would spill."""
    width = memory[firsts[0]].type.width
    turn = gcd(rows, max(_LOADED // (len(firsts) * width), 1))

    def some(row: Index) -> list[Value]:
        return [total(memory[at + (row + i) * pitch] for i in range(turn)) for at in firsts]

    sums = [Var(it) for it in some(0)]
    if turn < rows:
        with loop(turn, opaque(rows), turn) as row:
            for so_far, more in zip(sums, some(row), strict=True):
                so_far.value += more
    return [it.value for it in sums]


def unit_scales(form: Form, qq: Value, kk: Value) -> tuple[Value, Value]:
    """What q and k are multiplied by, given their sums of squares."""
    return inverse_sqrt(qq + UNIT_EPSILON) * form.size**-0.5, inverse_sqrt(kk + UNIT_EPSILON)


def norm_scale(form: Form, squares: Memory, first: Index) -> Value:
    """`squares` has a sum for each quad of a head, from `first` on."""
    summed = total(squares[typed(first, u32) + i] for i in range(form.quads))
    return inverse_sqrt(fma(summed, 1 / form.size, form.epsilon))
