"""The operations on Tensors against NumPy, over generated shapes, strides and types."""

import math
import operator

import numpy as np
import pytest

import anygemm as ag
from tests.ops.operands import BF16, FLOATS, assert_close, attended, broadcasting, strided

TYPES = [np.dtype(it) for it in ("f4", "f2", "i4", "?", "i1")]
CASES = [*(("sim:minimal", it) for it in range(16)), *(("sim:nvidia", it) for it in range(16, 24))]
CASES += [("vulkan", 24), ("webgpu", 25)]
generated = pytest.mark.parametrize(("device", "seed"), CASES)
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def pick(rng, items):
    return items[rng.integers(len(items))]


def any_shape(rng, least=0):
    sizes, odds = [0, 1, 2, 3, 4, 8, 13], np.array([1, 4, 6, 6, 6, 4, 3]) / 30
    return tuple(rng.choice(sizes, rng.integers(least, 5), p=odds).tolist())


@generated
def test_operators(device, seed):
    rng = np.random.default_rng(seed)
    for function in (operator.add, operator.sub, operator.mul, operator.truediv, operator.le):
        shape = any_shape(rng)
        a, t = strided(rng, broadcasting(rng, shape), pick(rng, TYPES), device)
        b, u = strided(rng, broadcasting(rng, shape), pick(rng, TYPES), device)
        if rng.random() < 0.3:
            b = u = pick(rng, [3, 0.1, True])
        if rng.random() < 0.5:
            a, t, b, u = b, u, a, t
        try:
            expected = function(a, b)
        except TypeError:
            with pytest.raises(ag.Error, match="bool"):
                function(t, u)
        else:
            assert_close(function(t, u), expected)


FUNCTIONS = [
    (ag.exp, np.exp),
    (ag.tanh, np.tanh),
    (ag.relu, lambda x: np.maximum(x, 0)),
    (ag.sigmoid, lambda x: 1 / (1 + np.exp(-x))),
    (ag.silu, lambda x: x / (1 + np.exp(-x))),
    (ag.gelu, lambda x: x / 2 * (1 + np.vectorize(math.erf, "d")(x / 2**0.5))),
    (lambda t: -(abs(t) ** 1.5), lambda x: -(abs(x) ** 1.5)),
    (
        lambda t: ag.where((t > 1) | ~(t > -1), t, 0.5),
        lambda x: np.where(abs(x - 1e-9) > 1, x, 0.5),
    ),
]


@generated
def test_functions_and_norms(device, seed):
    rng, (ours, theirs) = np.random.default_rng(seed), FUNCTIONS[seed % len(FUNCTIONS)]
    a, t = strided(rng, (*any_shape(rng)[:2], pick(rng, [3, 8, 70])), FLOATS[seed % 3], device)
    x, axis = a.astype(float), int(rng.integers(-a.ndim, a.ndim))
    assert_close(ours(t), theirs(x), a.dtype)
    assert_close(ag.softmax(t, axis), np.exp(x) / np.exp(x).sum(axis, keepdims=True), a.dtype)
    (w, weight), (b, bias) = (strided(rng, a.shape[-1:], a.dtype, device) for _ in range(2))
    w, b, centred = w.astype(float), b.astype(float), x - x.mean(-1, keepdims=True)
    rms = np.sqrt((x * x).mean(-1, keepdims=True) + 0.1)
    assert_close(ag.rms_norm(t, weight, 0.1), x / rms * w, a.dtype)
    deviation = np.sqrt(x.var(-1, keepdims=True) + 0.1)
    assert_close(ag.layer_norm(t, weight, bias, 0.1), centred / deviation * w + b, a.dtype)


@generated
def test_reductions(device, seed):
    rng = np.random.default_rng(seed)
    a, t = strided(rng, any_shape(rng, 1), pick(rng, [*TYPES, BF16]), device)
    wide, own = (a.astype(float), a.dtype) if a.dtype in FLOATS else (a, None)
    some = tuple(rng.permutation(a.ndim)[: rng.integers(a.ndim + 1)].tolist())
    for name in ("sum", "mean", "max", "argmax"):
        axis = pick(rng, [None, -1, 0, 0 if name == "argmax" else some])
        options = {"axis": axis, "keepdims": bool(seed % 2)}
        try:
            expected = getattr(wide, name)(**options)
        except ValueError:
            with pytest.raises(ag.Error, match="empty axis"):
                getattr(t, name)(**options)
        else:
            assert_close(getattr(t, name)(**options), expected, None if name == "argmax" else own)


@pytest.mark.parametrize("device", ["sim:minimal", "vulkan", "webgpu"])
def test_a_divisor_may_be_as_large_as_float32_allows(device):
    a, b = np.float32([[3e38, -1e38, 1e30, 1e-37, np.inf], [3e38, 2e38, -9e37, 1e-37, 3e38]])
    found = ag.asarray(a, device) / ag.asarray(b, device)
    np.testing.assert_allclose(found.numpy(), a.astype(float) / b, 1e-6)


def test_a_long_row_is_reduced_in_stretches():
    a = np.random.default_rng(0).uniform(0, 4, (2, 70_001)).astype(np.float16)
    a[1, -1] = 5
    t = ag.asarray(a, "vulkan")
    assert_close(t.mean(1), a.astype(float).mean(1), a.dtype)  # whose sum would pass f16
    assert (float(t.max()), int(t.argmax()), int((t > 1).sum())) == (5, a.size - 1, (a > 1).sum())


