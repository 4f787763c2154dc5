"""Shapes and numbers that broke other libraries, on every dense kernel that can take them."""

import numpy as np
import pytest

import anygemm as ag
from tests.dense_oracle import (
    DRIVERS,
    GENERAL,
    PROFILES,
    Frame,
    assert_product,
    check,
    guarded,
    kernels_on,
    ones,
)
from tests.oracle import caps_of, gaussian

# The generated tests take the remaining profiles.
DEVICES = ["sim:nvidia", "sim:minimal", *DRIVERS]
TARGETS = [(device, kernel) for device in DEVICES for kernel in kernels_on(device)]
TARGETS.append(("sim:rdna3", "matrix"))


class Target:
    """A forced kernel on a device. Its type is f32 if it takes that, and otherwise f16."""

    def __init__(self, device, kernel):
        self.device, self.options = device, {"device": device, "kernel": kernel}
        self.dtype = np.dtype("f4" if kernel in kernels_on(device, "f4") else "f2")

    def ones(self, *shape):
        return ones(*shape, dtype=self.dtype)

    def guarded(self, *operands, **options):
        return guarded(self.device, *operands, kernel=self.options["kernel"], **options)


@pytest.fixture(params=TARGETS, ids="-".join)
def target(request):
    return Target(*request.param)


def assert_equal(y, want, shape=None):
    wanted = np.broadcast_to(want, np.shape(want) if shape is None else shape).astype(y.dtype)
    np.testing.assert_array_equal(y, wanted, strict=True)


@pytest.mark.parametrize("kernel", GENERAL)
def test_every_registered_kernel_really_runs(kernel):
    devices = [device for device, name in TARGETS if name == kernel]
    assert set(devices) & set(PROFILES)
    builds_fragments = kernel in ("direct", "repacked", "split")
    assert "vulkan" in devices or (builds_fragments and caps_of("vulkan").vendor != "nvidia")
    assert "webgpu" in devices or builds_fragments or kernel == "matrix"
    square = ones(16, 16, dtype="f2")
    for device in devices:
        assert_equal(guarded(device, square, square, kernel=kernel), 16, (16, 16))
        plan = ag.explain(square, square, device=device, kernel=kernel)
        assert plan.dispatches[-1].shader.name == kernel


def test_sums_of_halves_are_not_halves(target):
    a = ones(16, 4096, dtype="f2")
    assert_equal(target.guarded(a, a.T.copy()), 4096, (16, 16))


def test_partial_sums_may_pass_the_range_of_halves(target):
    a = np.tile(np.float16([256, -256]).repeat(512), (16, 1))
    assert_equal(target.guarded(a, ones(1024, 32, dtype="f2")), 0, (16, 32))


def test_a_result_past_the_range_of_halves(target):
    frame = Frame(target.device, (16, 32), "f4")
    ag.matmul(128 * target.ones(16, 1024), target.ones(1024, 32), out=frame.out, **target.options)
    assert_equal(frame.read(), 131072, (16, 32))


def test_subnormal_halves_are_not_flushed(target):
    a = np.full((16, 32), 2.0**-20, "f2")
    assert_equal(target.guarded(a, np.full((32, 16), 1024, "f2")), 2.0**-5, (16, 16))


@pytest.mark.parametrize("m", [1, 63, 64])
@pytest.mark.parametrize("device", ["sim:nvidia", "sim:rdna3", "vulkan"])
def test_a_large_operand_is_not_narrowed_to_infinity(device, m):
    a = np.zeros((m, 32), "f4")
    a[:, 0] = 131072
    assert_equal(guarded(device, a, np.full((32, 16), 2.0**-10, "f2")), 128, (m, 16))
    b = np.full((32, 16), 2.0**-10, "f4")
    assert_equal(guarded(device, a, b, precision="f16"), 128, (m, 16))


