"""What surrounds a product: the import, uploads, device memory, and an eager call's host time."""

import compileall
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial

import numpy as np

import anygemm as ag
from anygemm.core.op import ERROR_BOUNDS
from anygemm.measure.timing import WARM_UP, median_seconds
from anygemm.measure.workloads import Matrix, Workload, random_rows
from benchmarks.scoreboard import tables
from benchmarks.scoreboard.part import OURS, Options, Part, Reading, Readings

BURST = 32
CALLS = {"call with out=": "With `out=`", "call": "Without"}


def measure(options: Options) -> Iterator[Reading]:
    shape, rounds = ((64, 256), 1) if options.tiny else ((4096, 14336), 5)
    compileall.compile_dir(ag.__path__[0], quiet=2, workers=0)  # as pip does
    yield Reading({"what": "import"}, OURS, *median_seconds([import_seconds], 0.0, rounds))
    for format in ("Q4_K", "Q5_K", "Q6_K"):
        raw, weights = random_rows(format, *shape), []
        upload = partial(upload_seconds, weights, raw, format, shape)
        (seconds,) = median_seconds([upload], 0.0, rounds)
        yield Reading({"what": "bytes a second", "format": format}, OURS, raw.nbytes / seconds)
        yield Reading({"what": "memory", "format": format}, OURS, weights[0].nbytes / raw.nbytes)

    matrix = Matrix(raw, format, shape, ag.device())
    for m in (1,) if options.tiny else (1, 16, 128, 512, 4096):
        work = Workload(matrix, m, checked_rows=64)
        for what, out in zip(CALLS, (work.output, None), strict=True):
            last: list[ag.Tensor] = []
            burst = partial(call_seconds, work, out, last)
            (seconds,) = median_seconds([burst], 0.0 if options.tiny else WARM_UP / 8, 3 * rounds)
            error = work.error(last[0].numpy())
            yield Reading({"what": what, "m": m}, OURS, seconds, "", error, ERROR_BOUNDS["f16"])


def import_seconds() -> float:
    """In a fresh process, with NumPy's share."""
    source = "from time import perf_counter as now; at = now(); import anygemm; print(now() - at)"
    return float(subprocess.check_output([sys.executable, "-c", source]))


def upload_seconds(weights: list, raw: np.ndarray, format: str, shape: tuple[int, int]) -> float:
    """From bytes in host memory to a repacked weight, waited for. All stay alive, as in a model."""
    start = time.perf_counter()
    weights.append(ag.weight(raw, format, shape))
    ag.device().synchronize()
    return time.perf_counter() - start


def call_seconds(work: Workload, out: ag.Tensor | None, last: list[ag.Tensor]) -> float:
    """The mean over a burst of calls: their submissions count, but none waits for the device."""
    x, w = work.inputs[(work.count - 1) % 2], work.matrix.copies[0]  # the x that `work` checks
    start = time.perf_counter()
    for _ in range(BURST):
        y = ag.linear(x, w, out=out)
    seconds = time.perf_counter() - start
    w.device.synchronize()
    last[:] = [y]
    return seconds / BURST


def table(readings: Readings) -> str:
    def each(what: str, key: str) -> list[float | None]:
        return [readings.where(what=what, **{key: it}).value(OURS) for it in readings.distinct(key)]

    rates = [rate / 1e9 for rate in each("bytes a second", "format")]
    once = [
        ["`import anygemm`", f"{readings.where(what='import').value(OURS):.2f} s"],
        ["Upload with repacking", f"{min(rates):.1f} to {max(rates):.1f} GB/s"],
        ["Device memory", f"{max(each('memory', 'format')):.4f} times the size in the file"],
    ]
    heading = ["Host time of an eager call, µs", *(f"M = {m}" for m in readings.distinct("m"))]
    calls = [[title, *map(tables.time, each(what, "m"))] for what, title in CALLS.items()]
    return f"{tables.table(['', ''], once)}\n\n{tables.table(heading, calls)}"


PARTS = (Part("host", measure, table),)
