"""Choosing a weight's layout, over all of its M together."""

from collections.abc import Sequence
from contextlib import suppress
from statistics import geometric_mean, median

from anygemm.core.errors import OutOfMemoryError, SizeError
from anygemm.core.ops.matmul import Matmul
from anygemm.core.plan import Plan
from anygemm.formats import FORMATS
from anygemm.layouts import LAYOUTS
from anygemm.measure.pipelines import Pipelines
from anygemm.measure.timing import Stopwatch, beats
from anygemm.planner.choose import choice_refusal, plan_choice
from anygemm.planner.storage import plan_storage
from anygemm.planner.table import Shape, Table
from anygemm.runtime.device import Device
from anygemm.runtime.internals import engine_of
from anygemm.tuner.outcome import TunedLayout
from anygemm.tuner.search import Search

_MOST_LOSS = 1.1  # at any one M


class LayoutContest:
    """Every layout runs each M's champion, against the layout that an upload would get now."""

    def __init__(self, device: Device, searches: Sequence[Search]) -> None:
        self._searches = searches
        self._choices = [search.champion.choice for search in searches]
        engine, w = engine_of(device), searches[0].problem.w
        caps, format = engine.caps, FORMATS[w.format]
        self._shape = Shape(w.format, w.n, w.k)
        self._default = plan_storage(format, w.n, w.k, None, caps, engine.table).layout
        self._stored = {}
        self.plans: dict[str, list[Plan[Matmul]]] = {}
        for layout in LAYOUTS:
            with suppress(SizeError):
                self._stored[layout] = stored = plan_storage(format, w.n, w.k, layout, caps)
                problems = [search.problem._replace(w=stored) for search in searches]
                pairs = list(zip(problems, self._choices, strict=True))
                if not any(choice_refusal(choice, problem, caps) for problem, choice in pairs):
                    self.plans[layout] = [plan_choice(p, caps, c, "tuned", {}) for p, c in pairs]

    def upload(self, pipelines: Pipelines) -> None:
        """Give each layout that compiled well its copies, and drop the others."""
        for layout, plans in list(self.plans.items()):
            fit = all(
                pipelines.is_ready(plan)
                and not pipelines.failure(plan)
                and (layout == self._default or pipelines.spilled(plan) <= search.most_spilled)
                for search, plan in zip(self._searches, plans, strict=True)
            )
            with suppress(OutOfMemoryError):
                if fit:
                    self._searches[0].harness.matrix(self._stored[layout])
                    continue
            del self.plans[layout]

    def decide(self, stopwatch: Stopwatch, deadline: float) -> tuple[TunedLayout, Table] | None:
        """The outcome and what it adds to the table; None if there was no contest."""
        if self._default not in self.plans or len(self.plans) < 2:
            return None
        samples: dict[str, list[list[float]]] = {layout: [] for layout in self.plans}  # by M
        for at, search in enumerate(self._searches):
            if stopwatch.now() > deadline:
                return None
            runs = [search.harness.record(plans[at], search.count) for plans in self.plans.values()]
            for own, timed in zip(samples.values(), stopwatch.samples(runs), strict=True):
                own.append(timed)
        overall = {
            layout: [geometric_mean(turn) for turn in zip(*own, strict=True)]
            for layout, own in samples.items()
        }
        default = overall[self._default]
        speeds = {layout: median(default) / median(own) for layout, own in overall.items()}
        for layout in sorted(speeds, key=speeds.__getitem__, reverse=True):
            by_m = zip(samples[layout], samples[self._default], strict=True)
            checks = list(zip(self._searches, self.plans[layout], strict=True))
            if (
                beats(overall[layout], default)
                and all(median(own) <= _MOST_LOSS * median(rival) for own, rival in by_m)
                and all(search.harness.is_right(plan) for search, plan in checks)
            ):
                problems = (plan.problem for plan in self.plans[layout])
                entries = Table.of(zip(problems, self._choices, strict=True)).entries
                outcome = TunedLayout(*self._shape, self._default, layout, speeds)
                return outcome, Table(entries, {self._shape: layout})
        return TunedLayout(*self._shape, self._default, self._default, speeds), Table()
