"""Tensors and their views, against NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices

import anygemm as ag
from anygemm.core.errors import ArgumentError, IndexingError
from anygemm.ops import arrays

DEVICE = "sim:minimal"
CUBE = np.arange(4 * 5 * 6, dtype=np.float32).reshape(4, 5, 6)
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)


def assert_same(tensor, array):
    assert (tensor.shape, tensor.ndim) == (array.shape, array.ndim)
    np.testing.assert_array_equal(tensor.numpy(), array, strict=True)


@pytest.mark.parametrize("device", [DEVICE, "vulkan"])
@pytest.mark.parametrize("dtype", ["f4", "f2", "i4", "?"])
def test_round_trips(device, dtype):
    cube = (CUBE % 7).astype(dtype)
    spread = np.broadcast_to(cube[0, 0], (3, 6))
    for array in (cube, cube.T, cube[::-1, 1:4:2, :3], spread, cube[:0], cube[1, 1, 1, ...]):
        assert_same(ag.asarray(array, device), array)
    assert_same(ag.asarray(cube, device)[1, 1, 1:4], cube[1, 1, 1:4])


@seeded
@given(st.data())
def test_views_of_views(data):
    tensor, array = ag.asarray(CUBE, DEVICE), CUBE
    for _ in range(3):
        key = data.draw(basic_indices(array.shape, allow_newaxis=True))
        tensor, array = tensor[key], np.asarray(array[key])
        if array.ndim > 1 and data.draw(st.booleans()):
            tensor, array = tensor.mT, array.mT
        assert_same(tensor, array)


@seeded
@given(basic_indices(CUBE.shape, min_dims=1), basic_indices(CUBE.shape, min_dims=1))
def test_overlap_is_exact(first, second):
    tensor = ag.asarray(CUBE, DEVICE)
    shared = np.intersect1d(CUBE[first], CUBE[second]).size > 0
    assert tensor[first]._view.overlaps(tensor[second]._view) == shared


@pytest.mark.parametrize(
    "key",
    [
        4,
        -5,
        (0, 0, 0, 0),
        (..., ...),
        [0, 1],
        np.arange(2),
        True,
        1.0,
        "a",
        np.s_[::0],
        np.s_[:1.5],
    ],
    ids=repr,
)
def test_bad_indices(key):
    with pytest.raises(IndexingError):
        ag.asarray(CUBE, DEVICE)[key]


def test_a_vector_has_no_transpose():
    with pytest.raises(ArgumentError, match="two axes"):
        _ = ag.asarray(CUBE[0, 0], DEVICE).mT


def test_copies_are_independent():
    source = CUBE.copy()
    tensor = ag.asarray(source, DEVICE)
    source[:] = 0
    tensor.numpy()[:] = 0
    assert_same(tensor, CUBE)


def test_a_view_keeps_its_memory_alive():
    view = ag.asarray(CUBE, DEVICE)[1]
    ag.asarray(-CUBE, DEVICE)
    assert_same(view, CUBE[1])


def test_numpy_takes_a_tensor():
    tensor = ag.asarray(CUBE, DEVICE)
    np.testing.assert_array_equal(np.asarray(tensor, float), CUBE.astype(float), strict=True)
    assert "float32 [4, 5, 6] on sim:minimal" in repr(tensor)
    with pytest.raises(ValueError, match="copy"):
        np.asarray(tensor, copy=False)


def test_moving_between_devices():
    tensor = ag.asarray(CUBE, DEVICE).mT
    assert ag.asarray(tensor) is ag.asarray(tensor, DEVICE) is tensor
    moved = ag.asarray(tensor, "sim:apple")
    assert moved.device is ag.device("sim:apple")
    assert_same(moved, CUBE.mT)


def test_other_types_are_converted():
    limits = [-(2**31), 2**31 - 1]
    assert_same(ag.asarray(limits, DEVICE), np.array(limits, np.int32))
    assert_same(ag.asarray(np.uint8([255]), DEVICE), np.int32([255]))
    assert_same(ag.asarray(CUBE.astype(">f4"), DEVICE), CUBE)


def test_float64_is_narrowed_with_one_warning_at_the_caller():
    arrays._warn_of_narrowing.cache_clear()
    with pytest.warns(UserWarning, match="float64") as caught:
        for _ in range(2):
            assert_same(ag.asarray(CUBE.astype(float), DEVICE), CUBE)
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ([2**31], "int32"),
        (np.uint64([2**63]), "int32"),
        ([1e300], "beyond float32"),
        ([1j], "real numbers"),
        ("text", "real numbers"),
        (None, "NoneType"),
        ([[1.0], [1.0, 2.0]], "not an array"),
    ],
)
def test_values_that_no_tensor_holds(value, message):
    with pytest.raises(ArgumentError, match=message):
        ag.asarray(value, DEVICE)
