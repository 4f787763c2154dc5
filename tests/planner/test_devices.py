"""GPU families: who is recognised, what their budgets allow, and what a spill changes."""

from dataclasses import replace

import numpy as np
import pytest

import anygemm as ag
from anygemm.backends.simulator import PROFILE_NAMES
from anygemm.core.statistics import spills
from anygemm.llm.network import Network
from anygemm.planner import plan
from anygemm.planner.devices import recognised
from anygemm.planner.devices.families import gpu_family
from anygemm.planner.table import Entry, Table, bucket_of
from anygemm.runtime.internals import compiling_twin, engine_of
from tests.llm.models import write_model
from tests.llm.reference import Reference, worst_error
from tests.oracle import Sample, assert_close, caps_of, check, gaussian, problem_of, simulated


@pytest.mark.parametrize(
    ("vendor", "name", "family"),
    [
        ("nvidia", "NVIDIA GeForce RTX 4090", "ampere"),
        ("amd", "AMD Radeon RX 6700 XT", "rdna2"),
        ("amd", "AMD Radeon 680M (RADV REMBRANDT)", "rdna2"),
        ("amd", "AMD Radeon RX 7900 XTX (RADV NAVI31)", "rdna3"),
        ("amd", "AMD Radeon 8060S (RADV GFX1151)", "rdna3"),
        ("amd", "AMD Radeon RX 9070 XT", "rdna4"),
        ("intel", "Intel(R) Arc(TM) A770 Graphics", "alchemist"),
        ("intel", "Intel(R) Arc(TM) B580 Graphics", "xe2"),
        ("intel", "Intel(R) Arc(TM) 140V GPU (16GB)", "xe2"),
        ("intel", "Intel(R) Arc(tm) Graphics (MTL)", "xe"),
        ("apple", "Apple M3 Max", "apple"),
    ],
)
def test_a_gpu_is_known_by_its_name(vendor, name, family):
    assert gpu_family(vendor, name).name == family


def test_matrices_that_an_old_radeon_claims_are_ignored():
    offered = simulated("rdna3")._adapter.caps
    assert recognised(offered).tiles
    assert not recognised(replace(offered, name="AMD Radeon RX 6800"), by_family=False).tiles


def test_without_its_profile_a_gpu_is_unknown(monkeypatch):
    usual = engine_of(simulated("nvidia"))
    monkeypatch.setenv("ANYGEMM_DISABLE", "profile")
    unknown = engine_of(ag.device("sim:nvidia"))
    assert (usual.caps.traits.timed, unknown.caps.traits.timed) == (True, False)
    assert unknown.caps.tiles == usual.caps.tiles and unknown.table.below is None


@pytest.mark.parametrize("profile", ["arc", "xe2", "xe", "apple"])
def test_few_registers_hold_a_lane_to_32_sums(profile):
    a = np.empty((4096, 4096), np.float16)
    w = Sample.random("Q4_K", 1024, 256).on(f"sim:{profile}")
    for found in (ag.explain(a, a, device=f"sim:{profile}"), ag.explain(a[:, :256], w)):
        assert found.chosen.accumulators <= 32


@pytest.mark.parametrize("profile", PROFILE_NAMES)
def test_each_familys_default_plans_are_right(profile):
    device, sample = f"sim:{profile}", Sample.random("Q4_K", 48, 256)
    for m in (1, 4, 70):
        check(gaussian(m, 256), sample, device)
    a, b = gaussian(40, 64, dtype=np.float16), gaussian(64, 48, dtype=np.float16)
    assert_close(ag.matmul(a, b, device=device), a, b.T.astype(float), "f16")


@pytest.mark.parametrize("profile", ["ampere", "apple", "arc", "rdna2", "rdna4", "xe", "xe2"])
def test_a_models_passes_are_right_on_each_family(profile, tmp_path):
    path = write_model(tmp_path / "m.gguf", layers=1, heads=2, kv_heads=1, head=32)
    ids = np.arange(21)
    with ag.open_gguf(path) as file:
        network = Network(file, f"sim:{profile}", context=64)
    found = [network.prompt(ids[:20]), network.step(ids[20:], [0], [20])[0]]
    assert worst_error(np.stack(found), Reference(path).logits(ids, [19, 20])) < 5e-3


@pytest.mark.parametrize(("profile", "lanes"), [("rdna3", 32), ("rdna4", 32)])
def test_a_kernel_runs_at_another_pinnable_size(profile, lanes):
    device, x, sample = simulated(profile), gaussian(40, 256), Sample.random("Q4_K", 64, 256)
    w, engine = sample.on(device), engine_of(device)
    op = ag.explain(x, w).problem
    other = plan(op, engine.caps.at(lanes))
    engine.adopt(Table({bucket_of(op): Entry(other.kernel, other.config)}))
    assert ag.explain(x, w).config["subgroup_size"] == lanes != engine.caps.subgroup_size
    assert_close(ag.linear(x, w), x, sample.values, "f16")


def spilling(profile, spilled):
    """A driver that reports `spilled(program)` for each pipeline."""
    engine = engine_of(simulated(profile, kind="discrete", executes=False))
    engine.backend.statistics = lambda pipeline: {"Spills": spilled(pipeline.program)}
    return engine


def test_a_plan_that_spills_gives_way_unless_its_gpu_was_timed():
    for profile, gives_way in (("ampere", True), ("nvidia", False)):
        engine = spilling(profile, lambda program: 9 * (program.name == "direct"))
        op = problem_of(512, "Q8_0", 4096, 256, engine.caps)
        assert engine.plan(op).kernel == "direct"
        assert (engine.sound_plan(op).kernel != "direct") == gives_way


def test_where_everything_spills_the_plain_kernel_that_spills_least_runs():
    engine = spilling("xe", lambda program: program.invocations)
    op = problem_of(1, "Q8_0", 4096, 4096, engine.caps)
    first, last = engine.plan(op).chosen, engine.sound_plan(op).chosen
    assert last.is_plain and last.invocations < first.invocations


def test_spills_are_read_by_each_drivers_name():
    assert spills({"Local Memory Size": (16 << 32) + 24}) == 24
    assert spills({"Spilled SGPRs": 3, "Spilled VGPRs": 0}) == 0
    assert spills({"Instructions": 3}) is None


@pytest.mark.parametrize("device", ["sim:rdna3", "sim:xe2"])
def test_a_twin_that_only_compiles_knows_the_element_orders(device):
    twin = engine_of(compiling_twin(ag.device(device)))
    assert twin.caps.tiles_by_size == caps_of(device).tiles_by_size != ()
