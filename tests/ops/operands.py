"""Strided operands for the operations on Tensors, and what to expect of them."""

import ml_dtypes
import numpy as np

import anygemm as ag

BF16 = np.dtype(ml_dtypes.bfloat16)
FLOATS = np.dtype("f4"), np.dtype("f2"), BF16
ROUNDING = dict(zip(FLOATS, (1e-5, 1e-3, 8e-3), strict=True))


def strided(rng, shape, dtype, device):
    """An array and a Tensor that are the same view: permuted, offset, stepped or reversed."""
    order, steps = rng.permutation(len(shape)), rng.choice([1, 1, 1, 2, -1], len(shape))
    starts = rng.choice([0, 0, 1, 4], len(shape))
    sizes = [shape[axis] * abs(steps[at]) + starts[at] for at, axis in enumerate(order)]
    values = np.asarray(rng.standard_normal(sizes) * 2)
    whole = np.asarray(values > 0 if dtype == np.bool_ else values).astype(dtype)
    t = ag.asarray(whole, device)
    views = whole, t if t.dtype == dtype else t.astype(dtype)
    cut, step = [np.s_[it:] for it in starts], [np.s_[::it] for it in steps]
    return [it[(*cut, ...)][(*step, ...)].transpose(np.argsort(order)) for it in views]


def broadcasting(rng, shape):
    return tuple(size if rng.random() < 0.7 else 1 for size in shape)[rng.integers(2) :]


def assert_close(found, expected, dtype=None):
    """Wide types stand for those that a Tensor holds."""
    expected = np.asarray(expected)
    dtype = dtype or {"float64": "f4", "int64": "i4"}.get(expected.dtype.name, expected.dtype)
    assert (type(found), found.shape, found.dtype) == (ag.Tensor, expected.shape, dtype)
    bound = ROUNDING.get(found.dtype, 0)
    np.testing.assert_allclose(found.numpy().astype(float), expected.astype(float), bound, bound)


def attended(q, k, v, mask=None, causal=False, scale=None):
    q, k, v = (it.astype(float) for it in (q, k, v))
    if q.ndim > 2 and k.ndim > 2:
        k, v = (it.repeat(max(q.shape[-3] // it.shape[-3], 1), -3) for it in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if mask is not None:
        scores = scores + (np.where(mask, 0, -np.inf) if mask.dtype == bool else mask.astype(float))
    if causal:
        scores = np.where(np.tri(*scores.shape[-2:]), scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-1e300))
    return weights / np.maximum(weights.sum(-1, keepdims=True), 1) @ v
