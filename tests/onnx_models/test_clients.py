"""Code written for ONNX Runtime. The calls are those that the named libraries make."""

import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest

import anygemm as ag
import anygemm.onnx as ort
from tests.onnx_models.graphs import detector, encoder, expected, model, normal, tokens
from tests.onnx_models.test_session import count_transfers

CPU, OURS = "CPUExecutionProvider", "AnygemmExecutionProvider"


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setitem(ort.options.INSTALLED, "device", "sim:minimal")
    proto = onnx.load_from_string(encoder())
    onnx.helper.set_model_props(proto, {"character": "a\nb"})
    onnx.save(proto, tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def fastembed(rt, path, feeds):
    assert CPU in rt.get_available_providers()
    options, run_options = rt.SessionOptions(), rt.RunOptions()
    options.graph_optimization_level = rt.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    run_options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    session = rt.InferenceSession(str(path), providers=[CPU], sess_options=options)
    return session.run(None, feeds, run_options)


def rapidocr(rt, path, feeds):
    options = rt.SessionOptions()
    options.log_severity_level, options.enable_cpu_mem_arena = 4, False
    assert rt.get_device() == "CPU"
    providers = [(CPU, {"arena_extend_strategy": "kSameAsRequested"})]
    session = rt.InferenceSession(path, sess_options=options, providers=providers)
    assert session.get_modelmeta().custom_metadata_map["character"].splitlines() == ["a", "b"]
    return session.run([it.name for it in session.get_outputs()], feeds)


def magika(rt, path, feeds):
    rt.disable_telemetry_events()
    return rt.InferenceSession(path, providers=[CPU]).run(["y"], feeds)


def ultralytics(rt, path, feeds):
    session = rt.InferenceSession(str(path), None, providers=[CPU])
    assert rt.__version__ and session.get_providers()[0] in rt.get_available_providers()
    assert isinstance(session.get_outputs()[0].shape[0], str)
    return session.run(["y"], feeds)


def optimum(rt, path, feeds):
    session = rt.InferenceSession(path, providers=[CPU], provider_options=[{}], sess_options=None)
    assert session._model_path == str(path)
    assert session.get_providers()[0] in session.get_provider_options()
    session.set_providers([CPU], provider_options=[{}])
    binding, y = session.io_binding(), np.zeros((2, 5, 16), np.float32)
    for name, it in feeds.items():
        binding.bind_input(name, "cpu", 0, np.int64, it.shape, it.ctypes.data)
    binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)
    binding.synchronize_inputs()
    session.run_with_iobinding(binding)
    binding.synchronize_outputs()
    return [y]


def piper(rt, path, feeds):
    return rt.InferenceSession(str(path), rt.SessionOptions(), [CPU]).run(None, feeds)


@pytest.mark.parametrize("client", [fastembed, rapidocr, magika, ultralytics, optimum, piper])
def test_a_client_gets_what_onnx_runtime_gives(client, path):
    ours, theirs = (client(rt, path, tokens(2, 5)) for rt in (ort, onnxruntime))
    np.testing.assert_allclose(ours, theirs, atol=1e-4)


@pytest.mark.parametrize("present", [True, False])
def test_install_serves_a_library_that_imports_onnxruntime(path, present):
    script = f"""if True:
        import importlib.util, anygemm.onnx
        if not {present}:
            importlib.util.find_spec = lambda name: None
        anygemm.onnx.install("sim:rdna3", "f16")
        from onnxruntime import InferenceSession, SessionOptions
        if {present}:
            from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
        print(InferenceSession({str(path)!r}, SessionOptions()).get_provider_options())
    """
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "{'device': 'sim:rdna3', 'precision': 'f16'}" in ended.stdout, ended.stderr


