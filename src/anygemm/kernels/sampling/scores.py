"""`scores`: the pass before `sample`, spread over the device. It needs nothing optional.

A workgroup edits and masks a slice of one draw's logits, and writes each score with and without its
noise. The tokens of one invocation are a *block*, and it also writes their largest score.
"""

from dataclasses import dataclass

from anygemm.core.ops.sample import FLOATS, HEADER, INTEGERS, MIXERS
from anygemm.kernels.elementwise.functions import INFINITY, from_bits, larger, log, log_of_one_plus
from anygemm.lang import (
    Builder,
    Program,
    Value,
    Var,
    barrier,
    f32,
    loop,
    minimum,
    select,
    u32,
    when,
)

LANES, BLOCK = 128, 16
SLICE = LANES * BLOCK
SLICE_FLOATS = 2 * SLICE + LANES  # in scratch


class Operands:
    """One draw's settings, its logits, and its part of scratch."""

    def __init__(self, b: Builder, *, writes_scratch: bool) -> None:
        self._logits, self.words = b.buffer("logits", f32), b.buffer("draws", u32)
        self.scratch = b.buffer("scratch", f32, writable=writes_scratch)
        self.number, self.vocabulary = b.param("first") + b.workgroup[1], b.param("vocabulary")
        self.scores_at = b.workgroup[1] * b.param("slices") * SLICE_FLOATS
        self.noisy_at = self.scores_at + b.param("slices") * SLICE
        self.maxima_at = self.noisy_at + b.param("slices") * SLICE
        self._row = b.param("logits_offset") + self["row"] * b.param("logits_row_stride")

    def __getitem__(self, name: str) -> Value:
        word = self.words[self.number * HEADER + (INTEGERS + FLOATS).index(name)]
        return word.bitcast(f32) if name in FLOATS else word

    def logit(self, id: Value) -> Value:
        return self._logits[self._row + id]


@dataclass(frozen=True)
class ScoresKernel:
    """The grid is (slices, draws, 1)."""

    name = "scores"

    def program(self) -> Program:
        with Builder(self.name, LANES) as b:
            draw, held = Operands(b, writes_scratch=True), b.shared("held", f32, SLICE)
            first, never = b.workgroup[0] * SLICE, from_bits(INFINITY | 1 << 31)
            for at in (b.invocation + i * LANES for i in range(BLOCK)):
                held[at] = draw.logit(minimum(first + at, draw.vocabulary - 1))
            barrier()
            with loop(b.invocation, draw["edits"], LANES) as edit:
                id, penalty, bias = (draw.words[draw["edits_at"] + edit * 3 + i] for i in range(3))
                with when(id - first < SLICE):
                    old, by = held[id - first], penalty.bitcast(f32)
                    held[id - first] = select(old > 0.0, old / by, old * by) + bias.bitcast(f32)
            barrier()
            mask_at, low, high = draw["mask_at"], draw["key_low"], draw["key_high"]
            # A temperature below 1 shrinks the noise instead, so that nothing overflows.
            scale, noise, best = minimum(draw["coldness"], 1.0), draw["noise"], Var(never)
            with loop(b.invocation, SLICE, LANES) as at:
                id = first + at
                score = Var(select(id < draw.vocabulary, held[at], never))
                with when(mask_at.ne(0) & (id < draw.vocabulary)):
                    allowed = draw.words[mask_at + (id >> 5)] >> (id & 31) & 1
                    score.value = select(allowed.ne(0), score.value, never)
                gumbel = _gumbel(mixed(mixed(id + low) ^ high))
                draw.scratch[draw.scores_at + id] = score.value
                draw.scratch[draw.noisy_at + id] = score.value * scale + gumbel * noise
                best.value = larger(best.value, score.value)
            draw.scratch[draw.maxima_at + b.workgroup[0] * LANES + b.invocation] = best.value
        return b.program


def mixed(word: Value) -> Value:
    for shift, factor in MIXERS:
        word = (word ^ word >> shift) * factor
    return word


def _gumbel(bits: Value) -> Value:
    """Small words give the large values, since a float holds all their bits."""
    uniform = minimum((bits.to(f32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    return -log(-log_of_one_plus(-uniform))
