"""Time anygemm beside llama.cpp's Vulkan back end, in one process and by one method.

    python -m benchmarks.against_llama_cpp PREFIX/lib --suite models

Both get the same bytes, made by llama.cpp's encoder from Gaussian weights, and both are timed by
the wall clock around a long run of products. docs/performance.md gives the method.
"""

import argparse
import json
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import numpy as np

import anygemm as ag
from anygemm.bench.workload import Matrix, Workload
from anygemm.measure.timing import WARM_UP, Timer, median_seconds
from benchmarks.llama_cpp import LlamaCpp
from benchmarks.suites import ALL_TOKENS, LAYER, SUITES, Case, suite
from benchmarks.turns import Turns, shared_out

NAMES = "anygemm", "llama.cpp", "llama.cpp, f32 sums"
ENCODED_ROWS = 251  # encoders take minutes on a whole matrix, so a prime number of rows repeats
ROUNDS = 5


class Comparison:
    """One weight on both sides, with a run of products recorded and compiled for each M."""

    def __init__(self, peer: LlamaCpp, case: Case, precision: str | None, stack: ExitStack) -> None:
        self._case, self._precision, shape = case, precision, (case.n, case.k)
        values = np.random.default_rng(0).standard_normal((ENCODED_ROWS, case.k), dtype=np.float32)
        rows = peer.quantize(values * 0.02, case.format)
        matrix = Matrix(np.resize(rows, (case.n, rows.shape[1])), case.format, shape, ag.device())
        self._cells, first = [], None
        for m in case.tokens:
            work, theirs = Workload(matrix, m), []
            copies = len(matrix.copies)
            work.count = -(-work.count // (case.shorter * copies)) * copies
            work.expected  # noqa: B018, computed now, since the device idles meanwhile
            sizes = {"copies": copies, "count": work.count}
            for f32_sums in (False, True):
                operands = matrix.raw, case.format, shape, work.xs
                theirs.append(peer.product(*operands, f32_sums=f32_sums, beside=first, **sizes))
                first = first or theirs[0]
                stack.enter_context(theirs[-1]).run()
            self._cells.append((work, work.record(precision=precision), theirs))
        self._lead_ins = lead_ins(peer, stack)

    def time(self, warm_up: float) -> None:
        self._seconds = []
        for work, recording, theirs in self._cells:
            timers = [
                partial(after, self._lead_ins[0], partial(wall_seconds, work, recording)),
                *(partial(after, self._lead_ins[1], product.run) for product in theirs),
            ]
            self._seconds.append(median_seconds(timers, 0.0 if self._seconds else warm_up, ROUNDS))

    def rows(self) -> Iterator[dict]:
        for (work, _, theirs), seconds in zip(self._cells, self._seconds, strict=True):
            outputs = [work.output.numpy(), *(product.output() for product in theirs)]
            plan = ag.explain(work.inputs[0], work.matrix.copies[0], precision=self._precision)
            yield {
                "format": self._case.format,
                "m": work.m,
                "n": self._case.n,
                "k": self._case.k,
                "kernel": plan.kernel,
                "microseconds": {name: s * 1e6 for name, s in zip(NAMES, seconds, strict=True)},
                "error": {name: work.error(y) for name, y in zip(NAMES, outputs, strict=True)},
                "ratio": min(seconds[1:]) / seconds[0],
            }


def lead_ins(peer: LlamaCpp, stack: ExitStack) -> tuple[Callable, Callable]:
    """A tiny product on each side, to run untimed before each of its timed runs.

    Each side is a context of its own on the GPU, and changing contexts takes time.
    """
    x = np.ones((1, 256), np.float32)
    raw, shape = x.view(np.uint8), x.shape
    theirs = peer.product(raw, "F32", shape, [x, x], f32_sums=False, copies=1, count=1)
    stack.enter_context(theirs).run()
    ours = partial(ag.linear, x, ag.weight(raw, "F32", shape))
    ours()
    return ours, theirs.run


def after(lead_in: Callable, timer: Timer) -> float:
    lead_in()
    return timer()


def wall_seconds(work: Workload, recording) -> float:
    start = time.perf_counter()
    recording.run()
    work.matrix.device.synchronize()
    return (time.perf_counter() - start) / work.count


def open_peer(libraries: str, matrix_cores: bool) -> LlamaCpp:
    if not matrix_cores:
        os.environ.update(
            ANYGEMM_DISABLE="coopmat", GGML_VK_DISABLE_COOPMAT="1", GGML_VK_DISABLE_COOPMAT2="1"
        )
    return fair_peer(libraries, ag.device(), matrix_cores)


def fair_peer(libraries: str, device: ag.Device, matrix_cores: bool = True) -> LlamaCpp:
    peer = LlamaCpp(libraries)
    if device.name not in peer.description:
        raise SystemExit(f"anygemm is on {device.name}, but the peer is {peer.description}.")
    wanted = "NV_coopmat2" if matrix_cores else "none"
    if "NVIDIA" in device.name and peer.matrix_cores != wanted:
        raise SystemExit(f"{peer.description} is no fair peer: its matrix cores must be {wanted}.")
    return peer


def compare(args: argparse.Namespace, cases: Sequence[Case], turns: Turns) -> list[dict]:
    peer = open_peer(args.libraries, not args.no_matrix_cores)
    with ExitStack() as stack:
        comparisons = [Comparison(peer, case, args.precision, stack) for case in cases]
        ag.device().synchronize()
        with turns.alone():
            for number, comparison in enumerate(comparisons):
                comparison.time(0.0 if number else WARM_UP)
        return [{**row, "peer": peer.description} for it in comparisons for row in it.rows()]


def line(row: dict) -> str:
    times = " | ".join(f"{value:.1f}" for value in row["microseconds"].values())
    errors = ", ".join(f"{value:.1e}" for value in row["error"].values())
    place = f"{row['format']} | {row['m']}×{row['n']}×{row['k']} | {row['kernel']}"
    return f"| {place} | {times} | {row['ratio']:.2f} | {errors} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("libraries", help="the folder that holds libggml-vulkan.so.0")
    add("--suite", choices=SUITES, help="in place of --formats, --m, --n and --k")
    add("--seed", type=int, default=0, help="of the random suite")
    add("--formats", default="Q4_K,Q5_K,Q6_K")
    add("--m", default=",".join(map(str, ALL_TOKENS)))
    add("--n", type=int, default=LAYER[0])
    add("--k", type=int, default=LAYER[1])
    add("--precision", help="anygemm's; by default f16")
    add("--no-matrix-cores", action="store_true", help="on both sides")
    add("--at-once", type=int, default=3, help="weights that are set up side by side")
    add("--json", type=Path, help="also write the results here")
    args = parser.parse_args()

    tokens = tuple(map(int, args.m.split(",")))
    given = [Case(format, args.n, args.k, tokens) for format in args.formats.split(",")]
    cases = suite(args.suite, args.seed) if args.suite else given
    rows = []
    for first in range(0, len(cases), args.at_once):
        batch = cases[first : first + args.at_once]
        rows += shared_out(partial(compare, args), batch, os.cpu_count() or 1)
    (peer,) = {row.pop("peer") for row in rows}
    print(f"{peer}\n")
    print("| Format | M×N×K | Kernel | µs | llama.cpp | with f32 sums | Ratio | Errors |")
    print("|---" * 8 + "|", *map(line, rows), sep="\n")
    ratios = [row["ratio"] for row in rows]
    print(f"\nGeometric mean {geometric_mean(ratios):.2f}, worst {min(ratios):.2f}")
    if args.json:
        report = {"version": 1, "peer": peer, "n": args.n, "k": args.k, "rows": rows}
        args.json.write_text(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
