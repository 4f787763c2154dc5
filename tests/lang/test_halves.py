"""Conversions between f16 and f32 are exact, whatever the driver does with its own."""

from contextlib import closing

import numpy as np
import pytest

from anygemm.backends import simulator, vulkan
from anygemm.lang import Builder, f32, f32x2, u32, vector
from anygemm.lang.halves import narrow, widen
from tests.lang.cases import Runner

HALVES = np.arange(1 << 16, dtype="<u2")


@pytest.fixture(params=["sim:nvidia", "sim:minimal", "vulkan:0"])
def run(request):
    adapters = [*simulator.adapters(), *vulkan.adapters()]
    with closing(next(one for one in adapters if one.id == request.param).open()) as backend:
        yield Runner(backend)


def assert_same_bits(got, want):
    """NaNs may differ in their payloads."""
    numbers, bits = ~np.isnan(want), f"u{want.itemsize}"
    np.testing.assert_array_equal(np.isnan(got), ~numbers)
    np.testing.assert_array_equal(got[numbers].view(bits), want[numbers].view(bits))


def test_widening_every_half_in_both_places(run):
    pairs = np.stack([HALVES, HALVES[::-1]], axis=1)
    for keeps in {False, run.caps.f16_subnormals}:
        with Builder("widen", 128, f16_subnormals=keeps) as b:
            words, out = b.buffer("words", u32), b.buffer("out", f32x2, writable=True)
            at = b.workgroup[0] * 128 + b.invocation
            out[at] = vector(widen(words[at], keeps))
        got = np.full(pairs.shape, 77, np.float32)
        run(b, pairs, got, grid=(len(pairs) // 128, 1, 1))
        with np.errstate(invalid="ignore"):
            assert_same_bits(got, pairs.view("<f2").astype(np.float32))


def test_narrowing_rounds_to_nearest_even(run):
    exact = np.append(HALVES[:0x7C00].view("<f2").astype(np.float32), np.float32(65536))
    ties = (exact[:-1] + exact[1:]) / 2
    extremes = np.array([1e-45, 1e-38, 1e-10, 1e5, 3e38, np.inf, np.nan], np.float32)
    values = np.concatenate([exact, ties, np.nextafter(ties, 0), np.nextafter(ties, 1e9), extremes])
    values = np.concatenate([values, -values, run.words(4096).view(np.float32)])
    values = np.resize(values, -(-len(values) // 128) * 128)
    with Builder("narrow", 128) as b:
        floats, out = b.buffer("floats", f32), b.buffer("out", u32, writable=True)
        at = b.workgroup[0] * 128 + b.invocation
        out[at] = narrow(floats[at])
    got = np.full(len(values), 0xFFFFFFFF, np.uint32)
    run(b, values, got, grid=(len(values) // 128, 1, 1))
    assert got.max() <= 0xFFFF
    with np.errstate(all="ignore"):
        assert_same_bits(got.astype("<u2").view("<f2"), values.astype("<f2"))
