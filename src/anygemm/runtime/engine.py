"""An open device: its memory and its queue."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any, NamedTuple
from weakref import ref

from anygemm.backends.base import Backend, Bytes, Launch
from anygemm.core.caps import Caps, FragmentOrders, MatrixTile
from anygemm.core.errors import ArgumentError
from anygemm.core.interrupts import uninterrupted
from anygemm.core.op import Op
from anygemm.core.plan import Dispatch, Extent
from anygemm.kernels.setup.halves_probe import HalvesProbe
from anygemm.kernels.setup.probe import Probe
from anygemm.planner.devices import known_orders, submission_work, with_orders
from anygemm.planner.table import Table
from anygemm.runtime import calibrations, verdicts
from anygemm.runtime.captures import Captures
from anygemm.runtime.host_pages import HostPages
from anygemm.runtime.plans import Plans, remember
from anygemm.runtime.pool import Allocation


class Bound(NamedTuple):
    launches: list[Launch]
    work: int


class Engine(Plans):
    """`run` is the one way in: it plans an op, checks its kernel, binds it and queues it."""

    @uninterrupted
    def __init__(self, backend: Backend, caps: Caps, tuned: Table) -> None:
        super().__init__(backend, caps, tuned)
        self.captures = Captures()
        pins = caps.interface == "vulkan" and caps.kind != "simulated"
        self.host_pages = HostPages(backend.pinned_buffer if pins else None)
        self._launches: dict[tuple[Any, ...], Bound] = {}
        self._scratch: dict[int, Allocation] = {}  # for each of the ops that run abreast
        self._queued_work, self.submission_work = 0, submission_work(caps)
        self.caps = replace(with_orders(caps, self._probed), set_aside=verdicts.recalled(caps))
        self.caps = replace(self.caps, traits=calibrations.recalled(caps))
        # WebGPU cannot be asked whether it keeps subnormals, only tried.
        if caps.interface == "webgpu" and caps.f16 and caps.executes:
            halves = HalvesProbe()
            self.caps = replace(self.caps, f16_subnormals=halves.are_exact(self._found_by(halves)))

    def close(self) -> None:
        with self._lock:
            super().close()
            self._launches.clear()
            self.host_pages.clear()

    def allocate(self, nbytes: int) -> Allocation:
        with self:
            memory = self.pool.take(nbytes)
            if self.captures:
                self.captures.note_new(memory)
            return memory

    def download(
        self, memory: Allocation, offset: int, nbytes: int, into: Bytes | None = None
    ) -> Bytes:
        self.refuse_while_recording("Reading from the device")
        if self.captures.unwritten:
            self.captures.refuse_unwritten({ref(memory)})
        with self:
            data = self.host_pages.take(nbytes) if into is None else into
            if nbytes:
                self.backend.read(memory.buffer, offset, data)
        return data

    def synchronize(self) -> None:
        with self:
            self.backend.synchronize()
            self.pool.collect()

    def release_idle(self) -> None:
        """Give the device back the memory that nothing holds."""
        with self:
            self.backend.synchronize()
            self._scratch.clear()
            self.host_pages.clear()
            self._launches.clear()
            self.pool.collect(most_bytes=0)

    def free_bytes(self) -> int | None:
        with self:
            self.release_idle()
            return self.backend.free_bytes()

    def refuse_while_recording(self, what: str) -> None:
        if self.captures and self.captures.own():
            raise ArgumentError(
                f"{what} cannot be recorded: nothing runs until `run()`. Inside `record()` use "
                "only Tensors from `asarray`, and read results after the recording has run."
            )

    def run(self, op: Op, operands: Mapping[str, Allocation]) -> None:
        """Queue or record an op. Every eager call passes here."""
        with self:
            launches, work = self._bound(op, operands)
            if self.captures.unwritten:
                self.captures.follow(op, operands)
            if work <= self.submission_work:
                self._queue(launches, operands.values(), work)
            else:  # the planner has cut it, so that each dispatch can be submitted by itself
                for launch in launches:
                    self._queue([launch], operands.values(), self.submission_work)

    def run_abreast(self, jobs: Sequence[tuple[Op, Mapping[str, Allocation]]]) -> None:
        """Independent ops, with their dispatches interleaved so that they share their barriers."""
        if (work := sum(op.work for op, _ in jobs)) > self.submission_work:
            for job in jobs:
                self.run(*job)
            return
        with self:
            lanes = [self._bound(*job, lane).launches for lane, job in enumerate(jobs)]
            for job in jobs if self.captures.unwritten else ():
                self.captures.follow(*job)
            launches = [it for stage in zip_longest(*lanes) for it in stage if it is not None]
            self._queue(launches, [it for _, own in jobs for it in own.values()], work)

    def prepare(self, ops: Iterable[Op]) -> None:
        """Before many ops run, compile them on all cores and make room for the largest scratch."""
        plans = [self.plan(op) for op in dict.fromkeys(ops)]
        self.compile_ahead(dispatch.shader for plan in plans for dispatch in plan.dispatches)
        with self:
            self._scratch_for(0, max((plan.scratch_bytes for plan in plans), default=0))

    def _forget_plans(self) -> None:
        super()._forget_plans()
        self._launches.clear()

    def _bound(self, op: Op, operands: Mapping[str, Allocation], lane: int = 0) -> Bound:
        """An op's dispatches, checked and bound. The caller holds the lock."""
        key = (op, lane, *operands, *[memory.buffer for memory in operands.values()])
        if not (bound := self._launches.get(key)):
            plan = self.sound_plan(op)
            scratch = self._scratch_for(lane, plan.scratch_bytes)
            launches = self.bind(plan.dispatches, {**operands, "scratch": scratch})
            bound = remember(self._launches, key, Bound(launches, op.work))
        return bound

    def _scratch_for(self, lane: int, nbytes: int) -> Allocation:
        if lane not in self._scratch or nbytes > self._scratch[lane].nbytes:
            self._scratch[lane] = self.pool.take(nbytes)
            self._launches.clear()
        return self._scratch[lane]

    def _queue(self, launches: Sequence[Launch], operands: Iterable[Allocation], work: int) -> None:
        if self.captures and (capture := self.captures.own()):
            capture.add(launches, [*operands, *self._scratch.values()], work)
            return
        if self._queued_work + work > self.submission_work:
            self._flush()
        self.backend.run(launches)
        self._queued_work += work
        if self._queued_work >= self.submission_work:
            self._flush()

    def _flush(self) -> None:
        self._queued_work = 0
        self.backend.flush()

    def _probed(self, tile: MatrixTile, lanes: int) -> FragmentOrders | None:
        if not self.caps.executes:
            return known_orders(self.caps, tile, lanes)
        probe = Probe(tile, lanes)
        return probe.orders(self._found_by(probe))

    def _found_by(self, probe: Probe | HalvesProbe) -> Bytes:
        memory = {name: self.upload(data) for name, data in probe.inputs().items()}
        memory["found"] = self.allocate(probe.found_bytes)
        extents = {name: Extent(name, 0, buffer.nbytes) for name, buffer in memory.items()}
        self.backend.run(self.bind([Dispatch(probe, extents, {}, (1, 1, 1))], memory))
        return self.download(memory["found"], 0, probe.found_bytes)
