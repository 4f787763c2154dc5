"""An open device: its back end, memory, caches and lock."""

import threading
from collections.abc import Hashable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np

from anygemm import planner
from anygemm.backends.base import Backend, Binding, Bytes, Launch, Pipeline
from anygemm.core.caps import Caps, MatrixTile
from anygemm.core.errors import ArgumentError, DeviceError, DeviceLostError
from anygemm.core.ops.matmul import LEAST_TOKENS, Embedding, Matmul
from anygemm.core.plan import Dispatch, Extent, Plan, Shader
from anygemm.kernels.setup.halves_probe import HalvesProbe
from anygemm.kernels.setup.probe import Probe
from anygemm.lang.builder import ZERO_PARAM
from anygemm.planner.embedding import plan_lookup
from anygemm.planner.matmul.quantized_rules import submission_work
from anygemm.planner.table import Table
from anygemm.runtime import forks, verdicts, verification
from anygemm.runtime.pool import Allocation, Pool
from anygemm.runtime.table_store import load_tables

_CACHE_ENTRIES = 2048

Key = TypeVar("Key", bound=Hashable)
Cached = TypeVar("Cached")


@dataclass(frozen=True)
class Compiled:
    """A pipeline, and the order in which it takes its buffers and parameters."""

    pipeline: Pipeline
    buffers: tuple[str, ...]
    params: tuple[str, ...]


@dataclass
class Capture:
    """What a recording has gathered."""

    most_work: int  # in one batch
    batches: list[list[Launch]] = field(default_factory=list)  # one submission each
    memory: set[Allocation] = field(default_factory=set)  # kept out of the pool
    batch_work: int = 0

    def add(self, launches: Sequence[Launch], memory: Iterable[Allocation], work: int) -> None:
        if not self.batches or self.batch_work + work > self.most_work:
            self.batches.append([])
            self.batch_work = 0
        self.batches[-1] += launches
        self.batch_work += work
        self.memory.update(memory)


def _remember(cache: dict[Key, Cached], key: Key, value: Cached) -> Cached:
    if len(cache) >= _CACHE_ENTRIES:
        del cache[next(iter(cache))]
    cache[key] = value
    return value


