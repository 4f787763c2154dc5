"""Small models, written as text, with ONNX Runtime's CPU results as the oracle."""

import numpy as np
import onnx
import onnxruntime

from anygemm.onnx import InferenceSession


def normal(*shape, scale=1.0):
    random = np.random.default_rng([len(shape), *shape])
    return np.asarray(random.standard_normal(shape) * scale, np.float32)


def model(signature, body, opset=18, **constants):
    header = f'<ir_version: 9, opset_import: ["" : {opset}, "com.microsoft" : 1]>'
    parsed = onnx.parser.parse_model(f"{header} graph {signature} {{ {body} }}")
    for name, value in constants.items():
        array = np.asarray(value, np.float32 if isinstance(value, float) else None)
        parsed.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return parsed.SerializeToString()


def expected(data, feeds):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(data, options).run(None, feeds)


def agrees(data, feeds, device="sim:minimal", precision=None):
    """Checks two runs, since the second finds buffers as the first left them. Gives the steps."""
    session, bound = InferenceSession(data, device, precision), 1e-2 if precision else 1e-5
    wanted = expected(data, feeds)
    for _ in range(2):
        for got, want in zip(session.run(None, feeds), wanted, strict=True):
            assert (got.dtype, got.shape) == (want.dtype, want.shape)
            np.testing.assert_allclose(got, want, 0, bound * np.abs(want * 1.0).max(initial=0))
    (traced,) = session._recordings.values()
    return [step.kind for stage in traced.stages for step in stage.executable.steps]


def encoder():
    """One layer, as exporters write it for opset 11, with sizes that vary."""
    body = """
        wide = Unsqueeze<axes=[1, 2]>(mask)  seen = Cast<to=1>(wide)
        hidden = Sub(one, seen)  penalty = Mul(hidden, lowest)
        x = Gather(table, ids)
        dims = Shape(ids)  split = Concat<axis=0>(dims, heads)  whole = Shape(x)
        q0 = MatMul(x, wq)  q1 = Add(bias, q0)  q2 = Reshape(q1, split)
        k0 = MatMul(x, wk)  k1 = Reshape(k0, split)
        v0 = MatMul(x, wv)  v1 = Reshape(v0, split)
        q = Transpose<perm=[0, 2, 1, 3]>(q2)  k = Transpose<perm=[0, 2, 3, 1]>(k1)
        v = Transpose<perm=[0, 2, 1, 3]>(v1)
        s0 = MatMul(q, k)  s1 = Div(s0, two)  s2 = Add(s1, penalty)  p = Softmax<axis=3>(s2)
        a0 = MatMul(p, v)  a1 = Transpose<perm=[0, 2, 1, 3]>(a0)  a = Reshape(a1, whole)
        f0 = MatMul(a, wq)  f = Add(f0, bias)
        g0 = Div(f, root)  g1 = Erf(g0)  g2 = Add(g1, one)  g3 = Mul(f, g2)  g = Mul(g3, half)
        r = Add(g, x)
        mean = ReduceMean<axes=[-1]>(r)  d = Sub(r, mean)  d2 = Pow(d, two)
        var = ReduceMean<axes=[-1]>(d2)  n0 = Add(var, tiny)  n1 = Sqrt(n0)  n2 = Div(d, n1)
        n3 = Mul(n2, bias)  y = Add(n3, bias)
    """
    wq, wk, wv = normal(3, 16, 16, scale=0.25)
    numbers = {"one": 1.0, "two": 2.0, "half": 0.5, "root": 2**0.5, "tiny": 1e-5, "lowest": -3e38}
    weights = {"table": normal(50, 16), "wq": wq, "wk": wk, "wv": wv, "bias": normal(16)}
    signature = "(int64[B, T] ids, int64[B, T] mask) => (float[B, T, 16] y)"
    return model(signature, body, 11, heads=[2, 8], **numbers, **weights)


def tokens(batch, length):
    ids = np.random.default_rng(length).integers(0, 50, (batch, length))
    return {"ids": ids, "mask": (np.arange(length) <= np.arange(batch)[:, None] * 2 + 2) * 1}


def detector():
    """A convolutional block with a split, a residual, a pool, an upsample and concatenations."""
    body = """
        c0 = Conv<pads=[1, 1, 1, 1], strides=[2, 2]>(x, w0)
        n0 = BatchNormalization(c0, gain, shift, shift, gain)
        s0 = Sigmoid(n0)  a0 = Mul(n0, s0)
        left, right = Split<axis=1, num_outputs=2>(a0)
        c1 = Conv<pads=[1, 1, 1, 1], group=4>(right, w1, bias)
        r1 = Add(c1, right)  a1 = Relu(r1)
        pooled = MaxPool<kernel_shape=[3, 3], pads=[1, 1, 1, 1]>(a1)
        joined = Concat<axis=1>(left, right, a1, pooled)
        c2 = Conv(joined, w2, bias)
        up = Resize<mode="nearest">(c2, , scales)
        y = Concat<axis=1>(up, x)
    """
    filters = {"w0": normal(8, 3, 3, 3), "w1": normal(4, 1, 3, 3), "w2": normal(4, 16, 1, 1)}
    vectors = {"gain": abs(normal(8)) + 1, "shift": normal(8), "bias": normal(4)}
    signature = "(float[B, 3, H, W] x) => (float[B, 7, H, W] y)"
    return model(signature, body, scales=np.float32([1, 1, 2, 2]), **filters, **vectors)
