"""One sequence as it grows, token by token."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

from anygemm.core.errors import ArgumentError, Error, FormatError
from anygemm.core.op import Array
from anygemm.core.ops.sample import Draw
from anygemm.llm.sampling import Sampling
from anygemm.llm.text.grammar import Constraint

FinishReason = Literal["stop", "length"]

_WORDS = (1 << 64) - 1


class Drafter(Protocol):
    """It is told the most drafts that may be, and how many sequences share the pass."""

    def __call__(self, request: "Request", most: int, sequences: int) -> list[int]:
        """Guesses at a request's next tokens."""

    def is_keen(self, request: "Request", most: int, sequences: int) -> bool:
        """Whether it expects to draft after the token that is being drawn."""


class Logprob(NamedTuple):
    """A token's natural logarithm of probability, before any penalty, limit or temperature."""

    id: int
    logprob: float
    top: dict[int, float]  # the likeliest tokens in its place, likeliest first


@dataclass(eq=False)
class Request:
    """The scheduler only appends to it, so any thread may read it or set `is_cancelled`."""

    ids: list[int]  # the prompt, and then the answer
    sampling: Sampling
    key: int  # 64 random bits
    end: int  # the length at which it is cut off
    stops: Collection[int] = ()
    constraint: Constraint | None = None
    drafter: Drafter | None = None
    horizon: float = math.inf  # the length at which it waits for its reader
    logprobs: list[Logprob] = field(default_factory=list)
    cached: int | None = None  # tokens of the prompt that did not have to run
    drafted: int = 0
    accepted: int = 0
    stop: int | None = None  # the token that ended it, which `ids` lacks
    is_cancelled: bool = False
    error: Exception | None = None

    def __post_init__(self) -> None:
        self.prompt_length = len(self.ids)

    @property
    def finish_reason(self) -> FinishReason | None:
        if self.stop is not None:
            return "stop"
        return "length" if len(self.ids) >= self.end else None

    @property
    def is_over(self) -> bool:
        return bool(self.is_cancelled or self.error or self.finish_reason)

    def draws(self, row: int, drafts: list[int]) -> Iterator[Draw]:
        """For the next token, and for the one after each draft as if that had been drawn.

        A position's noise is the same however it is reached, so drafts change no answer.
        """
        sampling, masks = self.sampling, None
        if self.constraint:
            try:
                masks = self.constraint.masks(self.ids[self.prompt_length :], drafts)
            except Error as error:
                self.error = error
        for at in range(len(drafts) + 1):
            edits = None
            if sampling.has_edits:
                edits = sampling.edits(self.ids + drafts[:at], self.prompt_length)
            mask = masks[at] if masks and at < len(masks) else None
            yield sampling.draw(row + at, _split_mix(self.key, len(self.ids) + at), edits, mask)

    def take(self, results: Array, drafts: Sequence[int]) -> None:
        """The results of `draws`, as far as the first that differs from its draft."""
        self.drafted += len(drafts)
        for at, drawn in enumerate(results[:, 0].tolist()):
            if self.is_over:
                return
            if (id := int(drawn)) < 0:
                self.error = self._no_token(float(results[at, 1]))
            elif id in self.stops:
                self.stop = id
            else:
                if (count := self.sampling.logprobs) is not None:
                    (_, own), *top = results[at].reshape(-1, 2)[: count + 1].tolist()
                    entry = Logprob(id, own, {int(k): it for k, it in top if it > -1e38})
                    self.logprobs[len(self.ids) - self.prompt_length :] = [entry]
                self.ids.append(id)
            if at == len(drafts) or id != drafts[at]:
                return
            self.accepted += 1

    def _no_token(self, best: float) -> Exception:
        if best < 0 and self.sampling.logit_bias:
            return ArgumentError("logit_bias bans every token that could come next. Ban fewer.")
        return FormatError(
            "The model's logits are not finite. Either its file is damaged, or its queries, keys "
            "or values pass the range of f16. Try another file of this model."
        )


def _split_mix(key: int, position: int) -> int:
    """SplitMix64's output at a position."""
    word = key + position * 0x9E3779B97F4A7C15 & _WORDS
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 & _WORDS
    word = (word ^ word >> 27) * 0x94D049BB133111EB & _WORDS
    return word ^ word >> 31
