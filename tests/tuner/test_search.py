"""The search, by a clock that the test sets."""

import hashlib
import os
import random
import subprocess
import sys
from collections import Counter
from itertools import groupby

import numpy as np
import pytest

import anygemm as ag
from anygemm.core.errors import DeviceError, DeviceLostError
from anygemm.kernels.matmul.quantized.matvec import MatVec
from anygemm.lang import f32
from anygemm.lang.spirv import to_spirv
from anygemm.measure import workloads
from anygemm.measure.timing import ROUNDS
from anygemm.tuner.subjects import gather
from anygemm.tuner.tuning_run import TuningRun
from tests.oracle import assert_close, gaussian, simulated
from tests.tuner.fakes import FakeClock, favouring, pair, tune_by


def test_a_winner_serves_this_process_and_the_next(device):
    x, w = pair(device)
    before = ag.linear(x, w)
    tuning = tune_by(favouring("matvec"), device, [(x, w)])
    assert tuning.products[0].gain == pytest.approx(2)
    assert str(tuning.path) in str(tuning)
    after = ag.linear(x, w)
    assert not np.array_equal(after, before)
    assert np.array_equal(after, ag.linear(x, w, kernel="matvec"))
    assert_close(after, x, w.dequantize(), "f16")
    plan = ag.explain(*pair(simulated("nvidia")))
    assert (plan.kernel, plan.reason) == ("matvec", "from your tuning table")


def test_it_climbs_over_fields_and_splits():
    def cost(plan):
        if plan.kernel != "matvec":
            return 9
        config = plan.config
        return 1 + abs(config["rows"] - 4) + abs(config["ahead"] - 4) / 2 + abs(plan.splits - 2)

    device = simulated("minimal")
    (tuned,) = tune_by(FakeClock(cost), device, [pair(device, k=512)], seconds=1.0).products
    assert cost(tuned.default) > cost(tuned.plan) == 1


def test_a_convolution_is_tuned_from_its_plan(device):
    call = ag.conv2d, gaussian(2, 6, 9, 11), gaussian(20, 3, 3, 2), gaussian(20)
    options = {"stride": (2, 1), "padding": 1, "groups": 2, "device": device}
    before, default = ag.conv2d(*call[1:], **options), ag.explain(*call, **options)
    clock = FakeClock(lambda plan: 1.0 if plan is default else 0.5)
    run = TuningRun(device, print, clock=clock)
    (tuned,) = run.run(gather([(default.problem, False)]), 0.08).products
    plan = ag.explain(*call, **options)
    assert (plan.reason, plan.config) == ("from your tuning table", tuned.plan.config)
    assert tuned.gain == pytest.approx(2) and "wrong" not in tuned.rejected
    assert np.allclose(ag.conv2d(*call[1:], **options), before, atol=1e-4)
    assert "table" not in ag.explain(*call, **options | {"stride": 1}).reason


def test_dense_products_are_tuned_as_they_lie(device):
    a, b = gaussian(2, 36, 72), gaussian(2, 40, 72)
    left, right = ag.asarray(a, device)[:, 3:], ag.asarray(b, device).mT[:, :, ::-1]
    clock = FakeClock(lambda plan: 0.5 if plan.config.get("buffers") == 2 else 1.0)
    assert tune_by(clock, device, [(left, right)], seconds=0.15).products[0].gain > 1
    assert ag.explain(left, right).config["buffers"] == 2
    assert np.allclose((left @ right).numpy(), a[:, 3:] @ b.mT[:, :, ::-1], atol=1e-4)