def test_our_provider_takes_a_device_and_a_precision(path):
    wanted = {"device": "sim:rdna3", "precision": "f16"}
    moved = ort.InferenceSession(path)
    moved.set_providers([OURS], [wanted])
    for session in (
        moved,
        ort.InferenceSession(path, "sim:rdna3", "f16"),
        ort.InferenceSession(path, onnxruntime.SessionOptions(), [OURS, CPU], [wanted, {}]),
        ort.InferenceSession(path, providers=[(OURS, wanted), CPU]),
    ):
        assert session.get_provider_options() == {OURS: wanted}
    with pytest.raises(ag.Error, match=r"device and precision, not \['speed'"):
        ort.InferenceSession(path, providers=[(OURS, {"speed": 1})])
    with pytest.raises(ag.Error, match="as many dicts"):
        ort.InferenceSession(path, providers=[CPU], provider_options=[{}, {}])
    with pytest.raises(ag.Error, match="`terminate` set"):
        moved.run(None, tokens(1, 3), ort.RunOptions(terminate=True))


def test_output_shapes_are_inferred():
    body = "y = Reshape(x, shape)  z = Concat<axis=1>(x, x)  w = Concat<axis=0>(x, x)"
    signature = "(float[B, 6] x) => (float[] y, float[N, M] z, float[] w)"
    data = model(signature, body, shape=[0, 2, 3])
    shapes = [it.shape for it in ort.InferenceSession(data, "sim").get_outputs()]
    assert shapes == [["B", 2, 3], ["N", 12], [None, 6]]


@pytest.mark.parametrize("device", ["vulkan", "webgpu"])
def test_bound_values_stay_on_the_device(monkeypatch, device):
    signature = "(float[5] x, int64 n) => (float[5] y, int64 m)"
    session = ort.InferenceSession(model(signature, "y = Add(x, x)  m = Add(n, n)"), device)
    binding, history = session.io_binding(), []
    x, n = (ort.OrtValue.ortvalue_from_numpy(it, "cuda") for it in (normal(5), np.array(1)))
    binding.bind_output("y", "cuda")
    binding.bind_input("n", n.device_name(), 0, np.int64, n.shape(), n.data_ptr())
    binding.bind_ortvalue_output("m", n)
    for turn in range(3):
        if turn == 1:
            seen = count_transfers(monkeypatch, device)
        binding.bind_ortvalue_input("x", x)
        session.run_with_iobinding(binding)
        history.append(x := binding.get_outputs()[0])
    assert {name for name, _ in seen} == {"run", "replay"}
    np.testing.assert_array_equal([it.numpy() for it in history], normal(5) * [[2], [4], [8]])
    assert (n.numpy().dtype, n.numpy().tolist(), n.data_type()) == (np.int64, 8, "tensor(int64)")


def test_bad_bindings_are_refused():
    session, x = ort.InferenceSession(detector(), "sim:minimal"), normal(1, 3, 4, 4)
    binding = session.io_binding()
    with pytest.raises(ag.Error, match="Another library's GPU memory"):
        binding.bind_input("x", "cuda", 0, np.float32, x.shape, 4096)
    binding.bind_cpu_input("x", x)
    with pytest.raises(ag.Error, match="No output is bound"):
        session.run_with_iobinding(binding)
    binding.bind_ortvalue_output("y", ort.OrtValue.ortvalue_from_shape_and_type([2], np.float32))
    with pytest.raises(ag.Error, match="cannot take float32 of shape"):
        session.run_with_iobinding(binding)
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    wanted = expected(detector(), {"x": x})
    np.testing.assert_allclose(binding.copy_outputs_to_cpu(), wanted, atol=1e-3)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("size", [1 << 17, 131_101])  # a prime
def test_the_device_checks_large_outputs_for_overflow(size):
    data = model("(float[N] x) => (float[N] y)", "y = Neg(x)")
    session, x = ort.InferenceSession(data, "vulkan", "f16"), np.full(size, 3e38, np.float32)
    session.run(None, {"x": x})
    for at, value in ((0, np.inf), (size // 3, -np.inf), (-1, np.nan)):
        spoilt = x.copy()
        spoilt[at] = value
        with pytest.warns(RuntimeWarning, match="precision='f32'"):
            session.run(None, {"x": spoilt})
