"""How an answer's tokens are chosen, and the device's part in that."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from numbers import Integral, Real
from typing import Any

import numpy as np

from anygemm.core.errors import ArgumentError
from anygemm.core.op import F32, I32, Array, TensorSpec
from anygemm.core.ops.elementwise import Elementwise
from anygemm.core.ops.sample import EDIT, MOST_LOGPROBS, RESULT, Draw, Sample, packed
from anygemm.core.terms import Call, Number, Read
from anygemm.core.views import View
from anygemm.runtime.engine import Engine
from anygemm.runtime.pool import Allocation

Results = Callable[[], Array]
"""Waits for some draws, and gives a row for each, as `RESULT` says."""

_REPEAT_WINDOW = 64  # tokens, as in llama.cpp
_MOST = 1e30  # of a penalty or a bias, so that no score overflows
_RANGES = {
    "temperature": (0, np.finfo(float).max, "from 0 (greedy) up"),
    "top_p": (0, 1, "from 0 (greedy) to 1 (no limit)"),
    "min_p": (0, 1, "from 0 (no limit) to 1"),
    "repeat_penalty": (1 / _MOST, _MOST, "above 0, where 1 is none"),
    "presence_penalty": (-_MOST, _MOST, "such as 0.5, where 0 is none"),
    "frequency_penalty": (-_MOST, _MOST, "such as 0.5, where 0 is none"),
}


def check_count(name: str, value: Any, least: int, most: int | None = None) -> int:
    is_whole = isinstance(value, Integral) and not isinstance(value, bool)
    if not is_whole or not least <= int(value) <= (most or math.inf):
        limits = f"from {least} to {most}" if most else f"from {least} up"
        raise ArgumentError(f"{name} is a whole number {limits}, and got {value!r:.40}.")
    return int(value)


@dataclass(frozen=True)
class Sampling:
    """Penalties and biases apply first, then temperature, top-k, top-p and min-p."""

    temperature: float = 0.8
    top_k: int = 40
    top_p: float = 0.95
    min_p: float = 0.0
    repeat_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    logprobs: int | None = None

    def __post_init__(self) -> None:
        """Numbers become Python's own, since NumPy's narrow ones overflow in arithmetic."""
        own = vars(self)
        for name, limits in _RANGES.items():
            own[name] = _real(name, own[name], *limits)
        own["top_k"] = check_count("top_k", self.top_k, 0)
        if self.logprobs is not None:
            own["logprobs"] = check_count("logprobs", self.logprobs, 0, MOST_LOGPROBS)
        if not isinstance(self.logit_bias, Mapping | None):
            raise ArgumentError(
                f"logit_bias maps token ids to numbers, and got {self.logit_bias!r:.40}."
            )
        own["logit_bias"] = {
            check_count("A key of logit_bias", id, 0): _real(
                "A value of logit_bias", bias, -math.inf, _MOST, "such as 2.5, or -inf to ban"
            )
            for id, bias in (self.logit_bias or {}).items()
        }

    @property
    def has_edits(self) -> bool:
        counts = self.presence_penalty or self.frequency_penalty
        return bool(counts or self.logit_bias or self.repeat_penalty != 1)

    def check_ids(self, vocabulary: int) -> None:
        if (id := max(self.logit_bias or [0])) >= vocabulary:
            raise ArgumentError(
                f"logit_bias names the id {id}, and the vocabulary is 0 to {vocabulary - 1}."
            )

    def draw(self, row: int, key: int, edits: Array | None, mask: bytes | None) -> Draw:
        limits = self.temperature, self.top_k, self.top_p, self.min_p
        return Draw(row, key, *limits, edits, mask, self.logprobs)

    def edits(self, ids: Sequence[int], prompt_length: int) -> Array:
        """For the token after `ids`. Presence and frequency count only the answer's."""
        biases, counts = self.logit_bias or {}, self.presence_penalty or self.frequency_penalty
        recent = ids[-_REPEAT_WINDOW:] if self.repeat_penalty != 1 else []
        answered = ids[prompt_length:] if counts else []
        found, places = np.unique([*recent, *answered, *biases], return_inverse=True)
        of_recent, of_answer, of_biases = np.split(places, np.cumsum([len(recent), len(answered)]))
        times = np.bincount(of_answer, minlength=len(found))
        edits = np.empty(len(found), EDIT)
        edits["id"], edits["penalty"] = found, 1
        edits["penalty"][of_recent] = self.repeat_penalty
        edits["bias"] = -self.presence_penalty * (times > 0) - self.frequency_penalty * times
        edits["bias"][of_biases] += [it if it > -_MOST else -np.inf for it in biases.values()]
        return edits


def _real(name: str, value: Any, least: float, most: float, words: str) -> float:
    is_real = isinstance(value, Real) and not isinstance(value, bool)
    number = value.item() if isinstance(value, np.generic) else value
    if not is_real or not least <= number <= float(most):
        raise ArgumentError(f"{name} is a number {words}, and got {value!r:.40}.")
    return float(number)


class Sampler:
    """Draws from logits that are on the device, or that queued work will put there."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._count = engine, 0
        self._memory: dict[str, Allocation] = {}

    def start(self, logits: Allocation, spec: TensorSpec, draws: Sequence[Draw]) -> Results:
        """The results must be asked for before the next draws start, or never."""
        engine, memory, words, self._count = self._engine, self._memory, packed(draws), len(draws)
        found = np.empty((len(draws), RESULT), F32)
        for name, nbytes in (("draws", words.nbytes), ("y", found.nbytes)):
            if name not in memory or memory[name].nbytes < nbytes:
                memory[name] = engine.allocate(4 * nbytes)
        op = Sample(spec, len(draws), memory["draws"].nbytes // 4)
        with engine:
            engine.backend.write(memory["draws"].buffer, 0, words.view(np.uint8))
            engine.run(op, {"logits": logits, **memory})
            finish = engine.backend.start_read(memory["y"].buffer, 0, found.ravel().view(np.uint8))

        def results() -> Array:
            with engine:
                finish()
            return found

        return results

    def pass_on(self, ids: Allocation, first: int) -> None:
        """Write the last draws' ids there, with no word to the host. A failed draw gives 0."""
        self._engine.run(_passing_on(self._count, first), {"y": ids, "x0": self._memory["y"]})

    def prepare(self, most: int) -> None:
        """Compile and check whatever `pass_on` can need after so many draws."""
        for count, first in product(range(1, most + 1), range(4)):  # places may align or not
            op = _passing_on(count, first)
            self._engine.prepare([op])
            self._engine.sound_plan(op)


@lru_cache(maxsize=1024)
def _passing_on(count: int, first: int) -> Elementwise:
    ids, drawn = View((count,), (1,), first), View((count,), (RESULT,), 0)
    term = Call("maximum", (Call("to_i32", (Read(0),)), Number(0, is_float=False)))
    return Elementwise(TensorSpec(ids, I32), (TensorSpec(drawn, F32),), term)
