"""The interface: feeds, transfers, the cache of recordings, and refusals."""

import pickle
import subprocess
import sys
from functools import partial

import numpy as np
import onnx
import pytest

import anygemm as ag
from anygemm.onnx import InferenceSession
from anygemm.onnx.files import read_feeds
from tests.onnx_models.graphs import detector, encoder, expected, model, normal, tokens

DEVICE = "sim:minimal"


def count_transfers(monkeypatch, device):
    backend, seen = ag.device(device)._engine().backend, []

    def counted(name, original, *arguments):
        seen.append((name, getattr(arguments[-1], "nbytes", None)))
        original(*arguments)

    for name in ("write", "read", "replay", "run"):
        monkeypatch.setattr(backend, name, partial(counted, name, getattr(backend, name)))
    return seen


@pytest.mark.parametrize("precision", [None, "f16"])
@pytest.mark.parametrize(
    ("data", "feeds"),
    [(encoder(), tokens(2, 7)), (detector(), {"x": normal(1, 3, 8, 8)})],
    ids=["encoder", "detector"],
)
def test_only_inputs_go_up_and_only_outputs_come_down(monkeypatch, data, feeds, precision):
    session = InferenceSession(data, "vulkan", precision)
    InferenceSession(data, "vulkan", precision).run(None, feeds)  # checks any new kernels
    seen = count_transfers(monkeypatch, "vulkan")
    (y,) = session.run(None, feeds)
    assert [it for it in seen if it[0] == "read"] == [("read", y.nbytes)]
    seen.clear()
    session.run(None, feeds)
    uploads = [("write", 4 * array.size) for array in feeds.values()]
    assert seen == [*uploads, ("replay", None), ("read", y.nbytes)]


def test_tensors_are_fed_without_a_transfer(monkeypatch):
    session, feeds = InferenceSession(encoder(), "vulkan"), tokens(2, 7)
    (wanted,) = session.run(None, feeds)
    tensors = {name: ag.asarray(array.T, "vulkan").T for name, array in feeds.items()}
    session.run(None, tensors)  # checks any new kernels
    session.run(None, {name: 0 * array for name, array in feeds.items()})
    seen = count_transfers(monkeypatch, "vulkan")
    np.testing.assert_array_equal(session.run(["y"], tensors)[0], wanted)
    assert "write" not in dict(seen)


def test_recordings_are_bounded_and_share_the_weights(monkeypatch):
    monkeypatch.setattr("anygemm.onnx.session._MOST_RECORDINGS", 2)
    session = InferenceSession(encoder(), "vulkan")
    for shape in [(2, 5), (1, 4)]:  # checks any new kernels
        InferenceSession(encoder(), "vulkan").run(None, tokens(*shape))
    session.run(None, tokens(1, 3))
    seen = count_transfers(monkeypatch, "vulkan")
    for shape in [(2, 5), (1, 4), (1, 3), (2, 5)]:
        (got,), (wanted,) = session.run(None, tokens(*shape)), expected(encoder(), tokens(*shape))
        np.testing.assert_allclose(got, wanted, atol=1e-4)
    assert len(session._recordings) == 2
    assert sum(name == "write" for name, _ in seen) == 4 * 2


def test_it_describes_itself_as_onnx_runtime_does():
    session = InferenceSession(encoder(), DEVICE)
    described = [
        (it.name, it.type, it.shape) for it in session.get_inputs() + session.get_outputs()
    ]
    assert described == [
        ("ids", "tensor(int64)", ["B", "T"]),
        ("mask", "tensor(int64)", ["B", "T"]),
        ("y", "tensor(float)", ["B", "T", 16]),
    ]


def test_it_outlives_closing():
    with InferenceSession(encoder(), DEVICE) as session:
        (first,) = session.run(None, tokens(1, 3))
        session.device.close()
        np.testing.assert_array_equal(session.run(None, tokens(1, 3))[0], first)
    np.testing.assert_array_equal(session.run(None, tokens(1, 3))[0], first)


