"""Mistakes, interruptions and a machine with no driver."""

import json
import os
import subprocess
import sys
from importlib.metadata import version

import pytest

from anygemm.runtime import discovery


def spawn(*arguments, stdout=subprocess.PIPE, **environment):
    return subprocess.run(
        [sys.executable, "-m", "anygemm", *map(str, arguments)],
        stdout=stdout,
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | environment,
        timeout=120,
    )


def test_version(run):
    assert run("--version") == (0, f"anygemm {version('anygemm')}\n", "")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("inspect absent.gguf", "There is no file absent.gguf"),
        ("explain MODEL expert", "Did you mean 'experts'"),
        ("explain MODEL norm", "holds no matrix"),
        ("explain MODEL exotic", "cannot multiply by the format 'Q8_1'"),
        ("explain --k 300", "multiple of 256, such as 512"),
        ("bench --k 300 --json", "multiple of 256, such as 512"),
        ("explain --n 16777216 --k 16777216", "Use smaller sizes"),
        ("bench --format Q9", "cannot multiply by the format 'Q9'"),
        ("bench --device sim:apple --kernel staged", "cannot run here"),
        ("demo --device cuda", "There is no device 'cuda'"),
    ],
)
def test_an_error_is_one_line(run, model, line, message):
    code, out, err = run(*(model if word == "MODEL" else word for word in line.split()))
    assert (code, out) == (1, "")
    assert err.startswith("error: ") and message in err and err.count("\n") == 1


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("explain --m 0", "--m"),
        ("explain --n -4", "--n"),
        ("explain --k 99999999999999", "--k"),
        ("bench --k many", "--k"),
        ("bench --m 1,,2", "--m"),
        ("bench --m 1,0", "--m"),
        ("bench --kernel fastest", "--kernel"),
        ("bench model.gguf --n 4", "--n"),
        ("explain model.gguf a --format F16", "--format"),
        ("explain model.gguf", "TENSOR"),
    ],
)
def test_a_bad_flag_is_named(run, line, named):
    code, out, err = run(*line.split())
    assert (code, out) == (2, "") and named in err.splitlines()[-1]


def test_ctrl_c_is_quiet(run, monkeypatch):
    def interrupted():
        raise KeyboardInterrupt

    monkeypatch.setattr(discovery, "devices", interrupted)
    assert run("devices") == (130, "", "")


@pytest.mark.parametrize("flags", [(), ("--json",)])
def test_a_closed_pipe_is_quiet(model, flags):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer) as closed:
        assert spawn("inspect", model, *flags, stdout=closed).stderr == ""


def test_a_full_disk_under_the_output_is_one_line(model):
    with open("/dev/full", "w") as full:
        done = spawn("inspect", model, "--json", stdout=full)
    assert done.returncode == 1
    assert done.stderr.count("\n") == 1 and "No space left" in done.stderr


def test_streams_that_the_shell_closed(model):
    script = '"$0" -m anygemm inspect "$1" <&- >&-'
    done = subprocess.run(["sh", "-c", script, sys.executable, model], capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")


def test_without_a_driver_the_demo_warns_once(tmp_path):
    done = spawn("demo", "--json", VK_DRIVER_FILES=str(tmp_path / "none.json"))
    assert done.returncode == 0 and json.loads(done.stdout)["result"]["accurate"]
    (warning,) = [line for line in done.stderr.splitlines() if not line.startswith("timing ")]
    assert warning.startswith("warning: ") and "simulator" in warning


def test_without_a_driver_devices_says_why(tmp_path):
    done = spawn("devices", VK_DRIVER_FILES=str(tmp_path / "none.json"))
    assert (done.returncode, done.stderr) == (0, "")
    assert "Vulkan" in done.stdout.splitlines()[0] and "(default)" in done.stdout
