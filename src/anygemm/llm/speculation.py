"""Drafts: guesses at a request's next tokens, which one pass then checks together.

A request keeps score of its guesses, and drafts only as many as should pay. That goes by counts and
never by the clock, so a seed repeats its passes as well as its answer.
"""

from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

from anygemm.core.caps import Caps
from anygemm.llm.network import Network
from anygemm.llm.request import Request
from anygemm.llm.scheduler import Scheduler
from anygemm.planner.devices import builds_fragments

# By the length of the n-gram that matched, the odds of its next token before any is seen.
_NGRAM_ODDS = {2: 0.25, 3: 0.4, 4: 0.5, 6: 0.6, 8: 0.7, 12: 0.85}
_MODEL_ODDS = 0.8
_PRIOR_GUESSES = 4  # what those odds count for
_MEMORY = 0.98  # of a score, from one pass to the next, so that drafting is tried again
_LEAST_GAIN = 1.1
_COUNTS = (1, 3, 7, 11, 15)  # with the token before them, they fill a recorded pass
_LONGEST = max(_COUNTS)


class PassCost(NamedTuple):
    """The time of a pass with drafts, where a plain step of one token takes 1."""

    fixed: float
    each: float  # token

    @staticmethod
    def on(caps: Caps) -> "PassCost":
        """From passes of 1, 8 and 16 tokens on an H200, with and without its own kernels.

        A pass with drafts also keeps itself and the next from running ahead.
        """
        if builds_fragments(caps):
            return PassCost(1.5, 0.03)
        return PassCost(0.5, 0.6) if caps.kind == "cpu" else PassCost(0.9, 0.25)

    def best_count(self, odds: list[float], sequences: int, drafting: float = 0.0) -> int:
        """Each of `odds` is a draft's, if those before it are right. One costs `drafting`."""
        step = 1 + self.each * (sequences - 1)
        best, best_gain, tokens, reached = 0, _LEAST_GAIN, 1.0, 1.0
        for count, chance in enumerate(odds, 1):
            reached *= chance
            tokens += reached
            checking = self.fixed + self.each * max(sequences * (count + 1), 4)
            gain = tokens * step / (checking + sequences * count * drafting)
            if gain > best_gain and (count in _COUNTS or count == len(odds)):
                best, best_gain = count, gain
        return best


@dataclass
class _Score:
    prior: float
    right: float = 0.0
    guesses: float = 0.0

    @property
    def odds(self) -> float:
        return (self.right + self.prior * _PRIOR_GUESSES) / (self.guesses + _PRIOR_GUESSES)

    def fade(self) -> None:
        self.right, self.guesses = self.right * _MEMORY, self.guesses * _MEMORY


class _Guess(NamedTuple):
    start: int
    ids: list[int]
    scores: list[_Score]  # that each counts toward

    def settle(self, ids: list[int]) -> None:
        for found, guessed, score in zip(ids[self.start :], self.ids, self.scores, strict=False):
            score.guesses += 1
            score.right += found == guessed
            if found != guessed:
                return


class NgramDrafter:
    """What followed the last time that the sequence ended like this.

    A guess is scored even when it is not drafted, so backing off and coming back cost no pass.
    """

    def __init__(self, cost: PassCost) -> None:
        self._cost, self._guess = cost, _Guess(0, [], [])
        self._text = ""  # a character for each token, since `str.rfind` is fast
        self._scores = {length: _Score(odds) for length, odds in _NGRAM_ODDS.items()}
        self._by_length = [
            self._scores[max(it for it in _NGRAM_ODDS if it <= max(length, min(_NGRAM_ODDS)))]
            for length in range(max(_NGRAM_ODDS) + _LONGEST)
        ]

    def __call__(self, request: Request, most: int, sequences: int) -> list[int]:
        if len(request.ids) > len(self._text):
            self._guess.settle(request.ids)
            self._guess = self._next_guess(request.ids)
        _, guessed, scores = self._guess
        odds = [it.odds for it in scores[: min(most, _LONGEST)]]
        return guessed[: self._cost.best_count(odds, sequences)]

    def is_keen(self, request: Request, most: int, sequences: int) -> bool:
        return bool(self(request, most, sequences))

    def _next_guess(self, ids: list[int]) -> _Guess:
        matched, after = 0, len(ids) - 1
        text = self._text = self._text + "".join(map(chr, ids[len(self._text) :]))
        for length in _NGRAM_ODDS:
            if (found := text.rfind(text[-length:], 0, after)) < 0:
                break
            matched, after = length, found + length
        if not matched:
            return _Guess(0, [], [])
        self._scores[matched].fade()
        guessed = (ids[after : after + _LONGEST] * _LONGEST)[:_LONGEST]  # it may run into itself
        return _Guess(len(ids), guessed, self._by_length[matched:])


class ModelDrafter:
    """A smaller model's answer. It draws with the same noise, so the two agree often."""

    def __init__(self, network: Network, model: Scheduler) -> None:
        self._cost, self._model = PassCost.on(network.caps), model
        self._drafting = _step_ratio(model.network, network)
        self._known = min(network.vocabulary, model.network.vocabulary)  # one may be padded more
        self._score, self._guess = _Score(_MODEL_ODDS), _Guess(0, [], [])

    def __call__(self, request: Request, most: int, sequences: int) -> list[int]:
        ids, score = request.ids, self._score
        count = self._count(ids, most, sequences)
        guessed = self._answer(request, count) if count and max(ids) < self._known else []
        self._guess = _Guess(len(ids), guessed, [score] * count)
        return guessed

    def is_keen(self, request: Request, most: int, sequences: int) -> bool:
        return bool(self._count(request.ids, most, sequences))

    def _count(self, ids: list[int], most: int, sequences: int) -> int:
        self._guess.settle(ids)
        self._guess = _Guess(0, [], [])
        self._score.fade()
        most = min(most, self._model.network.context + 1 - len(ids))
        return self._cost.best_count([self._score.odds] * most, sequences, self._drafting)

    def _answer(self, request: Request, count: int) -> list[int]:
        own = Request(request.ids.copy(), request.sampling, request.key, len(request.ids) + count)
        own.prompt_length = request.prompt_length
        try:
            self._model.submit(own)
            self._model.advance(own, own.end)
        finally:
            own.is_cancelled = True
        if own.error:
            raise own.error
        return list(takewhile(lambda id: id < self._known, own.ids[len(request.ids) :]))


def _step_ratio(draft: Network, model: Network) -> float:
    """A step of the one over a step of the other. A third of a GPU's goes on dispatches."""
    by_bytes, by_tensors = draft.weight_bytes / model.weight_bytes, draft.tensors / model.tensors
    return by_bytes if model.caps.kind == "cpu" else (2 * by_bytes + by_tensors) / 3