def test_an_input_may_decide_a_shape():
    data = model("(float[6] x, int64[2] shape) => (float[A, B] y)", "y = Reshape(x, shape)")
    session = InferenceSession(data, DEVICE)
    for shape in ([2, 3], [3, 2]):
        assert session.run(None, {"x": normal(6), "shape": shape})[0].shape == tuple(shape)
    with pytest.raises(ag.Error, match=r"Reshape node 'y' .* cannot become \(4, 2\)"):
        session.run(None, {"x": normal(6), "shape": [4, 2]})


def test_an_overflow_of_f16_is_reported():
    data = model("(float[2, 2] x) => (float[2, 2] y)", "a = MatMul(x, x)  y = MatMul(a, x)")
    with pytest.warns(RuntimeWarning, match="precision='f32'"):
        InferenceSession(data, DEVICE, "f16").run(None, {"x": np.full((2, 2), 999, np.float32)})


@pytest.mark.parametrize("size", [1, 2, 5, 70])
@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan])
def test_one_value_that_is_not_finite_is_reported_wherever_it_lies(size, value):
    session = InferenceSession(model("(float[N] x) => (float[N] y)", "y = Neg(x)"), DEVICE, "f16")
    for at in range(size):
        x = np.zeros(size, np.float32)
        x[at] = value
        with pytest.warns(RuntimeWarning, match="precision='f32'"):
            session.run(None, {"x": x})


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("size", [0, 70])
def test_huge_finite_outputs_are_not_reported(size):
    session = InferenceSession(model("(float[N] x) => (float[N] y)", "y = Neg(x)"), DEVICE, "f16")
    x = np.full(size, 3e38, np.float32)
    np.testing.assert_array_equal(session.run(None, {"x": x})[0], -x)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"other": normal(1)}, "takes a dict of the inputs"),
        ({"ids": normal(1, 3)}, "must be int64, and it is float32"),
        ({"ids": np.ones(3, np.int64)}, "must have shape"),
        ({"ids": np.full((1, 3), 50)}, "table of 50 entries"),
        ({"mask": np.full((1, 3), 2**40)}, "range of int32"),
        ({"mask": np.ones((1, 2), np.int64)}, "Add node 's2' cannot run"),
    ],
)
def test_bad_feeds_are_refused(change, message):
    with pytest.raises(ag.Error, match=message):
        InferenceSession(encoder(), DEVICE).run(None, tokens(1, 3) | change)


@pytest.mark.parametrize(
    ("kind", "numbers"), [("int32", [2**40]), ("int32", [np.array(-(2**40))]), ("int64", [2**63])]
)
def test_a_list_must_fit_its_type(kind, numbers):
    session = InferenceSession(model(f"({kind}[1] x) => ({kind}[1] y)", "y = Neg(x)"), DEVICE)
    with pytest.raises(ag.Error, match="pass that range"):
        session.run(None, {"x": numbers})


@pytest.mark.filterwarnings("ignore")  # NumPy's, about odd headers
@pytest.mark.parametrize(("name", "save"), [("x.npy", np.save), ("x.npz", np.savez_compressed)])
def test_damaged_feed_files_give_our_errors(tmp_path, name, save):
    path = tmp_path / name
    save(path, normal(20))
    sound, refused = path.read_bytes(), 0
    for at in range(len(sound)):
        for byte in (b"(", b"\xff"):
            path.write_bytes(sound[:at] + byte + sound[at + 1 :])
            try:
                read_feeds([str(path)], ["x"])
            except ag.Error:
                refused += 1
    assert refused > 100


@pytest.mark.parametrize(
    ("body", "one", "other"),
    [
        ("c = Constant<value=float[1] {{{}}}>()  y = Mul(x, c)", 1, 5),
        ("y = LeakyRelu<alpha={}>(x)", 0.1, 0.9),
        ("a = Abs(x)  y = Sub({})", "x, a", "a, x"),
    ],
)
def test_a_pickle_notices_another_model_at_its_path(tmp_path, body, one, other):
    path, feeds = tmp_path / "model.onnx", {"x": normal(2)}
    unused = " ".join(f"n{i} = Neg(x)" for i in range(2000))  # too many for samples to cover
    first, second = (
        model("(float[2] x) => (float[2] y)", f"{unused} {body.format(it)}") for it in (one, other)
    )
    path.write_bytes(first)
    pickled = pickle.dumps(InferenceSession(path, DEVICE))
    np.testing.assert_allclose(pickle.loads(pickled).run(None, feeds), expected(first, feeds))
    path.write_bytes(second)
    with pytest.raises(ag.Error, match="is not the file that it was"):
        pickle.loads(pickled).run(None, feeds)


