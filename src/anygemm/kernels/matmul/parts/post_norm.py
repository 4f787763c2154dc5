"""A post-norm, for a workgroup of one token: x is a branch, which is normed and joins a stream."""

from collections.abc import Sequence

from anygemm.kernels.matmul.parts.activations import Input, InputReader, Rows
from anygemm.lang import (
    Builder,
    Value,
    barrier,
    f32,
    f32x4,
    fma,
    inverse_sqrt,
    loop,
    subgroup_add,
    typed,
    u32,
    vector,
    when,
)

_SQUARED_AT_ONCE = 384  # octets; a small workgroup would wait for memory turn after turn

Fetched = list[tuple[Value, Value]]
"""An octet of the stream, each with its weight."""


class Joining:
    """The buffers `stream`, `post_norm`, `gain` and `joined`. Rows are aligned, and lie as x's do.

    It takes a word of shared memory for each subgroup.
    """

    def __init__(self, b: Builder, spec: Input) -> None:
        self._b, self._k = b, b.param("k")
        self._stream = Rows(b, b.buffer("stream", u32), spec, self._k)
        self._weight = Rows(b, b.buffer("post_norm", u32), spec, self._k)
        self._gain = b.buffer("gain", f32)[0] if spec.gain else None
        self._joined = b.buffer("joined", f32x4, writable=True)

    def fetch(self, row: Value, k: Value, further: int = 0, inside: bool = False) -> Fetched:
        stream = self._stream.octet(row, k, further, inside)
        weights = self._weight.octet(typed(0, u32), k, further, inside)
        return list(zip(stream, weights, strict=True))

    def find_scale(self, squares: Value) -> None:
        """From each invocation's share of the branch's squares. It passes a barrier."""
        b, lanes = self._b, self._b.program.subgroup_size
        assert lanes
        count = b.program.invocations // lanes
        sums, own = b.shared("branch_squares", f32, count), subgroup_add(squares)
        with when(b.lane.eq(0)):
            sums[b.subgroup] = own
        barrier()
        mean = sum((sums[it] for it in range(1, count)), sums[0]) / self._k.to(f32)
        self._scale = inverse_sqrt(mean + b.param("post_epsilon").bitcast(f32))

    def joined(self, branch: Sequence[Value], fetched: Fetched) -> list[Value]:
        pairs = zip(branch, fetched, strict=True)
        sums = [fma(x * self._scale, weight, stream) for x, (stream, weight) in pairs]
        return sums if self._gain is None else [it * self._gain for it in sums]

    def write(self, row: Value, k: Value, octet: Sequence[Value]) -> None:
        for half in (0, 1):
            self._joined[row + (k >> 2) + half] = vector(octet[4 * half : 4 * half + 4])


class JoiningReader(InputReader):
    """For a product's own loop. Between `start` and `finish` it reads x as the joined stream."""

    _joining: Joining | None = None

    def start(self, row: Value) -> None:
        together = max(_SQUARED_AT_ONCE // self._b.program.invocations, 1)
        joining = Joining(self._b, self._spec)
        joining.find_scale(self.share_of_squares(row, together))
        self._joining = joining

    def octet(self, row: Value, k: Value, further: int = 0, *, inside: bool = False) -> list[Value]:
        branch, joining = super().octet(row, k, further, inside=inside), self._joining
        return joining.joined(branch, joining.fetch(row, k, further, inside)) if joining else branch

    def finish(self, row: Value) -> None:
        """A token's first workgroup writes it."""
        assert self._joining
        b, step = self._b, 8 * self._b.program.invocations
        is_first = (b.workgroup[1] | b.workgroup[2]).eq(0)
        with when(is_first), loop(b.invocation * 8, self._k, step) as k:
            self._joining.write(row, k, self.octet(row, k, inside=True))
