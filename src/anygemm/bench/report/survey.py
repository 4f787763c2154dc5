"""The course of a survey: plan, compile, then the ceilings and each weight between controls."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime

from anygemm.bench.ceilings import ceiling_trials, measure_ceiling
from anygemm.bench.dry_run import Setup, plan_product
from anygemm.bench.report.products import Products, Result
from anygemm.bench.report.records import Cell, Hardware, Reading, Report, Skip
from anygemm.bench.report.sources import Source, random_source
from anygemm.bench.suite import Progress, default_sizes
from anygemm.core.caps import Caps
from anygemm.core.errors import ArgumentError, DeviceLostError, Error
from anygemm.core.op import ERROR_BOUNDS
from anygemm.core.ops.matmul import Matmul
from anygemm.core.plan import Plan, Shader
from anygemm.core.release import release
from anygemm.formats import FORMATS, find_format
from anygemm.kernels import STORED_KERNELS
from anygemm.kernels.matmul.base import OnMatrixCores
from anygemm.layouts import find_packing
from anygemm.measure.timing import Stopwatch, is_gpu
from anygemm.planner.storage import plan_upload
from anygemm.runtime.device import Device
from anygemm.runtime.internals import engine_of

DEFAULT_FORMATS = ("Q4_K", "Q5_K", "Q6_K")
_GPU_MS = (1, 4, 8, 16, 32, 64, 128, 512, 4096)
# At one token, decoding takes about as long as reading, so either clock of a GPU moves it.
_CONTROL_FORMAT, _CONTROL_M, _CONTROL_LAYOUT = "Q4_K", 1, "rows"

Plans = dict[int, dict[str, Plan[Matmul]]]
"""A weight's, by M and layout."""


def default_ms(device: Device, of_a_file: bool) -> Sequence[int]:
    """A model has many shapes, and its vocabulary at 4096 tokens would give gigabytes."""
    return _GPU_MS if is_gpu(device) and not of_a_file else default_sizes(device).ms


