"""Weights, models and sessions travel as recipes, and reopen on the default device."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import anygemm as ag
from anygemm.llm import Model
from anygemm.onnx import InferenceSession
from tests.llm.models import write_model
from tests.onnx_models import graphs
from tests.oracle import Sample, assert_close, gaussian

NAME = "blk.0.ffn_up.weight"


@pytest.fixture(autouse=True)
def _another_default_device(monkeypatch):
    monkeypatch.setenv("ANYGEMM_DEVICE", "sim:apple")


def sent(it):
    return pickle.loads(pickle.dumps(it))


def weight_in(path):
    with ag.open_gguf(path) as file:
        return file.weight(NAME, "sim:minimal")


@pytest.mark.parametrize("format", ["Q4_K", "F16"])
@pytest.mark.parametrize("shape", [(32,), (2, 16)])
def test_a_weight_made_in_memory_carries_its_bytes(format, shape):
    sample, x = (
        Sample(Sample.random(format, 32, 256).raw.reshape(*shape, -1), format),
        gaussian(3, 256),
    )
    w = sent(sample.on("sim:nvidia"))
    assert_close(ag.linear(x, w), x, sample.values, "f16")
    assert w.device.id == "sim:apple"


def test_a_weight_from_a_file_carries_only_its_place(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    w = weight_in(write_model("m.gguf", layers=1))
    monkeypatch.chdir("..")
    assert len(pickle.dumps(w)) < w.nbytes // 8
    np.testing.assert_array_equal(sent(w).raw(), w.raw())


def test_a_model_keeps_its_context(tmp_path):
    model = Model(write_model(tmp_path / "m.gguf", layers=1), "sim:minimal", context=24)
    other = sent(model)
    np.testing.assert_allclose(other.logits([1, 2]), model.logits([1, 2]), atol=5e-3)
    assert (other.context, other.device.id) == (24, "sim:apple")


@pytest.mark.parametrize("from_file", [False, True])
def test_a_session_keeps_its_precision(from_file, tmp_path):
    data, feeds, path = graphs.encoder(), graphs.tokens(1, 4), tmp_path / "m.onnx"
    path.write_bytes(data)
    other = sent(InferenceSession(path if from_file else data, "sim:minimal", "f16"))
    error = abs(other.run(None, feeds)[0] - graphs.expected(data, feeds)[0]).max()
    assert 1e-4 < error < 3e-2
    assert other.device.id == "sim:apple"


def test_nothing_opens_before_its_first_use_and_a_failure_can_be_mended(tmp_path):
    path = write_model(tmp_path / "m.gguf", layers=1)
    data, away = pickle.dumps(weight_in(path)), tmp_path / "away"
    path.rename(away)
    w = sent(pickle.loads(data))
    assert "not yet opened" in repr(w)
    assert not hasattr(w, "__dask_graph__") and not hasattr(w, "_repr_html_")
    with pytest.raises(FileNotFoundError, match=r"m\.gguf"):
        w.raw()
    away.rename(path)
    with ThreadPoolExecutor(4) as threads:
        assert len(set(threads.map(lambda _: id(w._slabs), range(4)))) == 1
    assert w.shape == (96, 64)


@pytest.mark.parametrize("load", [weight_in, Model])
def test_another_gguf_file_at_the_path_is_refused(load, tmp_path):
    path = write_model(tmp_path / "m.gguf", layers=1)
    other = sent(load(path))
    tuned = {NAME: Sample.random("Q8_0", 96, 64)}
    write_model(tmp_path / "tuned.gguf", layers=1, tensors=tuned).replace(path)
    with pytest.raises(ag.Error, match="not the file"):
        other.device  # noqa: B018


def test_a_model_that_differs_in_one_key_is_refused(tmp_path):
    path = write_model(tmp_path / "m.gguf", layers=1)
    other = sent(Model(path))
    write_model(tmp_path / "new.gguf", layers=1, metadata={"rope.freq_base": 500.0}).replace(path)
    with pytest.raises(ag.Error, match="not the file"):
        other.device  # noqa: B018


def test_another_onnx_file_at_the_path_is_refused(tmp_path):
    path, signature = tmp_path / "m.onnx", "(float[2] x) => (float[2] y)"
    path.write_bytes(graphs.model(signature, "y = Add(x, c)", c=1.0))
    other = sent(InferenceSession(path))
    path.write_bytes(graphs.model(signature, "y = Add(x, c)", c=2.0))
    with pytest.raises(ag.Error, match="not the file"):
        other.get_inputs()


def test_copies_stay_on_their_device_and_tensors_say_what_to_send():
    w, t = Sample.random("Q8_0", 16, 32).on("sim:minimal"), ag.asarray([True], "sim:minimal")
    assert copy.copy(w).device is copy.deepcopy(w).device is copy.copy(t).device is w.device
    for it in (t, t.device):
        with pytest.raises(TypeError, match=r"numpy\(\)"):
            pickle.dumps(it)
