"""`anygemm explain` and `anygemm tune` on whole models: what they tune is what then runs."""

import numpy as np
import pytest

import anygemm as ag
from anygemm.core.ops.attention import Attention
from anygemm.llm.network import Network
from anygemm.onnx import InferenceSession
from anygemm.runtime import discovery
from anygemm.runtime.engine import Engine
from anygemm.tuner import tuning_run
from tests.llm.models import write_model
from tests.onnx_models.graphs import detector, expected, normal
from tests.tuner.fakes import FakeClock


@pytest.fixture
def plans(monkeypatch, tmp_path):
    """Every plan that runs. By the tuner's clock, any other beats the default."""
    ran, sound_plan = [], Engine.sound_plan
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ANYGEMM_DEVICE", "sim:nvidia")
    monkeypatch.setattr(discovery, "_known", {})
    monkeypatch.setattr(
        tuning_run, "Clock", lambda: FakeClock(lambda it: 1 + (it.reason != "tuned"))
    )
    monkeypatch.setattr(Engine, "sound_plan", lambda *it: ran.append(sound_plan(*it)) or ran[-1])
    return ran


def test_an_onnx_models_convolutions(run, plans, tmp_path):
    (tmp_path / "m.onnx").write_bytes(detector())
    flags = "m.onnx", "--dim", "B=1", "--dim", "H=4", "--dim", "W=4"
    tuned = run("tune", *flags, "--seconds", 0.4, "--json").json()["other_ops"]
    assert not any("wrong" in it["rejected"] for it in tuned)
    won = {it["op"] for it in tuned if it["gain"] > 1}
    explained = run("explain", *flags, "--json").json()["plans"]
    assert won and won <= {it.get("op") for it in explained if "table" in it["reason"]}

    feeds = {"x": normal(1, 3, 4, 4)}
    with InferenceSession("m.onnx") as session:
        (y,) = session.run(None, feeds)
    assert won <= {it.problem.summary() for it in plans if "table" in it.reason}
    np.testing.assert_allclose(y, expected(detector(), feeds)[0], atol=1e-4)


def test_a_language_models_attention(run, plans, tmp_path, monkeypatch):
    def logits():
        with ag.open_gguf(path) as file:
            network = Network(file, ag.device(), 64)
            network.reserve(1)
            return np.array([network.prompt(np.arange(5), 0), *network.step([3], [0], [5])])

    path = write_model(tmp_path / "m.gguf", layers=1)
    before = logits()
    monkeypatch.setattr("anygemm.tuner.subjects.distinct_matrices", lambda file: {})  # for speed
    tuned = run("tune", path, "--m", "1,5", "--seconds", 0.2, "--json").json()["other_ops"]
    assert [(it["gain"], it["rejected"]) for it in tuned] == [(2, {})] * 2
    assert "your tuning table" in run("explain", path, "attention", "--depth", 100).out
    assert "your tuning table" not in run("explain", path, "attention").out

    plans.clear()
    np.testing.assert_allclose(logits(), before, atol=5e-3 * abs(before).max())
    reasons = {it.problem.tokens: it.reason for it in plans if isinstance(it.problem, Attention)}
    assert list(reasons.values()) == ["from your tuning table"] * 2


@pytest.mark.parametrize(
    "command", ["explain --depth 9", "tune --depth 9", "tune --dim B=1", "explain m.onnx --m 2"]
)
def test_a_flag_that_would_be_ignored_is_refused(run, command):
    assert run(*command.split()).code == 2
