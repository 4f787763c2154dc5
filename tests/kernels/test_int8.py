"""The integer kernels: their edges, their range, and when the planner takes them."""

import numpy as np
import pytest

import anygemm as ag
from anygemm.core.errors import KernelError
from anygemm.kernels import KERNELS
from anygemm.planner.family import Choice
from tests import oracle
from tests.kernels.test_numbers import Target, full, q8_0, random_codes
from tests.oracle import Sample, check, configured, gaussian, quick, ragged_k

INT8 = ["matvec_int8", "packed_int8", "one_pass_int8"]
TARGETS = [(device, kernel) for device in ("sim:nvidia", "vulkan", "webgpu") for kernel in INT8]


@pytest.fixture(params=TARGETS, ids="-".join)
def target(request):
    return Target(*request.param)


@pytest.mark.parametrize("format", ["Q4_K", "Q6_K", "IQ1_M", "MXFP4"])
def test_whole_numbers_lose_nothing(target, format):
    """With 127 in every octet, each slice's scale is 1: a slip cannot hide in the rounding."""
    k = ragged_k(format)
    x = np.random.default_rng(0).integers(-127, 128, (5, k)).astype(np.float32)
    x[:, 3::8] = -127
    sample = Sample.random(format, 21, k)
    oracle.assert_close(target(x, sample), x, sample.values, "f32")


def test_the_largest_bytes_do_not_wrap(target):
    y = target(full((3, 4096), -1), q8_0(full((9, 128), 1), full((9, 4096), -128)))
    np.testing.assert_allclose(y, 128 * 4096, rtol=1e-5)


@pytest.mark.parametrize("scale", [1e-30, 1e-15, 1e15, 1e30])
def test_activations_of_any_size(target, scale):
    target.check(gaussian(5, 96) * scale, Sample.random("Q4_1", 20, 96))


def test_activations_at_the_top_of_f32(target):
    target.check(full((5, 96), 3e38), q8_0(full((20, 3), 2**-16), full((20, 96), 127)))


@pytest.mark.parametrize("scale", [1e-30, 1e37])
def test_weights_of_any_size(target, scale):
    x = abs(gaussian(5, 96)) * (1e-6 if scale > 1 else 1)
    target.check(x, Sample.encoding(abs(gaussian(20, 96)) * scale, "MXFP4"))


def test_subnormal_scales(target):
    scales = np.random.default_rng(3).integers(-1023, 1024, (20, 3)) * 2.0**-24
    target.check(gaussian(5, 96), q8_0(scales, random_codes(20, 96)))


def test_an_outlier_coarsens_only_its_own_slice(target):
    x, w = gaussian(4, 256), gaussian(20, 256)
    x[:, 40], w[:, 32:64] = 1e6, 0
    target.check(x, Sample.encoding(w, "Q8_0"))


def test_zero_tokens_and_stretches(target):
    x = gaussian(3, 160)
    x[0] = x[1, :100] = 0
    target.check(x, Sample.random("Q5_1", 20, 160))


@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
def test_a_token_that_is_not_finite_touches_no_other(target, poison):
    x, sample = gaussian(5, 160), Sample.random("Q8_0", 20, 160)
    x[2, 70] = poison
    y, good = target(x, sample), np.arange(5) != 2
    assert not np.isfinite(y[2]).any()
    oracle.assert_close(y[good], x[good], sample.values, "int8")


@pytest.mark.parametrize(("device", "kernel"), TARGETS)
def test_strided_halves_split_k_bias_and_activation(device, kernel):
    x = ag.asarray(gaussian(864, 12, dtype=np.float16), device)[::-1, 1:10].mT
    lean = quick(kernel, device)
    choice = configured(kernel, device, 3) if lean == kernel else lean._replace(splits=3)
    sample = Sample.random("Q5_0", 35, 864)
    assert check(x, sample, device, choice, None, gaussian(35), "silu").splits > 1


@pytest.mark.parametrize("m", [1, 3, 8, 9, 17, 70])
def test_chosen_without_matrix_cores_and_only_when_asked(m):
    device = oracle.simulated("nvidia", tiles=())
    x, sample = gaussian(m, 512), Sample.random("Q4_K", 260, 512)
    y, plan = oracle.guarded(x, sample.on(device), precision="int8")
    assert plan.kernel == INT8[2 if m == 1 else m > 8]
    oracle.assert_close(y, x, sample.values, "int8")
    assert ag.explain(x, sample.on(device)).kernel not in INT8


@pytest.mark.parametrize("kernel", ["packed_int8", "packed_f16"])
@pytest.mark.parametrize("format", ["Q4_K", "Q8_0"])
@pytest.mark.parametrize("shape", [(16, 8, 4, 4, 2), (16, 8, 2, 4, 2), (6, 12, 2, 6, 1)])
def test_tiles_with_spare_invocations_or_several_rows_for_each(kernel, format, shape):
    choice = Choice(KERNELS[kernel](*shape))
    check(gaussian(19, 768), Sample.random(format, 20, 768), "sim:nvidia", choice)


def test_sums_in_f16_keep_the_bound_where_one_term_outweighs_its_slice():
    x, w = gaussian(16, 64), gaussian(64, 64)
    x[:, ::32] *= 30
    w[:, ::32] *= 30
    sample = Sample.encoding(w, "Q8_0")
    y, want = ag.linear(x, sample.on("sim:nvidia"), kernel="packed_f16"), x @ sample.values.T
    assert np.linalg.norm(y - want) <= 1e-3 * np.linalg.norm(want)


def test_tokens_in_several_chunks_and_rows_in_several_slabs():
    device = oracle.simulated("apple", max_binding_bytes=16384, int8_dot=True)
    plan = check(gaussian(70, 256), Sample.random("Q8_0", 150, 256), device, "packed_int8")
    assert [it.shader.name for it in plan.dispatches].count("prepare_int8") > 1
    assert len(plan.problem.w.slabs) > 1


@pytest.mark.parametrize("kernel", INT8)
@pytest.mark.parametrize(
    ("device", "format", "precision", "reason"),
    [
        ("sim:nvidia", "Q8_0", None, "rounds operands to int8, and the precision is f16"),
        ("sim:nvidia", "F16", "int8", "F16 weights are not integers"),
        ("sim:minimal", "Q8_0", "int8", "no packed dot products"),
    ],
)
def test_refusals(kernel, device, format, precision, reason):
    w = Sample.random(format, 8, 64).on(device)
    with pytest.raises(KernelError, match=reason):
        ag.linear(gaussian(2, 64), w, kernel=kernel, precision=precision)
