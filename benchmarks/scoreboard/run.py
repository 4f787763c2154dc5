"""Measure the headline figures beside their peers, check the timed outputs, and write JSON.

    python -m benchmarks.scoreboard [PART ...] --llama PREFIX

A run that differs from the part's own, by an option below or an ANYGEMM_ variable, is a trial: it
is stored under a name that says how it differs, and never reaches the docs.
"""

import argparse
import multiprocessing
import os
import subprocess
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from dataclasses import fields
from pathlib import Path

import platformdirs

import anygemm as ag
from benchmarks.scoreboard import board
from benchmarks.scoreboard.part import Options, Readings
from benchmarks.scoreboard.parts import PARTS
from benchmarks.scoreboard.publish import block, versions

INPUTS = platformdirs.user_cache_path("anygemm", appauthor=False) / "scoreboard"


def pair(text: str) -> tuple[str, list[str]]:
    key, values = text.split("=")
    return key, values.split(",")


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("parts", nargs="*", help=f"by default all: {', '.join(PARTS)}")
    add("--llama", type=Path, help="the folder that holds llama.cpp's bin and lib")
    add("--inputs", type=Path, default=INPUTS, help=f"models and graphs; by default {INPUTS}")
    add("--json", type=Path, default=board.COMMITTED, help="the file to merge the parts into")
    add("--commit", help="what to record, where the tree is no git checkout")
    add("--at-once", type=int, default=32, help="items set up together; fewer take less memory")
    add = parser.add_argument_group("trials").add_argument
    add("--ours", action="store_true", help="leave the peers out")
    add("--tiny", action="store_true", help="small sizes, for a software driver")
    add("--only", type=pair, action="append", default=[], metavar="KEY=A,B", help="such as m=1,16")
    add("--kernel", help="force this one, for products")
    add("--precision", help="ours, for quantised products and models")
    add("--dim", type=pair, action="append", default=[], metavar="NAME=SIZE", help="for graphs")
    args = parser.parse_args()
    if unknown := set(args.parts) - PARTS.keys():
        parser.error(f"there is no part {unknown.pop()!r}; choose from {', '.join(PARTS)}")
    args.only, args.dims = dict(args.only), {name: int(size) for name, (size,) in args.dim}
    return args


def differences(options: Options) -> list[str]:
    trial = "ours", "tiny", "only", "kernel", "precision", "dims"
    given = {name: value for name in trial if (value := getattr(options, name))}
    given |= {k: v for k, v in sorted(os.environ.items()) if k.startswith("ANYGEMM_") and v}
    for harmless in ("ANYGEMM_CACHE_DIR", "ANYGEMM_DEVICE"):
        given.pop(harmless, None)
    return [name if value is True else f"{name}={value}" for name, value in given.items()]


def git_commit() -> str:
    command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
    done = subprocess.run(command, cwd=board.ROOT, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{board.ROOT} is no git checkout. Name its commit with --commit.")
    return done.stdout.strip()


def measured(name: str, options: Options, commit: str) -> board.Record:
    os.environ.update(PARTS[name].environment)
    if not (readings := list(PARTS[name].measure(options))):
        raise SystemExit("No case is left to measure. Check --only.")
    return board.record(readings, ag.device(), commit)


def run(name: str, options: Options, commit: str, path: Path) -> bool:
    """In a process of its own, so that neither its settings nor a crash reach the next part."""
    start, differs = time.perf_counter(), differences(options)
    key = f"{name} ({'; '.join(differs)})" if differs else name
    print(f"\n## {key}\n", flush=True)
    try:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            record = pool.submit(measured, name, options, commit).result()
    except SystemExit as refusal:
        print(refusal)
        return False
    except Exception:
        traceback.print_exc()
        return False
    readings = board.readings(record)
    if path.resolve() != board.COMMITTED or not (differs or record["kind"] in board.NO_GPU):
        board.merge(path, {key: record})
    else:
        print("Not stored: pass --json to keep a trial, or a run without a GPU.\n")
    print(block(PARTS[name], Readings(readings), record), versions([record]), sep="\n")
    for left in (it for it in readings if not it.counts):
        print(f"{'Lost in noise' if left.right else 'WRONG'}, and left out: {left}")
    print(f"\n{name} took {time.perf_counter() - start:.0f} s.", flush=True)
    return all(it.right for it in readings)


def main() -> None:
    args = arguments()
    options = Options(**{it.name: getattr(args, it.name) for it in fields(Options)})
    commit = args.commit or git_commit()
    if args.json != board.COMMITTED:
        board.merge(args.json, {})  # a bad path shows before any time is spent
    if failed := [it for it in args.parts or PARTS if not run(it, options, commit, args.json)]:
        raise SystemExit(f"Failed, or gave a wrong output: {', '.join(failed)}.")
