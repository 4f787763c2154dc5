"""`released` is a cache folder that commit 624e813 wrote, so it must never be regenerated."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import anygemm as ag
from anygemm.planner.choose import entry_choice
from anygemm.planner.family import Choice
from anygemm.runtime import verdicts
from anygemm.runtime.table_format import Origin
from anygemm.runtime.table_store import load_tables, table_path
from tests.oracle import Sample, assert_close, caps_of, gaussian
from tests.tuner.test_store import problem_in


@pytest.fixture
def released(cache):
    return shutil.copytree(Path(__file__).with_name("released"), cache)


def test_its_table_is_found_and_every_entry_can_run(released, device):
    caps = replace(caps_of(device), set_aside=())
    entries = load_tables(caps).entries
    assert len(entries) == 28
    for bucket, entry in entries.items():
        assert isinstance(entry_choice(entry, problem_in(bucket), caps), Choice), bucket


@pytest.mark.parametrize(
    ("profile", "stem"),
    [
        ("nvidia", "sim-simulated-nvidia-h200-a9d71c3b"),
        ("rdna3", "sim-simulated-amd-rdna-3-19c01151"),
        ("arc", "sim-simulated-intel-arc-a770-070f8241"),
        ("apple", "sim-simulated-apple-gpu-3cc82e26"),
        ("minimal", "sim-simulated-minimal-device-2d39d864"),
    ],
)
def test_each_of_its_profiles_keeps_its_table_s_name(profile, stem):
    assert table_path(Origin.of(caps_of(ag.device(f"sim:{profile}")))).stem == stem


def test_its_set_aside_file_is_found(released, device, monkeypatch):
    monkeypatch.setattr(verdicts, "release", lambda: "0.1.0")  # another release checks anew
    assert verdicts.recalled(caps_of(device)) == (("staged", "the driver refused it"),)


def test_entries_that_no_longer_suit_are_told_once_and_kept(released, device):
    (path,) = released.glob("tables/*.json")
    path.write_text(text := path.read_text().replace('"k_groups"', '"gone"'))
    sample = Sample.random("Q8_0", 256, 512)
    w, x = sample.on(device), gaussian(4, 512)
    with pytest.warns(RuntimeWarning, match="matvec takes no gone.*file is kept") as warned:
        for m in 1, 4:
            assert_close(ag.linear(x[:m], w, precision="f32"), x[:m], sample.values, "f32")
    assert len(warned) == 1
    assert "from your tuning table" in str(ag.explain(x, w))
    assert path.read_text() == text
