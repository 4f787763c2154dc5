"""Random operands for any op, on which each of its plans can be recorded and checked.

The user's own operands might be zeros, on which any kernel is right.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from anygemm.backends.base import Replay
from anygemm.core.op import Array, Op, Stored, TensorSpec
from anygemm.core.ops.experts import RoutedMatmul
from anygemm.core.plan import Plan
from anygemm.core.views import View
from anygemm.formats import FORMATS
from anygemm.measure.oracle import Oracle
from anygemm.measure.timing import TICK, is_gpu
from anygemm.measure.workloads import Matrix, copy_count, random_matrix
from anygemm.runtime.captures import Capture
from anygemm.runtime.device import Device
from anygemm.runtime.engine import Engine
from anygemm.runtime.internals import engine_of, slabs_of
from anygemm.runtime.pool import Allocation
from anygemm.runtime.self_test import random_buffer
from anygemm.runtime.tensor import BaseTensor

_CHECKED_ROWS = 128
_MOST_READ_BYTES = 128 << 20  # of a larger output, only the checked rows are downloaded
_FILL_BYTES = 4 << 20


def harness_bytes(op: Op, on_gpu: bool) -> int:
    """The device memory that its harness takes, less scratch and matrices."""
    specs = {name: it for name, it in op.inputs.items() if isinstance(it, TensorSpec)}
    once = sum(map(_buffer_bytes, {**specs, **op.outputs}.values()))
    state = sum(_buffer_bytes(it) for name, it in specs.items() if name in op.outputs)
    return once + (state and state * (copy_count(state, on_gpu) - 1))


def matrix_bytes(w: Stored, on_gpu: bool) -> int:
    nbytes = (sum(w.banks) or 1) * w.n * FORMATS[w.format].row_bytes(w.k)
    return nbytes * copy_count(nbytes, on_gpu)


def _buffer_bytes(spec: TensorSpec) -> int:
    return spec.view.reach().stop * spec.dtype.itemsize


def weight_of(op: Op) -> Stored | None:
    w = op.inputs.get("w")
    return w if isinstance(w, Stored) else None


@dataclass(frozen=True)
class Recorded:
    """`count` runs of one plan, each on the next copy of its weight or state."""

    plan: Plan[Any]
    count: int
    engine: Engine
    replay: Replay
    scratch: Allocation  # kept out of the pool

    def __call__(self) -> float:
        """Run them, and give the seconds for one by the device's clock."""
        with self.engine:
            return max(self.engine.backend.time(self.replay), TICK) / self.count


