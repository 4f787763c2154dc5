"""Writing a subgroup's matrices of sums, whose operands were scaled into f16 row by row."""

from collections import deque
from collections.abc import Callable, Sequence

from anygemm.kernels.matmul.parts.prepared import PreparedReader
from anygemm.kernels.matmul.parts.scaling import unscale_apart
from anygemm.kernels.matmul.parts.strips import Strip, StripWriter
from anygemm.kernels.matmul.parts.weights import WeightReader
from anygemm.lang import Matrix, Value, Var

_HELD_RESIDUALS = 32  # for each lane, in the registers that the main loop has left


def unscaler(
    w: WeightReader, x: PreparedReader, token: Value, row: Value
) -> Callable[[int, Value], Value]:
    of_rows, of_token = w.exponent_word(row), x.exponent(token)
    return lambda i, total: unscale_apart(total, w.exponent_in(of_rows, row + i), of_token)


def write_strips(
    writer: StripWriter,
    strip: Strip,
    accumulators: list[list[Var[Matrix]]],
    first_token: Value,
    first_row: Value,
    prefetches: bool,
) -> None:
    """A tile of tokens at a time, with the residuals of the next few already on their way."""
    residuals, height = deque[Sequence[Value | None]](), strip.rows // len(accumulators)
    unfetched = deque(range(len(accumulators[0]) if prefetches else 0))
    depth = max(_HELD_RESIDUALS * strip.lanes // (strip.tokens * strip.rows), 1)
    for j, column in enumerate(zip(*accumulators, strict=True)):
        while unfetched and len(residuals) < depth:
            token = first_token + unfetched.popleft() * strip.tokens
            residuals.append(writer.fetch_residuals(token, first_row))
        tiles = {i * height: total.value for i, total in enumerate(column)}
        own = residuals.popleft() if residuals else ()
        writer.write(tiles, first_token + j * strip.tokens, first_row, by_row=True, residuals=own)