class Engine:
    """`with engine:` takes the lock, and must surround every use of `backend` and `pool`."""

    def __init__(self, backend: Backend, caps: Caps, tuned: Table) -> None:
        self.backend, self.caps, self.pool = backend, caps, Pool(backend)
        self.closed = False
        self.captures: dict[int, Capture] = {}  # by the thread that is recording
        self.compiled: dict[Shader, Compiled] = {}
        self.sound: set[Shader] = set()  # fast shaders that have passed their check
        self._lock = threading.RLock()
        self._tuned = tuned  # by this process
        self._table: Table | None = None
        self._plans: dict[Matmul, Plan] = {}
        self._launches: dict[tuple[Any, ...], list[Launch]] = {}
        self._scratch = self.pool.take(0)
        self._queued_work, self.submission_work = 0, submission_work(caps)
        tiles = tuple(self._probed(tile) for tile in caps.tiles)
        self.caps = replace(caps, tiles=tiles, set_aside=verdicts.recalled(caps))
        if caps.interface == "webgpu" and caps.f16:  # it cannot be asked, only tried
            halves = HalvesProbe()
            self.caps = replace(self.caps, f16_subnormals=halves.are_exact(self._found_by(halves)))

    def __enter__(self) -> None:
        forks.refuse_child(self.caps)
        self._lock.acquire()
        if self.closed:
            self._lock.release()
            raise DeviceError(
                f"{self.caps.name} was closed or lost, and its tensors, weights and recordings "
                "with it. Make them again; the device reopens by itself."
            )

    def __exit__(self, _type: object, error: BaseException | None, _trace: object) -> None:
        try:
            if isinstance(error, DeviceLostError):
                self.close()
        finally:
            self._lock.release()

    def close(self) -> None:
        with self._lock:
            self.closed = True
            self._launches.clear()
            self.compiled.clear()
            self.backend.close()

    def allocate(self, nbytes: int) -> Allocation:
        with self:
            return self.pool.take(nbytes)

    def upload(self, data: Bytes) -> Allocation:
        with self:
            memory = self.pool.take(data.nbytes)
            if data.nbytes:
                self.backend.write(memory.buffer, 0, data)
            return memory

    def download(self, memory: Allocation, offset: int, nbytes: int) -> Bytes:
        self.refuse_while_recording("Reading from the device")
        data = np.empty(nbytes, np.uint8)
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
            self.pool.collect(most_bytes=0)

    def refuse_while_recording(self, what: str) -> None:
        if threading.get_ident() in self.captures:
            raise ArgumentError(
                f"{what} cannot be recorded: nothing runs until `run()`. Inside `record()` use "
                "only Tensors from `asarray`, and read results after the recording has run."
            )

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
            self._plans.clear()
            self._launches.clear()

    def set_aside(self, kernel: str, why: str) -> None:
        """Plan without a kernel from now on."""
        with self._lock:
            self.caps = replace(self.caps, set_aside=(*self.caps.set_aside, (kernel, why)))
            self._plans.clear()
            self._launches.clear()

    def sound_plan(self, problem: Matmul) -> Plan:
        """The best plan whose kernel passes its check."""
        while not verification.is_sound(self, plan := self.plan(problem)):
            pass
        return plan

    def plan(self, problem: Matmul) -> Plan:
        with self:
            return self._plans.get(problem) or _remember(
                self._plans, problem, planner.plan(problem, self.caps, self.table)
            )

    def compile(self, shader: Shader) -> Compiled:
        if shader not in self.compiled:
            program = shader.program()
            names = tuple(slot.name for slot in program.buffers)
            self.compiled[shader] = Compiled(self.backend.compile(program), names, program.params)
        return self.compiled[shader]

    def compile_ahead(self, shaders: Iterable[Shader]) -> None:
        """On all cores. A shader that the driver refuses raises again when it is used."""

        def build(shader: Shader) -> None:
            with suppress(DeviceError):
                self.compile(shader)

        threads = ThreadPoolExecutor()
        try:
            list(threads.map(build, dict.fromkeys(it for it in shaders if it not in self.compiled)))
        finally:
            threads.shutdown(cancel_futures=True)  # Ctrl-C waits only for those that have begun

    def bind(
        self, dispatches: Iterable[Dispatch], operands: Mapping[str, Allocation]
    ) -> list[Launch]:
        launches = []
        for dispatch in dispatches:
            compiled = self.compile(dispatch.shader)
            extents = [dispatch.buffers[name] for name in compiled.buffers]
            bindings = [
                Binding(operands[name].buffer, offset, size) for name, offset, size in extents
            ]
            given = {**dispatch.params, ZERO_PARAM: 0}
            params = [given[name] & 0xFFFFFFFF for name in compiled.params]
            launches.append(self.backend.bind(compiled.pipeline, bindings, params, dispatch.grid))
        return launches

    def bind_plan(self, plan: Plan, operands: Sequence[Allocation]) -> list[Launch]:
        """`operands` are x, y, the bias and the residual if there are any, and the slabs."""
        if plan.scratch_bytes > self._scratch.nbytes:
            self._scratch = self.pool.take(plan.scratch_bytes)
            self._launches.clear()
        names = ["x", "y", "bias"] if plan.problem.bias else ["x", "y"]
        names += ["residual"] if plan.problem.residual else []
        names += [f"w{slab}" for slab in range(len(plan.problem.w.slabs))]
        named = dict(zip(names, operands, strict=True))
        return self.bind(plan.dispatches, {**named, "scratch": self._scratch})

    def multiply(self, problem: Matmul, operands: Sequence[Allocation]) -> None:
        """Queue or record a product. Every eager call passes here."""
        key = (problem, *[operand.buffer for operand in operands])
        work = problem.work
        with self:
            launches = self._launches.get(key)
            if launches is None:
                launches = self.bind_plan(self.sound_plan(problem), operands)
                _remember(self._launches, key, launches)
            if work <= self.submission_work:
                self._queue(launches, operands, work)
            else:  # the planner has cut it, so that each dispatch can be submitted by itself
                for launch in launches:
                    self._queue([launch], operands, self.submission_work)

    def look_up(self, lookup: Embedding, operands: Sequence[Allocation]) -> None:
        """Queue or record a look-up of rows. `operands` are the ids, y and the slabs."""
        key = (lookup, *[operand.buffer for operand in operands])
        with self:
            launches = self._launches.get(key)
            if launches is None:
                names = ["ids", "y", *(f"w{slab}" for slab in range(len(lookup.w.slabs)))]
                named = dict(zip(names, operands, strict=True))
                launches = self.bind(plan_lookup(lookup, self.caps), named)
                _remember(self._launches, key, launches)
            self._queue(launches, operands, LEAST_TOKENS * lookup.m * lookup.w.k)

    def dispatch(self, dispatches: Iterable[Dispatch], operands: Mapping[str, Allocation]) -> None:
        """Queue or record work that is no product."""
        with self:
            for dispatch in dispatches:
                self._queue(self.bind([dispatch], operands), [*operands.values()], dispatch.work)

    def _queue(self, launches: Sequence[Launch], operands: Sequence[Allocation], work: int) -> None:
        if self.captures and (capture := self.captures.get(threading.get_ident())):
            capture.add(launches, [*operands, self._scratch], work)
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

    def _probed(self, tile: MatrixTile) -> MatrixTile:
        assert self.caps.subgroup_size
        probe = Probe(tile, self.caps.subgroup_size)
        return replace(tile, orders=probe.orders(self._found_by(probe)))

    def _found_by(self, probe: Probe | HalvesProbe) -> Bytes:
        memory = {name: self.upload(data) for name, data in probe.inputs().items()}
        memory["found"] = self.allocate(probe.found_bytes)
        extents = {name: Extent(name, 0, buffer.nbytes) for name, buffer in memory.items()}
        self.backend.run(self.bind([Dispatch(probe, extents, {}, (1, 1, 1))], memory))
        return self.download(memory["found"], 0, probe.found_bytes)
