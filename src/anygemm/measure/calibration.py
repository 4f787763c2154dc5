"""Calibration: a GPU whose costs nobody has measured times the few choices that serve every shape.

One op stands for each range of sizes. A first round tries its kernels under two register budgets,
which pick their tiles. A second tries the winner at other subgroup sizes, and in the other layout.
"""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from math import inf
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

import numpy as np

from anygemm import planner
from anygemm.core.caps import Lead
from anygemm.core.errors import KernelError, OutOfMemoryError, SizeError, warn_caller
from anygemm.core.op import Precision, Stored
from anygemm.core.ops.matmul import Matmul, QuantizedMatmul, RmsNorm, Strided
from anygemm.core.plan import Plan
from anygemm.core.progress import Progress
from anygemm.formats import FORMATS
from anygemm.measure.harness import Harness
from anygemm.measure.pipelines import Pipelines
from anygemm.measure.timing import Clock, Stopwatch, is_gpu
from anygemm.measure.workloads import Matrix
from anygemm.ops.conv import conv2d
from anygemm.ops.explain import explain
from anygemm.planner.families import family_of
from anygemm.planner.storage import plan_storage
from anygemm.runtime import calibrations, settings
from anygemm.runtime.calibrations import Calibration
from anygemm.runtime.device import Device
from anygemm.runtime.internals import caps_of, engine_of

# Seconds from the start by which each round must have compiled, and have been timed. The rest of
# the 15 is for checks, and for a step that has begun.
_DEADLINES = (7.0, 9.5), (11.5, 13.0)
_GAIN = 1.05  # by which a choice must beat the rules', since one shape stands for many
_HOPELESS = 1.5  # times the fastest, in a first sample
_MOST_MISMATCH = 32  # between the tokens and a block's; such a kernel is not worth compiling
_SMALL_TILES, _LARGE_TILES = 128, 256  # registers
_ANY = 1 << 31
_TOKENS = {1: (1, 1), 4: (2, 4), 8: (5, 16), 48: (17, 96), 512: (97, _ANY)}  # timed, and served
_DENSE_TYPES = np.float16, np.float32
_STEPS = 4

_once = threading.Lock()


@dataclass
class Trial:
    """A plan, which the leads of several precisions may share."""

    plan: Plan[Any]
    seconds: float = inf
    is_right: bool | None = None


@dataclass
class Contest:
    """`entries` are by lead. The first is the rules' own."""

    op: Matmul
    rules: Lead
    harness: Harness | None = None
    entries: dict[Lead, Trial] = field(default_factory=dict)
    other_layout: Trial | None = None


class Result(NamedTuple):
    plan: Plan[Any]
    lead: Lead
    seconds: float
    default_seconds: float


class Outcome(NamedTuple):
    found: Calibration
    results: list[Result]
    seconds: float
    path: Path | None
    unsaved: str | None


def calibrate_once(device: Device, progress: bool = True) -> None:
    """Calibrate a GPU that has no measured costs and no stored result."""
    caps, wanted = caps_of(device), settings.calibrates() and "user" in settings.tables()
    is_real = is_gpu(device) and caps.executes and caps.interface != "sim"
    if not wanted or not is_real or caps.traits.timed:
        return
    with _once:
        engine = engine_of(device)
        if engine.caps.traits.calibrated or engine.captures:
            return
        try:
            why = calibrate(device, progress).unsaved
        except OutOfMemoryError:
            why = f"{caps.name} has too little free memory to calibrate, and keeps its usual plans."
        if why:
            warn_caller(why, RuntimeWarning)


def calibrate(device: Device, progress: bool = True, clock: Clock | None = None) -> Outcome:
    """The result serves the device from now on, and later processes."""
    engine, clock = engine_of(device), clock or Clock()
    engine.refuse_while_recording("Calibration")
    start, path, unsaved = clock.now(), None, None
    with Progress(f"Calibrating {device.name}, once", _STEPS, progress) as shown:
        found, results = _Run(device, clock, shown).results()
    engine.release_idle()
    engine.adopt_traits(found.applied(engine.caps.traits))
    try:
        path = calibrations.remember(engine.caps, found)
    except OSError as error:
        unsaved = (
            f"The calibration was not saved: {error}. It lasts until this process ends. Set "
            "ANYGEMM_CACHE_DIR to another folder, or ANYGEMM_CALIBRATE=0 to go without it."
        )
    return Outcome(found, results, clock.now() - start, path, unsaved)