@pytest.mark.parametrize("fault", ["writes nothing", "is slightly off", "does not build"])
def test_a_fast_but_wrong_candidate_loses(device, monkeypatch, fault):
    def broken(self, b, operands):
        if fault == "does not build":
            raise DeviceError("planted")
        b.shared("unused", f32, self.shared_bytes // 4)

    monkeypatch.setattr(MatVec, *(("gain", 1.01) if "off" in fault else ("trace", broken)))
    clock = FakeClock(lambda plan: {"matvec": 0.1, "few_rows": 0.5}.get(plan.kernel, 1.0))
    x, w = pair(device)
    (tuned,) = tune_by(clock, device, [(x, w)]).products
    assert tuned.rejected["fail" if "build" in fault else "wrong"]
    assert ag.explain(x, w).kernel == "few_rows"


def test_a_wrong_default_gives_way_to_a_slower_kernel(monkeypatch):
    monkeypatch.setattr(MatVec, "gain", 2.0)
    device = simulated("minimal")
    x, w = pair(device)
    with pytest.warns(RuntimeWarning, match="'matvec' gives a wrong result"):
        tune_by(favouring("matvec"), device, [(x, w)])
    assert_close(ag.linear(x, w), x, w.dequantize(), "f16")


def test_what_spills_more_than_the_default_is_never_timed(device, monkeypatch):
    def statistics(pipeline):
        return {"Local Memory Size": 1 << 36 | (80 if pipeline.program.name == "matvec" else 64)}

    monkeypatch.setattr(device._engine().backend, "statistics", statistics)
    clock = favouring("matvec")
    (tuned,) = tune_by(clock, device, [pair(device)], seconds=0.06).products
    assert tuned.rejected["spill"]
    assert tuned.timed
    assert "matvec" not in {plan.kernel for plan in clock.timed}


def test_noise_and_tiny_gains_win_nothing(device, cache):
    x, w = pair(device)
    default, noise = ag.explain(x, w), random.Random(0)

    def lucky(plan):  # fast while it is screened, and slow in the finals
        seen[id(plan)] += 1
        return 1.0 if plan is default else 0.5 if seen[id(plan)] <= 3 else noise.uniform(0.8, 1.3)

    seen = Counter()
    for cost in (lucky, lambda plan: 1.0 if plan is default else 0.985):
        clock = FakeClock(cost)
        assert tune_by(clock, device, [(x, w)]).products[0].plan is default
        turns = [key for key, _ in groupby(plan is default for plan in clock.timed)]
        assert turns.count(True) >= ROUNDS  # the finalists took turns with it
    assert not cache.exists()


def test_the_budget_is_kept_and_shared(device):
    clock = FakeClock(lambda plan: 4.0 if plan.problem.m == 2 else 1.0)
    tuning = tune_by(clock, device, [pair(device, 1), pair(device, 2)], seconds=0.3)
    assert 0.2 < clock.elapsed <= 0.3
    assert all(product.timed for product in tuning.products)


def test_a_budget_too_short_says_what_it_skipped(device):
    tuning = tune_by(favouring("matvec"), device, [pair(device, 1), pair(device, 2)], 0.001)
    assert [(what[-5:], why[:16]) for what, why in tuning.skipped] == [
        ("M = 2", "The time ran out")
    ]


@pytest.mark.parametrize("ending", [KeyboardInterrupt, DeviceLostError])
def test_an_interrupted_run_keeps_what_it_found(device, ending):
    def cost(plan):
        if clock.elapsed > 0.1:
            raise ending
        return 0.5 if plan.kernel == "matvec" else 1.0

    clock, told = FakeClock(cost), []
    with pytest.raises(ending):
        tune_by(clock, device, [pair(device)], seconds=60, progress=told.append)
    assert "Saved to" in told[-1]
    assert ag.explain(*pair(simulated("nvidia"))).kernel == "matvec"


def test_results_that_cannot_be_saved_stay_in_memory(device, cache):
    cache.write_text("a file, where the folder should be")
    tuning = tune_by(favouring("matvec"), device, [pair(device)])
    assert "was not saved" in tuning.unsaved
    device.close()
    assert ag.explain(*pair(device)).kernel == "matvec"


@pytest.mark.parametrize(("slowed", "winner"), [(1.05, "k_major"), (1.3, "fragment")])
def test_a_layout_must_win_over_all_m_together(device, monkeypatch, slowed, winner):
    def cost(plan):
        by_layout = {("k_major", 1): 0.5, ("k_major", 2): slowed, ("rows", 1): 0.2, ("rows", 2): 6}
        return by_layout.get((plan.problem.w.layout, plan.problem.m), 1.0) / 4

    x, w = pair(device)
    tuning = tune_by(FakeClock(cost), device, [(x, w), (gaussian(2, 256), w)], 0.05, layouts=True)
    assert [it.layout for it in tuning.layouts] == [winner]
    assert (w.layout, pair(device)[1].layout) == ("fragment", winner)
    monkeypatch.setenv("ANYGEMM_LAYOUT", "rows")
    assert pair(device)[1].layout == "rows"


def test_a_gpu_takes_copies_of_the_weight_in_turn(monkeypatch):
    class Watching(FakeClock):
        def time(self, run):
            self.last = run
            return super().time(run)

    monkeypatch.setattr(workloads, "_COLD_BYTES", 40_000)  # five copies
    device, clock = simulated("nvidia", kind="discrete"), Watching(lambda _: 0.5)
    tune_by(clock, device, [pair(device)], seconds=0.5)
    weights = [
        binding.buffer
        for launch in clock.last.replay
        for slot, binding in zip(launch.pipeline.program.buffers, launch.bindings, strict=True)
        if slot.name == "w"
    ]
    assert len(weights) == len(set(weights)) == 5


def test_weights_that_do_not_fit_together_take_turns():
    device = simulated("nvidia", memory_bytes=200_000)
    pairs = [pair(device, n=n) for n in (96, 112)]
    clock = favouring("matvec")
    tuning = tune_by(clock, device, pairs, seconds=0.2)
    assert [n for n, _ in groupby(plan.problem.w.n for plan in clock.timed)] == [96, 112]
    assert all(product.gain > 1 for product in tuning.products)


def test_the_tuner_and_the_planner_make_the_same_bytes_in_any_process(device, monkeypatch):
    source = """
import hashlib
from anygemm import planner
from anygemm.lang.spirv import to_spirv
from anygemm.planner.table import Entry, Table, bucket_of
from anygemm.runtime.table_format import Origin, dump_table, parse_table
from anygemm.tuner.subjects import gather
from anygemm.tuner.tuning_run import TuningRun
from tests.oracle import caps_of, problem_of

caps = caps_of("sim:nvidia")
for m in (1, 16, 64):
    problem = problem_of(m, "Q8_0", 32, 256, caps)
    plan = planner.plan(problem, caps)
    table = Table({bucket_of(problem): Entry(plan.kernel, plan.config, plan.splits)})
    tuned = planner.plan(problem, caps, parse_table(dump_table(Origin.of(caps), table).encode())[1])
    assert "table" in tuned.reason
    for step in (*plan.dispatches, *tuned.dispatches):
        print(hashlib.sha256(to_spirv(step.shader.program())).hexdigest())
"""
    pairs, backend, made = [pair(device, m) for m in (1, 16, 64)], device._engine().backend, set()

    def noting(program, compile=backend.compile):
        made.add(hashlib.sha256(to_spirv(program)).hexdigest())
        return compile(program)

    monkeypatch.setattr(backend, "compile", noting)
    tune_by(favouring(None), device, pairs, seconds=0.001)  # only the defaults
    environment = os.environ | {"PYTHONHASHSEED": "7"}
    printed = subprocess.check_output([sys.executable, "-c", source], env=environment, text=True)
    assert set(printed.split()) == made