@generated
def test_shapes_and_assignments(device, seed):
    rng = np.random.default_rng(seed)
    shape, dtype = any_shape(rng, 1), pick(rng, TYPES)
    (a, t), (b, u) = strided(rng, shape, dtype, device), strided(rng, shape, TYPES[0], device)
    sizes, axis = rng.permutation([*shape, 1]).tolist(), int(rng.integers(-len(shape), len(shape)))
    assert_close(t.reshape(*sizes), a.reshape(sizes))
    assert_close(u.astype(dtype).reshape(-1), b.astype(dtype).ravel())
    assert_close(ag.concatenate([t, u, b], axis), np.concatenate([a, b, b], axis))
    c, v = strided(rng, broadcasting(rng, shape), pick(rng, TYPES), device)
    a[...], t[...] = c, v
    for target, source in (np.s_[1:], np.s_[:-1]), (np.s_[..., ::-1], ...):
        b[target], u[target] = b[source], u[source]
        a[target], t[target] = a[source], t[source]
    b[:-1] += b[1:]
    u[:-1] += u[1:]
    b *= a
    u *= t
    a[::2], t[::2] = 1, 1
    assert_close(t, a)
    assert_close(u, b)


@generated
def test_attention(device, seed):
    rng, dtype = np.random.default_rng(seed), FLOATS[seed % 3]
    batch, (heads, shared) = pick(rng, [(), (2,), (2, 3)]), pick(rng, [(1, 1), (4, 2), (3, 1)])
    tokens, keys, size = pick(rng, [1, 5, 20]), pick(rng, [3, 37]), pick(rng, [5, 16])
    kv = *broadcasting(rng, batch), shared, keys
    shapes = (*batch, heads, tokens, size), (*kv, size), (*kv, pick(rng, [size, 8]))
    operands = [strided(rng, it, dtype, device) for it in shapes]
    if kind := pick(rng, [None, np.bool_, np.float32]):
        scores = broadcasting(rng, (*batch, heads, tokens, keys))
        operands.append(strided(rng, scores, kind, device))
    options = {"causal": bool(seed % 2), "scale": pick(rng, [None, None, 0.1, -0.2, 0])}
    arrays, tensors = zip(*operands, strict=True)
    found, expected = ag.attention(*tensors, **options), attended(*arrays, **options)
    assert (found.shape, found.dtype) == (expected.shape, dtype)
    error = np.linalg.norm(found.numpy().astype(float) - expected)
    assert error <= (1e-5, 3e-3, 5e-3)[seed % 3] * np.linalg.norm(expected)


def test_attention_takes_arrays_and_is_explained():
    q, k, v = np.random.default_rng(0).standard_normal((3, 6, 8), np.float32)
    np.testing.assert_allclose(ag.attention(q, k, v, device="sim"), attended(q, k, v), atol=1e-5)
    assert not ag.attention(q, k[:0], v[:0], device="sim").any()
    out = ag.empty((8, 6), device="sim").T
    assert ag.attention(q, k, v, out=out) is out
    assert_close(out, attended(q, k, v))
    assert "attention of 6 tokens" in str(ag.explain(ag.attention, q, k, v, device="sim"))


def test_an_assigned_array_is_converted_once():
    t = ag.zeros(2, np.int32, "sim")
    t[...] = [2.0**24 + 1, -2.5]
    assert t.numpy().tolist() == [2**24 + 1, -2]


def test_operations_are_recorded():
    t = ag.zeros((2, 3), device="sim")
    with t.device.record() as step:
        t += 1
        total = ag.zeros(3, device="sim")
        total += (t * 2).sum(0)
        with pytest.raises(ag.Error, match="cannot be recorded"):
            t[0] = np.ones(3, np.float32)
    step.run()
    step.run()
    assert total.numpy().tolist() == [8, 8, 8]


def test_numpy_still_gives_host_arrays():
    a = np.arange(6, dtype=np.float32).reshape(2, 3)
    t = ag.asarray(a, "sim")
    calls = [np.exp, np.sum, np.mean, np.max, np.argmax, np.transpose, np.shape, np.std]
    calls += [lambda x: x + a, lambda x: a - x, lambda x: x == x, lambda x: x * np.float32(2)]
    calls += [lambda x: np.reshape(x, -1), lambda x: np.concatenate([x, x]), lambda x: x < a]
    for call in calls:
        assert type(call(t)) is type(call(a)) and np.array_equal(call(t), call(a))
    with pytest.raises(TypeError):
        np.copyto(t, a)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda t: t + t.T, "do not broadcast"),
        (lambda t: t.__setitem__(0, t), "do not broadcast"),
        (lambda t: operator.iadd(t[0], t), "t = t \\+ u"),
        (lambda t: operator.imul(t.astype(int), 0.5), "t = t \\+ u"),
        (lambda t: t.astype(int) + 2**31, "cannot hold"),
        (lambda t: t + ag.zeros(3, device="sim:minimal"), "Move it"),
        (lambda t: t.reshape(4, -1), "cannot take the shape"),
        (lambda t: t.sum((0, -2)), "distinct axes"),
        (lambda t: t.astype(complex), "cannot hold"),
        (lambda t: ag.rms_norm(t, t[:, 0]), "must be \\(3,\\)"),
        (lambda t: ag.concatenate([t, t.T]), "differ"),
        (lambda t: ag.attention(t, t, t.T), "share a size"),
        (lambda t: ag.attention(t, t, t, t), "scores"),
        (lambda t: ag.attention(t, t, t, t[:, :2].astype(int)), "Give bool"),
    ],
)
def test_refusals_name_the_cause(call, cause):
    with pytest.raises(ag.Error, match=cause):
        call(ag.zeros((2, 3), device="sim:nvidia"))
