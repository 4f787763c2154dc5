"""A model of a product's time, which orders kernels, their configs and splits of K.

Its constants are fitted to an H200's times. On another GPU only their ratios count, together with
its own number of multiprocessors.
"""

from math import pow, prod
from typing import NamedTuple

from anygemm.core.caps import Caps
from anygemm.core.ops.matmul import ITEM_BYTES, DenseMatmul, Glu, Matmul, RmsNorm
from anygemm.formats import FORMATS
from anygemm.kernels.matmul.base import Kernel, MatmulConfig
from anygemm.kernels.matmul.parts.joining import JOINING_BYTES
from anygemm.planner.devices import processors

# Nanoseconds for a pass, and for each element that one multiprocessor handles in it.
_PREPARING = 2200, 0.17
_ADDING = 1800, 0.13
_MOVING = 0.035  # nanoseconds for each byte that one multiprocessor reads or writes
# Nanoseconds of one multiprocessor for each element of x that a product's loop takes through these.
_IN_THE_LOOP = {RmsNorm: 0.025, Glu: 0.055}


class Cost(NamedTuple):
    """Nanoseconds for each element of K, on the busiest multiprocessor."""

    wait: float  # for every round of workgroups, which hide each other's
    work: float  # for every workgroup
    setup_k: int  # starting and storing, as the length of K that takes as long
    resident: int = 1 << 30  # workgroups in a round


def workgroups(problem: Matmul, block_m: int, block_n: int) -> int:
    return max(_items(problem) * -(-problem.m // block_m) * -(-problem.w.n // block_n), 1)


def _items(problem: Matmul) -> int:
    return prod(axis.size for axis in problem.batch)


def preparing(problem: Matmul, caps: Caps) -> float:
    """The nanoseconds of a pre-pass over x, in which a prologue is free."""
    return _PREPARING[0] + _PREPARING[1] * problem.m * problem.w.k / processors(caps)


def adding(problem: Matmul, caps: Caps, splits: int) -> float:
    """The nanoseconds of the pass that adds the splits."""
    partials = (splits + 1) * _items(problem) * problem.m * problem.w.n
    return _ADDING[0] + _ADDING[1] * partials / processors(caps) if splits > 1 else 0


def joins_splits(kernel: MatmulConfig, problem: Matmul, caps: Caps) -> bool:
    """Whether a kernel adds its own splits of K, so that no pass has to."""
    if not (isinstance(kernel, Kernel) and kernel.joins_splits) or problem.post_norm:
        return False  # a post-norm's pre-pass clears no counters
    shared = kernel.shared_bytes_for(FORMATS[problem.w.format]) + JOINING_BYTES
    bindings = 5 + bool(problem.bias) + bool(problem.residual)
    return shared <= caps.max_shared_bytes and bindings <= caps.max_bindings


def moving(problem: DenseMatmul, caps: Caps) -> float:
    """The nanoseconds that memory needs to give x and w once, and to take y."""
    sizes = {"x": problem.m * problem.w.k, "w": problem.w.n * problem.w.k}
    nbytes = sum(
        size
        * prod(axis.size for axis in problem.batch if getattr(axis, name))
        * ITEM_BYTES[problem.placement(name).dtype]
        for name, size in (sizes | {"y": problem.m * problem.w.n}).items()
    )
    return _MOVING * nbytes / processors(caps)


def overlapped(*times: float) -> float:
    """Of parts of a GPU that work at once: the longest, and more where others come near it."""
    return pow(sum(time**3 for time in times), 1 / 3)


def repeating(problem: Matmul, caps: Caps, kernel: Kernel) -> float:
    """The nanoseconds of a prologue in a kernel's own loop, where every few rows repeat it."""
    if not problem.prologue or not kernel.rows_sharing_x:
        return 0
    reads = workgroups(problem, kernel.block_m, kernel.rows_sharing_x) * kernel.block_m
    return _IN_THE_LOOP[type(problem.prologue)] * reads * problem.w.k / processors(caps)


def nanoseconds(
    problem: Matmul,
    caps: Caps,
    kernel: MatmulConfig,
    cost: Cost,
    splits: int,
    step: int,
    k_groups: int = 1,
) -> float:
    """K goes in whole steps, and `k_groups` groups of a workgroup take one each at once."""
    count, steps = processors(caps), -(-problem.w.k // (splits * step))
    busiest = -(-workgroups(problem, kernel.block_m, kernel.block_n) * splits // count)
    waiting = (-(-steps // k_groups) * k_groups * step + cost.setup_k) * -(
        -busiest // cost.resident
    )
    working = (steps * step + cost.setup_k) * busiest
    return cost.wait * waiting + cost.work * working + adding(problem, caps, splits)
