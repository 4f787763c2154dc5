"""One problem's search. Its champion is always checked and confirmed, so it can stop any time."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from statistics import median
from typing import Any, NamedTuple

from anygemm.core.caps import Caps
from anygemm.core.errors import (
    DeviceError,
    DeviceLostError,
    KernelError,
    OutOfMemoryError,
    SizeError,
    warn_caller,
)
from anygemm.core.plan import Plan
from anygemm.kernels.base import Config
from anygemm.measure.harness import Harness
from anygemm.measure.pipelines import Pipelines
from anygemm.measure.timing import ROUNDS, Stopwatch, beats
from anygemm.planner.choose import plan_choice
from anygemm.planner.family import Choice
from anygemm.tuner.outcome import Tuned, title
from anygemm.tuner.priors import Priors
from anygemm.tuner.space import Space, in_turn

_FINALISTS = 2  # new ones in a round
_LEAST_STEP = 1.01  # over a champion that has itself beaten the default
_HOPELESS = 1.2  # times the champion's time: no third sample is taken
_FAR_BEHIND = 1.5  # a kernel's other starts are not worth compiling
_MOST_BASES = 4  # the fastest choices of a kernel; the search ends when none has a new neighbour


class Candidate(NamedTuple):
    choice: Choice
    plan: Plan[Any]


class Search:
    """Best first: it tries the neighbours of the fastest choices, and other starts beside them."""

    def __init__(
        self,
        default: Plan[Any],
        caps: Caps,
        priors: Priors,
        harness: Harness,
        pipelines: Pipelines,
        stopwatch: Stopwatch,
    ) -> None:
        self.problem, self.harness, self._caps = default.problem, harness, caps
        self._pipelines, self._stopwatch = pipelines, stopwatch
        choice = Choice(default.chosen, default.splits)
        self.default = self.champion = Candidate(choice, default)
        self._space = Space(self.problem, caps, priors, choice)
        self._starts = self._space.starts()
        self._neighbours: dict[Choice, list[Choice]] = {}
        self._plans: dict[Choice, Plan[Any]] = {}
        self._seen = {choice}  # by the splits that a plan really has
        self._scores = {choice: 1.0}  # times, as multiples of the default's
        self._timed, self._rejected = 0, Counter[str]()

        if error := pipelines.failure(default):
            raise KernelError(f"Its default kernel does not build: {error}")
        self.most_spilled = pipelines.spilled(default)
        self.is_right = harness.is_right(default)
        if not self.is_right:
            warn_caller(
                f"The kernel {default.kernel!r} gives a wrong result for {title(self.problem)} on "
                f"{caps.name}. Any right one will replace it. Please report this.",
                RuntimeWarning,
            )
        self._default_is_right = self.is_right
        self.count, self.spent = 1, 0.0
        self._seconds = 0.0, 0.0  # of the default and the champion, timed in turn

    def calibrate(self) -> None:
        """Time the default, and find how many runs make a sample."""
        watch, plan = self._stopwatch, self.default.plan
        once, copies = self.harness.record(plan, 1), self.harness.copies
        rough = self.harness.record(plan, watch.repeats(watch.clock.time(once), copies))
        seconds = watch.sample(rough)
        self.count, self._seconds = watch.repeats(seconds, copies), (seconds, seconds)

    def outcome(self) -> Tuned:
        plans = self.default.plan, self.champion.plan
        return Tuned(*plans, *self._seconds, self._timed, dict(self._rejected))

    def propose(self, most_new: int, hints: Sequence[Choice]) -> list[Candidate]:
        """Candidates to try next. Those that need no new pipeline are cheap, so more may come."""
        chosen: dict[Choice, Candidate] = {}
        new: set[Config] = set()
        for choice in self._promising(hints):
            if choice in self._seen:
                continue
            if choice not in self._plans:
                self._plans[choice] = plan_choice(self.problem, self._caps, choice, "tuned", {})
            plan = self._plans[choice]
            key = Choice(choice.kernel, plan.splits)
            if key in self._seen or key in chosen:
                continue
            if choice.kernel not in new and not self._pipelines.has(plan):
                if len(new) == most_new:
                    break
                new.add(choice.kernel)
            chosen[key] = Candidate(choice, plan)
            if len(chosen) == 4 * most_new:
                break
        return list(chosen.values())

    def race(self, candidates: Sequence[Candidate], deadline: float) -> int:
        """Time those that are compiled, and hold finals for the best. Gives how many were tried."""
        watch, tried = self._stopwatch, 0
        finals = (ROUNDS + 1) * 3 * self.count * self._seconds[0]
        control, challengers = 0.0, []
        for candidate in candidates:
            if watch.now() + finals > deadline:
                break
            if not self._pipelines.is_ready(candidate.plan):
                continue
            self._seen.add(Choice(candidate.choice.kernel, candidate.plan.splits))
            tried += 1
            if self._pipelines.failure(candidate.plan):
                self._rejected["fail"] += 1
            elif self._pipelines.spilled(candidate.plan) > self.most_spilled:
                self._rejected["spill"] += 1
            else:
                # Clocks drift between rounds, so times count only beside the champion's.
                control = control or self._screen(self.champion, float("inf"))
                with self._rejecting(candidate):
                    ratio = self._screen(candidate, _HOPELESS * control) / control
                    self._scores[candidate.choice] = ratio * self._scores[self.champion.choice]
                    self._timed += 1
                    if ratio * _LEAST_STEP < 1 or not self.is_right:
                        challengers.append(candidate)
        challengers.sort(key=lambda it: self._scores[it.choice])
        if finalists := list(islice(self._right_ones(challengers, deadline), _FINALISTS)):
            self._hold_finals(finalists)
        return tried

    def _promising(self, hints: Sequence[Choice]) -> Iterator[Choice]:
        ranked = sorted(self._scores, key=self._scores.__getitem__)
        by_kernel: dict[str, list[Choice]] = {}
        for choice in ranked:
            by_kernel.setdefault(choice.kernel.name, []).append(choice)
        limit = _FAR_BEHIND * self._scores[ranked[0]] if self.is_right else float("inf")
        behind = {name for name, own in by_kernel.items() if self._scores[own[0]] > limit}
        bases = in_turn(
            [own[:_MOST_BASES] for name, own in by_kernel.items() if name not in behind]
        )
        starts = [
            it for it in self._starts if it.kernel.name not in behind and it not in self._seen
        ]

        yield from filter(self._space.allows, hints)
        yield from in_turn([starts, [it for it in self._around(bases[0]) if it not in self._seen]])
        for base in bases[1:]:
            yield from self._around(base)

    def _around(self, choice: Choice) -> list[Choice]:
        if choice not in self._neighbours:
            self._neighbours[choice] = self._space.neighbours(choice)
        return self._neighbours[choice]

    def _screen(self, candidate: Candidate, hopeless: float) -> float:
        run = self.harness.record(candidate.plan, self.count)
        # A driver may finish building a pipeline in its first run.
        best = min(self._stopwatch.sample(run), self._stopwatch.sample(run))
        return best if best > hopeless else min(best, self._stopwatch.sample(run))

    def _right_ones(self, challengers: Sequence[Candidate], deadline: float) -> Iterator[Candidate]:
        """Only a candidate that might win is checked, since that takes a download."""
        for number, candidate in enumerate(challengers):
            if number and self._stopwatch.now() > deadline:
                return
            right = False
            with self._rejecting(candidate):
                if not (right := self.harness.is_right(candidate.plan)):
                    self._reject(candidate, "wrong")
            if right:
                yield candidate

    def _hold_finals(self, finalists: Sequence[Candidate]) -> None:
        entrants = {it.choice: it for it in (self.default, self.champion, *finalists)}
        runs = [self.harness.record(it.plan, self.count) for it in entrants.values()]
        samples = dict(zip(entrants, self._stopwatch.samples(runs), strict=True))
        default, champion = samples[self.default.choice], samples[self.champion.choice]
        self._scores |= {choice: median(own) / median(default) for choice, own in samples.items()}
        winners = [
            it
            for it in finalists
            if (not self._default_is_right or beats(samples[it.choice], default))
            and (not self.is_right or beats(samples[it.choice], champion, _LEAST_STEP))
        ]
        if winners:
            self.champion = min(winners, key=lambda it: self._scores[it.choice])
            self.is_right = True
        self._seconds = median(default), median(samples[self.champion.choice])

    @contextmanager
    def _rejecting(self, candidate: Candidate) -> Iterator[None]:
        try:
            yield
        except DeviceLostError:
            raise
        except (DeviceError, OutOfMemoryError, SizeError):
            self._reject(candidate, "fail")

    def _reject(self, candidate: Candidate, why: str) -> None:
        self._scores.pop(candidate.choice, None)
        self._rejected[why] += 1
