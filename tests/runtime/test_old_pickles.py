"""Pickles as the first release wrote them, in protocol 0, which is text."""

import pickle

import numpy as np
import pytest

import anygemm as ag
from anygemm.llm import Model
from anygemm.onnx import InferenceSession
from anygemm.runtime.recipes import fingerprint
from tests.llm.models import write_model
from tests.onnx_models import graphs

RECIPE = (
    "ccopy_reg\n_reconstructor\np0\n(canygemm.{kind}\np9\nc__builtin__\nobject\nNtRg0\n"
    "(canygemm.runtime.recipes\nRecipe\nc__builtin__\ntuple\n(cfunctools\npartial\n"
    "(canygemm.{make}\np1\ntR(g1\n({arguments}t(d{keywords}NtbV{path}\nI{fingerprint}\nttRb."
)
ONE_AND_TWO_IN_F16 = (
    "cnumpy._core.multiarray\n_reconstruct\n(cnumpy\nndarray\n(I0\ntc_codecs\nencode\np2\n"
    "(Vb\nVlatin1\np3\ntRtR(I1\n(I1\nI4\ntcnumpy\ndtype\n(Vu1\nI00\nI01\ntR"
    "(I3\nV|\nNNNI-1\nI-1\nI0\ntbI00\ng2\n(V\\u0000<\\u0000@\ng3\ntRtbVF16\nI2\n"
)


@pytest.fixture(autouse=True)
def _default_device(monkeypatch):
    monkeypatch.setenv("ANYGEMM_DEVICE", "sim:minimal")


def loaded(kind, make, arguments, keywords="", path="", twin=None):
    digest = twin.__getstate__().fingerprint if path else 0
    fields = {"kind": kind, "make": make, "arguments": arguments, "keywords": keywords}
    return pickle.loads(RECIPE.format(**fields, path=path, fingerprint=digest).encode())


def test_files_are_told_apart_as_they_were():
    assert fingerprint([np.arange(9999, dtype="<i4"), np.ones(3, "u1")]) == 2682735478


def test_a_weight_with_its_bytes():
    w = loaded("runtime.weight\nWeight", "runtime.weight\nuploaded", ONE_AND_TWO_IN_F16)
    assert ag.linear(np.array([3, 4], np.float32), w).tolist() == [11]


def test_a_weight_and_a_model_in_a_file(tmp_path):
    path, name = write_model(tmp_path / "m.gguf", layers=1), "blk.0.ffn_up.weight"
    with ag.open_gguf(path) as file:
        twin, arguments = file.weight(name), f"V{path}\nV{name}\n"
    w = loaded("runtime.weight\nWeight", "gguf_file.file\n_weight_in", arguments, "", path, twin)
    np.testing.assert_array_equal(w.raw(), twin.raw())
    kind, keywords = "llm.model\nModel", "Vcontext\nI24\nsVprogress\nI00\ns"
    assert loaded(kind, kind, f"V{path}\n", keywords, path, Model(path)).context == 24


def test_a_session(tmp_path):
    path, kind = tmp_path / "m.onnx", "onnx.session\nInferenceSession"
    path.write_bytes(graphs.model("(float[2] x) => (float[2] y)", "y = Add(x, c)", c=1.0))
    session = loaded(kind, kind, f"V{path}\n", "Vprecision\nVf16\ns", path, InferenceSession(path))
    assert session.run(None, {"x": np.array([1, 2], np.float32)})[0].tolist() == [2, 3]
