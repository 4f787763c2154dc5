"""Files and feeds that ONNX Runtime takes."""

import numpy as np
import onnx
import pytest

import anygemm as ag
from anygemm.onnx import InferenceSession
from tests.onnx_models.graphs import agrees, encoder, expected, model, normal, tokens

DEVICE = "sim:minimal"
IMAGE = "(float[1, 2, 5, 6] x) => (float[] y)"


def parsed(text, opsets='"" : 18'):
    return onnx.parser.parse_model(f"<ir_version: 9, opset_import: [{opsets}]> {text}")


def test_nodes_may_come_in_any_order():
    proto = onnx.load_from_string(encoder())
    nodes = list(proto.graph.node)
    shuffled = [nodes[at] for at in np.random.default_rng(0).permutation(len(nodes))]
    proto.graph.CopyFrom(
        onnx.helper.make_graph(
            shuffled, "g", proto.graph.input, proto.graph.output, proto.graph.initializer
        )
    )
    agrees(proto.SerializeToString(), tokens(2, 5))


def test_a_branch_may_read_a_later_node():
    body = """y = If(c) <
        then_branch = t () => (float[2] p) { p = Abs(q)  q = Neg(a) },
        else_branch = e () => (float[2] y) { y = Neg(x) }>
        a = Exp(x)"""
    data = model("(float[2] x, bool c) => (float[2] y)", body)
    (y,) = InferenceSession(data, DEVICE).run(None, {"x": normal(2), "c": np.array(True)})
    np.testing.assert_allclose(y, np.exp(normal(2)), 1e-6)


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (7, 'y = Upsample<mode="nearest", scales=[1.0, 1.0, 2.0, 1.5]>(x)'),
        (7, "a = BatchNormalization<spatial=1>(x, two, two, two, two)  y, mask = Dropout(a)"),
        (7, "a = Flatten(x)  y = Gemm<transB=1>(a, a, one)"),
        (8, "a = Clip<min=-0.5>(x)  y, at = MaxPool<kernel_shape=[2, 2]>(a)"),
        (9, 'y = Upsample<mode="linear">(x, up)'),
        (9, "a = Slice<starts=[1], ends=[99], axes=[3]>(x)  y = Softmax(a)"),
        (9, "a = Pad<pads=[0, 0, 1, 0, 0, 0, 0, 2], value=3.0>(x)  y = ReduceMean<axes=[2]>(a)"),
        (10, "y = Resize(x, mixed)"),
        (10, 'y = Resize<mode="linear">(x, mixed)'),
        (10, "a = LayerNormalization(x, six)  y = Clip<max=0.5>(a)"),
        (13, "y = MeanVarianceNormalization(x)"),
    ],
)
def test_old_opsets_and_standard_functions(opset, body):
    constants = {"one": 1.0, "two": np.float32([1, 2]), "six": normal(6)}
    scales = {"up": np.float32([1, 1, 2, 3]), "mixed": np.float32([1, 1, 0.625, 1.5])}
    agrees(model(IMAGE, body, opset, **constants, **scales), {"x": normal(1, 2, 5, 6)})


def test_a_standard_function_may_branch():
    data = model("(float[2, 2, 3] x) => (float[] y)", "y = AffineGrid(x, n)", 20, n=[2, 1, 3, 4])
    agrees(data, {"x": normal(2, 2, 3)})


def test_functions_of_the_model_are_inlined():
    functions = """
        <domain: "own", opset_import: ["" : 18, "own" : 1]>
        Twice <slope> (a) => (b) { t = own.Once<slope: float = @slope>(a)  b = Add(t, t) }
        <domain: "own", opset_import: ["" : 18]>
        Once <slope> (a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }
    """
    main = (
        "g (float[7] x) => (float[7] y) { t = own.Twice<slope=0.3>(x)  y = own.Once<slope=2.0>(t) }"
    )
    agrees(parsed(main + functions, '"" : 18, "own" : 1').SerializeToString(), {"x": normal(7)})


