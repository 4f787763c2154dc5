"""`matmul`, `@` and `explain` of dense operands: kinds, types, ranks, places and errors."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

import anygemm as ag
from anygemm.core.errors import ArgumentError, DeviceError, KernelError
from anygemm.kernels import DENSE_KERNELS, KERNELS
from anygemm.ops import arrays
from anygemm.ops.compact import compacted
from tests import oracle
from tests.dense_oracle import Strides, assert_product, ones, seeded
from tests.oracle import Sample, gaussian

DEVICE = "sim:minimal"
A, B = gaussian(3, 5), gaussian(5, 4)


def there(array):
    return ag.asarray(array, DEVICE)


@pytest.mark.parametrize("b_type", ["f4", "f2"])
@pytest.mark.parametrize("a_type", ["f4", "f2"])
def test_types_are_numpys_and_any_tensor_gives_a_tensor(a_type, b_type):
    a, b = A.astype(a_type), B.astype(b_type)
    array = ag.matmul(a, b, device=DEVICE)
    assert (type(array), array.dtype) == (np.ndarray, (a @ b).dtype)
    assert_product(array, a, b)
    for left, right in ((there(a), b), (a, there(b)), (there(a), there(b))):
        for tensor in (ag.matmul(left, right), left @ right, np.matmul(left, right)):
            assert (type(tensor), tensor.device.id) == (ag.Tensor, DEVICE)
            np.testing.assert_array_equal(tensor.numpy(), array, strict=True)
    wanted = "f32" if a_type == b_type == "f4" else "f16"
    assert ag.explain(a, b, device=DEVICE).problem.precision == wanted


def test_other_ufuncs_take_a_tensor_as_an_array():
    tensor = there(A)
    np.testing.assert_array_equal(A - tensor, 0 * A, strict=True)
    assert np.add.reduce(tensor, None, where=there(A > 0)) == A.sum(where=A > 0)
    for write in (lambda: np.negative(A, out=tensor), lambda: np.add.at(tensor, 0, 1)):
        with pytest.raises(TypeError):
            write()


def test_two_vectors_give_a_scalar():
    y = ag.matmul(A[0], A[1], device=DEVICE)
    assert type(y) is np.float32
    assert_product(y, A[0], A[1])
    assert (there(A[0]) @ A[1]).shape == ()
    out = np.array(np.nan, np.float32)
    assert ag.matmul(A[0], A[1], out=out, device=DEVICE) is out and out == y


@pytest.mark.parametrize(
    ("a_type", "b_type"), [("f8", "f8"), ("i8", "f8"), ("f2", "i1"), ("?", "f4")]
)
def test_other_real_types_are_computed_as_f32_with_one_warning(a_type, b_type):
    arrays._warn_of_narrowing.cache_clear()
    a, b = (3 * A).astype(a_type), (3 * B).astype(b_type)
    with pytest.warns(UserWarning, match="as float32") as caught:
        for _ in range(2):
            y = ag.matmul(a, b, device=DEVICE)
    assert (y.dtype, [warning.filename for warning in caught]) == (np.float32, [__file__])
    assert_product(y, a, b, "f32")


def test_tensors_of_integers_are_computed_as_f32():
    arrays._warn_of_narrowing.cache_clear()
    a = np.arange(6).reshape(2, 3)
    with pytest.warns(UserWarning, match="int32"):
        y = there(a) @ there(a).mT
    np.testing.assert_array_equal(y.numpy(), np.float32(a @ a.T), strict=True)


@pytest.mark.parametrize("dtype", ["f4", "f2"])
@pytest.mark.parametrize("place", [np.asarray, there])
def test_out_is_filled_and_returned(place, dtype):
    frame = np.full((4, 6), np.nan, dtype)
    for out in (frame.T[::2], there(frame).mT[::2]):
        assert ag.matmul(place(A), B, out=out, device=DEVICE) is out
        assert_product(np.asarray(out), A, B)
    assert np.isnan(frame[:, 1::2]).all()


def test_a_host_out_may_be_an_input():
    a = gaussian(4, 4)
    assert_product(ag.matmul(a, a.T, out=a, device=DEVICE), gaussian(4, 4), gaussian(4, 4).T)


def test_a_tensor_out_may_not_overlap_what_is_read():
    square = gaussian(4, 4)
    tensor = there(square)
    with pytest.raises(ArgumentError, match="out overlaps a, which is still being read"):
        ag.matmul(tensor, square, out=tensor)
    with pytest.raises(ArgumentError, match="out overlaps b"):
        ag.matmul(square[:2, :2], tensor[1:3], out=tensor[:2])
    ag.matmul(tensor[::2], square, out=tensor[1::2])
    assert_product(tensor.numpy()[1::2], square[::2], square)


@seeded(200)
@given(array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=3), st.data())
def test_a_compacted_array_is_found_again_through_its_view(shape, data):
    strides = Strides(data, shape)
    array = strides.of(np.arange(np.prod(strides.whole, dtype=int)).reshape(strides.whole))
    distinct, view = compacted(array)
    assert distinct.size == np.unique(array).size
    assert (np.diff(distinct.ravel()) > 0).all()  # in the order of memory
    tensor = there(distinct)._viewed(view)
    np.testing.assert_array_equal(tensor.numpy(), array.astype(np.int32), strict=True)


def test_host_arrays_are_neither_transposed_nor_expanded(monkeypatch):
    engine, sent = ag.device(DEVICE)._engine(), []
    upload = engine.upload
    monkeypatch.setattr(engine, "upload", lambda data: sent.append(data) or upload(data))
    a, b = np.broadcast_to(A, (6, 3, 5)), gaussian(4, 5).T[::-1]
    assert_product(ag.matmul(a, b, device=DEVICE), a, b)
    assert [data.nbytes for data in sent] == [A.nbytes, b.nbytes]
    assert np.shares_memory(sent[0], A) and np.shares_memory(sent[1], b)


def test_a_chain_can_be_recorded():
    a, b = there(A), there(B)
    with a.device.record() as step:
        y = (a @ b) @ b.mT
        with pytest.raises(ArgumentError, match="cannot be recorded"):
            a @ B
    ag.matmul(2 * np.eye(3, dtype=np.float32), A, out=a)
    step.run()
    np.testing.assert_allclose(y.numpy(), 2 * A @ B @ B.T, atol=1e-4)


def test_operands_from_before_a_close_are_refused():
    device = oracle.simulated("minimal")
    old = ag.asarray(A, device)
    device.close()
    for b in (B, ag.asarray(B, device)):
        with pytest.raises(DeviceError, match="closed"):
            old @ b


def test_explain_tells_the_plan_and_runs_nothing():
    device = oracle.simulated("minimal")
    plan = ag.explain(A, B, device=device)
    assert not device._engine().compiled
    for word in ("[3, 5]", device.name, plan.reason, "cannot run", *DENSE_KERNELS):
        assert word in str(plan)
    ag.matmul(A, B, device=device)
    assert all(step.shader in device._engine().compiled for step in plan.dispatches)
    with pytest.raises(ArgumentError, match="nothing to plan"):
        ag.explain(A[:0], B, device=device)
    with pytest.raises(ArgumentError, match="must be a Weight"):
        ag.explain(A, B, activation="relu", device=device)


@pytest.mark.parametrize("function", [ag.matmul, ag.explain])
@pytest.mark.parametrize(
    ("device", "kernel", "reason"),
    [
        ("sim:minimal", "matrix", "no cooperative matrices"),
        ("sim:minimal", "subgroup16", "subgroup"),
        ("sim:nvidia", "matrix", "precision is f32"),
    ],
)
def test_a_forced_kernel_that_cannot_run_says_why(function, device, kernel, reason):
    with pytest.raises(KernelError, match=f"cannot run here: .*{reason}"):
        function(A, B, device=device, kernel=kernel)


@pytest.mark.parametrize("kernel", sorted(KERNELS.keys() ^ DENSE_KERNELS.keys()))
def test_a_kernel_of_the_other_kind_is_named_as_such(kernel):
    if kernel in KERNELS:
        with pytest.raises(ArgumentError, match=r"takes only weights.*subgroup16"):
            ag.matmul(A, B, device=DEVICE, kernel=kernel)
    else:
        with pytest.raises(ArgumentError, match=r"takes only dense operands.*matvec"):
            ag.linear(A, Sample.random("F32", 4, 5).on(DEVICE), kernel=kernel)


def elsewhere(*shape):
    return ag.asarray(gaussian(*shape), "sim:apple")


BOTH_DEVICES = "(?=.*sim:apple)(?=.*sim:minimal)"
BAD_ARGUMENTS = [
    ({"b": B.T}, r"\(3, 5\) and b \(4, 5\)"),
    ({"b": ones(1, 4)}, r"\(3, 5\) and b \(1, 4\)"),
    ({"b": ones(3)}, r"\(3, 5\) and b \(3,\)"),
    ({"a": np.float32(1)}, r"\(\) and b \(5, 4\).*one axis"),
    ({"b": np.float32(1)}, "one axis"),
    ({"a": ones(2, 3, 5), "b": ones(3, 5, 4)}, r"\(2, 3, 5\) and b \(3, 5, 4\).*broadcast"),
    ({"a": ones(0, 3, 5), "b": ones(2, 5, 4)}, "broadcast"),
    ({"a": None}, "real numbers"),
    ({"b": B * 1j}, "real numbers"),
    ({"b": [[1.0], [1.0, 2.0]]}, "not an array"),
    ({"a": np.full((3, 5), 1e300)}, "beyond float32"),
    ({"a": lambda: Sample.random("F32", 3, 5).on(DEVICE)}, "anygemm.linear"),
    ({"a": lambda: elsewhere(3, 5)}, BOTH_DEVICES),
    ({"a": lambda: there(A), "b": lambda: elsewhere(5, 4), "device": None}, BOTH_DEVICES),
    ({"b": lambda: there(B), "out": lambda: elsewhere(3, 4), "device": None}, BOTH_DEVICES),
    ({"out": ones(4, 3)}, r"\(3, 4\).*\(4, 3\)"),
    ({"out": ones(3, 4, dtype=float)}, "float64"),
    ({"out": lambda: there(ones(3, 4, dtype=int))}, "int32"),
    ({"out": [[0.0] * 4] * 3}, "writable"),
    ({"out": np.broadcast_to(np.float32(0), (3, 4))}, "writable"),
    ({"precision": "f64"}, "f16"),
    ({"precision": ["f16"]}, "by name"),
    ({"kernel": "fastest"}, "subgroup16"),
    ({"a": A[:0], "kernel": "fastest"}, "subgroup16"),
    ({"device": "tpu"}, "no device"),
]


@pytest.mark.parametrize("function", [ag.matmul, ag.gemm, ag.explain])
@pytest.mark.parametrize(("changes", "message"), BAD_ARGUMENTS)
def test_bad_arguments(function, changes, message):
    made = {name: value() if callable(value) else value for name, value in changes.items()}
    options = {"a": A, "b": B, "device": DEVICE} | made
    with pytest.raises(ArgumentError, match=message):
        function(options.pop("a"), options.pop("b"), **options)
