"""Dense products of generated shapes, strides and types, against NumPy."""

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes

import anygemm as ag
from tests.dense_oracle import (
    DRIVERS,
    GENERAL,
    PROFILES,
    REPACKING,
    assert_product,
    drawn_operand,
    into_drawn_out,
    kernels_on,
    seeded,
    with_limits,
)

SIDES = st.sampled_from([17, 8, 1, 2, 3, 16, 33, 40, 66])


def drawn_shapes(data):
    """Of a and b. Any of M, N and the batch may be missing, and one axis in ten is empty."""
    batches = mutually_broadcastable_shapes(num_shapes=2, max_dims=4, max_side=3)
    a, b = data.draw(batches).input_shapes
    sizes = [data.draw(SIDES) for _ in range(3)]
    if data.draw(st.integers(0, 9)) == 9:
        sizes[data.draw(st.integers(0, 2))] = 0
    m, n, k = sizes
    a_is_vector, b_is_vector = (data.draw(st.integers(0, 7)) == 7 for _ in range(2))
    return (k,) if a_is_vector else (*a, m, k), (k,) if b_is_vector else (*b, k, n)


def check_drawn_product(data, device, kernel, dtypes):
    a_shape, b_shape = drawn_shapes(data)
    a, a_given = drawn_operand(data, device, a_shape, data.draw(dtypes), 1)
    b, b_given = drawn_operand(data, device, b_shape, data.draw(dtypes), 2)
    shape, any_type = np.shape(a @ b), st.sampled_from(["f4", "f2"])
    c, c_given, alpha, beta = 0.0, None, 1.0, 1.0
    if data.draw(st.booleans()):
        tail = shape[data.draw(st.integers(0, len(shape))) :]
        c_shape = [1 if data.draw(st.booleans()) else size for size in tail]
        c, c_given = drawn_operand(data, device, tuple(c_shape), data.draw(any_type), 3)
        alpha, beta = (data.draw(st.sampled_from([-0.75, 1.0, 3.0])) for _ in range(2))

    def product(out):
        ag.gemm(a_given, b_given, c_given, alpha, beta, out=out, kernel=kernel)

    y = into_drawn_out(data, device, shape, data.draw(any_type), product)
    assert_product(y, a, b, None, c, alpha, beta)


def run(device, kernel, examples):
    takes_f32 = kernel is None or kernel in kernels_on(device, "f4")

    # Shrinking would compile a pipeline at almost every step.
    @settings(seeded(examples), phases=[Phase.generate])
    @given(st.data())
    def products(data):
        check_drawn_product(data, device, kernel, st.sampled_from(["f2"] + ["f4"] * takes_f32))

    products()


@pytest.mark.parametrize(
    ("device", "kernel"), [(device, kernel) for device in PROFILES for kernel in kernels_on(device)]
)
def test_on_the_simulator(device, kernel):
    run(device, kernel, 12)


@pytest.mark.parametrize(
    ("device", "kernel"), [(device, kernel) for device in DRIVERS for kernel in kernels_on(device)]
)
def test_on_a_driver(device, kernel):
    run(device, kernel, 6 if ag.device(device).kind == "cpu" else 60)


@pytest.mark.parametrize("kernel", [None, *GENERAL])
def test_cut_to_small_limits(kernel):
    run(with_limits(max_binding_bytes=REPACKING.get(kernel, 2048), max_grid=2), kernel, 12)
