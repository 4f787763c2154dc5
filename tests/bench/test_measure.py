"""A measurement's arithmetic, and that its error is that of the timed output."""

from dataclasses import replace

import pytest

import anygemm as ag
from anygemm.bench.measure import measure
from anygemm.measure.workloads import random_matrix


@pytest.fixture
def matrix():
    return random_matrix("Q4_K", 16, 256, ag.device("sim:minimal"))


def test_rates_follow_from_the_sizes(matrix):
    measured = replace(measure(matrix, 3), seconds=1e-9)
    assert measured.tflops == pytest.approx(2 * 3 * 16 * 256 / 1e3)
    assert measured.weight_gb_per_second == pytest.approx(16 * 144)
    assert replace(measured, seconds=0.0).tflops == float("inf")


def test_the_bound_is_that_of_the_precision(matrix):
    exact, usual = measure(matrix, 1, precision="f32"), measure(matrix, 1)
    assert exact.accurate and exact.error > 0
    assert not replace(exact, error=1e-4).accurate
    assert replace(usual, error=1e-4).accurate
    assert not replace(usual, error=float("nan")).accurate


def test_a_wrong_weight_on_the_device_shows(matrix):
    matrix.copies = [ag.weight(matrix.raw[::-1], "Q4_K", matrix.shape, matrix.device)]
    assert not measure(matrix, 1).accurate
