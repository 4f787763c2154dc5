"""Timing a whole language model by llama-bench's tests, and its passes by kernel."""

import re
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from anygemm.bench.suite import Progress
from anygemm.core.errors import ArgumentError
from anygemm.gguf_file.file import GgufFile
from anygemm.llm.network import Network
from anygemm.measure.timing import WARM_UP, is_gpu, median_seconds
from anygemm.runtime.device import Device

USUAL_TESTS = "pp128,pp256,pp512,pp1024,pp2048,tg32,tg64,tg128,tg256,tg512"
_NAME = re.compile(r"(pp|tg)([1-9]\d{0,8})(?:x([1-9]\d{0,5}))?(?:@(\d{1,9}))?")
_ROUNDS = 3


class Test(NamedTuple):
    name: str
    is_prompt: bool  # else tokens come one step at a time
    tokens: int  # for each sequence
    sequences: int
    depth: int  # tokens that each has before the clock starts


class Share(NamedTuple):
    """One op's dispatches in one part of the model, through all layers."""

    part: str
    kernel: str
    dispatches: int
    seconds: float


class Rate(NamedTuple):
    test: Test
    tokens_per_second: float
    profile: Sequence[Share]


def parse_tests(text: str) -> list[Test]:
    tests = []
    for name in (USUAL_TESTS if text == "all" else text).replace(" ", "").split(","):
        found = _NAME.fullmatch(name)
        if not found or (found[1] == "pp" and found[3]):
            raise ArgumentError(
                f"There is no test {name!r:.40}. Use all, or a list such as pp512,tg128: tg128x8 "
                "runs 8 sequences at once, and tg128@4096 starts after 4096 tokens."
            )
        sizes = int(found[2]), int(found[3] or 1), int(found[4] or 0)
        tests.append(Test(name, found[1] == "pp", *sizes))
    return tests


def time_model(
    file: GgufFile,
    tests: Sequence[Test],
    device: Device,
    profile: bool,
    progress: Progress,
    precision: str | None = None,
) -> list[Rate]:
    network = Network(
        file, device, max(test.depth + test.tokens for test in tests), precision=precision
    )
    try:
        rates = []
        for test in tests:
            progress(test.name)
            rate = tokens_per_second(network, test)
            rates.append(Rate(test, rate, list(_profile(network, test)) if profile else []))
        return rates
    finally:
        network.close()


def tokens_per_second(network: Network, test: Test) -> float:
    """By the wall clock, on random tokens, with every step's logits brought to the host."""
    slots, stop = range(test.sequences), test.depth + test.tokens
    ids = np.random.default_rng(0).integers(network.vocabulary, size=(stop, test.sequences))
    filled = slots if test.depth else ()
    for slot in filled:
        network.cache.cut(slot)

    def run() -> float:
        for slot in filled:  # again for each run, where a state or a window cannot go back
            if network.cache.reusable(slot, test.depth) < test.depth:
                network.prompt(ids[: test.depth, slot], slot)
        start = time.perf_counter()
        if test.is_prompt:
            network.prompt(ids[test.depth :, 0], 0, test.depth)
        else:
            for position in range(test.depth, stop):
                network.step(ids[position], slots, [position] * test.sequences)
        return time.perf_counter() - start

    (seconds,) = median_seconds([run], WARM_UP if is_gpu(network.device) else 0.0, _ROUNDS)
    return test.tokens * test.sequences / seconds


def _profile(network: Network, test: Test) -> Iterator[Share]:
    """Of the test's last pass, slowest first. Run apart, its kernels spoil the cache."""
    parts = network.last_pass().profile(lambda step, kernel: (step.labels[0], kernel))
    times = median_seconds([part.time for part in parts.values()], 0.0, _ROUNDS)
    shares = (Share(*key, parts[key].dispatches, it) for key, it in zip(parts, times, strict=True))
    yield from sorted(shares, key=lambda share: -share.seconds)
