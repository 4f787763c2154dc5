"""A product from arrays to an array beside NumPy's, and `attention` beside PyTorch's."""

import time
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

import anygemm as ag
from anygemm.core.op import ERROR_BOUNDS
from anygemm.measure.timing import WARM_UP, median_seconds
from benchmarks.scoreboard import tables
from benchmarks.scoreboard.part import OURS, Options, Part, Reading, Readings
from benchmarks.scoreboard.parts.dense import error_of

NUMPY, TORCH = "NumPy", "PyTorch"
HEADS, KV_HEADS, SIZE = 32, 8, 128
ATTENTIONS = {"Causal prompt of 2,048": (2048, 2048), "One token over 8,192": (1, 8192)}
ATTENTION_BOUND = 2e-3


def measure_arrays(options: Options) -> Iterator[Reading]:
    """By the host's clock. Each side's last result is alive while it makes the next."""
    side, pace = (64, (0.0, 1)) if options.tiny else (4096, (WARM_UP, 9))
    a, b = np.random.default_rng(0).standard_normal((2, side, side), np.float32)
    for name, product in [(OURS, ag.matmul), *[(NUMPY, np.matmul)] * (not options.ours)]:
        last = [product(a, b)]
        (seconds,) = median_seconds([partial(_host_seconds, product, a, b, last)], *pace)
        error, version = (
            error_of(a, b, last.pop),
            f"NumPy {np.__version__}" if name == NUMPY else "",
        )
        yield Reading({"side": side}, name, seconds, "", error, ERROR_BOUNDS["f32"], version)


def _host_seconds(product: Callable, a: np.ndarray, b: np.ndarray, last: list) -> float:
    start = time.perf_counter()
    last[0] = product(a, b)
    return time.perf_counter() - start


def measure_attention(options: Options) -> Iterator[Reading]:
    """In f16 and by the device's clock: a recording beside a CUDA graph."""
    rng, pace = np.random.default_rng(0), (0.0, 1) if options.tiny else (WARM_UP, 9)
    for work, counts in ATTENTIONS.items():
        tokens, keys = (min(it, 4) if options.tiny else it for it in counts)
        shapes = [(1, HEADS, tokens, SIZE), *[(1, KV_HEADS, keys, SIZE)] * 2]
        arrays = [rng.standard_normal(it, np.float32).astype(np.float16) for it in shapes]
        q, k, v = (it[0, -1].astype(np.float64) for it in arrays)  # the last head is checked
        weights = np.exp(q @ k.T / SIZE**0.5) * (np.tri(tokens) if tokens > 1 else 1)
        expected, count = weights @ v / weights.sum(-1, keepdims=True), 1 if options.tiny else 8
        for name, prepare in [(OURS, _ours), *[(TORCH, _pytorchs)] * (not options.ours)]:
            timer, output, version = prepare(arrays, tokens > 1, count)
            (seconds,) = median_seconds([timer], *pace)
            error = float(np.linalg.norm(output()[0, -1] - expected) / np.linalg.norm(expected))
            case = {"work": work}
            yield Reading(case, name, seconds / count, "", error, ATTENTION_BOUND, version)


def _ours(arrays: list, causal: bool, count: int) -> tuple[Callable, Callable, str]:
    operands = [ag.asarray(it) for it in arrays]
    y = ag.zeros(arrays[0].shape, np.float16)
    with ag.device().record() as recording:
        for _ in range(count):  # into one result, so that they run in turn as PyTorch's do
            ag.attention(*operands, causal=causal, out=y)
    return recording._time, y.numpy, ""


def _pytorchs(arrays: list, causal: bool, count: int) -> tuple[Callable, Callable, str]:
    import torch

    operands = [torch.from_numpy(it).cuda() for it in arrays]
    attend = torch.nn.functional.scaled_dot_product_attention
    call, graph = (
        partial(attend, *operands, is_causal=causal, enable_gqa=True),
        torch.cuda.CUDAGraph(),
    )
    call()
    with torch.cuda.graph(graph):
        for _ in range(count):
            y = call()
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def seconds(_alive: object = operands) -> float:
        start.record()
        graph.replay()
        stop.record()
        stop.synchronize()
        return start.elapsed_time(stop) / 1e3

    return seconds, lambda: y.cpu().numpy(), f"PyTorch {torch.__version__}"


def _row(title: str, readings: Readings, peer: str, unit: float) -> list[str]:
    times = (tables.time(readings.value(side), unit) for side in (OURS, peer))
    return [title, *times, tables.ratio(readings.ratios(OURS, peer))]


def arrays_table(readings: Readings) -> str:
    title = f"{readings.distinct('side')[0]}³ in f32, from arrays to an array"
    return tables.table(["ms", OURS, NUMPY, "Ratio"], [_row(title, readings, NUMPY, 1e-3)])


def attention_table(readings: Readings) -> str:
    rows = [_row(it, readings.where(work=it), TORCH, 1e-6) for it in readings.distinct("work")]
    title = f"µs, for {HEADS} f16 heads on {KV_HEADS} of size {SIZE}"
    return tables.table([title, OURS, TORCH, "Ratio"], rows)


PARTS = (
    Part("arrays", measure_arrays, arrays_table),
    Part("attention", measure_attention, attention_table),
)
