"""Writing results: bias, activation, residual, and narrowing to the output's type."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

from anygemm.core.caps import Caps
from anygemm.core.ops.matmul import Dense, FloatType, Matmul
from anygemm.kernels.matmul.parts.activations import read_element
from anygemm.kernels.matmul.parts.batch import BatchPlace
from anygemm.kernels.matmul.parts.functions import GATES
from anygemm.lang import (
    Builder,
    Value,
    Var,
    f16,
    f16x2,
    f32,
    f32x4,
    fma,
    minimum,
    typed,
    u32,
    u32x2,
    vector,
    when,
)
from anygemm.lang.halves import narrow, narrow_pair


@dataclass(frozen=True)
class Output:
    dtype: FloatType = "f32"
    bias: FloatType | None = None
    activation: str | None = None
    stores_halves: bool = False
    """The output is f16 and the device has 16-bit stores."""
    dense: bool = False
    """The bias is a matrix, and alpha and beta apply."""
    batched: bool = False
    in_fours: bool = False
    """Four results from a multiple of four are one aligned store, wholly inside or outside."""
    in_shifted_fours: bool = False
    """A token's results are contiguous, but each token's fours start at another row."""
    residual: FloatType | None = None
    residual_first: bool = False
    residual_multiplies: bool = False
    residual_in_fours: bool = False
    """It is f32, and four of it are one aligned load wherever four results are one store."""
    to_join: bool = False
    """It is a split's, in the buffer `partial`, for another workgroup of the dispatch to read."""

    @staticmethod
    def of(problem: Matmul, caps: Caps, in_fours: bool = False) -> "Output":
        """For the pass that writes a problem's result."""
        return Output(
            problem.y.dtype,
            problem.bias.dtype if problem.bias else None,
            problem.activation,
            stores_halves=problem.y.dtype == "f16" and caps.f16,
            dense=isinstance(problem.w, Dense),
            batched=bool(problem.batch),
            in_fours=in_fours,
            residual=problem.residual.dtype if problem.residual else None,
            residual_first=problem.residual_first,
            residual_multiplies=problem.residual_multiplies,
        )


def _one(four: Value | None, i: int) -> Value | None:
    return None if four is None else four[i]