class Survey:
    """`report` always holds what has been measured so far."""

    def __init__(
        self,
        sources: Sequence[Source],
        ms: Sequence[int],
        layouts: Sequence[str],
        setup: Setup,
        model: str | None = None,
    ) -> None:
        """Plans every cell, and raises if none can run."""
        self._setup, self._stopwatch = setup, Stopwatch(is_gpu(setup.device))
        self._engine, sizes = engine_of(setup.device), default_sizes(setup.device)
        shape = (16, 256) if setup.device.kind == "simulated" else (sizes.n, sizes.k)
        self._control = random_source(_CONTROL_FORMAT, *shape)
        self.report = Report(
            anygemm=release(),
            created=datetime.now(UTC).isoformat(timespec="seconds"),
            device=_hardware(self._engine.caps),
            model=model,
            complete=False,
            control=f"{self._control} at M = {_CONTROL_M} in {_CONTROL_LAYOUT}",
            readings=(),
            ceilings=(),
            cells=(),
            skipped=(),
        )
        planned = {source: self._plan(source, sorted(ms), layouts) for source in sources}
        self._plans = {source: plans for source, plans in planned.items() if plans}
        if not self._plans:
            raise ArgumentError(f"Nothing can be measured. {self.report.skipped[0].reason}")

    def run(self, progress: Progress, keep: Callable[[Report], None]) -> None:
        """`keep` gets the report whenever it has grown, in case the process does not survive."""
        trials, device = ceiling_trials(self._engine), self._setup.device
        shaders = dict.fromkeys(self._shaders())
        shaders.update({trial.shader: None for found in trials.values() for trial in found})
        progress(f"compiling {len(shaders)} pipelines")
        self._engine.compile_ahead(shaders)

        control = Products(self._control, Setup(device), self._stopwatch)
        control.upload(_CONTROL_LAYOUT)
        self._read(control, "at the start")
        while trials:
            kind = next(iter(trials))
            progress(f"timing the ceiling of {kind}")
            # Taken out, so that the memory which was read goes back.
            ceiling = measure_ceiling(self._engine, kind, trials.pop(kind), self._stopwatch)
            self.report = replace(self.report, ceilings=(*self.report.ceilings, ceiling))
            keep(self.report)
        for source in self._plans:
            with self._skipping(source, None, None):
                self._survey(source, control, progress, keep)
        self._read(control, "at the end")
        self.report = replace(self.report, complete=True)

    def _survey(
        self, source: Source, control: Products, progress: Progress, keep: Callable[[Report], None]
    ) -> None:
        plans, uploaded = self._plans[source], []
        products = Products(source, self._setup, self._stopwatch)
        for layout in dict.fromkeys(layout for each in plans.values() for layout in each):
            with self._skipping(source, None, layout):
                products.upload(layout)
                uploaded.append(layout)
        self._read(control, f"before {source}")
        for m, each in plans.items():
            progress(f"timing {source} at M = {m}")
            ready = {
                it: each[it] for it in uploaded if it in each and self._builds(source, each[it])
            }
            with self._skipping(source, m, None):
                problems = [plan.problem for plan in ready.values()]
                for problem in problems:  # a kernel that fails its check changes every plan
                    self._engine.sound_plan(problem)
                results = products.measure(m, list(ready)) if ready else []
                cells = [
                    _cell(self._engine.plan(problem), products.weight_bytes, result)
                    for problem, result in zip(problems, results, strict=True)
                ]
                self.report = replace(self.report, cells=(*self.report.cells, *cells))
            keep(self.report)

    def _plan(self, source: Source, ms: Sequence[int], layouts: Sequence[str]) -> Plans:
        plans: Plans = {}
        if source.format not in FORMATS:
            why = f"anygemm cannot multiply by the format {source.format}."
            self._note(source.skip(None, None, why))
            return plans
        if source.cut_from:
            why = f"The simulator is slow, so it took only the first {source.n} rows."
            self._note(replace(source, n=source.cut_from).skip(None, None, why))
        for m in ms:
            for layout in layouts:
                with self._skipping(source, m, layout):
                    setup = replace(self._setup, layout=layout)
                    plan = plan_product(source.format, m, source.n, source.k, setup)
                    plans.setdefault(m, {})[layout] = plan
        return plans

    def _shaders(self) -> Iterator[Shader]:
        """The slowest to compile come first, so that no core is left with one at the end."""
        control, setup = self._control, Setup(self._setup.device, _CONTROL_LAYOUT)
        plans = [plan_product(control.format, _CONTROL_M, control.n, control.k, setup)]
        plans += [it for ms in self._plans.values() for m in ms for it in ms[m].values()]
        for plan in sorted(plans, key=lambda plan: -plan.problem.m):
            w = plan.problem.w
            packing = find_packing(find_format(w.format), w.layout)
            upload = plan_upload(packing, w.slabs[0], w.k, self._engine.caps)
            yield from (dispatch.shader for dispatch in (*plan.dispatches, *upload))

    def _builds(self, source: Source, plan: Plan[Matmul]) -> bool:
        """So that a pipeline which the driver refuses does not cost the other layouts."""
        with self._skipping(source, plan.problem.m, plan.problem.w.layout):
            for dispatch in plan.dispatches:
                self._engine.compile(dispatch.shader)
            return True
        return False

    def _read(self, control: Products, when: str) -> None:
        (result,) = control.measure(_CONTROL_M, [_CONTROL_LAYOUT])
        readings = *self.report.readings, Reading(when, result.seconds)
        self.report = replace(self.report, readings=readings)

    @contextmanager
    def _skipping(self, source: Source, m: int | None, layout: str | None) -> Iterator[None]:
        try:
            yield
        except DeviceLostError:
            raise
        except (Error, MemoryError) as error:
            self._note(source.skip(m, layout, str(error) or "The host is out of memory."))

    def _note(self, skip: Skip) -> None:
        self.report = replace(self.report, skipped=(*self.report.skipped, skip))


def _hardware(caps: Caps) -> Hardware:
    return Hardware(caps.name, caps.interface, caps.kind, caps.driver, caps.features)


def _cell(plan: Plan[Matmul], weight_bytes: int, result: Result) -> Cell:
    problem, kernel = plan.problem, STORED_KERNELS[plan.kernel]
    config = {**plan.config, "splits": plan.splits}
    arithmetic = "matrix" if issubclass(kernel, OnMatrixCores) else "fma"
    return Cell(
        format=problem.w.format,
        n=problem.w.n,
        k=problem.w.k,
        m=problem.m,
        layout=problem.w.layout,
        precision=problem.precision,
        kernel=plan.kernel,
        config=", ".join(f"{key}={value}" for key, value in config.items()),
        arithmetic="int8" if kernel.precision == "int8" else arithmetic,
        weight_bytes=weight_bytes,
        seconds=result.seconds,
        noise=result.noise,
        error=result.error if math.isfinite(result.error) else None,
        error_bound=ERROR_BOUNDS[problem.precision],
    )