def test_bad_arguments_are_refused(tmp_path):
    with pytest.raises(ag.Error, match="has the outputs"):
        InferenceSession(encoder(), DEVICE).run(["z"], tokens(1, 3))
    with pytest.raises(ag.Error, match="no precision 'int8'"):
        InferenceSession(encoder(), DEVICE, "int8")
    with pytest.raises(FileNotFoundError):
        InferenceSession(tmp_path / "none.onnx", DEVICE)
    cyclic = model("(float[1] x) => (float[1] y)", "y = Relu(a)  a = Relu(y)")
    for data in (b"", b"not a model", encoder()[:900], cyclic):
        with pytest.raises(ag.Error, match="not a sound ONNX model"):
            InferenceSession(data, DEVICE)


def test_all_that_is_lacking_is_named_at_once():
    body = """
        a = Det(x)  b = Det(a)  c = Resize<mode="quintic">(b, , scales)  d = Cast<to=11>(c)
        e = com.example.Odd(d)  f = MatMul(n, n)  y = Reshape(e, f)
    """
    data = model(
        "(float[2, 2, 2, 2, 2] x, int64[2, 2] n) => (float[] y)", body, scales=np.float32([2])
    )
    with pytest.raises(ag.Error) as raised:
        InferenceSession(data, DEVICE)
    for words in (
        "the operator Det (at 'a' and 1 more)",
        "Resize with mode=quintic",
        "the type double",
        "com.example.Odd",
        "MatMul on int64",
    ):
        assert words in str(raised.value)


def with_external_data(folder, **fields):
    proto = onnx.load_from_string(
        model("(float[4] x) => (float[4] y)", "y = Add(x, w)", w=normal(4))
    )
    (weight,) = proto.graph.initializer
    weight.ClearField("raw_data")
    weight.data_location = onnx.TensorProto.EXTERNAL
    for key, value in fields.items():
        weight.external_data.add(key=key, value=str(value))
    folder.mkdir(exist_ok=True)
    (folder / "model.onnx").write_bytes(proto.SerializeToString())
    return folder / "model.onnx"


def test_external_data_may_be_spelt_in_another_case(tmp_path):
    path = with_external_data(tmp_path / "mes modèles", location="Données 1")
    (path.parent / "DONNÉES 1").write_bytes(normal(4).tobytes())
    (y,) = InferenceSession(path, DEVICE).run(None, {"x": np.zeros(4, np.float32)})
    np.testing.assert_array_equal(y, normal(4))


def test_external_data_is_read_from_beside_the_model(tmp_path):
    (tmp_path / "data").write_bytes(bytes(8) + normal(4).tobytes())
    path = with_external_data(tmp_path, location="data", offset=8, length=16)
    (y,) = InferenceSession(path, DEVICE).run(None, {"x": np.zeros(4, np.float32)})
    np.testing.assert_array_equal(y, normal(4))
    with pytest.raises(ag.Error, match="Pass the model's path"):
        InferenceSession(path.read_bytes(), DEVICE)
    with pytest.raises(ag.Error, match="is damaged"):
        InferenceSession(with_external_data(tmp_path, location="data", offset=9), DEVICE)


@pytest.mark.parametrize("location", ["../outside", "{}/outside", "link"])
def test_external_data_cannot_leave_the_folder(tmp_path, location):
    (tmp_path / "outside").write_bytes(bytes(16))
    path = with_external_data(tmp_path / "model", location=location.format(tmp_path))
    (path.parent / "link").symlink_to(tmp_path / "outside")
    with pytest.raises(ag.Error, match="not inside its own folder"):
        InferenceSession(path, DEVICE)


def test_without_the_extra_the_error_says_how_to_get_it():
    script = "import sys; sys.modules['onnx'] = None; import anygemm.cli as c; c.main(sys.argv[1:])"
    command = [sys.executable, "-c", script, "run", "model.onnx"]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert ended.returncode == 1
    assert "pip install 'anygemm[onnx]'" in ended.stderr
