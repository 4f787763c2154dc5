"""`anygemm report`: its files, and that no result is replaced or lost."""

import json
import sys
from pathlib import Path

import pytest

from anygemm.bench.report import plots
from anygemm.bench.report.products import Products, Result
from anygemm.bench.report.storage import load, to_document
from anygemm.core.errors import DeviceLostError
from anygemm.runtime import discovery
from tests.bench.report.samples import HOSTILE, VERSION_1, cell, report

SMALL = "report", "--device", "sim:minimal", "--format", "q8_0", "--shape", "16x64", "--m", "1,2"
FOLDER = Path("anygemm-report")


@pytest.fixture(autouse=True)
def _elsewhere_and_without_slow_plots(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(plots, "draw", lambda reports: [("plot.png", b"")])


def names(folder):
    return sorted(path.name for path in Path(folder).iterdir())


def failing_at_two_tokens(monkeypatch, error):
    measure = Products.measure

    def failing(self, m, layouts):
        if m == 2:
            assert len(load(FOLDER).cells) == 3  # saved already, in case the process dies
            raise error
        return measure(self, m, layouts)

    monkeypatch.setattr(Products, "measure", failing)


def test_it_writes_what_it_prints(run):
    outcome = run(*SMALL, "--json")
    assert outcome.code == 0 and names(FOLDER) == ["plot.png", "report.json", "report.md"]
    document = outcome.json()
    assert document == json.loads((FOLDER / "report.json").read_text()) and document["complete"]
    assert len(document["cells"]) == 6
    assert all(cell["accurate"] and cell["share"] for cell in document["cells"])


def test_a_models_own_matrices(run, model):
    code, out, _ = run("report", model, "--device", "sim:minimal", "--m", "1", "--layout", "rows")
    saved = load(FOLDER)
    assert code == 0 and saved.model == "model.gguf" and "cannot multiply" in out
    assert {(it.format, it.n, it.k) for it in saved.cells} == {("Q4_K", 16, 256), ("Q8_0", 16, 64)}


def test_nothing_is_replaced(run):
    for _ in range(2):
        assert run("report", VERSION_1).code == 0
    assert names(".") == ["anygemm-report", "anygemm-report-2"]
    before = (FOLDER / "report.md").read_text()
    for taken in (FOLDER, FOLDER / "report.md", FOLDER / "report.md" / "below"):
        code, out, err = run(*SMALL, "--out", taken)
        assert (code, out) == (1, "") and "replaces nothing" in err and "timing" not in err
    assert (FOLDER / "report.md").read_text() == before


@pytest.mark.parametrize(
    ("error", "code"), [(KeyboardInterrupt, 130), (DeviceLostError("lost"), 1)]
)
def test_what_was_measured_outlives_an_interruption(run, monkeypatch, error, code):
    failing_at_two_tokens(monkeypatch, error)
    outcome, saved = run(*SMALL), load(FOLDER)
    assert outcome.code == code and "cut short" in outcome.out
    assert len(saved.cells) == 3 and not saved.complete
    assert "cut short" in (FOLDER / "report.md").read_text()


def test_a_cell_without_memory_is_skipped(run, monkeypatch):
    failing_at_two_tokens(monkeypatch, MemoryError)
    code, out, _ = run(*SMALL)
    assert code == 0 and "out of memory" in out and load(FOLDER).complete


@pytest.mark.filterwarnings("default")
def test_a_full_disk_leaves_the_results_on_stdout(run, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full)
    outcome = run(*SMALL, "--json")
    assert outcome.code == 1 and len(outcome.json()["cells"]) == 6 and "No space" in outcome.err


def test_a_wrong_result_is_written_and_fails_the_command(run, monkeypatch):
    wrong = Result(1.0, 0.0, float("inf"))
    monkeypatch.setattr(Products, "measure", lambda self, m, layouts: [wrong] * len(layouts))
    code, _, err = run(*SMALL)
    assert code == 1 and "6 of 6" in err and load(FOLDER).cells[0].error is None


@pytest.mark.filterwarnings("default")
def test_without_matplotlib_the_rest_is_written(run, monkeypatch):
    monkeypatch.delitem(sys.modules, plots.__name__)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    code, _, err = run(*SMALL)
    assert code == 0 and "pip install 'anygemm[plot]'" in err
    assert names(FOLDER) == ["report.json", "report.md"]


def test_a_comparison_opens_no_device_and_keeps_names_plain(run, monkeypatch):
    monkeypatch.setattr(discovery, "device", pytest.fail)
    other = report(cell(), cell(layout="[/oops]"), name=HOSTILE)
    Path("other.json").write_text(json.dumps(to_document(other)))
    code, out, _ = run("report", VERSION_1, "other.json")
    assert code == 0 and "[red]" in out and "\\x1b[2J" in out and "\x1b" not in out
    assert len(run("report", VERSION_1, "other.json", "--json").json()["reports"]) == 2


@pytest.mark.parametrize(
    ("line", "code", "message"),
    [
        ("absent.json", 1, "There is no file absent.json"),
        ("absent.gguf", 1, "There is no file absent.gguf"),
        ("--device sim --format Q9", 1, "cannot multiply by the format 'Q9'"),
        ("--device sim --shape 16x300", 1, "multiple of 256"),
        ("--device sim:apple --kernel staged", 1, "cannot run here"),
        ("--shape 4096", 2, "NxK"),
        ("--shape 0x256", 2, "--shape"),
        ("--layout rows,best", 2, "--layout"),
        ("a.json --m 1", 2, "--m"),
        ("a.gguf --shape 1x1", 2, "--shape"),
        ("a.gguf b.json", 2, "one GGUF file"),
    ],
)
def test_a_mistake_leaves_nothing_behind(run, line, code, message):
    outcome = run("report", *line.split())
    assert outcome[:2] == (code, "") and message in outcome.err.splitlines()[-1] and not names(".")
