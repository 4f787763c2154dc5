"""`anygemm bench FILE.gguf --tests`."""

import time
from types import SimpleNamespace

import pytest

import anygemm as ag
from anygemm.bench import model as timed
from anygemm.llm.network import Network
from tests.llm.models import write_model
from tests.llm.test_network import shaders_of


def test_a_rate_counts_every_sequence_and_not_the_depth(tmp_path, monkeypatch):
    steps, step = [], Network.step
    monkeypatch.setattr(Network, "step", lambda *args: steps.append(args[3]) or step(*args))
    monkeypatch.setattr(timed, "median_seconds", lambda runs, *_: [runs[0]() * 0 + 0.5])
    with ag.open_gguf(write_model(tmp_path / "m.gguf", layers=1)) as file:
        tests = timed.parse_tests("pp5@2, tg2x3@4")
        rates = timed.time_model(file, tests, ag.device("sim:minimal"), False, print)
    assert [rate.tokens_per_second for rate in rates] == [10, 12]
    assert steps == [[4] * 3, [5] * 3]


def test_a_rate_is_taken_once_an_idle_gpu_has_regained_its_speed(monkeypatch):
    clock = SimpleNamespace(now=0.0)

    def prompt(*_):
        clock.now += 0.03 if clock.now < 0.7 else 0.01

    gpu = SimpleNamespace(device=None, vocabulary=80, prompt=prompt)
    monkeypatch.setattr(time, "perf_counter", lambda: clock.now)
    monkeypatch.setattr(timed, "is_gpu", lambda _: True)
    assert timed.tokens_per_second(gpu, *timed.parse_tests("pp128")) == pytest.approx(12800)


def test_a_profile_has_every_dispatch_of_a_pass(tmp_path):
    with ag.open_gguf(write_model(tmp_path / "m.gguf")) as file:
        tests, device = timed.parse_tests("tg1"), ag.device("sim:minimal")
        (rate,) = timed.time_model(file, tests, device, True, print)
        network = Network(file, device)
    network.step([1], [0], [0])
    counts = {(share.part, share.kernel): share.dispatches for share in rate.profile}
    assert counts["attn_output", "matvec"] == counts["attn_output", "elementwise"] == 2
    assert counts["token_embd", "embedding"] == 1
    assert sum(share.dispatches for share in rate.profile) == len(shaders_of(network))


def test_a_profile_of_more_sequences_than_one_head_takes(tmp_path):
    with ag.open_gguf(write_model(tmp_path / "m.gguf", layers=1)) as file:
        tests, device = timed.parse_tests("tg1x33"), ag.device("sim:minimal")
        (rate,) = timed.time_model(file, tests, device, True, print)
    assert {"attention", "output"} <= {share.part for share in rate.profile}


@pytest.mark.parametrize("text", ["", "pp", "pp0", "pp8x2", "tg8@", "all,pp1"])
def test_unknown_tests(text):
    with pytest.raises(ag.Error, match="no test"):
        timed.parse_tests(text)
