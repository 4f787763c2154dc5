"""A tuning run: it shares the budget among problems, and keeps what they find.

A round compiles a few candidates of every problem at once and then times them all, so that the
device pauses, and must be warmed, only once a round.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import geometric_mean

from anygemm.core.errors import KernelError, OutOfMemoryError, SizeError, UnwritableFileError
from anygemm.core.op import Stored
from anygemm.measure.harness import Harness
from anygemm.measure.pipelines import Pipelines
from anygemm.measure.timing import ROUNDS, Clock, Stopwatch, is_gpu
from anygemm.measure.workloads import Matrix
from anygemm.planner.family import Choice
from anygemm.planner.table import Table, bucket_of
from anygemm.runtime.device import Device
from anygemm.runtime.internals import adopt_table, engine_of
from anygemm.runtime.table_store import save_table
from anygemm.tuner.layouts import LayoutContest
from anygemm.tuner.outcome import Tuned, TunedLayout, Tuning, title
from anygemm.tuner.priors import load_priors
from anygemm.tuner.search import Search
from anygemm.tuner.space import in_turn
from anygemm.tuner.subjects import Subject, in_batches

_NEW_FOR_A_THREAD = 3  # pipelines in a round
_LEAST_NEW, _MOST_NEW = 2, 8  # for one problem: few, so that it moves on from a better base soon
_COMPILING_SHARE = 0.7  # of the time left; the rest is for timing what was compiled
_BEFORE_LAYOUTS = 0.75  # of a batch's time
_PROGRESS_SECONDS = 1.0
_WARM_UP = 0.4  # seconds: short, since every round pays it, and rivals are timed in turn
_NO_TIME = "The time ran out. Give more seconds."


class TuningRun:
    def __init__(
        self,
        device: Device,
        progress: Callable[[str], None],
        refuted: bool = False,
        clock: Clock | None = None,
    ) -> None:
        self._device, self._engine, self._progress = device, engine_of(device), progress
        self._engine.refuse_while_recording("Tuning")
        self._caps, self._on_gpu = self._engine.caps, is_gpu(device)
        self._priors = load_priors(self._caps, refuted)
        self._stopwatch = Stopwatch(self._on_gpu, _WARM_UP, ROUNDS, clock or Clock())
        self._now = self._stopwatch.now
        self._pipelines = Pipelines(self._engine, self._now)
        self._searches: list[Search] = []  # of this batch
        self._products: list[Tuned] = []
        self._layouts: list[TunedLayout] = []
        self._skipped: list[tuple[str, str]] = []
        self._found = Table()
        self._start = self._told = self._now()
        self._seconds = 0.0

    def run(self, subjects: Sequence[Subject], seconds: float) -> Tuning:
        """Whatever ends it, Ctrl-C or a lost device, the champions so far are kept."""
        self._seconds, left = seconds, sum(len(subject.problems) for subject in subjects)
        self._progress(f"{left} product{'s' * (left != 1)} on {self._caps.name}, for {seconds:g} s")
        try:
            for batch in in_batches(subjects, self._caps, self._on_gpu):
                own = sum(len(subject.problems) for subject in batch)
                self._work(batch, (self._start + seconds - self._now()) * own / left)
                self._end_batch()
                left -= own
        except BaseException:
            tuning = self._keep()
            self._progress(f"stopped. {tuning.unsaved or tuning.ending}")
            raise
        return self._keep()

    def _work(self, batch: Sequence[Subject], seconds: float) -> None:
        start = self._now()
        deadline = start + seconds
        free = self._set_up(batch, deadline)
        if free:
            self._climb(start + seconds * _BEFORE_LAYOUTS)
            self._compare_layouts(free, deadline)
        self._climb(deadline)

    def _set_up(self, batch: Sequence[Subject], deadline: float) -> list[list[Search]]:
        """Start every search. Gives those of each weight whose layout is free."""
        plans = {it: self._engine.plan(it) for subject in batch for it in subject.problems}
        self._pipelines.start(plans.values())
        self._pipelines.finish(plans.values(), deadline)
        free, searches, matrices = [], [], dict[Stored, Matrix]()
        for subject in batch:
            own = []
            for problem in subject.problems:
                if self._now() > deadline or not self._pipelines.is_ready(plans[problem]):
                    self._skipped.append((title(problem), _NO_TIME))
                    continue
                try:
                    harness = Harness(self._device, problem, matrices)
                    tools = self._priors, harness, self._pipelines, self._stopwatch
                    own.append(Search(plans[problem], self._caps, *tools))
                except (KernelError, OutOfMemoryError, SizeError) as error:
                    self._skipped.append((title(problem), str(error)))
            searches += own
            if subject.free_layout and len(own) == len(subject.problems):
                free.append(own)
        for search in searches:
            if self._now() > deadline:
                self._skipped.append((title(search.problem), _NO_TIME))
            else:
                search.calibrate()
                self._searches.append(search)
        return free if self._now() < deadline else []

    def _climb(self, deadline: float) -> None:
        active = list(self._searches)
        while active and self._now() < deadline:
            # A slow product sits out while it has had much more than the others.
            active.sort(key=lambda search: search.spent)
            ample = active[0].spent + (deadline - self._now()) / len(active)
            turn = [search for search in active if search.spent <= ample]
            each = _NEW_FOR_A_THREAD * self._pipelines.threads // len(turn)
            each = min(max(each, _LEAST_NEW), _MOST_NEW)
            proposed = [search.propose(each, self._hints(search)) for search in turn]
            plans = [candidate.plan for candidate in in_turn(proposed)]
            self._pipelines.start(plans)
            self._pipelines.finish(plans, self._share_of_rest(deadline))
            for search, candidates in zip(turn, proposed, strict=True):
                before = self._now() - self._stopwatch.warming  # which serves them all
                if not search.race(candidates, deadline):
                    active.remove(search)  # it has nothing left to try, or no time
                search.spent += self._now() - self._stopwatch.warming - before
            self._tell()

    def _hints(self, search: Search) -> list[Choice]:
        """What has won on other shapes at this M. It is compiled already."""

        def kind(search: Search) -> tuple[object, ...]:
            return bucket_of(search.problem)._replace(n=0, k=0)

        splits = search.champion.choice.splits
        return [
            choice
            for other in self._searches
            if other.champion is not other.default and kind(other) == kind(search)
            for choice in (other.champion.choice, Choice(other.champion.choice.kernel, splits))
        ]

    def _compare_layouts(self, free: Sequence[list[Search]], deadline: float) -> None:
        contests = [LayoutContest(self._device, searches) for searches in free]
        plans = [plan for contest in contests for own in contest.plans.values() for plan in own]
        self._pipelines.start(plans)
        self._pipelines.finish(plans, self._share_of_rest(deadline))
        for contest in contests:
            if self._now() > deadline:
                return
            contest.upload(self._pipelines)
        for contest in contests:
            if decided := contest.decide(self._stopwatch, deadline):
                self._layouts.append(decided[0])
                self._found = self._found.updated(decided[1])

    def _share_of_rest(self, deadline: float) -> float:
        return self._now() + (deadline - self._now()) * _COMPILING_SHARE

    def _tell(self) -> None:
        if self._now() - self._told >= _PROGRESS_SECONDS:
            self._told = self._now()
            so_far = [*self._products, *(search.outcome() for search in self._searches)]
            self._progress(
                f"{self._told - self._start:.0f} of {self._seconds:g} s, "
                f"{sum(it.timed for it in so_far)} candidates timed, "
                f"mean gain {geometric_mean(it.gain for it in so_far):.2f}x"
            )

    def _end_batch(self) -> None:
        won = [search for search in self._searches if search.champion is not search.default]
        self._found = self._found.updated(Table.of((it.problem, it.champion.choice) for it in won))
        searches, self._searches = self._searches, []
        self._products += [search.outcome() for search in searches]

    def _keep(self) -> Tuning:
        self._end_batch()
        self._pipelines.close(kept=[product.plan for product in self._products])
        path: Path | None = None
        unsaved = None
        if self._found.entries:
            adopt_table(self._device, self._found)
            try:
                path = save_table(self._caps, self._found)
            except UnwritableFileError as error:
                unsaved = str(error)
        results = tuple(self._products), tuple(self._layouts), tuple(self._skipped)
        return Tuning(*results, self._now() - self._start, path, unsaved)
