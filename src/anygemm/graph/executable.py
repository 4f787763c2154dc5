"""A graph on a device: its memory, and one recording of all its steps."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from math import prod
from typing import NamedTuple, TypeVar

import numpy as np

from anygemm.core.op import Array, Op, TensorSpec
from anygemm.core.ops.elementwise import Elementwise
from anygemm.core.terms import Read
from anygemm.graph.memory import Workspace, as_bytes, share_buffers
from anygemm.graph.values import Job, Placed, Step, Storage
from anygemm.runtime.internals import memory_of, slabs_of, spec_of, timed_run
from anygemm.runtime.pool import Allocation
from anygemm.runtime.recording import Recording
from anygemm.runtime.tensor import BaseTensor

Key = TypeVar("Key", bound=Hashable)
_Located = tuple[Op, dict[str, Allocation]]


class Part(NamedTuple):
    """Some of an executable's dispatches, recorded by themselves."""

    dispatches: int
    time: Callable[[], float]


class Executable:
    """The steps of a *wave* do not depend on each other, and run abreast."""

    def __init__(
        self,
        workspace: Workspace,
        waves: Sequence[Sequence[Step]],
        inputs: Mapping[str, Placed],
        outputs: Mapping[str, Placed | Array],
    ) -> None:
        self._workspace, self._outputs = workspace, outputs
        self._engine = engine = workspace.engine
        kept = [it for it in outputs.values() if isinstance(it, Placed)]
        buffers, sizes = share_buffers(waves, kept)
        shared = workspace.borrow(sizes)
        self._memory = {storage: shared[number] for storage, number in buffers.items()}
        self._jobs = {
            step: [self._located(job) for job in step.jobs(engine.caps)]
            for wave in waves
            for step in wave
        }
        for placed in kept:
            self._locate(placed)
        self._inputs = {name: it for name, it in inputs.items() if it.storage in self._memory}
        self.nbytes = sum(sizes) + sum(it.storage.nbytes for it in self._inputs.values())

        engine.prepare(self.ops)
        with Recording(engine) as self._recording:
            for wave in waves:
                if len(wave) > 1:
                    engine.run_abreast([job for step in wave for job in self._jobs[step]])
                    continue
                for job in self._jobs[wave[0]]:
                    engine.run(*job)

    @property
    def steps(self) -> list[Step]:
        return list(self._jobs)

    @property
    def ops(self) -> list[Op]:
        return [op for jobs in self._jobs.values() for op, _ in jobs]

    def run(
        self, feeds: Mapping[str, Array | BaseTensor], into: Mapping[str, Array] | None = None
    ) -> dict[str, Array]:
        """Outputs come in the type in which they are held; `into` may take their first bytes."""
        self.start(feeds)
        return {name: self.read(name, into.get(name) if into else None) for name in self._outputs}

    def read(self, name: str, into: Array | None = None) -> Array:
        """One output of the last run."""
        output = self._outputs[name]
        return self._read(output, into) if isinstance(output, Placed) else output.copy()

    def start(
        self,
        feeds: Mapping[str, Array | BaseTensor],
        amend: Callable[[Allocation], None] | None = None,
    ) -> None:
        """Run without waiting, and leave the outputs on the device.

        `amend` is given each input's memory once it is fed, and may queue work that writes there.
        """
        for name, placed in self._inputs.items():
            if placed.storage.size:
                self._feed(name, placed, feeds[name])
                if amend:
                    amend(self._memory[placed.storage])
        self._recording.run()

    def output(self, name: str) -> tuple[Allocation, TensorSpec]:
        """Where one lies, until the workspace's next run."""
        placed = self._outputs[name]
        assert isinstance(placed, Placed)
        return self._locate(placed), placed.spec

    def holds(self, name: str) -> bool:
        """Whether an output lies on the device, rather than being known to the host."""
        return isinstance(self._outputs[name], Placed)

    def time(self) -> float:
        """Run again on the last feeds; the seconds by the device's clock."""
        return timed_run(self._recording)

    def profile(self, key: Callable[[Step, str], Key]) -> dict[Key, Part]:
        """Its ops, grouped by a key of their step and their kernels' names.

        An op stays whole, since one dispatch may leave indices in scratch for the next.
        """
        engine, groups = self._engine, defaultdict[Key, list[_Located]](list)
        for step, jobs in self._jobs.items():
            for op, operands in jobs:
                names = dict.fromkeys(it.shader.name for it in engine.plan(op).dispatches)
                groups[key(step, " + ".join(names))].append((op, operands))
        return {name: self._recorded(jobs) for name, jobs in groups.items()}

    def _recorded(self, jobs: Sequence[_Located]) -> Part:
        with Recording(self._engine) as recording:
            for job in jobs:
                self._engine.run(*job)
        dispatches = sum(len(self._engine.plan(op).dispatches) for op, _ in jobs)
        return Part(dispatches, partial(timed_run, recording))

    def _feed(self, name: str, placed: Placed, feed: Array | BaseTensor) -> None:
        memory = self._memory[placed.storage]
        if isinstance(feed, BaseTensor):
            copy = Elementwise(placed.spec, (spec_of(feed),), Read(0))
            self._engine.run(copy, {"y": memory, "x0": memory_of(feed)})
            return
        data = as_bytes(feed, placed.storage, f"The input {name!r}")
        with self._engine:
            self._engine.backend.write(memory.buffer, 0, data)

    def _read(self, placed: Placed, into: Array | None) -> Array:
        (view, dtype), memory = placed.spec, self._locate(placed)
        offset, nbytes = view.offset * dtype.itemsize, prod(view.shape) * dtype.itemsize
        if into is None:
            return self._engine.download(memory, offset, nbytes).view(dtype).reshape(view.shape)
        data = into.reshape(-1).view(np.uint8)
        self._engine.download(memory, offset, len(data), data)
        return into

    def _located(self, job: Job) -> _Located:
        operands = {name: self._locate(it) for name, it in job.operands.items()}
        return job.op, {**operands, **slabs_of(job.weight)} if job.weight else operands

    def _locate(self, placed: Placed) -> Allocation:
        storage: Storage = placed.root
        if storage not in self._memory:
            self._memory[storage] = storage.memory or (
                self._engine.allocate(storage.nbytes)
                if storage.constant is None
                else self._workspace.constant(storage)
            )
        return self._memory[storage]
