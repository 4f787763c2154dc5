"""Tuning by a clock that the test sets: only the checks really run."""

import anygemm as ag
from anygemm.measure.timing import Clock
from anygemm.tuner.subjects import gather
from anygemm.tuner.tuning_run import TuningRun
from tests.oracle import Sample, gaussian


class FakeClock(Clock):
    """Time passes only while something is timed: `cost(plan)` milliseconds a product."""

    def __init__(self, cost):
        self.cost, self.elapsed, self.timed = cost, 0.0, []

    def now(self):
        return self.elapsed

    def time(self, run):
        seconds = self.cost(run.plan) / 1000
        self.elapsed += seconds * run.count
        self.timed.append(run.plan)
        return seconds


def pair(device, m=1, n=32, k=256, format="Q8_0", layout=None):
    return gaussian(m, k), Sample.random(format, n, k).on(device, layout)


def tune_by(clock, device, pairs, seconds=0.1, layouts=False, precision=None, **options):
    problems = [ag.explain(x, w, device=device, precision=precision).problem for x, w in pairs]
    tuning_run = TuningRun(device, options.pop("progress", lambda _: None), clock=clock, **options)
    return tuning_run.run(gather((problem, layouts) for problem in problems), seconds)


def favouring(kernel):
    return FakeClock(lambda plan: 0.5 if plan.kernel == kernel else 1.0)
