"""An open device: its plans, its checks and its queue."""

import sys
import threading
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import Any, NamedTuple, TypeVar
from weakref import ref

from anygemm import planner
from anygemm.backends.base import Backend, Bytes, Launch
from anygemm.core.caps import Caps, FragmentOrders, MatrixTile, Traits
from anygemm.core.errors import ArgumentError, DeviceError, DeviceLostError, warn_caller
from anygemm.core.op import Op
from anygemm.core.plan import Dispatch, Extent, Plan, Planned, Shader
from anygemm.core.statistics import spills
from anygemm.kernels.setup.halves_probe import HalvesProbe
from anygemm.kernels.setup.probe import Probe
from anygemm.planner.devices import known_orders, submission_work, with_orders
from anygemm.planner.table import Table
from anygemm.runtime import calibrations, verdicts, verification
from anygemm.runtime.binder import Binder
from anygemm.runtime.host_pages import HostPages
from anygemm.runtime.pool import Allocation
from anygemm.runtime.table_store import load_tables

_CACHE_ENTRIES = 2048

Key = TypeVar("Key", bound=Hashable)
Cached = TypeVar("Cached")


class Bound(NamedTuple):
    launches: list[Launch]
    work: int


@dataclass
class Capture:
    """What a recording has gathered."""

    most_work: int  # in one batch
    batches: list[list[Launch]] = field(default_factory=list)  # one submission each
    memory: set[Allocation] = field(default_factory=set)  # kept out of the pool
    results: set[ref[Allocation]] = field(default_factory=set)  # unwritten until it runs
    needs: set[ref[Allocation]] = field(default_factory=set)  # results of other recordings
    batch_work: int = 0

    def add(self, launches: Sequence[Launch], memory: Iterable[Allocation], work: int) -> None:
        if not self.batches or self.batch_work + work > self.most_work:
            self.batches.append([])
            self.batch_work = 0
        self.batches[-1] += launches
        self.batch_work += work
        self.memory.update(memory)


def caller() -> tuple[int, object]:
    """This thread, and its running asyncio task if it has one."""
    asyncio = sys.modules.get("asyncio")  # slow to import
    try:
        return threading.get_ident(), asyncio and asyncio.current_task()
    except (RuntimeError, AttributeError):  # no loop runs, or another thread is still importing
        return threading.get_ident(), None


def _remember(cache: dict[Key, Cached], key: Key, value: Cached) -> Cached:
    if len(cache) >= _CACHE_ENTRIES:
        del cache[next(iter(cache))]
    cache[key] = value
    return value


