"""The ceilings' kernels do the work that is counted, and one that does not sets no record."""

import numpy as np
import pytest

import anygemm as ag
from anygemm.bench import ceilings
from anygemm.bench.ceilings import ceiling_trials, measure_ceiling
from anygemm.core.errors import OutOfMemoryError
from anygemm.kernels.ceilings.fma import FmaCeiling
from anygemm.kernels.ceilings.matrix import MatrixCeiling
from anygemm.measure.timing import Stopwatch
from tests import oracle
from tests.kernels.test_products import validate

KINDS = "matrix", "fma", "read"


def measured(engine, kind):
    return measure_ceiling(engine, kind, ceiling_trials(engine)[kind], Stopwatch(on_gpu=False))


@pytest.mark.parametrize("profile", ["nvidia", "rdna3", "arc", "minimal"])
def test_every_shape_that_a_gpu_races_is_valid_and_right(profile):
    small = {"multiprocessors": 1, "memory_bytes": 8 << 20, "max_binding_bytes": 1 << 20}
    engine = oracle.simulated(profile, kind="discrete", **small)._engine()
    trials = ceiling_trials(engine)
    assert len(trials["read"]) > 2 and len(trials["fma"]) > 2
    for trial in (trial for found in trials.values() for trial in found):
        validate(trial.shader.program())
        found = engine.upload(np.full(trial.found_bytes, 0xFF, np.uint8))
        assert not trial.is_right(engine.download(found, 0, trial.found_bytes), 1)
        trial.timer(found, 1)()
        assert trial.is_right(engine.download(found, 0, trial.found_bytes), 1), str(trial)


@pytest.mark.parametrize("device", ["vulkan", "webgpu"])
def test_on_a_driver(device):
    engine = ag.device(device)._engine()
    for kind in KINDS if engine.caps.tiles else KINDS[1:]:
        assert measured(engine, kind).per_second


def test_the_work_that_is_counted_is_in_the_loop():
    tile = oracle.caps_of("sim:nvidia").tiles[0]
    cases = [
        (MatrixCeiling(tile, 32, 8, 2, 4), "matrix_muladd", 8 * 2 * 16 * 16 * 16),
        (FmaCeiling(128, 8), "fma", 128 * 2),
    ]
    for kernel, name, flops in cases:
        (loop,) = (op for op in kernel.program().walk() if op.name == "loop")
        assert sum(op.name == name for op in loop.block) * flops == kernel.flops
        assert not any("load" in op.name for op in loop.block)


@pytest.mark.parametrize("kind", KINDS)
def test_a_driver_that_drops_the_work_sets_no_record(kind):
    engine = oracle.simulated("nvidia")._engine()
    assert measured(engine, kind).per_second
    engine.backend.time = lambda replay: 1e-9  # the pool still holds the right answer
    found = measured(engine, kind)
    assert found.per_second is None and "wrong result" in found.how


def test_the_fastest_right_shape_wins_at_a_length_of_milliseconds():
    class Fake(ceilings.Trial):
        amount, found_bytes, longest = 1000, 16, 1 << 14

        def __init__(self, each, right):
            self.each, self.right = each, right

        def timer(self, found, length):
            self.seconds = length * self.each
            return lambda: self.seconds

        def is_right(self, found, length):
            return self.right

    engine = oracle.simulated("minimal", kind="discrete")._engine()
    trials = [Fake(4e-6, True), Fake(1e-6, False), Fake(2e-6, True)]
    clocks = Stopwatch(True, warm_up=0)
    assert measure_ceiling(engine, "fma", trials, clocks).per_second == pytest.approx(1000 / 2e-6)
    assert all(trial.seconds == pytest.approx(3e-3) for trial in trials)


def test_what_cannot_be_measured_says_why():
    engine = oracle.simulated("apple")._engine()
    assert "no cooperative matrices" in measured(engine, "matrix").how

    def full(nbytes):
        raise OutOfMemoryError("It is full.")

    engine.backend.allocate = full
    assert measured(engine, "read") == ceilings.Ceiling("read", None, "It is full.")


def test_an_h200_reads_far_past_its_cache_and_fills_its_multiprocessors():
    trials = ceiling_trials(oracle.simulated("nvidia", kind="discrete")._engine())
    assert {trial.amount for trial in trials["read"]} == {1 << 30}
    for trial in trials["matrix"]:
        assert trial.amount // trial.shader.flops * trial.shader.subgroups >= 8 * 132
