"""Time many configs of a kernel, each checked, with its registers: the source of planner rules.

    python -m benchmarks.sweep direct --formats Q4_K,Q6_K --m 128,512

Worker processes compile side by side, then take turns on the device.
"""

import argparse
import os
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np

import anygemm as ag
from anygemm.bench.measure import random_matrix
from anygemm.bench.workload import Workload
from anygemm.kernels import KERNELS
from anygemm.kernels.matmul.base import MatrixKernel
from anygemm.measure.timing import WARM_UP, median_seconds
from anygemm.planner.choose import plan_choice
from anygemm.planner.family import Choice
from benchmarks.turns import Turns, shared_out


class Trial(NamedTuple):
    format: str
    m: int
    kernel: str
    config: dict  # `tile` is (m, n, k); empty takes the planner's choice
    splits: int = 1
    n: int = 4096
    k: int = 14336
    layout: str | None = None


def grid(**values: Sequence) -> Iterator[dict]:
    return (dict(zip(values, chosen, strict=True)) for chosen in product(*values.values()))


def configs(kernel: str, m: int) -> Iterator[dict]:
    """A neighbourhood of what suits NVIDIA's matrix tiles."""
    tokens, narrow = 1 << (m - 1).bit_length(), [(16, 8, 16)]
    if kernel == "packed_int8":
        return grid(block_m=[min(max(tokens, 16), 64)], block_n=[64, 128, 256], tokens=[4, 8])
    if kernel in ("matvec", "matvec_int8"):
        return grid(block_m=[min(tokens, 4)], block_n=[16, 32], rows=[2, 4], k_groups=[8, 14])
    if kernel == "packed":
        return grid(block_m=[64, 128], block_n=[64, 128], tokens=[4, 8], rows=[4, 8])
    if kernel == "one_pass":
        shapes = [(16, 8, 1), (16, 14, 1), (32, 14, 1), (32, 16, 2), (32, 24, 2), (32, 28, 2)]
        names = "block_n", "subgroups", "row_groups"
        return (
            {**common, **dict(zip(names, shape, strict=True))}
            for common in grid(block_m=[min(tokens, 8)], tile=narrow, ahead=[0, 4, 8])
            for shape in shapes
        )
    if kernel == "few_rows":
        tokens = min(max(tokens, 8), 32)
        return grid(block_m=[tokens], block_n=[16, 32], tile=narrow, subgroups=[8, 12, 14, 19])
    shared = {"block_m": [min(max(tokens, 16), 128)], "tile": narrow, "subgroups": [4, 8]}
    if kernel == "direct":
        return grid(**shared, block_n=[128, 256], ahead=[2, 4])
    return grid(**shared, block_n=[64, 128], subgroups_m=[2], buffers=[1, 2])


def _plan(trial: Trial, work: Workload):
    w = work.matrix.copies[0]
    precision = "int8" if trial.kernel.endswith("int8") else "f16"
    plan = ag.explain(work.inputs[0], w, kernel=trial.kernel or None, precision=precision)
    if not trial.config:
        return plan
    caps, config = w._engine.caps, dict(trial.config)
    if issubclass(KERNELS[trial.kernel], MatrixKernel):
        (config["tile"],) = (t for t in caps.tiles if (t.m, t.n, t.k) == config["tile"])
        config["subgroup_size"] = caps.subgroup_size
    kernel = KERNELS[trial.kernel](**config)
    if refusal := kernel.refusal(caps):
        raise ValueError(refusal)
    return plan_choice(plan.problem, caps, Choice(kernel, trial.splits), "swept", {})


def _time(trial: Trial, work: Workload, plan, warm_up: float) -> dict:
    engine, copies = work.output._engine, work.matrix.copies
    output = ag.asarray(np.full(work.output.shape, np.nan, np.float32), work.matrix.device)
    count = min(work.count, 8 * len(copies) + work.count % 2)
    with engine:
        bound = [
            engine.bind_plan(
                plan,
                [work.inputs[i % 2]._memory, output._memory, *copies[i % len(copies)]._slabs[()]],
            )
            for i in range(count)
        ]
        main = [dispatch.shader.name for dispatch in plan.dispatches].index(plan.kernel)
        whole = engine.backend.record([[launch for launches in bound for launch in launches]])
        alone = engine.backend.record([[launches[main] for launches in bound]])
        (total,) = median_seconds([partial(engine.backend.time, whole)], warm_up, 5)
        error = work.error(output.numpy())
        (kernel_only,) = median_seconds([partial(engine.backend.time, alone)], 0.0, 5)
        statistics = engine.backend.statistics(
            engine.compile(plan.dispatches[main].shader).pipeline
        )
    return {
        "trial": trial,
        "config": {"kernel": plan.kernel, **plan.config, "splits": plan.splits},
        "microseconds": total / count * 1e6,
        "kernel_microseconds": kernel_only / count * 1e6,
        "error": error,
        "statistics": dict(statistics),
    }


def _work(trials: Sequence[Trial], turns: Turns) -> list[dict]:
    matrices, workloads, ready = {}, {}, []
    for trial in trials:
        key = trial.format, trial.n, trial.k, trial.layout
        if key not in matrices:
            matrices[key] = random_matrix(*key[:3], ag.device(), trial.layout)
        if (key, trial.m) not in workloads:
            workloads[key, trial.m] = Workload(matrices[key], trial.m)
            workloads[key, trial.m].expected  # noqa: B018, computed while the device is idle
        work = workloads[key, trial.m]
        try:
            plan = _plan(trial, work)
            for dispatch in plan.dispatches:
                work.output._engine.compile(dispatch.shader)
            ready.append((trial, work, plan))
        except (ValueError, ag.Error) as error:
            print(f"left out {trial}: {error}")
    ag.device().synchronize()
    with turns.alone():
        return [_time(*entry, warm_up=0.0 if i else WARM_UP) for i, entry in enumerate(ready)]


def sweep(trials: Sequence[Trial]) -> list[dict]:
    return shared_out(_work, trials, os.cpu_count() or 1)


def line(result: dict) -> str:
    trial, statistics = result["trial"], result["statistics"]
    config = " ".join(
        str(value) for key, value in result["config"].items() if key != "subgroup_size"
    )
    # NVIDIA's names; the upper half of its local memory size is not part of the number.
    spilled = int(statistics.get("Local Memory Size", 0)) & 0xFFFFFFFF
    return (
        f"{trial.format} {trial.m}x{trial.n}x{trial.k} {trial.layout or ''} {config}: "
        f"{result['microseconds']:.1f} us, kernel {result['kernel_microseconds']:.1f}, "
        f"error {result['error']:.0e}, registers {statistics.get('Register Count', '?')}, "
        f"spilled {spilled}, code {statistics.get('Binary Size', '?')}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("kernel", choices=KERNELS)
    parser.add_argument("--formats", default="Q4_K")
    parser.add_argument("--m", default="512")
    parser.add_argument("--splits", default="1")
    parser.add_argument("--n", type=int, default=4096)
    parser.add_argument("--k", type=int, default=14336)
    args = parser.parse_args()
    trials = [
        Trial(format, int(m), args.kernel, config, int(splits), args.n, args.k)
        for format, m in product(args.formats.split(","), args.m.split(","))
        for config, splits in product(configs(args.kernel, int(m)), args.splits.split(","))
    ]
    for result in sweep(trials):
        print(line(result))


if __name__ == "__main__":
    main()
