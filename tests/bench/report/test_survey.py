"""A survey on a simulated device that calls itself a GPU, and whose clock is made up."""

import itertools

import pytest

from anygemm.bench.dry_run import Setup
from anygemm.bench.report import survey
from anygemm.bench.report.sources import random_sources
from anygemm.bench.suite import Sizes
from anygemm.core.errors import DeviceError
from anygemm.measure import workloads
from anygemm.measure.timing import Stopwatch
from tests import oracle

LAYOUTS = "rows", "k_major"


class Gpu:
    """A recording runs only the first time, and takes half a millisecond a dispatch."""

    def __init__(self):
        self.device = oracle.simulated("minimal", kind="discrete", multiprocessors=1)
        self.engine, self.timed, self.slowness = self.device._engine(), [], 1
        self.engine.backend.time = self.time

    def time(self, replay):
        if not any(replay is earlier for earlier in self.timed):
            self.engine.backend.run(replay)
        self.timed.append(replay)
        return 5e-4 * len(replay) * self.slowness

    def survey(self, progress=lambda step: None):
        work = survey.Survey(
            random_sources(["Q8_0"], [(16, 64)]), [3, 1], LAYOUTS, Setup(self.device)
        )
        work.run(progress, lambda report: None)
        return work.report


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(survey, "Stopwatch", lambda on_gpu: Stopwatch(on_gpu, warm_up=0))
    monkeypatch.setattr(workloads, "_COLD_BYTES", 2500)  # three copies
    monkeypatch.setattr(survey, "default_sizes", lambda device: Sizes((1,), 1, 16, 256))
    monkeypatch.setattr(survey, "ceiling_trials", lambda engine: {})
    return Gpu()


def test_layouts_take_turns_on_whole_rounds_of_cold_copies(gpu):
    report = gpu.survey()
    assert [(it.m, it.layout) for it in report.cells] == list(itertools.product((1, 3), LAYOUTS))
    assert all(it.accurate and it.seconds == pytest.approx(5e-4) for it in report.cells)
    rows, k_major = turns = gpu.timed[-25:-23]  # before the last control's nine runs
    assert rows is not k_major and gpu.timed[-25:-9] == turns * 8
    weights = [launch.bindings[0].buffer for launch in rows]
    assert len(set(weights)) == 3 and weights == weights[:3] * 2


def test_everything_is_compiled_before_anything_is_timed(gpu):
    compile = gpu.engine.backend.compile
    gpu.engine.backend.compile = lambda it: pytest.fail(it.name) if gpu.timed else compile(it)
    assert gpu.survey().complete


def test_the_control_shows_a_device_that_slows_down(gpu):
    steady = gpu.survey()
    assert [it.when for it in steady.readings] == [
        "at the start",
        "before Q8_0 [16, 64]",
        "at the end",
    ]
    assert not steady.moved
    assert gpu.survey(lambda step: setattr(gpu, "slowness", 1.1 if "M = 3" in step else 1)).moved


def test_each_layout_is_checked_on_its_own_output(gpu, monkeypatch):
    def swapped(raw, format, shape, device, layout):
        return weight(raw[::-1] if layout == "k_major" else raw, format, shape, device, layout)

    weight = workloads.weight
    monkeypatch.setattr(workloads, "weight", swapped)
    assert [it.accurate for it in gpu.survey().cells] == [True, False] * 2


def test_a_pipeline_that_the_driver_refuses_costs_only_its_cells(gpu):
    def refusing(shader):
        if shader.name == "matvec" and shader.operands.packing.layout.name == "k_major":
            raise DeviceError("The driver gave up.")
        return compile(shader)

    compile, gpu.engine.compile = gpu.engine.compile, refusing
    report = gpu.survey()
    assert [it.layout for it in report.cells] == ["rows"] * 2
    assert [(it.m, it.layout) for it in report.skipped] == [(1, "k_major"), (3, "k_major")]
