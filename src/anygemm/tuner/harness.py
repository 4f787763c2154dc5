"""One problem's operands on the device, on which any of its plans can be recorded and checked."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from anygemm.backends.base import Launch, Replay
from anygemm.core.op import Stored, TensorSpec
from anygemm.core.ops.matmul import DTYPES, Matmul
from anygemm.core.plan import Plan
from anygemm.measure.timing import TICK
from anygemm.ops.tensor import Tensor
from anygemm.runtime.device import Device
from anygemm.runtime.engine import Capture, Engine
from anygemm.runtime.pool import Allocation
from anygemm.tuner.operands import RandomWeight, buffer_bytes, upload_gaussian
from anygemm.tuner.oracle import Oracle

_FILL_BYTES = 4 << 20


@dataclass(frozen=True)
class Recorded:
    """`count` products by one plan, each on the next copy of the weight."""

    plan: Plan[Matmul]
    count: int
    engine: Engine
    replay: Replay
    scratch: Allocation  # kept out of the pool

    def __call__(self) -> float:
        """Run them, and give the seconds for one by the device's clock."""
        with self.engine:
            return max(self.engine.backend.time(self.replay), TICK) / self.count


class Harness:
    def __init__(self, device: Device, problem: Matmul, weight: RandomWeight | None) -> None:
        self._device, self._engine, self._problem = device, device._engine(), problem
        self._x = upload_gaussian(self._engine, problem, "x")
        self._y = self._engine.allocate(buffer_bytes(problem, "y"))
        self._oracle = Oracle(problem, weight)
        self.copies: dict[str, Sequence[Sequence[Allocation]]] = {}
        """By layout, each copy's slabs. Dense operands are usually fresh, so they have one copy."""
        if not isinstance(problem.w, Stored):
            self.copies[problem.w.layout] = [[upload_gaussian(self._engine, problem, "w")]]

    def record(self, plan: Plan[Matmul], count: int) -> Recorded:
        engine, problem = self._engine, plan.problem
        scratch, capture = engine.allocate(plan.scratch_bytes), Capture(engine.submission_work)
        with engine:
            copies = self.copies[problem.w.layout][:count]
            bound = [self._bind(plan, slabs, scratch) for slabs in copies]
            for turn in range(count):
                for launch in bound[turn % len(bound)]:
                    capture.add([launch], (), problem.work // len(plan.dispatches))
            return Recorded(plan, count, engine, engine.backend.record(capture.batches), scratch)

    def is_right(self, plan: Plan[Matmul]) -> bool:
        run, dtype = self.record(plan, 1), DTYPES[self._problem.y.dtype]
        with self._engine:
            # Scratch too, where an earlier plan's partial sums would cover for this one's.
            self._fill_with_nan(run.scratch, 0, plan.scratch_bytes)
            for reach in (window.reach() for window in self._oracle.windows):
                self._fill_with_nan(
                    self._y, reach.start * dtype.itemsize, reach.stop * dtype.itemsize
                )
            self._engine.backend.replay(run.replay)
        return self._oracle.accepts(
            lambda view: Tensor(
                self._device, self._engine, self._y, TensorSpec(view, dtype)
            ).numpy()
        )

    def _bind(
        self, plan: Plan[Matmul], slabs: Sequence[Allocation], scratch: Allocation
    ) -> list[Launch]:
        named: Mapping[str, Allocation] = {f"w{number}": slab for number, slab in enumerate(slabs)}
        return self._engine.bind(
            plan.dispatches,
            {**named, "w": slabs[0], "x": self._x, "y": self._y, "scratch": scratch},
        )

    def _fill_with_nan(self, memory: Allocation, start: int, stop: int) -> None:
        ones = np.full(min(stop - start, _FILL_BYTES), 0xFF, np.uint8)  # NaN in f32 and in f16
        for at in range(start, stop, _FILL_BYTES):
            self._engine.backend.write(memory.buffer, at, ones[: stop - at])
