"""Time configs of a fragment kernel over many shapes, and fit their lines of `fragment_costs.py`.

python -m benchmarks.fit_costs few_rows 16,32,8,28,0,2 16,16,8,14,0,1 --m 16,24
"""

import argparse
from collections.abc import Iterator, Mapping
from itertools import product

import numpy as np

import anygemm as ag
from anygemm.core.caps import Caps
from anygemm.core.op import Stored
from anygemm.core.ops.matmul import Matmul, QuantizedMatmul, Strided
from anygemm.core.plan import Plan
from anygemm.measure.harness import Harness
from anygemm.measure.timing import Stopwatch, is_gpu
from anygemm.planner.choose import plan_choice
from anygemm.planner.devices import processors
from anygemm.planner.family import Choice
from anygemm.planner.matmul.costs import Cost, workgroups
from anygemm.planner.matmul.quantized_rules import FRAGMENT_KERNELS, fragment_config, fragment_times

SHAPES = (
    "512x2048,3072x1024,1024x4096,2048x2048,896x4864,1024x8192,1536x8960,4096x4096,8192x2048,"
    "2048x8192,12288x4096,4096x14336,8192x8192,5120x13824,65536x2048,28672x8192"
)
DISPATCH_NS = 1900  # alike for every config, so the planner leaves it out
REGISTERS = 65536  # of an NVIDIA multiprocessor


def problem_of(format: str, m: int, n: int, k: int) -> Matmul:
    w = Stored(format, "fragment", n, k, (n,))
    return QuantizedMatmul(m, w, Strided("f32", 0, k, 1), Strided("f32", 0, n, 1))


def fit(
    kernel, times: Mapping[tuple[Matmul, int], float], resident: int, caps: Caps
) -> tuple[Cost, float]:
    """From nanoseconds by problem and splits: the cost, and its root mean square relative error."""
    measured, fits = np.array(list(times.values())), []

    def modelled(*numbers: float) -> np.ndarray:
        cost = Cost(*numbers, resident)
        return np.array([fragment_times(kernel, cost, it, caps)[splits] for it, splits in times])

    passes = modelled(0, 0, 0)
    wanted = 1 - (passes + DISPATCH_NS) / measured
    for setup_k, used in product(range(0, 3000, 50), np.array([(1, 1), (0, 1)])):
        terms = [modelled(used[0], 0, setup_k), modelled(0, 1, setup_k)]
        columns = ((terms - passes) / measured).T
        rates = np.linalg.lstsq(columns, wanted)[0]
        if (rates >= 0).all():
            error = float(np.sqrt(np.mean((columns @ rates - wanted) ** 2)))
            fits.append((error, Cost(*rates.round(2).tolist(), setup_k, resident)))
    error, cost = min(fits)
    return cost, error


def plans(kernel, problem: Matmul, caps: Caps) -> Iterator[tuple[int, Plan]]:
    for splits in fragment_times(kernel, Cost(0, 0, 0), problem, caps):
        launched = splits * workgroups(problem, kernel.block_m, kernel.block_n)
        if splits == 1 or launched <= 4 * processors(caps):
            yield splits, plan_choice(problem, caps, Choice(kernel, splits), "fitted", {})


def harnesses(args: argparse.Namespace) -> Iterator[tuple[Matmul, Harness]]:
    for format, shape in product(args.formats.split(","), args.shapes.split(",")):
        n, k = map(int, shape.split("x"))
        problems = [problem_of(format, int(m), n, k) for m in args.m.split(",")]
        matrices = {}
        yield from ((it, Harness(ag.device(), it, matrices)) for it in problems)


def seconds(harness: Harness, plan: Plan, watch: Stopwatch) -> float:
    if not harness.is_right(plan):
        raise SystemExit(f"This plan gives a wrong result:\n{plan}")
    rough = watch.sample(harness.record(plan, 1))
    count = watch.repeats(rough, harness.copies)
    return watch.medians([harness.record(plan, count)])[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("kernel", choices=FRAGMENT_KERNELS)
    parser.add_argument("configs", nargs="+", help="keys, as in fragment_costs.py")
    parser.add_argument("--m", required=True, help="the token counts that they should serve")
    parser.add_argument("--formats", default="Q4_K,Q6_K")
    parser.add_argument("--shapes", default=SHAPES, help="NxK,...")
    args = parser.parse_args()
    engine = ag.device()._engine()
    caps, on_gpu = engine.caps, is_gpu(ag.device())
    keys = [tuple(map(int, text.split(","))) for text in args.configs]
    kernels = {key: fragment_config(args.kernel, key, caps) for key in keys}
    watch, times, shaders = Stopwatch(on_gpu, 0.4), {key: {} for key in keys}, {}
    for (problem, harness), key in ((it, key) for it in harnesses(args) for key in keys):
        for splits, plan in plans(kernels[key], problem, caps):
            times[key][problem, splits] = 1e9 * seconds(harness, plan, watch)
            own = (it.shader for it in plan.dispatches if it.shader.name == plan.kernel)
            shaders.setdefault(key, next(own))
    for key, kernel in kernels.items():
        with engine:
            told = engine.backend.statistics(engine.compile(shaders[key]).pipeline)
        registers = -(-int(told.get("Register Count", 255)) // 8) * 8
        resident = max(REGISTERS // (registers * kernel.invocations), 1)
        cost, error = fit(kernel, times[key], resident, caps)
        print(f"    {key}: Cost{tuple(cost)},  # within {error:.0%}")


if __name__ == "__main__":
    main()
