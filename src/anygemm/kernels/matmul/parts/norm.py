"""An RMS norm inside a product's loop. Its scale is one number a token, so it can come last."""

from anygemm.kernels.matmul.parts.activations import InputReader, add_squares
from anygemm.lang import Builder, Index, Memory, Value, Var, f32, loop, typed


def fold(b: Builder, shared: Memory, length: int, kept: int) -> None:
    """Add to each of the first `kept` elements those a multiple of that further on."""
    with loop(b.invocation, kept, b.program.invocations) as at:
        shared[at] = sum((shared[at + far] for far in range(kept, length, kept)), shared[at])


class RunningNorm:
    """`parts` of a workgroup each read their share of K for `tokens`; an invocation reads `own`."""

    def __init__(self, b: Builder, x: InputReader, tokens: int, parts: int, own: int = 1) -> None:
        self._x, self._tokens, self._parts = x, tokens, parts
        self._squares = [Var(typed(0.0, f32)) for _ in range(own)]
        self._shared = b.shared("squares", f32, parts * tokens)

    def octet(
        self, row: Value, k: Value, further: int, own: int = 0, *, inside: bool
    ) -> list[Value]:
        """x times the norm's weight. Each element must be read once in its part."""
        values, squares = self._x.octet(row, k, further, inside=inside), self._squares[own]
        squares.value = add_squares(values, squares.value)
        return self._x.weighted(values, k, further, inside=inside)

    def squares(self, own: int = 0) -> Value:
        """The sum over what this invocation has read."""
        return self._squares[own].value

    def share(self, part: Value, token: Index, squares: Value) -> None:
        self._shared[part * self._tokens + token] = squares

    def fold(self, b: Builder, parts: int) -> None:
        """Down to fewer parts, between two barriers."""
        fold(b, self._shared, self._parts * self._tokens, parts * self._tokens)
        self._parts = parts

    def scale(self, token: Value) -> Value:
        """Once all parts have shared their sums, and passed a barrier."""
        first, *others = (self._shared[token + part * self._tokens] for part in range(self._parts))
        return self._x.norm_scale(sum(others, first))