class Engine(Binder):
    """`run` is the one way in: it plans an op, checks its kernel, binds it and queues it."""

    def __init__(self, backend: Backend, caps: Caps, tuned: Table) -> None:
        super().__init__(backend, caps)
        self.captures: dict[tuple[int, object], Capture] = {}  # by the `caller` that is recording
        self.unwritten: set[ref[Allocation]] = set()  # results of recordings that have not run
        self.sound: set[Shader] = set()  # shaders that have passed their check
        self.host_pages = HostPages()
        self._tuned = tuned  # by this process
        self._table: Table | None = None
        self._told_of_table = False
        self._plans: dict[Any, Plan[Any]] = {}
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
            self._launches.clear()
            self.host_pages.clear()
            super().close()

    def allocate(self, nbytes: int) -> Allocation:
        with self:
            memory = self.pool.take(nbytes)
            if self.captures and (capture := self._own_capture()):
                self.unwritten.add(result := ref(memory, self.unwritten.discard))
                capture.results.add(result)
            return memory

    def download(
        self, memory: Allocation, offset: int, nbytes: int, into: Bytes | None = None
    ) -> Bytes:
        self.refuse_while_recording("Reading from the device")
        if self.unwritten:
            self.refuse_unwritten({ref(memory)})
        data = self.host_pages.take(nbytes) if into is None else into
        with self:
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
        if self.captures and self._own_capture():
            raise ArgumentError(
                f"{what} cannot be recorded: nothing runs until `run()`. Inside `record()` use "
                "only Tensors from `asarray`, and read results after the recording has run."
            )

    def refuse_unwritten(self, read: set[ref[Allocation]]) -> None:
        if not self.unwritten.isdisjoint(read):
            raise ArgumentError(
                "A Tensor that was made inside `record()` has no values yet. Call the recording's "
                "`run()` before using it."
            )

    def _own_capture(self) -> Capture | None:
        """A recording that began outside any task takes in all of its thread."""
        thread, task = caller()
        return self.captures.get((thread, task)) or self.captures.get((thread, None))

    def _follow_unwritten(self, op: Op, operands: Mapping[str, Allocation]) -> None:
        if touched := {
            name: it for name in operands if (it := ref(operands[name])) in self.unwritten
        }:
            outputs = op.outputs
            read = {it for name, it in touched.items() if name not in outputs}
            written = {it for name, it in touched.items() if name in outputs}
            if capture := self._own_capture():
                capture.needs |= read - capture.results
                capture.results |= written
            else:
                self.refuse_unwritten(read)
                self.unwritten -= written

    @property
    def table(self) -> Table:
        """The tuning tables, read when first needed."""
        with self:
            if self._table is None:
                self._table = load_tables(self.caps).updated(self._tuned)
            return self._table

    def adopt(self, found: Table) -> None:
        """Plan by these results from now on. Recordings keep the plans that they have."""
        with self._lock:
            self._tuned = self._tuned.updated(found)
            self._table = self._table.updated(found) if self._table else None
            self._forget_plans()

    def adopt_traits(self, traits: Traits) -> None:
        with self._lock:
            self.caps = replace(self.caps, traits=traits)
            self._forget_plans()

    def _forget_plans(self) -> None:
        self._plans.clear()
        self._launches.clear()

    def plan(self, op: Planned) -> Plan[Planned]:
        with self:
            if not (plan := self._plans.get(op)):
                plan = _remember(self._plans, op, planner.plan(op, self.caps, self.table))
                if (why := plan.passed_over.get(self.table.title)) and not self._told_of_table:
                    self._told_of_table = True
                    warn_caller(
                        f"Your tuning table is passed over for a product, since {why}. The file is "
                        "kept, and its other entries serve. `anygemm tune` replaces the entry.",
                        RuntimeWarning,
                    )
            return plan

    @property
    def planned(self) -> list[Op]:
        """The ops whose plans are cached."""
        return list(self._plans)

    def sound_plan(self, op: Planned) -> Plan[Planned]:
        """The best plan that keeps to its registers, and whose kernel passes its check."""
        while not self._is_sound(plan := self._unspilled(self.plan(op))):
            pass
        return plan

    def run(self, op: Op, operands: Mapping[str, Allocation]) -> None:
        """Queue or record an op. Every eager call passes here."""
        with self:
            launches, work = self._bound(op, operands)
            if self.unwritten:
                self._follow_unwritten(op, operands)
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
            for job in jobs if self.unwritten else ():
                self._follow_unwritten(*job)
            launches = [it for stage in zip_longest(*lanes) for it in stage if it is not None]
            self._queue(launches, [it for _, own in jobs for it in own.values()], work)

    def prepare(self, ops: Iterable[Op]) -> None:
        """Before many ops run, compile them on all cores and make room for the largest scratch."""
        plans = [self.plan(op) for op in dict.fromkeys(ops)]
        self.compile_ahead(dispatch.shader for plan in plans for dispatch in plan.dispatches)
        with self:
            self._scratch_for(0, max((plan.scratch_bytes for plan in plans), default=0))

    def _bound(self, op: Op, operands: Mapping[str, Allocation], lane: int = 0) -> Bound:
        """An op's dispatches, checked and bound. The caller holds the lock."""
        key = (op, lane, *operands, *[memory.buffer for memory in operands.values()])
        if not (bound := self._launches.get(key)):
            plan = self.sound_plan(op)
            scratch = self._scratch_for(lane, plan.scratch_bytes)
            launches = self.bind(plan.dispatches, {**operands, "scratch": scratch})
            bound = _remember(self._launches, key, Bound(launches, op.work))
        return bound

    def _scratch_for(self, lane: int, nbytes: int) -> Allocation:
        if lane not in self._scratch or nbytes > self._scratch[lane].nbytes:
            self._scratch[lane] = self.pool.take(nbytes)
            self._launches.clear()
        return self._scratch[lane]

    def _unspilled(self, plan: Plan[Planned]) -> Plan[Planned]:
        """A plan that spills gives way to a smaller one, unless it was timed or is the last."""
        traits, op, spilled = self.caps.traits, plan.problem, dict[Any, int]()
        if traits.timed or traits.registers is None or self.caps.kind == "simulated":
            return plan
        with self:
            while plan.chosen not in spilled and (count := self._spills(plan)):
                spilled[plan.chosen] = count
                caps = replace(self.caps, spilled=tuple(spilled.items()))
                plan = self._plans[op] = planner.plan(op, caps, self.table)
        return plan

    def _spills(self, plan: Plan[Any]) -> int:
        """Of the kernel itself, since the passes around it have no smaller form."""
        own = {it.shader for it in plan.dispatches if it.shader.name == plan.kernel}
        try:
            told = [self.backend.statistics(self.compile(it).pipeline) for it in own]
        except DeviceLostError:
            raise
        except DeviceError:  # the check reports a shader that the driver refuses
            return 0
        return max((spills(it) or 0 for it in told), default=0)

    def _is_sound(self, plan: Plan[Any]) -> bool:
        """Try a shader once. If it fails, its kernel is set aside, and so is the plan."""
        shader, title = verification.main_shader(plan), plan.chosen.title()
        has_driver = self.caps.kind != "simulated" and self.caps.executes
        if not shader or not has_driver:
            return True
        with self:
            if title in dict(self.caps.set_aside):
                return False
            if shader in self.sound or not (why := verification.first_use_fault(self, plan)):
                self.sound.add(shader)
                return True
            if verification.is_alone(plan):
                raise DeviceError(
                    f"The kernel {title!r} failed its check on {self.caps.name}, and no other can "
                    f"take its place: {why}. Update the driver, or use another device."
                )
            self.caps = replace(self.caps, set_aside=(*self.caps.set_aside, (title, why)))
            self._forget_plans()
            path = verdicts.remember(self.caps, title, why)
        again = f" To try it again, delete {path}." if path else ""
        warn_caller(
            f"The kernel {title!r} failed its check on {self.caps.name} and is set aside: {why}. "
            f"Another takes its place, if one can; a newer driver may mend it.{again}",
            RuntimeWarning,
        )
        return False

    def _queue(self, launches: Sequence[Launch], operands: Iterable[Allocation], work: int) -> None:
        if self.captures and (capture := self._own_capture()):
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