@pytest.mark.parametrize("k", [24, 96])
def test_what_lies_after_the_operands_is_not_summed(target, k):
    def among_nans(rows, columns):
        frame = np.full((rows + 8, columns + 8), np.nan, target.dtype)
        frame[:rows, :columns] = 1
        return ag.asarray(frame, target.device)[:rows, :columns]

    assert_equal(target.guarded(among_nans(16, k), among_nans(k, 16)), k, (16, 16))


@pytest.mark.parametrize("m", [33, 65, 129])
def test_one_row_past_a_tile(target, m):
    rows, columns = np.arange(1, m + 1)[:, None], np.arange(1, 35)
    a, b = np.tile(rows / 16, 16).astype("f2"), np.tile(columns, (16, 1)).astype("f2")
    assert_equal(target.guarded(a, b), rows * columns)


def test_rows_that_start_inside_a_word(target):
    b = np.tile(np.arange(65), (16, 1)).astype("f2")
    assert_equal(target.guarded(ones(64, 16, dtype="f2"), b), 16 * np.arange(65), (64, 65))


@pytest.mark.parametrize("on_device", [False, True])
def test_views(target, on_device):
    whole = gaussian(18, 18, dtype=target.dtype)
    source = ag.asarray(whole, target.device) if on_device else whole

    def repeated(array):
        if isinstance(array, ag.Tensor):
            return array._viewed(array[3]._view.broadcast((18, 18)))
        return np.broadcast_to(array[3], (18, 18))

    for views in (
        lambda a: (a, a.mT),
        lambda a: (a.mT, a),
        lambda a: (a[::-1, ::-1], a[::-1]),
        lambda a: (a[::2, 1::2], a[::2, ::-2]),
        lambda a: (repeated(a), repeated(a).mT),
    ):
        assert_product(target.guarded(*views(source)), *views(whole))


@pytest.mark.parametrize(
    ("a", "b", "shape"),
    [
        ((1, 2, 3), (1, 3, 4), (1, 2, 4)),
        ((1, 1, 2, 3), (3, 4), (1, 1, 2, 4)),
        ((3,), (3, 4), (4,)),
        ((3,), (3,), ()),
        ((10, 23, 14), (16, 1, 14, 5), (16, 10, 23, 5)),
        ((2, 0), (0, 3), (2, 3)),
        ((0,), (0,), ()),
        ((0, 4), (4, 3), (0, 3)),
        ((0, 2, 4), (1, 4, 3), (0, 2, 3)),
    ],
    ids=str,
)
def test_ranks_and_empty_axes(target, a, b, shape):
    operands = target.ones(*a), target.ones(*b)
    assert_equal(ag.matmul(*operands, **target.options), a[-1], shape)
    assert_equal(target.guarded(*operands), a[-1], shape)


def test_no_terms_leave_c(target):
    c = np.array([1, 2, 3], target.dtype)
    assert_equal(target.guarded(target.ones(2, 0), target.ones(0, 3), c), c, (2, 3))


def test_beta_0_hides_nan(target):
    c = ag.asarray(np.nan * target.ones(17, 17), target.device)
    assert_equal(target.guarded(target.ones(17, 3), target.ones(3, 17), c, 2, 0), 6, (17, 17))


def test_in_place_on_a_batch(target):
    a, b, c = (gaussian(*shape, dtype=target.dtype) for shape in ((2, 9, 5), (2, 5, 7), (2, 9, 7)))
    tensor = ag.asarray(c, target.device)
    ag.gemm(a, b, tensor, -2, 0.5, out=tensor, **target.options)
    assert_product(tensor.numpy(), a, b, c=c, alpha=-2, beta=0.5)


def test_gaussian_operands_over_several_tiles(target):
    a, b = gaussian(70, 83, dtype=target.dtype), gaussian(83, 131, dtype=target.dtype)
    check(target.device, a, b, kernel=target.options["kernel"], margins=(1, 2))
