"""Values that break products which narrow, sum in f16 or flush subnormals, on every kernel."""

import numpy as np
import pytest

import anygemm as ag
from tests import oracle
from tests.oracle import Sample, gaussian


class Target:
    """One kernel on one device."""

    def __init__(self, device, kernel):
        self.device, self.kernel = device, oracle.quick(kernel, device)
        self.precision = oracle.precision_of(kernel)

    def __call__(self, x, sample):
        return oracle.guarded(x, sample.on(self.device, "fragment"), self.kernel)[0]

    def check(self, x, sample, norm=True):
        x = x if x.dtype == np.float16 else x.astype(np.float32)
        oracle.assert_close(self(x, sample), x, sample.values, self.precision, norm=norm)


@pytest.fixture(params=oracle.targets(), ids="-".join)
def target(request):
    return Target(*request.param)


def full(shape, value, dtype=np.float32):
    return np.full(shape, value, dtype)


def q8_0(scales, codes):
    """From scales [n, blocks] and codes [n, k]."""
    head = np.array(scales, "<f2")[..., None].view(np.uint8)
    body = np.array(codes, np.int8).reshape(*head.shape[:2], 32).view(np.uint8)
    return Sample(np.concatenate([head, body], axis=2).reshape(len(head), -1), "Q8_0")


def random_codes(n, k):
    return np.random.default_rng(2).integers(-128, 128, (n, k))


def test_a_sum_beyond_f16(target):
    ones = q8_0(full((32, 32), 1), full((32, 1024), 1))
    assert (target(full((16, 1024), 128), ones) == 131072).all()


def test_large_halves_that_cancel(target):
    x = full((16, 1024), 256)
    x[:, 512:] = -256
    assert (target(x, q8_0(full((32, 32), 1), full((32, 1024), 1))) == 0).all()


def test_a_sum_that_sticks_in_f16(target):
    y = target(full((16, 4096), 1, np.float16), Sample.encoding(full((16, 4096), 1), "F16"))
    assert y.dtype == np.float16
    assert (y == 4096).all()


@pytest.mark.parametrize("m", [1, 63, 64])
def test_an_activation_beyond_f16(target, m):
    x = full((m, 32), 0)
    x[:, 0] = 131072
    assert (target(x, Sample.encoding(full((16, 32), 2**-10), "F16")) == 128).all()


