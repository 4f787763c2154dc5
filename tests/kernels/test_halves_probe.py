"""The probe that tells whether a driver's conversions of f16 are exact."""

import numpy as np
import pytest

import anygemm as ag
from anygemm.kernels.setup.halves_probe import HalvesProbe
from tests.oracle import simulated


def test_a_device_that_flushes_fails():
    assert not HalvesProbe().are_exact(simulated("minimal")._engine()._found_by(HalvesProbe()))


@pytest.mark.parametrize("truncates", [False, True])
def test_a_device_that_rounds_toward_zero_fails(truncates):
    wide = HalvesProbe().inputs()["wide"].view("f4")
    with np.errstate(over="ignore"):
        nearest = wide.astype("f2")
    narrowed = (nearest.view("u2") - (truncates & (abs(nearest) > abs(wide)))).view("u4")
    found = np.column_stack([nearest.astype("f4").view("u4").reshape(-1, 2), narrowed, narrowed])
    assert HalvesProbe().are_exact(found.ravel().view("u1")) != truncates


def test_every_half_survives_webgpu_whatever_the_verdict():
    halves = np.arange(1 << 16, dtype="u2").view("f2")
    halves = halves[np.isfinite(halves), None]
    np.testing.assert_array_equal(
        ag.matmul(halves, np.ones((1, 4), "f2"), device="webgpu")[:, :1], halves
    )
