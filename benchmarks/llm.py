"""Time a whole model beside llama.cpp's Vulkan back end, check its logits, or time its loading.

python -m benchmarks.llm speed MODEL.gguf --llama PREFIX/bin
python -m benchmarks.llm check MODEL.gguf    # a model of few layers: the reference is slow
python -m benchmarks.llm load MODEL.gguf
"""

import argparse
import json
import math
import resource
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import anygemm as ag
from anygemm.bench.model import Test, parse_tests, time_model
from anygemm.llm.network import Network
from anygemm.measure.timing import WARM_UP
from tests.llm.reference import Reference, worst_error

TESTS = "pp128,pp512,pp2048,tg128,tg128x8@128,tg128@8192"
MOST_ERROR = 5e-3
PEER_ROUNDS = 5


def peer_rate(programs: Path, model: Path, test: Test, our_rate: float) -> float:
    """With flash attention, and every layer on the GPU."""
    common = ["-m", str(model), "-ngl", "99", "-fa", "1"]
    if test.sequences > 1:
        # The first of two equal rows compiles.
        sizes = [
            "-npp",
            str(test.depth),
            "-ntg",
            str(test.tokens),
            "-npl",
            f"{test.sequences},{test.sequences}",
        ]
        context = str(test.sequences * (test.depth + test.tokens))
        command = [programs / "llama-batched-bench", *common, *sizes, "-c", context]
        rows = _output([*command, "--output-format", "jsonl"], subprocess.STDOUT).splitlines()
        return max(
            json.loads(row[row.index("{") :])["speed_tg"] for row in rows if "speed_tg" in row
        )
    prompt, steps = (test.tokens, 0) if test.is_prompt else (0, test.tokens)
    # It warms up with as many runs as we do.
    rounds = PEER_ROUNDS + math.ceil(WARM_UP * our_rate / test.tokens)
    sizes = ["-p", str(prompt), "-n", str(steps), "-d", str(test.depth), "-r", str(rounds)]
    (row,) = json.loads(_output([programs / "llama-bench", *common, *sizes, "-o", "json"]))
    return float(np.median(row["samples_ts"][-PEER_ROUNDS:]))


def _output(command: list, errors: int = subprocess.DEVNULL) -> str:
    return subprocess.check_output(command, stderr=errors, text=True)


def speed(args: argparse.Namespace) -> None:
    with ag.open_gguf(args.model) as file:
        rates = time_model(file, parse_tests(args.tests), ag.device(), False, lambda _: None)
    for test, ours, _ in rates:
        beside = ""
        if args.llama:
            # The peer's first run on a machine can be several times slower, so its better counts.
            runs = [peer_rate(args.llama, args.model, test, ours) for _ in range(2)]
            slower, theirs = sorted(runs)
            beside = f", llama.cpp {theirs:.0f} (other run {slower:.0f}): {ours / theirs:.2f}×"
        print(f"{test.name}: {ours:.0f} tokens/s{beside}", flush=True)


def check(args: argparse.Namespace) -> None:
    """Every kind of pass in `TESTS`, against float64. Longer prompts run other plans."""
    prompts, depths = [128, 512, 2048, 8192], [8192, 96]
    batch = [255, 192, 128, 96, 33, 16, 5, 1]  # sequences share a text, so one reference serves
    with ag.open_gguf(args.model) as file:
        network = Network(file, context=max(depths) + 128)
    network.reserve(len(batch))
    ids = np.random.default_rng(0).integers(network.vocabulary, size=max(depths) + 1)
    found = {f"prompt of {it}": (network.prompt(ids[:it])[None], [it - 1]) for it in prompts}
    for depth in depths:  # the deepest first, since a step forgets what follows it
        found[f"step at {depth}"] = network.step(ids[[depth]], [0], [depth]).copy(), [depth]
    for slot, length in enumerate(batch):
        network.prompt(ids[:length], slot)
    found[f"{len(batch)} sequences"] = network.step(ids[batch], range(len(batch)), batch), batch

    rows = sorted({row for _, own in found.values() for row in own})
    want = dict(zip(rows, Reference(args.model).logits(ids, rows), strict=True))
    wrong = []
    for name, (logits, own) in found.items():
        error = worst_error(logits, np.stack([want[row] for row in own]))
        print(f"{name}: {error:.1e}")
        if not error <= MOST_ERROR:
            wrong.append(name)
    if wrong:
        sys.exit(f"The error passes {MOST_ERROR} for: {', '.join(wrong)}.")


def load(args: argparse.Namespace) -> None:
    """For cold caches, point the driver's shader cache at an empty folder."""
    start, engine = time.perf_counter(), ag.device()._engine()
    with ag.open_gguf(args.model) as file:
        size = sum(info.nbytes for info in file.tensors.values())
        network = Network(file)
        engine.synchronize()
        loaded = time.perf_counter()
        peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    network.prompt(np.arange(1, 33))
    first = time.perf_counter()
    network.step([1], [0], [32])
    second = time.perf_counter()
    print(f"loaded at {loaded - start:.1f} s, tokens at {first - start:.1f}, {second - start:.1f}")
    print(f"peak host memory {peak / 1e9:.2f} GB, with the file's {size / 1e9:.2f} GB mapped")
    held = {
        memory
        for run in network._recordings.values()
        for task in run.tasks
        for memory in task.operands.values()
    }
    cache, work = (
        sum(it.nbytes for it in own) for own in (network._caches, network._buffers.values())
    )
    weights = sum(it.nbytes for it in held) - cache - work
    print(f"on the device {weights / size:.4f}× the file", end=", ")
    print(f"{cache / 1e6:.0f} MB of cache, {work / 1e6:.0f} MB of buffers")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parts = {part.__name__: part for part in (speed, check, load)}
    parser.add_argument("part", choices=parts)
    parser.add_argument("model", type=Path)
    parser.add_argument("--tests", default=TESTS, help="as for `anygemm bench --tests`")
    parser.add_argument("--llama", type=Path, help="the folder that holds llama-bench")
    args = parser.parse_args()
    parts[args.part](args)


if __name__ == "__main__":
    main()
