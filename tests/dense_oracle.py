"""What a dense product should give, by float64, and guarded and generated ways to run one."""

from dataclasses import replace
from functools import cache

import numpy as np
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

import anygemm as ag
from anygemm.core.errors import KernelError
from anygemm.kernels import DENSE_KERNELS
from tests.oracle import ELEMENT_BOUND, GUARD, NORM_BOUND, gaussian, simulated

PROFILES = ["sim:nvidia", "sim:rdna3", "sim:arc", "sim:apple", "sim:minimal"]
DRIVERS = ["vulkan", "webgpu"]
GENERAL = [name for name in DENSE_KERNELS if name != "pipelined"]  # they take any strides
REPACKING = {"repacked": 13 << 10, "split": 25 << 10}  # a binding that just holds three steps of x


def seeded(examples):
    return settings(
        derandomize=True,
        database=None,
        deadline=None,
        max_examples=examples,
        suppress_health_check=list(HealthCheck),
    )


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def with_limits(**limits):
    """A simulated device that takes every kernel. Its limits shrink once it has been probed."""
    device = simulated("nvidia")
    engine = device._engine()
    engine.caps = engine.backend.caps = replace(engine.caps, **limits)
    return device


def takes(device, kernel, dtype):
    """Whether a kernel can run an ordinary product of this type, at its default precision."""
    square = ones(64, 64, dtype=dtype)
    try:
        ag.explain(square, square, device=device, kernel=kernel)
    except KernelError:
        return False
    return True


@cache
def kernels_on(device, dtype="f2"):
    return [kernel for kernel in GENERAL if takes(device, kernel, dtype)]


def assert_within(y, want, magnitude, precision):
    """`magnitude` is what `want` would be if no term cancelled another."""
    assert np.shape(y) == np.shape(want)
    rounding = 2.0**-11 * abs(want) + 2.0**-25 if y.dtype == np.float16 else 0 * want
    error = abs(y - want)
    wrong = np.argwhere(np.atleast_1d(~(error <= ELEMENT_BOUND[precision] * magnitude + rounding)))
    assert not len(wrong), f"{len(wrong)} of {y.size} are wrong, from {wrong[0]}:\n{y}\n{want}"
    return error, rounding


def assert_product(y, a, b, precision=None, c=0.0, alpha=1.0, beta=1.0, norm=False):
    """Bound every element of `y`, and for Gaussian operands the norm if asked."""
    precision = precision or ("f32" if a.dtype == b.dtype == np.float32 else "f16")
    a, b, c = (np.asarray(operand, float) for operand in (a, b, c))
    want = alpha * (a @ b) + beta * c
    error, rounding = assert_within(
        y, want, abs(alpha) * (abs(a) @ abs(b)) + abs(beta * c), precision
    )
    size = np.linalg.norm
    assert not norm or size(error) <= NORM_BOUND[precision] * size(want) + size(rounding)


class Frame:
    """An output full of NaN, with guard elements before and after it."""

    def __init__(self, device, shape, dtype, margins=(0, 0)):
        """`margins` are further guards before and after each row."""
        before, after = margins if shape else (0, 0)
        whole = (*shape[:-1], shape[-1] + before + after) if shape else ()
        self._inside = (1, ..., slice(before, before + shape[-1])) if shape else (1, ...)
        frame = np.full((3, *whole), GUARD, dtype)
        frame[self._inside] = np.nan
        self._tensor = ag.asarray(frame, device)
        self.out = self._tensor[self._inside]

    def read(self):
        frame = self._tensor.numpy()
        y = frame[self._inside].copy()
        frame[self._inside] = GUARD
        assert (frame == GUARD).all(), f"written outside, at {np.argwhere(frame != GUARD)[0]}"
        return y


def guarded(device, a, b, *more, margins=(0, 0), **options):
    """`gemm` into a `Frame`."""
    shape = (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], *b.shape[1:][-1:])
    frame = Frame(device, shape, np.result_type(a.dtype, b.dtype), margins)
    ag.gemm(a, b, *more, out=frame.out, **options)
    return frame.read()


def check(device, a, b, **options):
    """A guarded product of Gaussian operands, held to its precision."""
    y = guarded(device, a, b, **options)
    assert_product(y, a, b, options.get("precision"), norm=y.size >= 16)


class Strides:
    """A drawn way to take a view of a given shape from a larger array or Tensor."""

    def __init__(self, data, shape, repeats=True):
        steps = [(1, 0), (1, 0), (1, 1), (-1, 0), (2, 1), (-2, 0)] + [(0, 0)] * repeats
        self._shape, self._order = shape, data.draw(st.permutations(range(len(shape))))
        drawn = [(shape[axis], *data.draw(st.sampled_from(steps))) for axis in self._order]
        self.whole = [size * abs(step) + margin if step else 1 for size, step, margin in drawn]
        self._key = (*(slice(margin or None, None, step or 1) for _, step, margin in drawn), ...)

    def of(self, whole):
        back = [self._order.index(axis) for axis in range(len(self._shape))]
        if isinstance(whole, ag.Tensor):  # the public views neither permute nor repeat
            return whole._viewed(whole[self._key]._view.permuted(*back).broadcast(self._shape))
        view = whole[self._key].transpose(back)
        return view if view.shape == self._shape else np.broadcast_to(view, self._shape)


def drawn_operand(data, device, shape, dtype, seed):
    """A strided array, and either itself or the same view of a Tensor."""
    strides = Strides(data, shape)
    whole = np.asarray(gaussian(*strides.whole, dtype=dtype, seed=seed))
    on_device = data.draw(st.booleans())
    return strides.of(whole), strides.of(ag.asarray(whole, device) if on_device else whole)


def into_drawn_out(data, device, shape, dtype, product):
    """Runs `product(out)` on a strided view that is full of NaN and lies among guards."""
    strides = Strides(data, shape, repeats=False)
    frame = np.full(strides.whole, GUARD, dtype)
    strides.of(frame)[...] = np.nan
    tensor = ag.asarray(frame, device)
    product(strides.of(tensor))
    frame = tensor.numpy()
    y = strides.of(frame).copy()
    strides.of(frame)[...] = GUARD
    assert (frame == GUARD).all()
    return y
