"""Quantised products beside llama.cpp's Vulkan back end, on the same bytes, by the wall clock."""

import random
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import groupby, pairwise, product
from statistics import geometric_mean
from typing import NamedTuple

import numpy as np

import anygemm as ag
from anygemm.core.op import ERROR_BOUNDS
from anygemm.measure.workloads import Matrix, Workload, random_matrix
from benchmarks.llama_cpp import LLAMA, LlamaCpp, fair_peer
from benchmarks.scoreboard import tables
from benchmarks.scoreboard.part import OURS, Case, Headline, Options, Part, Reading, Readings
from benchmarks.scoreboard.sides import Entry, Pace, time_sides

ENCODED_ROWS = 251  # encoders take minutes on a whole matrix, so a prime number of rows repeats
CHECKED_ROWS = 512  # in float64; every other result must be finite, and starts as NaN
PEER_BOUND = 3e-2  # it may sum in f16
# Cells follow one another with no pause, so each also leads the next in.
SUSTAINED, BRISK, SURVEY = Pace(0.6, 3), Pace(0.2, 3), Pace(0.03, 3)

LAYER = [(4096, 14336)]
THREE, UNEVEN = (1, 16, 512), (1, 5, 24, 129, 512)
BANDS = 1, 4, 15, 56, 211, 801  # of M, even in the logarithm
TWO_FORMATS = "Q4_K", "Q6_K"
OTHER_FORMATS = "Q4_0", "Q8_0", "Q2_K", "Q3_K", "IQ4_XS", "MXFP4", "IQ2_XS", "IQ3_S", "F16"
# Hidden size, keys and values, feed-forward, vocabulary.
MODELS = {
    "Qwen3-8B": (4096, 1024, 12288, 151936),
    "Llama-3.2-1B": (2048, 512, 8192, 128256),
    "Llama-3-70B": (8192, 1024, 28672, 128256),
}


class Suite(NamedTuple):
    cases: Sequence[Case]  # format, N, K and M, with those of one weight together
    pace: Pace
    precision: str | None = None

    @property
    def is_survey(self) -> bool:
        """Its cells are many, so their runs are shorter."""
        return self.pace == SURVEY


def grid(
    formats: Iterable[str], shapes: Iterable[tuple[int, int]], tokens: Iterable[int]
) -> list[Case]:
    return [
        {"format": format, "n": n, "k": k, "m": m}
        for format, (n, k), m in product(formats, shapes, tokens)
    ]


def model_shapes() -> Iterable[tuple[int, int]]:
    for hidden, keys, wide, vocabulary in MODELS.values():
        yield from ((n, hidden) for n in (hidden, keys, wide, vocabulary))
        yield hidden, wide


def random_cases(seed: int) -> Iterator[Case]:
    """Even in the logarithm: N from 512 to 32768, K from 1024 to 16384, and an M in each band."""
    draw = random.Random(seed).random
    for format in TWO_FORMATS * 8:
        n, k = round(16 * 64 ** draw()) * 32, round(4 * 16 ** draw()) * 256
        for low, high in pairwise(BANDS):
            m = int(low * (high / low) ** draw())
            yield {"format": format, "n": n, "k": k, "m": m, "band": f"{low} to {high - 1}"}


def measure(suite: Suite, options: Options) -> Iterator[Reading]:
    cases = suite.cases
    if options.tiny:
        formats = list(dict.fromkeys(case["format"] for case in cases))[:2]
        cases = grid(formats, [(64, 256), (32, 512)][: 1 + suite.is_survey], (1, 4))
    # A weight's cases stay with one worker, unless compiling takes longer than uploading.
    key = weight_of if suite.is_survey else str
    items = [list(own) for _, own in groupby(filter(options.wants, cases), key)]
    return time_sides(partial(prepare, suite), items, [OURS, LLAMA], suite.pace, options)


def weight_of(case: Case) -> tuple[str, int, int]:
    return case["format"], case["n"], case["k"]


