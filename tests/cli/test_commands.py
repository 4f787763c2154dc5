"""What each command prints."""

import struct

import gguf
import numpy as np
import pytest

import anygemm as ag
from anygemm.measure.workloads import Workload
from anygemm.runtime.device import Device
from tests.gguf_file import files

SMALL = ("--device", "sim:minimal", "--n", 16, "--k", 256)


@pytest.fixture
def no_opening(monkeypatch):
    monkeypatch.setattr(Device, "_engine", lambda _: pytest.fail("a device was opened"))


def test_devices_marks_the_default(run, monkeypatch, no_opening):
    monkeypatch.setenv("ANYGEMM_DEVICE", "sim:rdna3")
    listed = run("devices", "--json").json()["devices"]
    assert [each["id"] for each in listed] == [device.id for device in ag.devices()]
    (default,) = [each for each in listed if each["default"]]
    assert (default["id"], default["subgroup_size"]) == ("sim:rdna3", 64)
    assert default["matrix_tiles"] == [{"m": 16, "n": 16, "k": 16}]
    (marked,) = [line for line in run("devices").out.splitlines() if "(default)" in line]
    assert marked.startswith("sim:rdna3")


def test_devices_are_listed_despite_a_wrong_default(run, monkeypatch):
    monkeypatch.setenv("ANYGEMM_DEVICE", "cuda")
    code, out, err = run("devices")
    assert code == 0 and "sim:minimal" in out and "(default)" not in out
    assert "ANYGEMM_DEVICE" in err


def test_inspect_totals_by_format(run, model, no_opening):
    found = run("inspect", model, "--json").json()
    assert found["metadata"] == {"general.architecture": "llama"}
    assert [each["name"] for each in found["tensors"] if not each["supported"]] == ["exotic"]
    totals = {"format": "Q4_K", "tensors": 2, "elements": 8192, "nbytes": 4608, "supported": True}
    assert found["formats"][0] == totals
    out = run("inspect", model).out
    assert "Q8_1 *" in out and "Q4_K *" not in out and "cannot multiply" in out
    assert ["total", "5", "12,544", "10,176"] in [line.split() for line in out.splitlines()]


def test_inspect_abridges_only_the_table(run, tmp_path):
    kinds, path = gguf.GGUFValueType, tmp_path / "long.gguf"
    keys = [
        files.key("text", kinds.STRING, files.string(b"x" * 5000)),
        files.key("list", kinds.ARRAY, files.array(kinds.UINT8, 5000, bytes(5000))),
        files.key("odd", kinds.FLOAT32, struct.pack("<f", np.nan)),
    ]
    path.write_bytes(files.by_hand(keys))
    out = run("inspect", path).out
    assert len(out) < 500 and "5,000 characters" in out and "5,000 items" in out
    whole = {"text": "x" * 5000, "list": [0] * 5000, "odd": None}
    assert run("inspect", path, "--json").json()["metadata"] == whole


def test_text_from_a_file_comes_out_plain(run, tmp_path):
    text, path = "[/b][red]:smile:\x1b[2J\x9b\r\n\u202e", tmp_path / "odd.gguf"
    key = files.key(text, gguf.GGUFValueType.STRING, files.string(text.encode()))
    path.write_bytes(files.by_hand([key], [files.tensor(text, (8,))], bytes(32)))
    assert run("inspect", path).out.count(r"[/b][red]:smile:\x1b[2J\x9b\r\n\u202e") == 3
    as_json = run("inspect", path, "--json")
    assert as_json.out.replace("\n", "").isprintable()
    assert as_json.json()["metadata"] == {text: text}
    assert run("inspect", tmp_path / "\x1b[2J\n").err[:-1].isprintable()


def test_explain_passes_every_flag_on(run):
    flags = {"format": "Q6_K", "m": 7, "n": 48, "k": 512}
    flags |= {"layout": "k_major", "kernel": "packed", "precision": "f32"}
    arguments = ["explain", "--device=sim:arc", *(f"--{key}={flags[key]}" for key in flags)]
    found = run(*arguments, "--json").json()
    assert found["device"]["id"] == "sim:arc"
    assert {key: found["plan"][key] for key in flags} == flags
    assert "packed: asked for by name" in run(*arguments).out


def test_explain_gives_statistics_for_each_dispatch_and_executes_nothing(run, monkeypatch):
    from anygemm.backends.vulkan.backend import VulkanBackend

    for name in ("run", "replay", "write"):
        monkeypatch.setattr(VulkanBackend, name, None)
    monkeypatch.setattr(VulkanBackend, "statistics", lambda *_: {"Spills": 0, "GPRs": 24})
    arguments = "explain", "--device=vulkan", "--statistics", "--format=Q8_0", "--n=16", "--k=64"
    found = run(*arguments, "--precision=int8", "--json").json()
    shaders = [it["shader"] for it in found["plan"]["dispatches"]]
    assert [it["kernel"] for it in found["statistics"]] == shaders != []
    assert all((it["spills"], it["figures"]["GPRs"]) == (0, 24) for it in found["statistics"])
    assert "Spills 0, GPRs 24" in run(*arguments).out


def test_explain_reads_the_shape_from_a_file(run, model):
    assert "f32 [5, 256] @ Q4_K [16, 256].T" in run("explain", model, "a", "--m", 5).out


def test_bench_keeps_progress_off_stdout(run):
    outcome = run("bench", *SMALL, "--format", "q8_0", "--m", "1,3", "--json")
    assert outcome.code == 0 and len(outcome.err.splitlines()) == 2
    found = outcome.json()
    assert [(each["format"], each["m"]) for each in found["results"]] == [("Q8_0", 1), ("Q8_0", 3)]
    assert "no claim about any GPU" in found["note"]


def test_bench_of_a_file_fits_80_columns(run, model, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    code, out, _ = run("bench", model, "--device", "sim:minimal", "--m", 1)
    assert code == 0 and max(map(len, out.splitlines())) <= 80
    assert ["Q4_K", "16", "256", "2", "1", "matvec"] in [row.split()[:6] for row in out.split("\n")]
    assert "cannot multiply by the format Q8_1" in out and "no claim about any GPU" in out


def test_bench_fails_when_all_is_skipped(run, model):
    outcome = run("bench", model, "--device", "sim:minimal", "--kernel", "staged", "--json")
    assert outcome.code == 1 and "nothing was timed" in outcome.err
    assert "cooperative matrices" in outcome.json()["skipped"][0]["reason"]


@pytest.mark.parametrize(("error", "printed"), [(2e-3, 2e-3), (np.inf, None), (np.nan, None)])
def test_bench_fails_on_an_error_beyond_the_bound(run, monkeypatch, error, printed):
    monkeypatch.setattr(Workload, "error", lambda *_: error)
    outcome = run("bench", *SMALL, "--m", 1, "--json")
    assert outcome.code == 1 and "its bound of 1e-03" in outcome.err
    (result,) = outcome.json()["results"]
    assert (result["error"], result["accurate"]) == (printed, False)


def test_demo_reports_device_plan_time_and_error(run):
    code, out, _ = run("demo")
    assert code == 0 and "Q4_K" in out and ag.device().name in out
    assert {"device", "kernel", "time", "error"} <= {row.split(" ")[0] for row in out.split("\n")}


def test_demo_fails_on_a_wrong_answer(run, monkeypatch):
    monkeypatch.setattr(Workload, "error", lambda *_: 1.0)
    assert run("demo").code == 1