@pytest.mark.parametrize("k", [32, 96, 576])
def test_a_k_that_fills_no_step(target, k):
    """The memory after both operands holds 0xFF: the simulator's starts so, and here it is set."""
    engine = ag.device(target.device)._engine()
    sample = Sample.encoding(full((72, k), 1), "Q4_0")
    for nbytes in (sample.on(target.device, "fragment").nbytes, 4 * 40 * k):
        engine.upload(full(-(-nbytes // 256) * 256, 0xFF, np.uint8))  # goes back to the pool
    assert (target(full((40, k), 1), sample) == k).all()


@pytest.mark.parametrize("m", [1, 64])
def test_a_weight_beyond_f16(target, m):
    x = full((m, 32), 2**-10)
    assert (target(x, Sample.encoding(full((16, 32), 131072), "BF16")) == 4096).all()
    assert (target(x, q8_0(full((16, 1), 1024), full((16, 32), 127))) == 4064).all()


def test_subnormal_scales(target):
    scales = np.random.default_rng(3).integers(-1023, 1024, (20, 3)) * 2.0**-24
    scales[0] = 2.0**-24
    target.check(gaussian(5, 96), q8_0(scales, random_codes(20, 96)))


def test_subnormal_halves(target):
    target.check(gaussian(5, 96), Sample.encoding(gaussian(20, 96) * 2e-6, "F16"))
    x = (gaussian(5, 96) * 2e-6).astype(np.float16)
    target.check(x, Sample.encoding(gaussian(20, 96) * 1e4, "F16"))


def test_scales_from_the_least_to_the_largest(target):
    scales = np.repeat([[2.0**-24], [-65504], [1], [0], [65504], [2.0**-14]], 3, axis=1)
    target.check(gaussian(5, 96), q8_0(scales, random_codes(6, 96)))


@pytest.mark.parametrize(
    ("x_scale", "w_scale"),
    [(1e30, 1), (1e-30, 1), (1, 1e30), (1, 1e-30), (1e30, 1e-30), (1e-30, 1e30), (1e17, 1e18),
     (1e-15, 1e-15)],
)  # fmt: skip
def test_operands_far_outside_f16(target, x_scale, w_scale):
    target.check(gaussian(5, 96) * x_scale, Sample.encoding(gaussian(20, 96) * w_scale, "BF16"))


@pytest.mark.parametrize("scale", [1e30, 1e-30])
def test_activations_far_outside_f16_on_codes(target, scale):
    target.check(gaussian(5, 96) * scale, Sample.random("Q8_0", 20, 96))


def test_activations_at_the_top_of_f32(target):
    target.check(full((5, 96), 3e38), q8_0(full((20, 3), 2**-16), full((20, 96), 127)))


def test_weights_at_the_top_of_f32(target):
    target.check(abs(gaussian(5, 96)) * 1e-6, Sample.encoding(full((20, 96), 3e38), "BF16"))


def test_tokens_and_rows_of_very_different_scales(target):
    x = gaussian(7, 96) * 10.0 ** np.array([15, -15, 0, 7, -9, 15, -3])[:, None]
    w = gaussian(21, 96) * 10.0 ** np.resize([-15, 15, 3, -8, 0], 21)[:, None]
    target.check(x, Sample.encoding(w, "BF16"), norm=False)


@pytest.mark.parametrize("m", [1, 5])
@pytest.mark.parametrize("direction", [1, -1], ids=["growing", "falling"])
def test_magnitudes_that_change_along_k(target, direction, m):
    k = 2112
    ramp = np.logspace(-25, 25, k)[::direction]
    target.check(gaussian(m, k) * ramp, Sample.encoding(gaussian(18, k), "BF16"))
    target.check(gaussian(m, k), Sample.encoding(gaussian(18, k) * ramp, "BF16"))
    # Here every term counts, so nothing early may be dropped or counted in the wrong scale.
    gentle = np.logspace(-2.5, 2.5, k)[::direction]
    target.check(gaussian(m, k) * gentle, Sample.encoding(gaussian(18, k) / gentle, "BF16"))


@pytest.mark.parametrize("scale", [1, 1e-20])
def test_zero_rows_tokens_and_stretches(target, scale):
    x, w = gaussian(6, 608) * scale, gaussian(20, 608)
    x[1] = w[3] = 0
    x[2, :500] = x[3, 40:] = x[4, 100:400] = w[5, :300] = w[6, 200:] = 0
    target.check(x, Sample.encoding(w, "BF16"))
    target.check(x, Sample.encoding(w, "Q8_0"))


def test_zero_codes_under_a_large_scale(target):
    codes = random_codes(6, 96)
    codes[2] = 0
    target.check(gaussian(5, 96), q8_0(full((6, 3), 65504), codes))


@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
def test_a_token_that_is_not_finite_touches_no_other(target, poison):
    sample = Sample.random("Q8_0", 20, 160)
    for m, bad in [(2, 0), (4, 3), (11, 4)]:
        x = gaussian(m, 160)
        x[bad, [0, -1]] = poison
        y, good = target(x, sample), np.arange(m) != bad
        assert not np.isfinite(y[bad]).any()
        oracle.assert_close(y[good], x[good], sample.values, target.precision)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_row_that_is_not_finite_touches_no_other(target, poison):
    x, w, good = gaussian(5, 96), gaussian(20, 96), ~np.isin(np.arange(20), [6, 19])
    w[6, 0] = w[19, -1] = poison
    sample = Sample.encoding(w, "BF16")
    y = target(x, sample)
    assert not np.isfinite(y[:, ~good]).any()
    oracle.assert_close(y[:, good], x, sample.values[good], target.precision)


@pytest.mark.parametrize("m", [33, 65, 129])
def test_f16_results_in_their_own_places(target, m):
    tokens, rows = np.arange(1, m + 1)[:, None], np.arange(1, 36)[:, None]
    x = np.repeat(tokens / 16, 32, axis=1).astype(np.float16)
    y = target(x, Sample.encoding(np.repeat(rows / 2, 32, axis=1), "F16"))
    np.testing.assert_array_equal(y, (tokens * rows.T).astype(np.float16))


def test_an_f16_result_that_overflows_is_infinite(target):
    w = Sample.encoding(np.repeat([[64], [-64], [1]], 32, axis=1), "F16")
    y = target(full((2, 32), 64, np.float16), w)
    np.testing.assert_array_equal(y, [[np.inf, -np.inf, 2048]] * 2)


@pytest.mark.parametrize(
    ("format", "kernel"),
    [(it, "one_pass") for it in ("Q4_1", "Q5_1", "Q4_K", "Q5_K", "Q6_K")]
    + [("Q4_K", "few_rows"), ("Q5_K", "few_rows"), ("Q4_K", "direct")],
)
def test_activations_of_one_sign_keep_the_bound(format, kernel):
    """An encoder's minimums are large, and their rounding would add up over a group."""
    sample = Sample(ag.quantize(gaussian(64, 512), format), format)
    x = np.vstack([abs(gaussian(1, 512, seed=2)), full((1, 512), -1, np.float32)])
    y, want = (
        ag.linear(x, sample.on(oracle.simulated("nvidia")), kernel=kernel),
        x @ sample.values.T,
    )
    assert max(np.linalg.norm(y - want, axis=1) / np.linalg.norm(want, axis=1)) <= 1e-3


def test_a_group_of_the_largest_activations_does_not_overflow():
    sample = Sample(ag.quantize(gaussian(16, 256) * 1e-3, "Q4_K"), "Q4_K")
    oracle.check(full((1, 256), 3e38, np.float32), sample, "sim:nvidia", "one_pass")
