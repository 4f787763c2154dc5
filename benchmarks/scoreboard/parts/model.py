"""A whole language model beside llama.cpp's Vulkan back end.

A model is INPUTS/NAME.gguf, and INPUTS/NAME-N-layers.gguf has the fewest layers that hold every
kind. The passes of each test are checked against float64 on the second, as the reference is slow.
"""

import hashlib
import multiprocessing
import os
import resource
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from math import ceil
from pathlib import Path
from statistics import median

import numpy as np
from numpy.typing import NDArray

import anygemm as ag
from anygemm.bench.model import Test, parse_tests, tokens_per_second
from anygemm.llm.network import Network
from anygemm.measure.timing import WARM_UP, median_seconds
from benchmarks import llama_bench, random_weights
from benchmarks.llama_cpp import LLAMA, fair_peer
from benchmarks.scoreboard import tables
from benchmarks.scoreboard.part import OURS, Headline, Options, Part, Reading, Readings
from tests.llm.reference import Reference, worst_error

TESTS, TINY_TESTS = "pp512,tg128,tg128x8@128,pp512@8192", "pp4,tg2,tg2x2@2,pp4@4"
MOST_ERROR, MOST_INT8_ERROR = 5e-3, 5e-2  # five times the bounds of a product


def files(options: Options, model: str) -> list[Path]:
    """Written if they are not there."""
    shape, name = random_weights.SHAPES[model], f"{model}{'-tiny' * options.tiny}-Q4_K_M"

    def written(stem: str, layers: int | None) -> Path:
        if not (path := options.inputs / f"{stem}.gguf").exists():
            random_weights.write(path, shape.architecture, shape.keys(layers, options.tiny))
        return path

    with ThreadPoolExecutor() as pool:
        return list(
            pool.map(written, (name, f"{name}-{shape.fewest}-layers"), (None, shape.fewest))
        )


def measure(
    model: str, count: int, options: Options, rates_alone: bool = False
) -> Iterator[Reading]:
    """The first `count` tests. `--only test=...` may name any of `anygemm bench --tests`."""
    whole, small = files(options, model)
    usual = ",".join((TINY_TESTS if options.tiny else TESTS).split(",")[:count])
    tests = parse_tests(",".join(options.only.get("test", [usual])))
    context = max(*(test.depth + test.tokens for test in tests), 64)
    new_passes = NewPasses(*(((2,), (2,)) if options.tiny else ((16, 32, 64), (2, 4, 8))))
    slots = max(*(test.sequences for test in tests), 8)
    peer = None if options.ours else fair_peer(options.llama_folder("lib"), ag.device())
    peer_seconds = peer and partial(llama_bench.seconds, options.llama_folder("bin"))

    start = time.perf_counter()
    network = load(whole, context, options.precision)
    yield Reading({"what": "load"}, OURS, time.perf_counter() - start)
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    yield Reading({"what": "host memory"}, OURS, peak / whole.stat().st_size)

    # Both sides compile on the small model, while the host works out the reference.
    with ThreadPoolExecutor(len(tests) + 1) as pool:
        compiling = [pool.submit(peer_seconds, small, test, 0) for test in tests if peer]
        ids = np.random.default_rng(0).integers(network.vocabulary, size=context)
        wanted = pool.submit(exact_logits, small, ids, {it for t in tests for it in last_rows(t)})
        checked = load(small, context, options.precision)
        checked.reserve(slots)
        found = [last_logits(checked, test, ids) for test in tests]
        if not rates_alone:
            new_passes.compile(network)
        for done in compiling:
            done.result()
    exact = [np.stack([wanted.result()[row] for row in last_rows(test)]) for test in tests]
    errors = list(map(worst_error, found, exact))

    network.reserve(slots)
    if not rates_alone:
        yield from new_passes.time(network, 0.0 if options.tiny else WARM_UP)
    ours = [1 / tokens_per_second(network, test) for test in tests]
    network.close()
    bound = MOST_INT8_ERROR if network.precision == "int8" else MOST_ERROR
    for test, seconds, error in zip(tests, ours, errors, strict=True):
        yield Reading({"test": test.name}, OURS, seconds, "", error, bound)
        if peer:
            warm_ups = 1 if options.tiny else ceil(WARM_UP / (seconds * test.tokens))
            theirs = peer_seconds(whole, test, warm_ups)
            yield Reading({"test": test.name}, LLAMA, theirs, version=peer.version)


def load(path: Path, context: int, precision: str | None = None) -> Network:
    with ag.open_gguf(path) as file:
        network = Network(file, ag.device(), context, precision=precision)
    ag.device().synchronize()
    return network


