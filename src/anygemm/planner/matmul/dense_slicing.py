"""The configs of `sliced`, and their times, fitted on an H200 to 65 layers of two detectors."""

from collections.abc import Iterator

from anygemm.core.caps import Caps
from anygemm.core.ops.matmul import DenseMatmul
from anygemm.kernels.matmul.dense.sliced import Sliced
from anygemm.planner.devices import processors, register_budget
from anygemm.planner.family import Choice
from anygemm.planner.matmul.costs import Cost, nanoseconds, workgroups
from anygemm.planner.matmul.quantized_rules import by_time

# block_m, block_n, tokens, teams, block_k
_PLAIN = {
    (16, 32, 4, 8, 8): Cost(3.70, 3.39, 40, 3),
    (16, 32, 4, 4, 8): Cost(9.71, 2.99, 15, 5),
    (8, 32, 4, 16, 8): Cost(2.02, 1.59, 85, 3),
    (8, 32, 4, 8, 8): Cost(4.81, 1.47, 35, 6),
    (16, 32, 4, 2, 16): Cost(31.21, 1.67, 5, 8),
}
_STAGED_3X3 = {
    (16, 32, 8, 8, 9): Cost(1.29, 3.78, 65, 3),
    (8, 128, 8, 4, 9): Cost(5.15, 5.31, 55, 2),
    (8, 128, 8, 8, 9): Cost(4.19, 4.19, 115, 1),
    (16, 128, 16, 4, 9): Cost(6.82, 9.67, 65, 2),
    (16, 64, 16, 8, 9): Cost(3.13, 5.12, 105, 2),
    (8, 32, 8, 32, 9): Cost(1.43, 1.43, 435, 1),
    (16, 32, 8, 16, 9): Cost(2.20, 2.20, 250, 1),
    (16, 256, 16, 1, 9): Cost(53.39, 14.94, 20, 4),
    (8, 32, 4, 16, 9): Cost(0.49, 3.16, 135, 4),
}
_LEAST = Sliced(16, 32, 4, 4, 4)  # fits every device, and is soon compiled
_MOST_TAPS = 49  # of a filter that has a channel to itself; no more were timed
_DEPTHWISE_PIXELS = 256


def suits(problem: DenseMatmul, caps: Caps) -> bool:
    """Whether it is of the kind that was timed: fours of tokens and of rows are each one load."""
    x, w, image = problem.x, problem.w.at, problem.w.patches
    if caps.kind == "cpu" or x.row_stride != 1 or problem.m % 4 or problem.w.n % 4:
        return False
    if image:
        return image.taps.size == (3, 3) and _shares_loads(problem)
    return w.row_stride == problem.y.column_stride == 1 and not (
        w.column_stride % 4 or w.offset % 4
    )


def suits_depthwise(problem: DenseMatmul, caps: Caps) -> bool:
    image = problem.w.patches
    is_small = image is not None and image.taps.area <= _MOST_TAPS and caps.kind != "cpu"
    return is_small and _shares_loads(problem) and _fits(_depthwise(problem), caps)


def timed(problem: DenseMatmul, caps: Caps) -> dict[Choice, float]:
    """Of the configs for what it `suits`."""
    staged = bool(problem.w.patches) and suits(problem, caps)
    costs = {
        Sliced(*it, int(staged)): cost for it, cost in (_STAGED_3X3 if staged else _PLAIN).items()
    }
    return by_time(
        {
            Choice(kernel): nanoseconds(
                problem, caps, kernel, cost, 1, kernel.teams * kernel.block_k
            )
            for kernel, cost in costs.items()
            if _fits(kernel, caps)
        }
    )


def candidates(problem: DenseMatmul, caps: Caps) -> Iterator[Choice]:
    """K is split only where most multiprocessors would be idle."""
    if problem.m < 4 and suits_depthwise(problem, caps):
        yield Choice(_depthwise(problem))
    fastest = [it.kernel for it in timed(problem, caps) if caps.kind != "cpu"]
    for kernel in (*fastest, _LEAST):
        idle = processors(caps) // (2 * workgroups(problem, kernel.block_m, kernel.block_n))
        steps = problem.w.k // (kernel.teams * kernel.block_k)
        yield Choice(kernel, 1 << max(min(idle, steps // 4, 32), 1).bit_length() - 1)


def _depthwise(problem: DenseMatmul) -> Sliced:
    assert problem.w.patches
    return Sliced(1, _DEPTHWISE_PIXELS, 1, 1, problem.w.patches.taps.area)


def _shares_loads(problem: DenseMatmul) -> bool:
    assert problem.w.patches
    taps = problem.w.patches.taps
    return problem.has_aligned_rows and taps.stride[1] <= 2 and taps.dilation[1] == 1


def _fits(kernel: Sliced, caps: Caps) -> bool:
    budget = register_budget(caps, kernel.invocations, None)
    spilled = (it.registers for it, _ in caps.spilled if it.name == kernel.name)
    is_small = kernel.registers <= budget and all(kernel.registers < it for it in spilled)
    return is_small and not kernel.refusal(caps)
