"""Measuring one product: its time, and the error of the output that was timed."""

from dataclasses import dataclass
from functools import partial

from anygemm.core.op import ERROR_BOUNDS
from anygemm.core.ops.matmul import Matmul
from anygemm.core.plan import Plan
from anygemm.measure.timing import Stopwatch
from anygemm.measure.workloads import Matrix, Workload
from anygemm.ops.linear import explain
from anygemm.runtime.internals import timed_run


@dataclass(frozen=True)
class Measurement:
    plan: Plan[Matmul]
    weight_bytes: int  # as in a file
    seconds: float
    error: float

    @property
    def tflops(self) -> float:
        problem = self.plan.problem
        return self._per_second(2 * problem.m * problem.w.n * problem.w.k) / 1e12

    @property
    def weight_gb_per_second(self) -> float:
        return self._per_second(self.weight_bytes) / 1e9

    @property
    def error_bound(self) -> float:
        return ERROR_BOUNDS[self.plan.problem.precision]

    @property
    def accurate(self) -> bool:
        """False for an error of NaN too."""
        return self.error <= self.error_bound

    def _per_second(self, amount: int) -> float:
        # A coarse clock can read zero.
        return amount / self.seconds if self.seconds else float("inf")


def measure(
    matrix: Matrix, m: int, kernel: str | None = None, precision: str | None = None
) -> Measurement:
    """One product's time by the device's clock, f32 in and out, and the timed output's error."""
    work = Workload(matrix, m)
    timer = partial(timed_run, work.record(kernel=kernel, precision=precision))
    # Only now, since recording may have set a kernel aside.
    plan = explain(work.inputs[0], matrix.copies[0], kernel=kernel, precision=precision)
    (total,) = Stopwatch(matrix.on_gpu).medians([timer])
    return Measurement(plan, matrix.raw.nbytes, total / work.count, work.error(work.output.numpy()))