def last_rows(test: Test) -> list[int]:
    """The position at which each sequence is checked. They differ, and share one text."""
    last = test.depth + test.tokens - 1
    return [last - i * test.tokens // test.sequences for i in range(test.sequences)]


def last_logits(network: Network, test: Test, ids: NDArray) -> NDArray[np.float32]:
    rows = last_rows(test)
    for slot, held in enumerate([test.depth] if test.is_prompt else rows):
        if held:
            network.prompt(ids[:held], slot)
    if test.is_prompt:
        return np.array([network.prompt(ids[test.depth : rows[0] + 1], 0, test.depth)])
    return network.step(ids[rows], range(len(rows)), rows).copy()


def exact_logits(model: Path, ids: NDArray, rows: set[int]) -> dict[int, NDArray]:
    """A long text's take minutes, so they are kept beside the model, named by its contents."""
    with model.open("rb") as file:
        path = model.with_name(f"{hashlib.file_digest(file, 'sha1').hexdigest()}.npz")
    known = {}
    if path.exists():
        with np.load(path) as kept:
            known = dict(kept)
    if missing := sorted(row for row in rows if str(row) not in known):
        # In another process, whose threads each multiply alone and do not wait for our tracing.
        os.environ["OPENBLAS_NUM_THREADS"] = "1"
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            logits = pool.submit(_reference_logits, model, ids[: missing[-1] + 1], missing).result()
        known |= zip(map(str, missing), logits, strict=True)
        np.savez(path, **known)
    return {row: known[str(row)].astype(np.float64) for row in rows}


def _reference_logits(model: Path, ids: NDArray, rows: list[int]) -> NDArray[np.float32]:
    return Reference(model).logits(ids, rows).astype(np.float32)


class NewPasses:
    """Tracing and recording: a pass's first run less its second, with its shaders compiled."""

    def __init__(self, lengths: Sequence[int], sequences: Sequence[int]) -> None:
        self._passes = {
            "new prompt": [partial(self._prompt, it) for it in lengths],
            "new step": [partial(self._step, it) for it in sequences],
        }

    def compile(self, network: Network) -> None:
        """Then the cache must grow, which drops these recordings and keeps their shaders."""
        for passes in self._passes.values():
            for run in passes:
                run(network)

    def time(self, network: Network, warm_up: float) -> Iterator[Reading]:
        median_seconds([partial(self._step, 1, network)], warm_up, 1)
        for what, passes in self._passes.items():
            yield Reading({"what": what}, OURS, median(it(network) - it(network) for it in passes))

    @staticmethod
    def _prompt(length: int, network: Network) -> float:
        start = time.perf_counter()
        network.prompt(np.arange(length))
        return time.perf_counter() - start

    @staticmethod
    def _step(sequences: int, network: Network) -> float:
        start = time.perf_counter()
        network.step(np.arange(sequences), range(sequences), [0] * sequences)
        return time.perf_counter() - start


def title(test: Test) -> str:
    if test.sequences > 1:
        return f"{test.sequences} sequences"
    work = f"Prompt of {test.tokens}" if test.is_prompt else f"Generating {test.tokens}"
    return work + (f", after {test.depth}" if test.depth else "")


def rates_table(readings: Readings) -> str:
    rows = []
    for name in readings.distinct("test"):
        own, (test,) = readings.where(test=name), parse_tests(name)
        rates = (f"{1 / it:,.0f}" if it else "" for it in (own.value(OURS), own.value(LLAMA)))
        ratio, error = tables.ratio(own.ratios(OURS, LLAMA)), tables.error(own.error(OURS))
        rows.append([title(test), *rates, ratio, error])
    return tables.table(["Tokens a second", OURS, LLAMA, "Ratio", "Error"], rows)


def table(readings: Readings) -> str:
    load, memory, prompt, step = (
        readings.where(what=it).value(OURS)
        for it in ("load", "host memory", "new prompt", "new step")
    )
    around = [
        ["Opening the device and loading from the page cache, s", tables.time(load, 1)],
        ["Peak host memory, with the mapped file", f"{memory:.2f} times the file"],
        ["Tracing and recording a new prompt pass, ms", tables.time(prompt, 1e-3)],
        ["The same for a step", tables.time(step, 1e-3)],
    ]
    return f"{rates_table(readings)}\n\n{tables.table(['', ''], around)}"


def headline(work: str, beside: str, readings: Readings) -> Headline:
    ratios = (readings.where(test=it).ratios(OURS, LLAMA) for it in readings.distinct("test"))
    return Headline(work, ", ".join(f"{it:.1f}×" for (it,) in ratios), beside)


WORK = "An 8B model in Q4_K_M: a prompt, generation, 8 sequences, a prompt after 8192 tokens"
TITLES = {"qwen3-30b-a3b": "Qwen3-30B-A3B", "qwen3.5-9b": "Qwen3.5-9B", "gemma4-e4b": "Gemma 4 E4B"}
FAMILY_PARTS = tuple(
    Part(
        name,
        partial(measure, name, 3, rates_alone=True),
        rates_table,
        partial(headline, f"{it}: a prompt, generation, 8 sequences", "llama.cpp Vulkan"),
    )
    for name, it in TITLES.items()
)
PARTS = (
    Part(
        "model", partial(measure, "qwen3-8b", 4), table, partial(headline, WORK, "llama.cpp Vulkan")
    ),
)