def prepare(
    suite: Suite, options: Options, share: Sequence[list[Case]], stack: ExitStack
) -> Iterator[Entry]:
    device, peer = ag.device(), None
    if options.llama or not options.ours:
        peer = fair_peer(options.llama_folder("lib"), device)
    how = {"kernel": options.kernel, "precision": options.precision or suite.precision}
    for weight, cases in groupby((case for item in share for case in item), weight_of):
        matrix = encoded(peer, *weight, device) if peer else random_matrix(*weight, device)
        copies, first = len(matrix.copies), None
        for case in cases:
            work = Workload(matrix, case["m"], CHECKED_ROWS)
            if suite.is_survey:
                work.count = -(-work.count // (3 * copies)) * copies
            yield our_entry(case, work, how)
            for variant in () if options.ours else ("default", "f32 sums"):
                operands = matrix.raw, matrix.format, matrix.shape, work.xs
                sizes = {"copies": copies, "count": work.count, "beside": first}
                theirs = peer.product(*operands, f32_sums=variant == "f32 sums", **sizes)
                first = first or theirs
                stack.enter_context(theirs)
                error = partial(error_of, work, theirs.output)
                yield Entry(case, LLAMA, theirs.run, error, PEER_BOUND, variant, peer.version)


def encoded(peer: LlamaCpp, format: str, n: int, k: int, device: ag.Device) -> Matrix:
    values = np.random.default_rng(0).standard_normal((ENCODED_ROWS, k), dtype=np.float32)
    rows = peer.quantize(values * 0.02, format)
    return Matrix(np.resize(rows, (n, rows.shape[1])), format, (n, k), device)


def our_entry(case: Case, work: Workload, how: dict) -> Entry:
    recording = work.record(**how)

    def seconds() -> float:
        start = time.perf_counter()
        recording.run()
        work.matrix.device.synchronize()
        return (time.perf_counter() - start) / work.count

    kernel = ag.explain(work.inputs[0], work.matrix.copies[0], **how).kernel
    error = partial(error_of, work, work.output.numpy)
    return Entry(case, OURS, seconds, error, ERROR_BOUNDS[how["precision"] or "f16"], kernel)


def error_of(work: Workload, output) -> float:
    return work.error(output())


def times_table(down: str, across: str, readings: Readings) -> str:
    def cells(it: Readings) -> list[str]:
        times = tables.time(it.value(OURS)), tables.time(it.value(LLAMA))
        return [*times, tables.ratio(it.ratios(OURS, LLAMA))]

    columns, heading = readings.distinct(across), ["M" if down == "m" else "Format"]
    for column in columns:
        heading += [f"M = {column}" if across == "m" else column, LLAMA, "Ratio"]
    rows = [
        [row, *(it for col in columns for it in cells(readings.where(**{down: row, across: col})))]
        for row in readings.distinct(down)
    ]
    return tables.table(heading, rows) + errors(readings)


def k_quants_table(readings: Readings) -> str:
    ratios = readings.where(format="Q4_K").ratios(OURS, LLAMA)
    for format, m in product(("Q5_K", "Q6_K"), THREE):
        ratios += readings.where(format=format, m=m).ratios(OURS, LLAMA)
    mean = f" Over Q4_K, and the others at M = 1, 16 and 512, the ratio is {tables.ratio(ratios)}."
    return times_table("m", "format", readings) + (mean if ratios else "")


def ratios_table(across: str, readings: Readings) -> str:
    ms = readings.distinct(across)
    groups = readings, *(readings.where(**{across: m}) for m in ms)
    ratios = ["Ratio", *(tables.ratio(it.ratios(OURS, LLAMA)) for it in groups)]
    rows = [ratios]
    for side in (OURS, LLAMA):
        rows.append([f"{side}, µs", *(tables.time(it.mean(side)) for it in groups)])
    return tables.table(["", "All", *(f"M = {m}" for m in ms)], rows) + errors(readings)


def errors(readings: Readings) -> str:
    ours, theirs = (tables.error(readings.error(side)) for side in (OURS, LLAMA))
    return f"\n\nThe largest error is {ours}{theirs and f', and {theirs} for {LLAMA}'}."


def headline(readings: Readings) -> Headline:
    ratios, ms = readings.ratios(OURS, LLAMA), readings.distinct("m")
    work = f"Q4_K and Q6_K products of random shapes, {min(ms)} to {max(ms)} tokens"
    speed = f"{geometric_mean(ratios):.1f}× in the mean, and {min(ratios):.1f}× at worst"
    return Headline(work, speed, "llama.cpp Vulkan")


NINE = 1, 4, 8, 16, 32, 64, 128, 512, 4096
K_QUANTS = Suite(grid(("Q4_K", "Q5_K", "Q6_K"), LAYER, NINE), SUSTAINED)
FORMATS = Suite(grid(OTHER_FORMATS, LAYER, THREE), BRISK)
MATRICES = Suite(grid(TWO_FORMATS, model_shapes(), UNEVEN), SURVEY)
SHAPES = Suite(list(random_cases(85858)), SURVEY)
INT8 = Suite(grid(TWO_FORMATS, LAYER, THREE), BRISK, "int8")
by_format = partial(times_table, "format", "m")
PARTS = (
    Part("products", partial(measure, K_QUANTS), k_quants_table),
    Part("formats", partial(measure, FORMATS), by_format),
    Part("matrices", partial(measure, MATRICES), partial(ratios_table, "m")),
    Part("shapes", partial(measure, SHAPES), partial(ratios_table, "band"), headline),
    Part("int8", partial(measure, INT8), by_format, environment={"ANYGEMM_DISABLE": "coopmat"}),
)
