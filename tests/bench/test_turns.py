"""The benchmarks' worker processes."""

import pytest

from benchmarks.turns import shared_out


def doubled(share, turns):
    if None in share:
        raise SystemExit("no fair peer")
    with turns.alone():
        return [2 * item for item in share]


def test_results_keep_their_order(monkeypatch):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    assert shared_out(doubled, [1, 2, 3, 4, 5], 2) == [2, 4, 6, 8, 10]


def test_the_failing_workers_error_comes_out(monkeypatch):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    with pytest.raises(SystemExit, match="no fair peer"):
        shared_out(doubled, [1, None], 2)
