"""Which matrices are timed, and which are skipped."""

import pytest

import anygemm as ag
from anygemm.bench import suite
from anygemm.bench.dry_run import Setup
from anygemm.bench.suite import Case, time_file, time_random
from tests.bench.models import write_model


def test_one_matrix_of_each_kind_is_timed(tmp_path):
    steps = []
    with ag.open_gguf(write_model(tmp_path / "m.gguf")) as file:
        timed, skipped = time_file(file, [1, 2], Setup(ag.device("sim:minimal")), steps.append)
    kinds = Case("Q4_K", 16, 256, "a", 2), Case("Q8_0", 16, 64, "experts", 3)
    found = [(each.case, each.measurement.plan.problem.m) for each in timed]
    assert found == [(case, m) for case in kinds for m in (1, 2)]
    assert all(each.measurement.accurate for each in timed) and len(steps) == 4
    assert [(each.case.tensor, each.m) for each in skipped] == [("exotic", None)]


@pytest.mark.parametrize(("device", "rows"), [("sim:minimal", 16), ("vulkan", 48)])
def test_only_the_simulator_cuts_a_large_matrix(tmp_path, monkeypatch, device, rows):
    monkeypatch.setattr(suite, "_MOST_SIMULATED_WEIGHTS", 1024)
    with ag.open_gguf(write_model(tmp_path / "m.gguf", {"a": ("Q8_0", (48, 64))})) as file:
        (timed,), _ = time_file(file, [1], Setup(ag.device(device)), print)
    assert (timed.case.n, timed.case.whole) == (rows, rows == 48)
    assert timed.measurement.plan.problem.w.n == rows and timed.measurement.accurate


def test_a_file_without_matrices_is_refused(tmp_path):
    path = write_model(tmp_path / "m.gguf", {"norm": ("F32", (8,))})
    with ag.open_gguf(path) as file, pytest.raises(ag.Error, match="no matrix"):
        time_file(file, [1], Setup(ag.device("sim")), print)


def test_sizes_beyond_memory_are_refused_before_anything_is_timed():
    with pytest.raises(MemoryError, match="smaller sizes"):
        time_random("Q4_K", 16, 4096, [1, 1 << 24], Setup(ag.device("sim:minimal")), pytest.fail)
