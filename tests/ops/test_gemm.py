"""What `gemm` adds to `matmul`: scales, the addend and transposes."""

import numpy as np
import pytest

import anygemm as ag
from anygemm.core.errors import ArgumentError
from tests.dense_oracle import assert_product, ones
from tests.oracle import gaussian

DEVICE = "sim:minimal"
A, B, C = gaussian(3, 5), gaussian(5, 4), gaussian(3, 4)


def there(array):
    return ag.asarray(array, DEVICE)


@pytest.mark.parametrize("place", [np.asarray, there])
@pytest.mark.parametrize("trans_b", [False, True])
@pytest.mark.parametrize("trans_a", [False, True])
def test_transposes(trans_a, trans_b, place):
    a, b = (place(x.T.copy() if flip else x) for x, flip in ((A, trans_a), (B, trans_b)))
    y = ag.gemm(a, b, C, 0.5, -3, trans_a, trans_b, device=DEVICE)
    assert_product(np.asarray(y), A, B, c=C, alpha=0.5, beta=-3)


def test_transposes_leave_batch_axes_and_vectors_alone():
    a = gaussian(2, 5, 3)
    assert_product(ag.gemm(a, A[0], trans_a=True, trans_b=True, device=DEVICE), a.mT, A[0])


@pytest.mark.parametrize("shape", [(), (1,), (4,), (3, 1), (3, 4), (2, 1, 1), (2, 3, 4)], ids=str)
def test_c_broadcasts_and_is_left_as_it_was(shape):
    a, c = gaussian(2, 3, 5), gaussian(*shape, seed=1)
    tensor = there(c)
    y = ag.gemm(a, B, tensor, beta=2)
    assert type(y) is ag.Tensor
    assert_product(y.numpy(), a, B, c=c, beta=2)
    np.testing.assert_array_equal(tensor.numpy(), c)


def test_the_type_of_c_counts_unless_it_is_a_python_number():
    a, b = A.astype("f2"), B.astype("f2")
    for c in (C, C.astype("f2"), np.float32(2), 2, 2.5):
        y = ag.gemm(a, b, c, device=DEVICE)
        assert y.dtype == (a @ b + c).dtype
        assert_product(y, a, b, c=c)


def test_scales_are_not_confused_between_calls():
    a, b, c, out = there(A), there(B), there(C), there(C)
    for alpha, beta in ((1, 1), (2, 1), (2, 3), (0, 1), (np.float16(-1), 0), (1, 1)):
        ag.gemm(a, b, c, alpha, beta, out=out)
        assert_product(out.numpy(), A, B, c=C, alpha=float(alpha), beta=beta)


def test_c_is_not_read_if_beta_is_0():
    for c in (C * np.nan, there(C * np.inf)):
        assert_product(np.asarray(ag.gemm(A, B, c, beta=0, device=DEVICE)), A, B)
    tensor = there(C * np.nan)
    assert_product(ag.gemm(A, B, tensor[0], beta=0, out=tensor).numpy(), A, B)


@pytest.mark.parametrize("place", [np.copy, there, lambda c: there(c.T.copy()).mT])
@pytest.mark.parametrize("dtype", ["f4", "f2"])
def test_in_place(place, dtype):
    c = place(C.astype(dtype))
    assert ag.gemm(A, B, c, 2, -1, out=c, device=DEVICE) is c
    assert_product(np.asarray(c), A, B, c=C.astype(dtype), alpha=2, beta=-1)


def test_out_is_c_itself_or_apart_from_it():
    tensor = there(C)
    for c in (tensor[0], tensor[::-1], tensor[:, :1]):
        with pytest.raises(ArgumentError, match="out overlaps c"):
            ag.gemm(A, B, c, out=tensor)
    ag.gemm(A[:1], B, tensor[1], out=tensor[1:2])
    assert_product(tensor.numpy()[1:2], A[:1], B, c=C[1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"c": ones(3)}, r"\(3,\).*\(3, 4\)"),
        ({"c": ones(3), "beta": 0}, r"\(3,\).*\(3, 4\)"),
        ({"c": ones(1, 3, 4)}, r"\(1, 3, 4\).*\(3, 4\)"),
        ({"c": "c"}, "real numbers"),
        ({"alpha": None}, "alpha"),
        ({"alpha": 1j}, "alpha"),
        ({"alpha": ones(2)}, "alpha"),
        ({"alpha": 10**400}, "alpha"),
        ({"beta": 1e39}, "beta"),
        ({"beta": np.nan}, "beta"),
        ({"trans_a": "N"}, "True or False"),
        ({"trans_b": True}, r"\(3, 5\) and b \(4, 5\) once transposed"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ArgumentError, match=message):
        ag.gemm(A, B, **options, device=DEVICE)