@pytest.mark.parametrize("depth", [0, 40])
def test_functions_cannot_multiply_without_end(depth):
    header = '<domain: "own", opset_import: ["own" : 1]>'
    functions = [
        f"{header} F{at} (a) => (b) {{ t = own.F{below}(a)  b = own.F{below}(t) }}"
        for at, below in enumerate([*range(1, depth + 1), depth and 99])
    ]
    main = "g (float[7] x) => (float[7] y) { y = own.F0(x) }"
    with pytest.raises(ag.Error, match="above the limit"):
        InferenceSession(
            parsed(main + " ".join(functions), '"own" : 1').SerializeToString(), DEVICE
        )


@pytest.mark.parametrize(
    "body",
    [
        "c = Constant<value=double {0.1}>()  k = Cast<to=1>(c)",
        "c = Constant<value=int16[2] {3, -4}>()  k = CastLike(c, x)",
        "r = Sqrt(wide)  s = Div(wide, r)  k = Cast<to=1>(s)",
        "d = Cast<to=11>(whole)  r = Pow(d, wide)  k = Cast<to=1>(r)",
    ],
)
def test_constants_of_other_types_may_be_cast(body):
    constants = {"wide": np.array([2.0, 0.3]), "whole": 3}
    data = model("(float[2] x) => (float[2] y)", f"{body}  y = Mul(x, k)", **constants)
    agrees(data, {"x": normal(2)})


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_an_initializer_may_be_sparse(indices):
    proto = parsed("g (float[2, 3] x) => (float[2, 3] y) { y = Add(x, w) }")
    parts = map(onnx.numpy_helper.from_array, (normal(2), np.array(indices)), ("w", "at"))
    proto.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(*parts, [2, 3]))
    agrees(proto.SerializeToString(), {"x": normal(2, 3)})


def test_each_obstacle_has_its_node():
    body = """
        [first] a = Cast<to=11>(x)  [second] b = com.example.Odd(x)
        [third] c = Dropout<is_test=0>(x)  [fourth] y = Gelu(x)
    """
    with pytest.raises(ag.Error) as raised:
        InferenceSession(model("(float[2] x) => (float[2] y)", body, 6), DEVICE)
    for words in (
        "the type double (at 'first')",
        "com.example.Odd (at 'second')",
        "Dropout as opset 6 has it (at 'third')",
        "Gelu in opset 6 (at 'fourth')",
    ):
        assert words in str(raised.value)


def test_a_scalar_may_come_with_an_axis():
    data = model("(float[2] x, float k) => (float[2] y, float z)", "y = Mul(x, k)  z = Neg(k)")
    agrees(data, {"x": normal(2), "k": normal(1)})


def test_output_names_may_be_any_collection():
    session = InferenceSession(encoder(), DEVICE)
    for names in ({"y": 0}.keys(), {"y"}, iter(["y"]), np.array(["y"])):
        assert [it.shape for it in session.run(names, tokens(1, 3))] == [(1, 3, 16)]
    with pytest.raises(ag.Error, match="Pass a list"):
        session.run("y", tokens(1, 3))


def test_an_initializer_that_is_an_input_may_be_fed():
    signature = "(float[1, 2, 5, 6] x, float[2] gain, int64[2] shape) => (float[] y)"
    body = "c = Conv(x, w)  n = BatchNormalization(c, gain, two, two, two)  y = Reshape(n, shape)"
    constants = {"w": normal(2, 2, 1, 1), "gain": normal(2), "two": np.float32([1, 2])}
    data = model(signature, body, shape=[6, 10], **constants)
    session = InferenceSession(data, DEVICE)
    assert [it.name for it in session.get_inputs()] == ["x"]
    assert [it.name for it in session.get_overridable_initializers()] == ["gain", "shape"]
    for more in ({}, {"gain": np.float32([3, 4])}, {"shape": np.array([2, 30])}, {}):
        feeds = {"x": normal(1, 2, 5, 6), **more}
        np.testing.assert_allclose(session.run(None, feeds), expected(data, feeds), atol=1e-5)
