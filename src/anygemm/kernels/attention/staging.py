"""Keys and values on their way to shared memory, for kernels that take many tokens at once."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext

from anygemm.core.ops.attention import PAGE
from anygemm.kernels.attention.operands import Ports, RunInfo, packed
from anygemm.kernels.attention.prologue import within_f16
from anygemm.lang import Value, Var, maximum, minimum, when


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
    ) -> None:
        self._io, self._run, self._head, self._turn = io, run, head, turn
        self._low, self._stop = seen
        self._octets = {"k": -(-io.form.size // 8), "v": -(-io.form.value_size // 8)}
        self._own = {name: self._share(octets) for name, octets in self._octets.items()}
        self._held = {
            name: [[Var(it) for it in run.blank()] for _ in own] for name, own in self._own.items()
        }
        self._pages = {name: [Var(page) for page in run.pages(begin, turn)] for name in "kv"}

    def fetch(self, first: Value, stride: Value, names: str = "kv") -> None:
        """It also looks up the next turn's pages."""
        run, turn = self._run, self._turn
        with when(first < self._stop):
            last = minimum(self._stop - first, turn) - 1
            pages = [it.value for it in self._pages[names[0]]]
            for name in names:
                for (offset, octet), held in zip(self._own[name], self._held[name], strict=True):
                    if self._io.form.window and turn > PAGE:
                        offset = maximum(offset + first, self._low) - first
                    line = run.line(pages, first, minimum(offset, last), self._head)
                    for var, it in zip(held, run.load(name, line, octet), strict=True):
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
