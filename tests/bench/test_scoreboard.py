"""The scoreboard: its runs, its JSON, and the docs that are written from it."""

import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest

from benchmarks.scoreboard import board, publish
from benchmarks.scoreboard.part import OURS, Reading, Readings
from benchmarks.scoreboard.parts import PARTS, dense

BEFORE = "a\n<!-- scoreboard: products -->\nold\n<!-- /scoreboard -->\nb\n"


def record(*readings, kind="discrete"):
    setting = {"card": "Card", "kind": kind, "driver": "1", "commit": "abc", "peers": {}}
    return setting | {"readings": [it._asdict() for it in readings]}


def product(side, seconds, error=1e-4):
    return Reading({"format": "Q4_K", "m": 1}, side, seconds, "", error, 1e-3)


def test_the_docs_agree_with_the_committed_json():
    pages = [page.read_text("utf-8") for page in publish.PAGES]
    marked = [name for page in pages for _, name, _ in publish.BLOCK.findall(page)]
    blocks = publish.blocks(board.load(board.COMMITTED))
    assert len(marked) == len(set(marked))
    assert blocks.keys() <= set(marked) <= {*PARTS, publish.HEADLINE, publish.VERSIONS}
    for page in pages:
        assert page == publish.rewritten(page, blocks), "run benchmarks.scoreboard.publish"


def test_a_ratio_is_to_the_peers_fastest_right_variant():
    theirs = [product("llama.cpp", 40e-6), product("llama.cpp", 30e-6)]
    wrong = product("llama.cpp", 1e-6, error=float("nan"))
    blocks = publish.blocks({"products": record(product(OURS, 20e-6), *theirs, wrong)})
    after = publish.rewritten(BEFORE, blocks)
    assert "| 1 | 20.0 | 30.0 | 1.50 |" in after
    assert (
        blocks[publish.VERSIONS] == "- Card, commit abc, unless a table says otherwise\n- Driver: 1"
    )
    assert re.fullmatch(r"a\n<!--.*-->\nb\n", after, re.DOTALL) and "old" not in after
    assert publish.rewritten(BEFORE, {}) == BEFORE


def test_a_table_from_another_commit_says_so():
    usual = record(product(OURS, 1e-6))
    blocks = publish.blocks(
        {"products": usual, "formats": usual, "int8": usual | {"commit": "def"}}
    )
    assert blocks["int8"].endswith("Card, commit def.") and "commit" not in blocks["formats"]


def test_wrong_outputs_and_software_drivers_are_not_published():
    with pytest.raises(SystemExit, match="wrong output"):
        publish.blocks({"products": record(product(OURS, 1e-6, error=2e-3))})
    with pytest.raises(SystemExit, match="no GPU"):
        publish.blocks({"products": record(product(OURS, 1e-6), kind="cpu")})


def test_the_dense_check_sees_an_unwritten_element_and_a_wrong_row():
    a, b = np.random.default_rng(0).standard_normal((2, 40, 40), np.float32)
    unwritten, wrong = a @ b, a @ b
    unwritten[1, 1], wrong[-1] = np.nan, 0
    assert dense.error_of(a, b, lambda: a @ b) < 1e-6
    assert dense.error_of(a, b, lambda: unwritten) == np.inf
    assert dense.error_of(a, b, lambda: wrong) > 0.1


def test_parts_run_and_merge_as_trials(tmp_path):
    path = tmp_path / "board.json"
    board.merge(path, {"dense": record(product(OURS, 1.0))})
    flags = ["--tiny", "--ours", "--only", "m=1", "--only", "test=tg2", "--commit", "abc"]
    command = [sys.executable, "-m", "benchmarks.scoreboard", "products", "model", *flags]
    settings = {"ANYGEMM_DEVICE": "sim:minimal"}
    paths = ["--inputs", tmp_path, "--json", path]
    subprocess.run([*command, *paths], cwd=board.ROOT, env=os.environ | settings, check=True)

    assert json.loads(path.read_bytes())["format"] == 1
    (kept, old), (model, whole), (products, single) = board.load(path).items()
    assert (kept, old) == ("dense", record(product(OURS, 1.0)))
    assert model.startswith("model (ours; tiny") and products.startswith("products (ours; tiny")
    assert whole["commit"] == "abc" and whole["kind"] == "simulated"
    assert 0 < Readings(board.readings(whole)).where(test="tg2").error(OURS) < 5e-3
    assert [it.case["format"] for it in board.readings(single)] == ["Q4_K", "Q5_K"]
    assert all(0 < it.error < 1e-3 for it in board.readings(single))
