"""Quantised operators against ONNX Runtime."""

import numpy as np
import pytest

from anygemm.onnx import InferenceSession
from anygemm.onnx.session import stages_of
from tests.onnx_models.graphs import agrees, expected, model, normal


def codes(*shape, dtype=np.uint8):
    return np.random.default_rng(shape).integers(0, 256, shape).astype(dtype)


def nbits(bits=4, size=32, k=64, zeros=None, dtype=np.float32, rest="y = Identity(p)"):
    n, count = 20, -(-k // size)
    constants = {
        "w": codes(n, count, size * bits // 8),
        "scales": normal(n * count, scale=0.1 / 2**bits).astype(dtype),
        "bias": normal(n, scale=0.1).astype(dtype),
    }
    if zeros:
        packed = codes(n * -(-count * bits // 8))
        constants["zeros"] = packed if zeros == "packed" else normal(n * count).astype(dtype) + 8
    node = f"com.microsoft.MatMulNBits<K={k}, N={n}, bits={bits}, block_size={size}>"
    kind = "float" if dtype == np.float32 else "float16"
    signature = f"({kind}[B, T, {k}] x, {kind}[B, T, {n}] r) => ({kind}[B, T, {n}] y)"
    body = f"p = {node}(x, w, scales{', zeros' if zeros else ''})  {rest}"
    return model(signature, body, **constants)


def feeds_for(k, tokens=3, dtype=np.float32):
    return {"x": normal(2, tokens, k).astype(dtype), "r": normal(2, tokens, 20).astype(dtype)}


@pytest.mark.parametrize(
    ("bits", "size", "k", "zeros"),
    [
        (4, 32, 64, None),
        (4, 16, 40, "packed"),
        (4, 128, 130, "floats"),
        (8, 16, 64, None),
        (8, 64, 192, "packed"),
    ],
)
@pytest.mark.parametrize(("device", "precision"), [("sim:minimal", None), ("sim:nvidia", "f16")])
def test_blocks_of_few_bits(bits, size, k, zeros, device, precision):
    assert "linear" in agrees(nbits(bits, size, k, zeros), feeds_for(k), device, precision)


@pytest.mark.parametrize("bits", [4, 8])
def test_f16_scales_make_a_format_of_gguf(bits):
    data, feeds = nbits(bits, dtype=np.float16), feeds_for(64, dtype=np.float16)
    session = InferenceSession(data, "sim:minimal")
    np.testing.assert_allclose(session.run(None, feeds)[0], expected(data, feeds)[0], atol=2e-3)
    (weight,) = session._workspace._made.values()
    assert weight.format == f"Q{bits}_0"


@pytest.mark.parametrize(
    ("precision", "kinds", "error"),
    [
        (None, "op matmul", 1e-5),
        ("split", "op matmul", 1e-5),
        ("f32", "op elementwise matmul", 1e-5),
        ("f16", "op elementwise matmul", 2e-2),
    ],
)
def test_a_product_of_many_tokens_decodes_its_weight_on_the_device(precision, kinds, error):
    data, feeds = nbits(zeros="packed"), feeds_for(64, 128)
    session = InferenceSession(data, "sim:nvidia", precision)
    np.testing.assert_allclose(session.run(None, feeds)[0], expected(data, feeds)[0], atol=error)
    assert [it.kind for it in stages_of(session, feeds)[0].executable.steps] == kinds.split()


def test_a_weight_takes_its_epilogue_and_is_uploaded_once():
    data = nbits(zeros="packed", rest="a = Add(bias, p)  b = Relu(a)  y = Add(b, r)")
    assert agrees(data, feeds_for(64), "vulkan") == ["linear"]
    session = InferenceSession(data, "sim:minimal")
    for tokens in (1, 2):
        session.run(None, feeds_for(64, tokens))
    (weight,) = session._workspace._made.values()
    assert weight.nbytes < 20 * 64 * 4 / 4


@pytest.mark.parametrize("device", ["sim:minimal", "vulkan", "webgpu"])
@pytest.mark.parametrize(("x", "w"), [((2, 35, 600), (600, 70)), ((3, 2, 7), (3, 7, 5))])
def test_a_product_of_bytes_is_exact(x, w, device):
    """The first's sums pass 2²⁴, where f32 would round."""
    x, w, zeros = codes(*x) | 0xE0, codes(*w) | 0xE0, codes(w[-1]) & 15
    data = model(
        "(uint8[] x) => (int32[] y)", "y = MatMulInteger(x, w, a, b)", w=w, a=np.uint8(3), b=zeros
    )
    (y,) = InferenceSession(data, device).run(None, {"x": x})
    np.testing.assert_array_equal(y, (x.astype(int) - 3) @ (w.astype(int) - zeros))


@pytest.mark.parametrize(
    "body",
    [
        "q, s, z = DynamicQuantizeLinear(x)  p = MatMulInteger(q, w, z, zeros)"
        "  f = Cast<to=1>(p)  both = Mul(s, scales)  y = Mul(f, both)",
        "y = com.microsoft.DynamicQuantizeMatMul(x, w, scales, zeros, scales)",
        "d = DequantizeLinear(w, scales, zeros)  y = MatMul(x, d)",
    ],
)
def test_dynamic_and_static_quantisation(body):
    # Seven bits, since ONNX Runtime's sums saturate on some processors.
    constants = {"w": codes(24, 9, dtype=np.int8) // 2, "zeros": codes(9, dtype=np.int8) // 16}
    data = model("(float[2, 5, 24] x) => (float[] y)", body, scales=normal(9), **constants)
    agrees(data, {"x": normal(2, 5, 24)})


def test_a_large_tensor_finds_its_range_in_two_steps():
    body = "q, y, z = DynamicQuantizeLinear(x)"
    agrees(model("(float[] x) => (float[] y, uint8[] z)", body), {"x": normal(130, 128)})


def test_a_convolution_of_bytes():
    body = (
        "y = ConvInteger<group=2, strides=[2, 1], dilations=[1, 2], pads=[1, 0, 2, 1]>(x, w, a, b)"
    )
    constants = {"w": codes(6, 2, 3, 2), "a": np.uint8(7), "b": np.uint8(130)}
    agrees(
        model("(uint8[2, 4, 7, 6] x) => (int32[] y)", body, **constants), {"x": codes(2, 4, 7, 6)}
    )


def test_arithmetic_on_bytes_wraps_inside_a_chain():
    data = model("(int8[40] x) => (int32[40] y)", "s = Mul(x, x)  y = Cast<to=6>(s)")
    x = codes(40, dtype=np.int8)
    np.testing.assert_array_equal(
        InferenceSession(data, "sim:minimal").run(None, {"x": x})[0], x * x
    )
