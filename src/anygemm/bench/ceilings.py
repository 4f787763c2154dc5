"""The most a device can do: matrix products, f32 multiply-adds and reads of memory.

A few shapes of each kernel race. The best is timed again on a cleared output, and counts only if
that output is right, so a driver that drops the work sets no record.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import median

import numpy as np

from anygemm.backends.base import Bytes
from anygemm.core.caps import Caps
from anygemm.core.errors import DeviceError, DeviceLostError, OutOfMemoryError
from anygemm.core.plan import Dispatch, Extent, Shader
from anygemm.core.powers import power_below
from anygemm.kernels.ceilings.fma import FmaCeiling
from anygemm.kernels.ceilings.matrix import MatrixCeiling
from anygemm.kernels.ceilings.read import ReadCeiling
from anygemm.measure.timing import Stopwatch, Timer
from anygemm.planner.devices import processors
from anygemm.runtime.engine import Engine
from anygemm.runtime.pool import Allocation

_RUN_SECONDS = 3e-3  # a launch's few microseconds vanish in it
_PATTERN_BYTES = 16 << 20  # of random words, repeated, so that no memory system can compress them
_TOLERANCE = 1e-2  # the sums are integers, but some matrix cores truncate at every step

# A tiles, B tiles, subgroups, and workgroups for each multiprocessor. Few workgroups all start
# at once and end together; many even themselves out where the multiprocessors' number is a guess.
_MATRIX_SHAPES = ((2, 4, 8, 1), (2, 4, 8, 2), (2, 2, 4, 4), (2, 2, 4, 16))
_FMA_SHAPES = ((256, 8, 4), (256, 16, 2), (128, 16, 64))  # invocations, chains, workgroups
_READ_SHAPES = ((128, 8, 4), (256, 4, 8), (256, 8, 8), (512, 4, 4), (256, 16, 2), (1024, 4, 16))


@dataclass(frozen=True)
class Ceiling:
    kind: str  # "matrix", "fma" or "read"
    per_second: float | None  # FLOP or bytes; None if it could not be measured
    how: str  # the shape that won, or why none did


class Trial(ABC):
    """One shape of a kernel. A run's work is `length` times `amount`."""

    shader: Shader
    amount: int
    found_bytes: int
    longest: int

    @abstractmethod
    def timer(self, found: Allocation, length: int) -> Timer: ...

    @abstractmethod
    def is_right(self, found: Bytes, length: int) -> bool: ...

    def suited(self, length: int, seconds: float) -> int:
        """A length nearer to that of a good run, given how long this one took."""
        growth = min(_RUN_SECONDS / seconds, 64) if seconds else 64
        return min(max(round(length * growth), 1), self.longest)


class _Arithmetic(Trial):
    longest = 1 << 14  # iterations: the sums stay exact in f32

    def __init__(self, engine: Engine, kernel: MatrixCeiling | FmaCeiling, workgroups: int) -> None:
        self._engine, self._workgroups = engine, min(workgroups, engine.caps.max_grid)
        self.shader = self._kernel = kernel
        self.amount = kernel.flops * self._workgroups
        self.found_bytes = kernel.expected(0).nbytes * self._workgroups

    def __str__(self) -> str:
        return f"{self._kernel}, grid of {self._workgroups}"

    def timer(self, found: Allocation, length: int) -> Timer:
        given = self._engine.upload(self._kernel.given())
        buffers = {
            "given": Extent("given", 0, given.nbytes),
            "found": Extent("found", 0, self.found_bytes),
        }
        dispatch = Dispatch(self._kernel, buffers, {"iterations": length}, (self._workgroups, 1, 1))
        return _timer(self._engine, [dispatch], {"given": given, "found": found})

    def is_right(self, found: Bytes, length: int) -> bool:
        sums, expected = found.view("<f4").reshape(self._workgroups, -1), self._kernel.expected
        ends = np.stack([sums.min(axis=0), sums.max(axis=0)])
        return np.allclose(ends, expected(length), rtol=_TOLERANCE, atol=0)


