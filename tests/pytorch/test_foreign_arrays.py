"""Every function takes other libraries' arrays, through the array protocol or DLPack."""

import ml_dtypes
import numpy as np
import pytest
import torch

import anygemm as ag
from anygemm.core.errors import ArgumentError
from tests.oracle import gaussian

DEVICE = "sim:minimal"
X = gaussian(4, 32)


class OnlyDLPack:
    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


class OnlyArray:
    def __init__(self, array):
        self._array = array

    def __array__(self, dtype=None, copy=None):
        return self._array


def table():
    return ag.weight(X, "F32", X.shape, DEVICE)


CALLS = {
    "asarray": lambda as_: ag.asarray(as_(X), DEVICE).numpy(),
    "matmul": lambda as_: ag.matmul(as_(X), as_(X.T), device=DEVICE),
    "@": lambda as_: (ag.asarray(X, DEVICE) @ as_(X.T)).numpy(),
    "gemm": lambda as_: ag.gemm(X, X.T, as_(X[:, :4]), device=DEVICE),
    "conv2d": lambda as_: ag.conv2d(
        as_(X[None, None]), as_(X[None, None, :2, :2]), as_(X[0, :1]), device=DEVICE
    ),
    "linear": lambda as_: ag.linear(as_(X), table(), as_(X[:, 0])),
    "explain": lambda as_: str(ag.explain(as_(X), table())),
    "quantize": lambda as_: ag.quantize(as_(X), "Q8_0"),
    "weight": lambda as_: ag.weight(as_(X), "F32", X.shape, DEVICE).raw(),
}


@pytest.mark.parametrize("kind", [OnlyDLPack, OnlyArray, torch.from_numpy])
@pytest.mark.parametrize("name", CALLS)
def test_results_are_those_of_numpy_arrays(name, kind):
    assert np.array_equal(CALLS[name](kind), CALLS[name](np.asarray))


@pytest.mark.parametrize("kind", [OnlyDLPack, OnlyArray, torch.from_numpy])
def test_ids_and_bytes(kind):
    raw = ag.quantize(X, "Q8_0")
    assert np.array_equal(ag.weight(kind(raw), "Q8_0", X.shape, DEVICE).raw(), raw)
    assert np.array_equal(ag.embedding(kind(np.array([3, 0])), table()), X[[3, 0]])


@pytest.mark.parametrize(
    ("kind", "remedy"),
    [
        (lambda a: torch.tensor(a, requires_grad=True), r"\.detach\(\)"),
        (lambda a: torch.tensor(a).to("meta"), "on the CPU"),
        (lambda a: (torch.tensor(a) * 1j).conj().imag, "resolve_neg"),
    ],
)
def test_refusals_name_the_remedy(kind, remedy):
    for call in CALLS.values():
        with pytest.raises(ArgumentError, match=remedy):
            call(kind)


def test_bfloat16_by_dlpack_alone_is_read_where_numpy_can():
    def only_dlpack(a):
        return OnlyDLPack(torch.tensor(a).bfloat16())

    try:
        np.from_dlpack(only_dlpack(X))
    except (RuntimeError, BufferError):  # only newer releases let ml_dtypes register its types
        for call in CALLS.values():
            with pytest.raises(ArgumentError, match=r"\.float\(\)"):
                call(only_dlpack)
    else:
        for name in CALLS.keys() - {"weight"}:  # which takes F32's own bytes
            expected = CALLS[name](lambda a: a.astype(ml_dtypes.bfloat16).astype(np.float32))
            assert np.array_equal(CALLS[name](only_dlpack), expected), name


def test_bfloat16_comes_from_pytorch_and_goes_back_by_as_tensor():
    x = torch.tensor(X).bfloat16()
    t = ag.asarray(x.T, DEVICE)
    assert torch.equal(torch.as_tensor(t), x.T) and torch.as_tensor(t).dtype == torch.bfloat16
    torch.testing.assert_close(torch.as_tensor(x @ t), x @ x.T)
    for call in (it for name, it in CALLS.items() if name not in ("explain", "weight")):
        np.testing.assert_allclose(
            call(lambda a: torch.tensor(a).bfloat16()).astype(float),
            call(lambda a: torch.tensor(a).bfloat16().float()).astype(float),
            rtol=8e-3,
        )


@pytest.mark.parametrize(
    "options", [{"is_causal": True}, {"attn_mask": torch.eye(5, 7).cumsum(0) > 0}]
)
def test_attention_means_what_pytorchs_does(options):
    torch.manual_seed(0)
    q, k, v = torch.randn(2, 4, 5, 8), torch.randn(2, 2, 7, 8), torch.randn(2, 2, 7, 3)
    shared = (it.repeat_interleave(2, 1) for it in (k, v))
    theirs = torch.nn.functional.scaled_dot_product_attention(q, *shared, **options)
    ours = ag.attention(q, k, v, options.get("attn_mask"), "is_causal" in options, device=DEVICE)
    np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_a_foreign_out_is_written_through_a_view():
    out = torch.zeros(4, 4)
    with pytest.raises(ArgumentError, match=r"\.numpy\(\)"):
        ag.linear(X, table(), out=out)
    ag.linear(X, table(), out=out.numpy())
    assert np.array_equal(out.numpy(), ag.linear(X, table()))


@pytest.mark.parametrize("dtype", ["float32", "float16", "int32", "bool"])
@pytest.mark.parametrize("convert", [torch.as_tensor, torch.from_dlpack, np.from_dlpack])
def test_other_libraries_take_tensors(convert, dtype):
    values = (X * 3).astype(dtype)
    t = ag.asarray(values, DEVICE)
    for key in (np.s_[...], np.s_[::-2, 3:], np.s_[1, 2], np.s_[:0]):
        np.testing.assert_array_equal(np.asarray(convert(t[key])), values[key], strict=True)
    with pytest.raises(BufferError, match="copy=False"):
        t.__dlpack__(copy=False)
