"""The shapes of the scheduler's passes: so few that all can be recorded ahead."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from anygemm.core.ops.attention import PassShape
from anygemm.core.powers import power_above
from anygemm.llm.kv_cache import Run

MOST_CHECKED = 16
"""In a pass of up to so many tokens, all get logits, so some may be drafts."""
_LEAST_DEPTH = 512  # up to here, attention plans alike


class Recorded(NamedTuple):
    shape: PassShape
    wanted: int  # the tokens that get logits; 0 for all


@dataclass(frozen=True)
class Passes:
    context: int
    chunk: int  # the most tokens in a pass
    sequences: int = 1  # a pass with prompts or drafts has rows for so many at least

    def of(self, runs: Sequence[Run]) -> Recorded:
        deepest = max(run.start + run.tokens for run in runs)
        return self._holding(sum(run.tokens for run in runs), len(runs), deepest)

    def all(self) -> list[Recorded]:
        """For up to `sequences` at once. The largest is first, since it sizes the scratch."""
        depths = {self._depth(1 << bits) for bits in range(self.context.bit_length() + 1)}
        counts = {
            _rounded(it) for it in range(1, min(self.chunk, self.sequences * self.context) + 1)
        }
        widths = {min(_rounded(it), self.sequences) for it in range(1, self.sequences + 1)}
        kinds = [(it, it) for it in widths] + [(it, 1) for it in counts]
        kinds += [(it, 2) for it in counts if it > 2 and self.sequences > 1]
        return sorted({self._holding(*it, depth) for it in kinds for depth in depths}, reverse=True)

    def _holding(self, count: int, runs: int, deepest: int) -> Recorded:
        depth = self._depth(deepest)
        if count == runs:
            return Recorded(PassShape(_rounded(count), 0, _rounded(count), depth), 0)
        tokens = min(_rounded(count) if count > 32 else power_above(max(count, 4)), self.chunk)
        # One sequence's drafts have their own shapes, since empty rows would cost them too much.
        is_alone = runs == 1 and tokens <= MOST_CHECKED
        tokens = min(tokens, _rounded(count)) if is_alone and count > 8 else tokens
        rows = 1 if is_alone else power_above(max(runs, self.sequences))
        singles = min(rows, tokens - 2) if rows > 1 else 0
        shape = PassShape(tokens, min(rows, tokens // 2) + 1, singles, depth)  # and the padding
        return Recorded(shape, rows if tokens > max(rows, MOST_CHECKED) else 0)

    def _depth(self, deepest: int) -> int:
        depth = _LEAST_DEPTH
        while depth < deepest:
            depth *= 4
        return min(depth, max(power_above(self.context), 128))


def _rounded(count: int) -> int:
    """Up, to one of two sizes an octave."""
    unit = max(power_above(count) // 4, 1)
    return -(-count // unit) * unit
