"""Measure what surrounds a product: the import, uploads, device memory, and a call's host time.

python -m benchmarks.host_costs
"""

import argparse
import compileall
import subprocess
import sys
import time
from statistics import median

import numpy as np

import anygemm as ag
from anygemm.formats import FORMATS


def import_seconds() -> float:
    """In a fresh process, with NumPy's share, and with the bytecode that pip writes."""
    compileall.compile_dir(ag.__path__[0], quiet=2)
    source = "from time import perf_counter as now; at = now(); import anygemm; print(now() - at)"
    return median(float(subprocess.check_output([sys.executable, "-c", source])) for _ in range(9))


def upload_seconds(raw: np.ndarray, format: str, shape: tuple[int, int]) -> float:
    """From bytes in host memory to a repacked weight, waited for. All stay alive, as in a model."""
    samples, weights = [], []
    for _ in range(9):
        start = time.perf_counter()
        weights.append(ag.weight(raw, format, shape))
        ag.device().synchronize()
        samples.append(time.perf_counter() - start)
    return median(samples)


def call_seconds(x: ag.Tensor, w: ag.Weight, out: ag.Tensor | None, calls: int = 32) -> float:
    """The mean over a burst of calls: their submissions count, but none waits for the device."""
    samples = []
    for _ in range(9):
        start = time.perf_counter()
        for _ in range(calls):
            ag.linear(x, w, out=out)
        samples.append((time.perf_counter() - start) / calls)
        w.device.synchronize()
    return median(samples)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--n", type=int, default=4096)
    parser.add_argument("--k", type=int, default=14336)
    args = parser.parse_args()
    rng, shape = np.random.default_rng(0), (args.n, args.k)
    print(f"import anygemm: {import_seconds():.2f} s")
    print(ag.device().name)
    for format in ("Q4_K", "Q5_K", "Q6_K"):
        raw = FORMATS[format].random_rows(rng, *shape)
        rate, w = raw.nbytes / upload_seconds(raw, format, shape), ag.weight(raw, format, shape)
        memory = w.nbytes / raw.nbytes
        print(f"{format}, {w.layout}: upload {rate / 1e9:.1f} GB/s, memory {memory:.4f}×")
    for m in (1, 16, 128, 512, 4096):
        x = ag.asarray(rng.standard_normal((m, args.k), dtype=np.float32))
        given, fresh = (call_seconds(x, w, out) * 1e6 for out in (ag.linear(x, w), None))
        dispatches = len(ag.explain(x, w).dispatches)
        print(f"M = {m}, {dispatches} dispatches: {given:.1f} µs with out=, {fresh:.1f} without")


if __name__ == "__main__":
    main()