class OutputWriter:
    """The buffers `y`, `bias` and `residual`. Each split of K has a `y` of its own."""

    def __init__(self, b: Builder, spec: Output, place: BatchPlace | None = None) -> None:
        self._b, self._spec, self._inside = b, spec, False
        self.in_fours, self.in_shifted_fours = spec.in_fours, spec.in_shifted_fours
        element = f32 if spec.dtype == "f32" else f16 if spec.stores_halves else u32
        name = "partial" if spec.to_join else "y"
        self._y = b.buffer(name, element, writable=True, coherent=spec.to_join)
        self._bias = b.buffer("bias", u32) if spec.bias else None
        self._residual = b.buffer("residual", u32) if spec.residual else None
        self._tokens, self._rows = b.param("m"), b.param("n")
        self._batch = place or BatchPlace(b, spec.batched)
        if spec.to_join:
            self._start, self._row_step = (
                self._batch.split * self._tokens * self._rows,
                typed(1, u32),
            )
            self._token_at: Callable[[Value], Value] = lambda token: token * self._rows
            return
        self._start = self._batch.start("y") + self._batch.split * b.param("y_split_stride")
        self._token_at, self._row_step = b.stride("y_row_stride"), b.param("y_column_stride")

    def by_bounds(self, tokens: int, rows: int) -> Iterator[None]:
        """Traces its caller's writes twice: for a block that is wholly inside y, and for others.

        The first have no branch between them, so that they overlap.
        """
        if not self.in_fours:
            yield
            return
        down, across, _ = self._b.workgroup
        inside = ((down + 1) * tokens <= self._tokens) & ((across + 1) * rows <= self._rows)
        self._inside = True
        with when(inside):
            yield
        self._inside = False
        with when(((down + 1) * tokens > self._tokens) | ((across + 1) * rows > self._rows)):
            yield

    def fetch_residual(self, token: Value, row: Value, tokens: int, rows: int) -> Value | None:
        """Start loading an invocation's own element of the block from there, if each has one."""
        if not self._residual or tokens * rows > self._b.program.invocations:
            return None
        down, across = divmod(self._b.invocation, rows)
        return self.fetch_own_residual(token + down, row + across, down < tokens)

    def fetch_own_residual(self, token: Value, row: Value, writes: Value) -> Value | None:
        """The same for one element, if this invocation is the one that `writes` it."""
        if not self._residual:
            return None
        held = Var(typed(0.0, f32))
        with when(writes & (token < self._tokens) & (row < self._rows)):
            held.value = self._read_residual(token, row)
        return held.value

    def fetch_four_residuals(self, token: Value, row: Value) -> Value | None:
        """Start loading them for `write_four`, if they lie in fours."""
        if not (self._residual and self._spec.residual_in_fours):
            return None
        held = Var(typed(0.0, f32x4))
        # Not clamped: the residual may be y, whose other elements are being written.
        with when((token < self._tokens) & (row < self._rows)):
            at = self._batch.start("residual") + token * self._b.param("residual_row_stride") + row
            held.value = self._residual.view(f32x4)[at >> 2]
        return held.value

    def fetch_addends(self, token: Value, row: Value) -> tuple[Value | None, Value | None]:
        """Start loading the residuals and the biases for `write_four`."""
        if not (self._bias and self.in_fours):
            return self.fetch_four_residuals(token, row), None
        inside, first = minimum(token, self._tokens - 1), minimum(row, self._rows - 4)
        biases = vector([self._read_bias(inside, first + i) for i in range(4)])
        return self.fetch_four_residuals(token, row), biases

    def write(self, token: Value, row: Value, total: Value, residual: Value | None = None) -> None:
        """Finish and store the sum for a token and a row of the weight, if they exist."""
        with when((token < self._tokens) & (row < self._rows)):
            result = self._finished(token, row, total, residual)
            self._store(self._start + self._token_at(token) + row * self._row_step, result)

    def write_four(
        self,
        token: Value,
        row: Value,
        totals: Sequence[Value],
        residuals: Value | None = None,
        biases: Value | None = None,
    ) -> None:
        """The same for four rows, from a multiple of four."""
        if not self.in_fours:
            for i, total in enumerate(totals):
                self.write(token, row + i, total)
        else:
            self.write_aligned(token, row, totals, residuals, biases)

    def fours_among(self, token: Value, row: Value, count: int) -> tuple[Value, Value]:
        """Where whole, aligned fours start and stop among `count` rows, counted from `row`."""
        first = 0 - (self._start + self._token_at(token) + row) & 3
        present = minimum(self._rows - minimum(row, self._rows), count)
        return first, first + (present - minimum(first, present)) // 4 * 4

    def write_aligned(
        self,
        token: Value,
        row: Value,
        totals: Sequence[Value],
        residuals: Value | None = None,
        biases: Value | None = None,
    ) -> None:
        """Four rows in one store, which must be aligned."""
        if residuals is None:
            residuals = self.fetch_four_residuals(token, row)
        with nullcontext() if self._inside else when((token < self._tokens) & (row < self._rows)):
            results = [
                self._finished(token, row + i, total, _one(residuals, i), _one(biases, i))
                for i, total in enumerate(totals)
            ]
            at = self._start + self._token_at(token) + row >> 2
            if self._spec.dtype == "f32":
                self._y.view(f32x4)[at] = vector(results)
            else:
                native = self._b.program.f16_subnormals
                words = [narrow_pair(results[i], results[i + 1], native) for i in (0, 2)]
                self._y.view(u32x2)[at] = vector(words)

    def _finished(
        self,
        token: Value,
        row: Value,
        total: Value,
        residual: Value | None,
        bias: Value | None = None,
    ) -> Value:
        b, spec = self._b, self._spec
        if spec.dense:
            total *= b.param("alpha").bitcast(f32)
        if spec.bias:
            added = self._read_bias(token, row) if bias is None else bias
            total = fma(added, b.param("beta").bitcast(f32), total) if spec.dense else total + added
        activated = GATES[spec.activation] if spec.activation else lambda value: value
        if not spec.residual:
            return activated(total)
        if residual is None:
            residual = self._read_residual(token, row)
        if spec.residual_multiplies:
            return activated(total) * residual
        return activated(total + residual) if spec.residual_first else activated(total) + residual

    def _read_bias(self, token: Value, row: Value) -> Value:
        assert self._bias and self._spec.bias
        at = self._batch.start("bias") + row * self._b.param("bias_column_stride")
        if self._spec.dense:
            at += token * self._b.param("bias_row_stride")
        return read_element(self._b, self._bias, self._spec.bias, at)

    def _read_residual(self, token: Value, row: Value) -> Value:
        assert self._residual and self._spec.residual
        at = self._batch.start("residual") + token * self._b.param("residual_row_stride")
        at += row * self._b.param("residual_column_stride")
        return read_element(self._b, self._residual, self._spec.residual, at)

    def _store(self, at: Value, result: Value) -> None:
        if self._spec.dtype == "f32":
            self._y[at] = result
        elif self._spec.stores_halves:
            word = narrow_pair(result, result, self._b.program.f16_subnormals)
            self._y[at] = word.bitcast(f16x2)[0]
        else:
            self._y.store_bits(at >> 1, (at & 1) * 16, 0xFFFF, narrow(result))