class _Run:
    def __init__(self, device: Device, clock: Clock, progress: Progress) -> None:
        self._device, self._progress, self._start = device, progress, clock.now()
        engine = engine_of(device)
        self._caps = replace(engine.caps, traits=caps_of(device).traits)  # as before any earlier
        self._stopwatch = Stopwatch(is_gpu(device), 0.4, 5, clock)
        self._pipelines = Pipelines(engine, clock.now)
        self._matrices: dict[Stored, Matrix] = {}
        self._trials: dict[tuple[Any, ...], Trial] = {}
        self._spilled: dict[Matmul, dict[Any, int]] = {}
        self._contests = list(self._ops())

    def results(self) -> tuple[Calibration, list[Result]]:
        results: list[Result] = []
        try:
            self._round([self._kernels(it) for it in self._contests], *_DEADLINES[0])
            self._round([self._variants(it) for it in self._contests], *_DEADLINES[1])
            won = [(it, result) for it in self._contests if (result := self._winner(it))]
            results = [result for _, result in won]
            return self._conclusion(won), results
        finally:
            self._pipelines.close(kept=[it.plan for it in results])

    def _ops(self) -> Iterator[Contest]:
        """Stored weights are timed on a layer's largest product: gate and up, with their norm."""
        caps, budget = self._caps, self._caps.traits.registers
        side = {"discrete": 4096, "cpu": 256, "simulated": 256}.get(caps.kind, 2048)
        side = 256 if caps.interface == "sim" else side
        n, k = (6 * side, side) if side > 256 else (64, 256)
        w = plan_storage(FORMATS["Q4_K"], n, k, None, caps)
        x, y = Strided("f32", 0, k, 1), Strided("f32", 0, n, 1)
        precisions: tuple[Precision, ...] = ("f16", "int8") if caps.int8_dot else ("f16",)
        ops: list[tuple[Matmul, tuple[int, int]]] = [
            (
                QuantizedMatmul(min(m, n), w, x, y, precision=precision, prologue=RmsNorm(1e-6)),
                served,
            )
            for m, served in _TOKENS.items()
            for precision in precisions
        ]
        for dtype in _DENSE_TYPES:
            a, pixels = np.empty((min(n, side // 2),) * 2, dtype), side // 32
            image, filters = (
                np.empty((1, pixels, pixels, pixels), dtype),
                np.empty((pixels, pixels, 3, 3), dtype),
            )
            product = explain(a, a, device=self._device)
            convolution = explain(conv2d, image, filters, padding=1, device=self._device)
            ops += [(product.problem, (64, _ANY)), (convolution.problem, (32, _ANY))]
        for op, served in ops:
            served = min(served[0], op.m), served[1]
            yield Contest(op, Lead(type(op).__name__, op.precision, *served, None, budget, None))

    def _kernels(self, contest: Contest) -> list[tuple[Contest, Matmul, Lead]]:
        traits = self._caps.traits
        other = _LARGE_TILES if traits.family is None else _SMALL_TILES
        names = None, *family_of(contest.op).kernels
        leads = [
            contest.rules._replace(kernel=name, registers=budget)
            for name in names
            for budget in (traits.registers, other)
        ]
        return [(contest, contest.op, lead) for lead in leads]

    def _variants(self, contest: Contest) -> list[tuple[Contest, Matmul, Lead]]:
        if not (best := self._winner(contest)):
            return []
        op, sizes = contest.op, self._caps.pinnable_sizes
        variants = [(contest, op, best.lead._replace(lanes=lanes)) for lanes in sizes]
        if isinstance(op.w, Stored):
            layout = "k_major" if op.w.layout == "fragment" else "fragment"
            w = plan_storage(FORMATS[op.w.format], op.w.n, op.w.k, layout, self._caps)
            variants.append((contest, op._replace(w=w), best.lead))
        return variants

    def _round(
        self,
        entrants: Sequence[Sequence[tuple[Contest, Matmul, Lead]]],
        compiled_by: float,
        timed_by: float,
    ) -> None:
        """Every contest's likeliest is compiled first. What spills is planned again, smaller."""
        waiting = [it for column in zip_longest(*entrants) for it in column if it]
        while waiting and self._stopwatch.now() < self._start + compiled_by:
            entered = [(it, trial) for it in waiting if (trial := self._entered(*it))]
            plans = [trial.plan for _, trial in entered]
            self._pipelines.start(plans)
            for (contest, op, _), _ in entered:
                self._harness(contest, op)
            self._pipelines.finish(plans, self._start + compiled_by)
            waiting = [it for it, trial in entered if self._newly_spills(trial, it)]
            for (_, op, _), trial in entered:
                if self._is_built(trial) and (count := self._pipelines.spilled(trial.plan)):
                    self._spilled.setdefault(op, {})[trial.plan.chosen] = count
        self._progress.add(1)
        for contest in self._contests:
            self._time(contest, self._start + timed_by)
        self._progress.add(1)

    def _entered(self, contest: Contest, op: Matmul, lead: Lead) -> Trial | None:
        spilled = tuple(self._spilled.get(op, {}).items())
        caps = replace(
            self._caps, traits=replace(self._caps.traits, leads=(lead,)), spilled=spilled
        )
        try:
            plan = planner.plan(op, caps)
        except (KernelError, SizeError):
            return None
        block = plan.chosen.block_m
        unlikely = max(block / op.m, op.m / block) > _MOST_MISMATCH and lead.kernel
        # A CPU driver can take minutes to compile for matrices, and cannot be stopped.
        if unlikely or (caps.kind == "cpu" and hasattr(plan.chosen, "tile")):
            return None
        key = op._replace(precision="f32"), plan.chosen, plan.splits
        if op.precision == "int8" != plan.chosen.precision:  # it is checked to the tighter bound
            plan = replace(plan, problem=op._replace(precision="f16"))
        trial = self._trials.setdefault(key, Trial(plan))
        if op is contest.op:
            contest.entries[lead] = trial
        else:
            contest.other_layout = trial
        return trial

    def _harness(self, contest: Contest, op: Matmul) -> None:
        if contest.harness is None:
            contest.harness = Harness(self._device, contest.op, self._matrices)
        if isinstance(op.w, Stored):
            contest.harness.matrix(op.w)  # now, since the clocks would cool meanwhile

    def _is_built(self, trial: Trial) -> bool:
        return self._pipelines.is_ready(trial.plan) and not self._pipelines.failure(trial.plan)

    def _newly_spills(self, trial: Trial, entrant: tuple[Contest, Matmul, Lead]) -> bool:
        known = trial.plan.chosen in self._spilled.get(entrant[1], ())
        return not known and self._is_built(trial) and bool(self._pipelines.spilled(trial.plan))

    def _time(self, contest: Contest, deadline: float) -> None:
        """One sample each, and then the close ones again, in turn."""
        watch, harness = self._stopwatch, contest.harness
        every = {id(it): it for it in (*contest.entries.values(), contest.other_layout) if it}
        trials = [it for it in every.values() if self._is_built(it) and it.is_right is not False]
        if not harness:
            return
        for trial in trials:
            if trial.seconds == inf and watch.now() < deadline:
                run = harness.record(trial.plan, min(harness.copies, 2))
                trial.seconds = min(watch.sample(run), watch.sample(run))
        best = min((it.seconds for it in trials), default=inf)
        close = [it for it in trials if it.seconds < _HOPELESS * best]
        if len(close) > 1 and watch.now() + 6 * len(close) * best < deadline:
            runs = [
                harness.record(it.plan, watch.repeats(it.seconds, harness.copies)) for it in close
            ]
            for trial, seconds in zip(close, watch.medians(runs), strict=True):
                trial.seconds = seconds

    def _is_right(self, contest: Contest, trial: Trial) -> bool:
        if trial.is_right is None and contest.harness and trial.seconds < inf:
            trial.is_right = contest.harness.is_right(trial.plan)
        return bool(trial.is_right)

    def _winner(self, contest: Contest) -> Result | None:
        """The fastest that is right. Of leads that give one plan, the one that says least."""
        if not (default := contest.entries.get(contest.rules)) or default.seconds == inf:
            return None
        ranked = sorted(
            contest.entries.items(),
            key=lambda it: it[1].seconds / (_GAIN if it[1] is default else 1),
        )
        for lead, trial in ranked:
            if self._is_right(contest, trial):
                plan = replace(trial.plan, problem=contest.op)
                return Result(plan, lead, trial.seconds, default.seconds)
        return None

    def _conclusion(self, won: Sequence[tuple[Contest, Result]]) -> Calibration:
        traits = self._caps.traits
        registers = traits.registers
        # Large tiles that won show that an unknown GPU has the registers, for attention too.
        if traits.family is None and any(it.plan.chosen.registers > _SMALL_TILES for _, it in won):
            registers = _LARGE_TILES
        leads = tuple(
            it.lead
            for contest, it in won
            if contest.entries.get(contest.rules._replace(registers=registers))
            is not contest.entries[it.lead]
        )
        stored = [pair for pair in won if isinstance(pair[0].op.w, Stored)]
        return Calibration(registers, self._layout(stored), self._int8(stored), leads)

    def _layout(self, won: Sequence[tuple[Contest, Result]]) -> str | None:
        """The other one, if it was timed at every M, is faster over all, and is right."""
        others = [(contest, contest.other_layout or Trial(it.plan), it) for contest, it in won]
        gains = [it.seconds / other.seconds for _, other, it in others]
        faster = gains and all(gains) and geometric_mean(gains) > _GAIN
        if faster and all(self._is_right(contest, other) for contest, other, _ in others):
            layout: str = others[0][1].plan.problem.w.layout
            return layout
        return self._caps.traits.layout

    def _int8(self, won: Sequence[tuple[Contest, Result]]) -> bool | None:
        seconds = {(it.lead.precision, it.lead.most): it.seconds for _, it in won}
        gains = [
            seconds["f16", most] / own
            for (precision, most), own in seconds.items()
            if precision == "int8" and ("f16", most) in seconds
        ]
        return geometric_mean(gains) > _GAIN if gains else self._caps.traits.int8
