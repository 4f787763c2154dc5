"""`ag.tune` and `anygemm tune`."""

import subprocess
import sys

import numpy as np
import pytest

import anygemm as ag
from anygemm.measure.timing import Clock
from anygemm.runtime import discovery
from anygemm.tuner import tuning_run
from tests.oracle import Sample, assert_close, gaussian
from tests.tuner.fakes import FakeClock, favouring, pair


@pytest.fixture(autouse=True)
def _own_devices_and_clock(monkeypatch):
    monkeypatch.setattr(discovery, "_known", {})  # a device remembers what was tuned on it
    monkeypatch.setattr(tuning_run, "Clock", lambda: favouring("matvec"))


def test_tune_takes_weights_stacks_and_dense_pairs(device, capsys):
    x, w = pair(device)
    stack = Sample.encoding(gaussian(2, 16, 256), "Q8_0").on(device)
    dense = gaussian(8, 32), gaussian(32, 16)
    tuning = ag.tune([(np.zeros_like(x), w), (x, w), (x, stack), dense], seconds=0.35)
    assert [it.plan.kernel for it in tuning.products] == ["matvec", "matvec", "packed"]
    assert [it.n for it in tuning.layouts] == [32]
    assert "tuning: 3 products" in capsys.readouterr().err
    ag.tune([(x, w)], seconds=0.001, progress=False)
    assert not capsys.readouterr().err


def test_tune_takes_plans_of_its_device_that_leave_the_kernel_open(device):
    call = ag.conv2d, gaussian(1, 2, 5, 5), gaussian(8, 2, 3, 3)
    tuning = ag.tune([ag.explain(*call, device=device), pair(device)], 0.01, progress=False)
    assert "patches 3x3" in str(tuning).splitlines()[0] and len(tuning.products) == 2
    with pytest.raises(ValueError, match="plan's `device=`"):
        ag.tune([ag.explain(*call, device="sim:minimal")], device=device)
    with pytest.raises(ValueError, match="without `kernel=`"):
        ag.tune([ag.explain(*call, device=device, kernel="packed")], device=device)


def test_tune_warns_if_it_cannot_save(device, cache):
    cache.touch()
    with pytest.warns(RuntimeWarning, match="was not saved"):
        ag.tune([pair(device)], seconds=0.1)


def test_bad_arguments_are_refused(device):
    x, w = pair(device)
    for products in (
        [],
        None,
        (x, w),
        [(x,)],
        [(x[:, :5], w)],
        [(x[:0], w)],
        [(x[:, :0], x.T[:0])],
    ):
        with pytest.raises(ag.Error):
            ag.tune(products, device=device)
    for seconds in (0, -1, float("nan"), float("inf"), "60", None):
        with pytest.raises(ValueError, match="seconds"):
            ag.tune([(x, w)], seconds)
    with pytest.raises(ValueError, match="Upload it there"):
        ag.tune([(x, w), pair("sim:minimal")])
    with pytest.raises(ValueError, match="cannot be recorded"), device.record():
        ag.tune([(x, w)])


@pytest.mark.parametrize("name", ["vulkan", "webgpu"])
def test_tuning_on_a_driver(name, monkeypatch):
    class Running(FakeClock):
        def time(self, run):
            real.time(run)
            return super().time(run)

    real, device = Clock(), ag.device(name)
    x, w = pair(device, k=64)
    default = ag.explain(x, w)
    monkeypatch.setattr(tuning_run, "Clock", lambda: Running(lambda plan: 1 + (plan is default)))
    budget = 0.09 if device.kind == "cpu" else 1.5  # a GPU is warmed first
    assert ag.tune([(x, w)], budget).products[0].gain > 1
    assert_close(ag.linear(x, w), x, w.dequantize(), "f16")
    device.close()


def test_importing_loads_nothing_that_only_tuning_needs():
    source = "import sys, anygemm; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", source], text=True).split()
    assert not {"filelock", "platformdirs", "anygemm.tuner.tuning_run"} & set(loaded)


def test_the_command_tunes_a_file(run, model):
    flags = "--device", "sim:nvidia", "--m", 1
    outcome = run("tune", model, "--seconds", 0.25, "--json", *flags)
    found = outcome.json()
    assert outcome.code == 0
    assert [(it["format"], it["kernel"]) for it in found["results"]] == [
        ("Q4_K", "matvec"),
        ("Q8_0", "matvec"),
    ]
    assert [it["format"] for it in found["layouts"]] == ["Q4_K"]  # a stack's is not tuned
    assert "Q8_1" in found["skipped"][0]["product"]
    assert found["table"].endswith(".json")
    assert "from your tuning table" in run("explain", model, "a", *flags).out


def test_the_command_prints_its_results_even_if_it_cannot_save(run, cache):
    cache.touch()
    sizes = "--m", 1, "--n", 16, "--k", 256
    outcome = run(
        "tune", "--device", "sim:nvidia", *sizes, "--seconds", 0.1, "--layout", "fragment"
    )
    assert outcome.code == 1
    assert "2.00  matvec" in outcome.out
    assert "error: The tuning table" in outcome.err


@pytest.mark.parametrize("seconds", ["0", "nan", "inf", "soon"])
def test_the_command_refuses_a_bad_budget(run, seconds):
    assert run("tune", "--seconds", seconds).code == 2