class Harness:
    """Weights and state, such as a KV cache, have cold copies; other operands are usually fresh.

    Harnesses may share their `matrices`.
    """

    def __init__(
        self, device: Device, op: Op, matrices: dict[Stored, Matrix] | None = None
    ) -> None:
        self._device, self._engine, self._op = device, engine_of(device), op
        self._matrices = {} if matrices is None else matrices
        self._memory: dict[str, Allocation] = {}
        self._state: dict[str, Array] = {}  # as it is before the op
        rng, arrays = np.random.default_rng(1), dict[str, Any]()
        example = op.example(rng)
        for name, spec in op.inputs.items():
            if isinstance(spec, Stored):
                arrays[name] = self.matrix(spec)
                continue
            flat = random_buffer(spec, example.get(name), rng)
            self._memory[name] = self._engine.upload(flat.view(np.uint8))
            arrays[name] = spec.view.over(flat)
            if name in op.outputs:
                self._state[name] = flat.view(np.uint8)
        for name in op.outputs.keys() - self._state.keys():
            self._memory[name] = self._engine.allocate(_buffer_bytes(op.outputs[name]))
        nbytes = sum(data.nbytes for data in self._state.values())
        self._state_copies = [{name: self._memory[name] for name in self._state}] + [
            {name: self._engine.upload(data) for name, data in self._state.items()}
            for _ in range(nbytes and copy_count(nbytes, is_gpu(device)) - 1)
        ]
        self._routings: list[dict[str, Allocation]] = [{}]
        if isinstance(op, RoutedMatmul) and not op.route:
            self._routings += self._other_routings(op, arrays["ids"])
        self._oracle = Oracle(op, arrays, _CHECKED_ROWS)

    def matrix(self, w: Stored) -> Matrix:
        """Uploaded when first asked for. Every layout holds the same values."""
        if w not in self._matrices:
            stack = (sum(w.banks),) if w.banks else ()
            self._matrices[w] = random_matrix(w.format, w.n, w.k, self._device, w.layout, stack)
        return self._matrices[w]

    @property
    def copies(self) -> int:
        return len(self._cold(self._op))

    def record(self, plan: Plan[Any], count: int) -> Recorded:
        engine, cold = self._engine, self._cold(plan.problem)[:count]
        scratch, capture = engine.allocate(plan.scratch_bytes), Capture(engine.submission_work)
        memory, work = {**self._memory, "scratch": scratch}, self._op.work // len(plan.dispatches)
        with engine:
            bound = [engine.bind(plan.dispatches, {**memory, **own}) for own in cold]
            for turn in range(count):
                for launch in bound[turn % len(bound)]:
                    capture.add([launch], (), work)
            return Recorded(plan, count, engine, engine.backend.record(capture.batches), scratch)

    def is_right(self, plan: Plan[Any]) -> bool:
        """Whatever an earlier plan left, in scratch too, is wiped, or it would cover for this."""
        run, engine = self.record(plan, 1), self._engine
        with engine:
            self._fill_with_nan(run.scratch, range(plan.scratch_bytes), 1)
            for name, (_, dtype) in self._op.outputs.items():
                if name in self._state:
                    engine.backend.write(self._memory[name].buffer, 0, self._state[name])
                    continue
                for window in self._windows(name):
                    self._fill_with_nan(self._memory[name], window.reach(), dtype.itemsize)
            engine.backend.replay(run.replay)
        precision = getattr(plan.problem, "precision", plan.chosen.precision)
        return all(
            (found := self._read(name)) is not None and self._oracle.accepts(name, found, precision)
            for name in self._op.outputs
        )

    def _cold(self, op: Op) -> Sequence[Mapping[str, Allocation]]:
        w = weight_of(op)
        if not w:
            return self._state_copies
        copies = [slabs_of(it) for it in self.matrix(w).copies]
        return [{**slabs, **routing} for routing in self._routings for slabs in copies]

    def _other_routings(self, op: RoutedMatmul, ids: Array) -> Iterator[dict[str, Allocation]]:
        """A few pairs read so little of a stack that they must take its experts in turn."""
        spec, pairs = op.inputs["ids"], op.m * op.slots
        assert isinstance(spec, TensorSpec)
        for turn in range(pairs, op.matrices if is_gpu(self._device) else 0, pairs):
            flat = random_buffer(spec, (ids + turn) % op.matrices, np.random.default_rng(0))
            yield {"ids": self._engine.upload(flat.view(np.uint8))}

    def _windows(self, name: str) -> list[View]:
        """What is read of an output: all of it, or each row that the oracle picks from."""
        spec = self._op.outputs[name]
        if _buffer_bytes(spec) <= _MOST_READ_BYTES or spec.view.strides[-1] != 1:
            return [spec.view]
        return [spec.view.indexed(row) for row in product(*self._oracle.picks[name][:-1])]

    def _read(self, name: str) -> Array | None:
        (whole, dtype), picks = self._op.outputs[name], self._oracle.picks[name]
        place, windows = (self._device, self._engine, self._memory[name]), self._windows(name)
        found = np.array([BaseTensor(*place, TensorSpec(it, dtype)).numpy() for it in windows])
        if not np.isfinite(found).all():
            return None
        if windows == [whole]:
            picked: Array = found[0][np.ix_(*picks)]
            return picked
        return found[:, picks[-1]].reshape([len(it) for it in picks])

    def _fill_with_nan(self, memory: Allocation, elements: range, size: int) -> None:
        start, stop = elements.start * size, elements.stop * size
        ones = np.full(min(stop - start, _FILL_BYTES), 0xFF, np.uint8)  # NaN in f32 and in f16
        for at in range(start, stop, _FILL_BYTES):
            self._engine.backend.write(memory.buffer, at, ones[: stop - at])
