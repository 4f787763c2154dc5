"""Queries, keys and values on their way to shared memory, for many tokens at once."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from operator import add

from anygemm.core.ops.attention import PAGE
from anygemm.kernels.attention.operands import Form, Ports, RunInfo, packed
from anygemm.kernels.attention.prologue import Quad, turned, within_f16
from anygemm.kernels.attention.softmax import LOG2_E, across
from anygemm.lang import Index, Value, Var, f32, loop, maximum, minimum, typed, when


@contextmanager
def rounds(count: int, together: int) -> Iterator[list[Index]]:
    """The numbers below `count`, in a loop if they are too many for once. It may pass the end."""
    if count <= together:
        yield list(range(count))
    else:
        with loop(0, count, together) as first:
            yield [first + i for i in range(together)]


def query_factors(form: Form) -> tuple[float, float]:
    """For a query and for its scores. It takes the scale unless that could carry it beyond f16."""
    factor = form.factor * LOG2_E
    return (factor, 1) if abs(factor) <= 1 else (1, factor)


def stage_query(
    io: Ports, head: Sequence[Value], position: Value, member: Value, team: int, octets: int
) -> Iterator[tuple[Value, Value]]:
    """This lane's octets of a query that a team of lanes prepares, with their numbers, as f16."""
    form, count, squares = io.form, -(-octets // team), None

    def quads(nth: Index) -> list[Quad]:
        return [turned(io, "q", head, (member + nth * team) * 8 + at, position) for at in (0, 4)]

    if form.epsilon is not None:
        total = Var(typed(0.0, f32))
        with rounds(count, 1) as (nth,):
            total.value = sum((quad.squares for quad in quads(nth)), total.value)
        squares = across(add, total.value, io.b.lane, *range(team.bit_length() - 1))
    with rounds(count, 1) as (nth,):
        values = [x for quad in quads(nth) for x in quad.scaled(form, squares)]
        values = [x * query_factors(form)[0] for x in values]
        yield member + nth * team, packed(form, values if form.paged else within_f16(values))


class Stager:
    """Holds a turn's keys and values in registers, an octet at a time.

    Positions outside those that are `seen` repeat the nearest, since they may be unwritten.
    """

    def __init__(
        self,
        io: Ports,
        run: RunInfo,
        head: Value,
        turn: int,
        seen: tuple[Value, Value],
        begin: Value,
        octets: Mapping[str, int],
    ) -> None:
        self._io, self._run, self._head, self._turn = io, run, head, turn
        self._low, self._stop = seen
        self._octets = octets  # of a staged line; those past the end of a head repeat its last
        self._own = {name: self._share(count) for name, count in octets.items()}
        self._held = {
            name: [[Var(it) for it in run.blank()] for _ in own] for name, own in self._own.items()
        }
        self._pages = {name: [Var(page) for page in run.pages(begin, turn)] for name in "kv"}

    def fetch(self, first: Value, stride: Value, names: str = "kv") -> None:
        """It also looks up the next turn's pages."""
        run, turn, form = self._run, self._turn, self._io.form
        with when(first < self._stop):
            last = minimum(self._stop - first, turn) - 1
            pages = [it.value for it in self._pages[names[0]]]
            for name in names:
                whole = -(-(form.size if name == "k" else form.value_size) // 8)
                for (offset, octet), held in zip(self._own[name], self._held[name], strict=True):
                    at = offset
                    if form.window and turn > PAGE:
                        at = maximum(offset + first, self._low) - first
                    line = run.line(pages, first, minimum(at, last), self._head)
                    inside = minimum(octet, whole - 1) if self._octets[name] > whole else octet
                    for var, it in zip(held, run.load(name, line, inside), strict=True):
                        var.value = it
            coming = run.pages(first + stride, turn)
            for page, later in zip(self._pages[names[0]], coming, strict=True):
                page.value = later

    def held(self, names: str = "kv") -> Iterator[tuple[str, Value, Value, list[Value]]]:
        """Each octet with its name, line and number, under the condition that it exists."""
        for name in names:
            own = self._own[name]
            is_ragged = self._turn * self._octets[name] % self._io.b.program.invocations > 0
            for i, ((line, octet), held) in enumerate(zip(own, self._held[name], strict=True)):
                with when(line < self._turn) if is_ragged and i == len(own) - 1 else nullcontext():
                    yield name, line, octet, [it.value for it in held]

    def _share(self, octets: int) -> list[tuple[Value, Value]]:
        b, threads = self._io.b, self._io.b.program.invocations
        if threads % octets:
            starts = range(0, self._turn * octets, threads)
            return [divmod(b.invocation + at, octets) for at in starts]
        line, octet = divmod(b.invocation, octets)
        return [(line + at, octet) for at in range(0, self._turn, threads // octets)]


def as_halves(io: Ports, run: RunInfo, loaded: Sequence[Value]) -> Value:
    """A loaded octet as u32x4 of f16."""
    if io.form.storage == "f16":
        return loaded[0]
    values = run.widened(loaded)
    return packed(io.form, values if io.form.paged else within_f16(values))