class _Stretch:
    """Memory far beyond any GPU's cache, in as few buffers as the device can bind."""

    def __init__(self, engine: Engine) -> None:
        self._engine, caps = engine, engine.caps
        wanted = {"simulated": 1 << 17, "cpu": 64 << 20}.get(caps.kind, 1 << 30)
        self.nbytes = power_below(min(wanted, caps.memory_bytes // 4 or 512 << 20))
        most = min(self.nbytes, caps.max_binding_bytes, caps.max_buffer_bytes)
        self.buffer_bytes = power_below(most)

    @cached_property
    def pattern(self) -> Bytes:
        size = min(self.buffer_bytes, _PATTERN_BYTES)
        return np.random.default_rng(0).integers(0, 256, size, dtype=np.uint8)

    @cached_property
    def buffers(self) -> dict[str, Allocation]:
        engine, size = self._engine, self.buffer_bytes
        buffers = {f"given{i}": engine.allocate(size) for i in range(self.nbytes // size)}
        with engine:
            for memory in buffers.values():
                for offset in range(0, size, self.pattern.nbytes):
                    engine.backend.write(memory.buffer, offset, self.pattern)
        return buffers


class _Reading(Trial):
    longest = 32  # passes over the stretch

    def __init__(self, engine: Engine, kernel: ReadCeiling, stretch: _Stretch) -> None:
        self._engine, self._stretch = engine, stretch
        self.shader = self._kernel = kernel
        self.amount = stretch.nbytes
        self.found_bytes = 4 * kernel.invocations * (stretch.nbytes // kernel.nbytes)

    def __str__(self) -> str:
        return f"{self._kernel}, {self.amount / 2**20:g} MiB"

    def timer(self, found: Allocation, length: int) -> Timer:
        size, buffers = self._stretch.buffer_bytes, self._stretch.buffers
        each = self.found_bytes // len(buffers)
        one_pass = [
            Dispatch(
                self._kernel,
                {"given": Extent(name, 0, size), "found": Extent("found", i * each, each)},
                {},
                (size // self._kernel.nbytes, 1, 1),
            )
            for i, name in enumerate(buffers)
        ]
        # Passes write the same sums, so a barrier keeps one from reading in another's wake.
        return _timer(self._engine, one_pass * length, {**buffers, "found": found})

    def is_right(self, found: Bytes, length: int) -> bool:
        expected = self._kernel.expected(self._stretch.pattern)
        return bool((found.view("<u4").reshape(-1, len(expected)) == expected).all())


def ceiling_trials(engine: Engine) -> dict[str, list[Trial]]:
    """The shapes to race, by kind. They hold no memory until they are timed."""
    caps, stretch = engine.caps, _Stretch(engine)
    on_gpu, most = caps.kind not in ("cpu", "simulated"), caps.max_invocations
    count = {"simulated": 1, "cpu": 16}.get(caps.kind) or processors(caps)
    chains = [(FmaCeiling(min(size, most), n), each) for size, n, each in _FMA_SHAPES]
    reads = dict.fromkeys(ReadCeiling(min(size, most), *rest) for size, *rest in _READ_SHAPES)
    trials: dict[str, list[Trial]] = {
        "matrix": [_Arithmetic(engine, it, each * count) for it, each in _matrix_kernels(caps)],
        "fma": [_Arithmetic(engine, kernel, each * count) for kernel, each in chains],
        "read": [_Reading(engine, kernel, stretch) for kernel in reads],
    }
    return {kind: found if on_gpu else found[:1] for kind, found in trials.items()}


def measure_ceiling(
    engine: Engine, kind: str, trials: Sequence[Trial], stopwatch: Stopwatch
) -> Ceiling:
    if not trials:
        return Ceiling(kind, None, "The device has no cooperative matrices, or they are disabled.")
    try:
        return _race(engine, kind, trials, stopwatch)
    except DeviceLostError:
        raise
    except (DeviceError, OutOfMemoryError) as error:
        return Ceiling(kind, None, str(error))


def _race(engine: Engine, kind: str, trials: Sequence[Trial], stopwatch: Stopwatch) -> Ceiling:
    found = engine.allocate(max(trial.found_bytes for trial in trials))
    lengths = dict.fromkeys(trials, 2)
    # Runs start short, for a slow GPU's watchdog. Only long ones warm the clocks, after which
    # their length is set again.
    for _ in range(0 if engine.caps.kind == "simulated" else 3):
        lengths = {it: it.suited(n, it.timer(found, n)()) for it, n in lengths.items()}
    samples = stopwatch.samples([trial.timer(found, lengths[trial]) for trial in trials])
    seconds = dict(zip(trials, map(median, samples), strict=True))
    for trial in sorted(trials, key=lambda it: seconds[it] / (it.amount * lengths[it])):
        length = (
            trial.suited(lengths[trial], seconds[trial]) if stopwatch.on_gpu else lengths[trial]
        )
        with engine:  # all ones are NaN
            engine.backend.write(found.buffer, 0, np.full(trial.found_bytes, 0xFF, np.uint8))
        taken = median(*stopwatch.samples([trial.timer(found, length)]))
        if taken and trial.is_right(engine.download(found, 0, trial.found_bytes), length):
            return Ceiling(kind, trial.amount * length / taken, str(trial))
    return Ceiling(kind, None, "Every shape gave a wrong result, or took no time by the clock.")


def _matrix_kernels(caps: Caps) -> list[tuple[MatrixCeiling, int]]:
    """With their workgroups for each multiprocessor. A shallow tile is never the fastest."""
    if not caps.tiles or not caps.subgroup_size:
        return []
    size, depth = caps.subgroup_size, max(tile.k for tile in caps.tiles)
    most = min(caps.max_subgroups, caps.max_invocations // size)
    return [
        (MatrixCeiling(tile, size, min(subgroups, most), rows, columns), each)
        for tile in caps.tiles
        if tile.k == depth
        for rows, columns, subgroups, each in _MATRIX_SHAPES
    ]


def _timer(engine: Engine, dispatches: list[Dispatch], memory: dict[str, Allocation]) -> Timer:
    with engine:
        replay = engine.backend.record([engine.bind(dispatches, memory)])

    def run(_kept_out_of_the_pool: object = memory) -> float:
        with engine:
            return engine.backend.time(replay)

    return run
