"""Calibration, by a clock that the test sets: only the checks really run."""

import json
from dataclasses import replace

import pytest

import anygemm as ag
from anygemm.core.errors import ArgumentError
from anygemm.llm import Model
from anygemm.measure import calibration
from anygemm.measure.calibration import calibrate, calibrate_once
from anygemm.measure.harness import Harness
from anygemm.planner import plan
from anygemm.planner.matmul.quantized_rules import model_precision
from anygemm.planner.storage import preferred_layout
from tests.llm.models import write_model
from tests.oracle import caps_of, problem_of, simulated
from tests.tuner.fakes import FakeClock


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ANYGEMM_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(calibration, "_TOKENS", {8: (5, 16)})
    monkeypatch.setattr(calibration, "_DENSE_TYPES", ())
    return tmp_path / "cache" / "calibration"


def planned(device, m, **more):
    caps = caps_of(device)
    return plan(problem_of(m, "Q6_K", 1000, 2048, caps, **more), caps)


def test_what_wins_serves_other_shapes_and_later_processes(folder, monkeypatch):
    def cost(found):
        staged = (found.kernel == "staged") + (found.config.get("subgroup_size") == 32)
        return 0.5 ** (
            staged + 3 * ("int8" in found.kernel) + (found.problem.w.layout == "k_major")
        )

    calibrate(simulated("rdna3"), False, FakeClock(cost))
    later = simulated("rdna3")
    found = planned(later, 12)
    assert (found.kernel, found.config["subgroup_size"]) == ("staged", 32)
    assert "calibration" in found.reason
    assert planned(later, 200).config["subgroup_size"] == 64
    assert "int8" in planned(later, 12, precision="int8").kernel
    assert preferred_layout(caps_of(later)) == "k_major"
    assert model_precision(replace(caps_of(later), kind="discrete")) == "int8"

    assert not caps_of(simulated("rdna3", driver="newer")).traits.calibrated
    (path,) = folder.iterdir()
    record = json.loads(path.read_bytes())
    record["leads"][0]["most"] = "many"
    for damage in (json.dumps(record), "[1]", "{"):
        path.write_text(damage)
        assert not caps_of(simulated("rdna3")).traits.calibrated


def test_a_wrong_or_barely_faster_kernel_does_not_win(monkeypatch):
    device, is_right = simulated("xe", int8_dot=False), Harness.is_right
    default = planned(device, 8).kernel
    assert not calibrate(
        device, False, FakeClock(lambda it: 1 if it.kernel == default else 0.97)
    ).found.leads
    monkeypatch.setattr(
        Harness, "is_right", lambda self, it: it.kernel == default and is_right(self, it)
    )
    clock = FakeClock(lambda it: 1 if it.kernel == default else 0.1)
    assert not calibrate(device, False, clock).found.leads
    assert {it.kernel for it in clock.timed} > {default}


def test_a_slow_gpu_is_not_timed_past_the_limit():
    clock = FakeClock(lambda found: 900)
    calibrate(simulated("rdna3"), False, clock)
    assert 5 < clock.elapsed <= 15


def test_a_cache_that_cannot_be_written_keeps_the_result_in_the_process(folder):
    folder.parent.write_text("not a folder")
    device = simulated("xe", int8_dot=False)
    assert "ANYGEMM_CACHE_DIR" in calibrate(device, False, FakeClock(lambda found: 1)).unsaved
    assert caps_of(device).traits.calibrated


def test_only_a_real_gpu_with_no_costs_calibrates_and_only_once(tmp_path, monkeypatch):
    started = []

    def fake(device, progress):
        started.append(device.name)
        engine = device._engine()
        engine.adopt_traits(replace(engine.caps.traits, calibrated=True))
        return calibration.Outcome(None, [], 0, None, None)

    monkeypatch.setattr(calibration, "calibrate", fake)
    gpu = {"kind": "discrete", "interface": "vulkan"}
    for device in (ag.device("vulkan"), simulated("xe"), simulated("nvidia", **gpu)):
        calibrate_once(device)
    device, path = simulated("xe", **gpu), write_model(tmp_path / "m.gguf", layers=1)
    monkeypatch.setenv("ANYGEMM_CALIBRATE", "0")
    Model(path, device)
    assert not started
    monkeypatch.setenv("ANYGEMM_CALIBRATE", "no")
    with pytest.raises(ArgumentError, match="ANYGEMM_CALIBRATE"):
        Model(path, device)
    monkeypatch.delenv("ANYGEMM_CALIBRATE")
    Model(path, device), Model(path, device)
    assert started == [device.name]
