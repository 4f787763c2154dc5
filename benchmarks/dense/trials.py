"""Setting up, timing and checking anygemm and its peers on each shape."""

import argparse
import itertools
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from math import inf, prod
from statistics import median
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import anygemm as ag
from anygemm.bench.workload import Matrix, Workload
from anygemm.core.errors import KernelError
from anygemm.core.op import ERROR_BOUNDS
from anygemm.core.views import View
from anygemm.measure.timing import Stopwatch, Timer
from anygemm.runtime.recording import Recording
from benchmarks.against_llama_cpp import after, fair_peer, lead_ins, wall_seconds
from benchmarks.dense.cases import (
    CHOSEN,
    DTYPES,
    LLAMA,
    ONNX,
    Case,
    Cell,
)

if TYPE_CHECKING:
    from benchmarks.onnx_runtime import OnnxRuntime, Product


PEER_BOUNDS = {"f32": 1e-5, "f16": 3e-2}  # both peers may sum in f16
CHECKED_ROWS = 6
CASES_AT_ONCE = 30
SHIFT = 256  # elements; keeps every alignment that a kernel may ask for


class Trial(NamedTuple):
    """A cell that is ready to run. `finish` fills in what is known only afterwards."""

    cell: Cell
    timer: Timer
    finish: Callable[[], None]


def relative_error(found: NDArray, expected: NDArray[np.float64]) -> float:
    # np.linalg.norm wakes BLAS's threads, which can take milliseconds while the device idles.
    error = float(np.sqrt(np.square(found - expected).sum() / np.square(expected).sum()))
    return error if np.isfinite(error) else inf


def viewed(flat: ag.Tensor, shape: tuple[int, ...], offset: int = 0) -> ag.Tensor:
    return flat._viewed(View.contiguous(shape)._replace(offset=offset))


class Operands:
    """Random values of one type, made and uploaded once. Every case is a view of them.

    Each case's `a` starts further along, so that an earlier result cannot pass for its own.
    """

    def __init__(
        self,
        dtype: str,
        cases: Sequence[Case],
        devices: dict[str, ag.Device],
        kernels: Sequence[str],
    ) -> None:
        self.dtype = dtype
        self._offsets = {case: SHIFT * number for number, case in enumerate(cases)}
        a_size, b_size, y_size = (max(prod(case.shapes[i]) for case in cases) for i in range(3))
        rng = np.random.default_rng(0)
        self._host = [
            rng.standard_normal(size, dtype=np.float32).astype(DTYPES[dtype])
            for size in (a_size + SHIFT * len(cases), b_size)
        ]
        blank = np.full(y_size, np.nan, DTYPES[dtype])
        self._inputs = {
            name: [ag.asarray(array, device) for array in self._host]
            for name, device in devices.items()
        }
        self._outputs = {
            (name, kernel): ag.asarray(blank, device)
            for name, device in devices.items()
            for kernel in kernels
        }
        # Ahead of the timing, so that the device is not left idle between cases.
        wide_b = self._host[1].astype(np.float64)
        self._samples = {case: self._sample(case, wide_b) for case in cases}

    def on_host(self, case: Case) -> list[NDArray]:
        return [
            flat[start : start + prod(shape)].reshape(shape)
            for flat, start, shape in zip(
                self._host, (self._offsets[case], 0), case.shapes[:2], strict=True
            )
        ]

    def on_device(self, case: Case, name: str, kernel: str) -> list[ag.Tensor]:
        flats = *self._inputs[name], self._outputs[name, kernel]
        return list(map(viewed, flats, case.shapes, (self._offsets[case], 0, 0)))

    def _sample(self, case: Case, wide_b: NDArray[np.float64]) -> tuple[list, NDArray[np.float64]]:
        """Indices of whole rows of the result, the first and last among them, and their values."""
        a, b = self.on_host(case)[0], wide_b[: prod(case.shapes[1])].reshape(case.shapes[1])
        picks = np.random.default_rng([case.m, case.n]).integers(case.m, size=CHECKED_ROWS - 2)
        rows = [0, *picks.tolist(), case.m - 1]
        indices = [(*outer, row) for outer in np.ndindex(case.batch) for row in rows]
        return indices, (a[..., rows, :].astype(np.float64) @ b).reshape(-1, case.n)

    def error(self, case: Case, y: ag.Tensor | NDArray) -> float:
        indices, expected = self._samples[case]
        return relative_error(np.stack([np.asarray(y[index]) for index in indices]), expected)


def plan_text(a: ag.Tensor, b: ag.Tensor | ag.Weight, **options: Any) -> str:
    plan = ag.explain(a, b, **options)
    config = "".join(f" {key}={value}" for key, value in plan.config.items())
    return f"{plan.kernel}{config} splits={plan.splits}"


def record(case: Case, tensors: Sequence[ag.Tensor], kernel: str | None, count: int) -> Recording:
    a, b, y = tensors
    if case.image:
        x, out = (viewed(t, (1, size, *case.image)) for t, size in ((b, case.k), (y, case.m)))
        multiply = partial(ag.conv2d, x, a[..., None, None], out=out, kernel=kernel)
    else:
        multiply = partial(ag.matmul, a, b, out=y, kernel=kernel)
    with y.device.record() as recording:
        for _ in range(count):
            multiply()
    return recording


def our_trial(case: Case, operands: Operands, name: str, variant: str, count: int) -> Trial | Cell:
    """A bare Cell if the forced kernel does not serve this case."""
    cell = Cell(case, operands.dtype, name, variant, bound=ERROR_BOUNDS[operands.dtype])
    a, b, y = tensors = operands.on_device(case, name, variant)
    kernel = None if variant == CHOSEN else variant
    try:
        cell.plan = plan_text(a, b, out=y, kernel=kernel)
    except KernelError as error:
        cell.refused = str(error)
        return cell
    first, timed = (record(case, tensors, kernel, products) for products in (1, count))

    def seconds() -> float:
        first.run()  # pays for the change of interface and operands, as the peer's first run does
        return timed._time() / count

    def finish() -> None:
        cell.error = operands.error(case, y)

    return Trial(cell, seconds, finish)


def compile_ahead(cases: Sequence[Case], ours: Sequence[tuple[Operands, str, str]]) -> None:
    wanted = defaultdict(list)
    for case, (operands, name, variant) in itertools.product(cases, ours):
        a, b, y = operands.on_device(case, name, variant)
        with suppress(KernelError):
            plan = ag.explain(a, b, out=y, kernel=None if variant == CHOSEN else variant)
            wanted[y._engine] += [dispatch.shader for dispatch in plan.dispatches]
    for engine, shaders in wanted.items():
        engine.compile_ahead(shaders)


def onnx_trials(
    peer: "OnnxRuntime", case: Case, operands: Operands, count: int, stack: ExitStack
) -> Iterator[Trial]:
    def trial(variant: str, product: "Product", as_matrix: Callable = np.asarray) -> Trial:
        stack.enter_context(product)
        cell = Cell(case, operands.dtype, ONNX, variant, bound=PEER_BOUNDS[operands.dtype])

        def finish() -> None:
            cell.error = operands.error(case, as_matrix(product.output()))
            cell.submitting = product.submitting

        return Trial(cell, product.run, finish)

    a, b = operands.on_host(case)
    if not case.image:
        yield trial("MatMul", peer.matmul(a, b, count))
        return
    x, w = b.reshape(1, case.k, *case.image), a[..., None, None]
    yield trial("Conv", peer.conv(x, w, count), lambda y: y.reshape(case.m, case.n))
    last = peer.conv(x.transpose(0, 2, 3, 1), w, count, channels_last=True)
    yield trial("Conv, channels last", last, lambda y: y.reshape(case.n, case.m).T)


def time_trials(trials: Sequence[Trial], clocks: Stopwatch) -> list[Cell]:
    samples = clocks.samples([trial.timer for trial in trials])
    for trial, readings in zip(trials, samples, strict=True):
        trial.cell.seconds = median(readings)
        trial.finish()
    return [trial.cell for trial in trials]


def time_cases(
    cases: Sequence[Case],
    devices: dict[str, ag.Device],
    peer: "OnnxRuntime | None",
    clocks: Stopwatch,
    args: argparse.Namespace,
) -> Iterator[Cell]:
    pools = [Operands(dtype, cases, devices, args.kernels) for dtype in args.dtypes]
    ours = [(pool, name, kernel) for pool in pools for name in devices for kernel in args.kernels]
    compile_ahead(cases, ours)
    with_peer = {case for case in cases if case.part == "named"}
    # From the end, since the planner's costs were fitted to shapes from the start.
    with_peer |= set([case for case in cases if case.part == "sweep"][::-1][: args.peer_shapes])
    for start in range(0, len(cases), CASES_AT_ONCE):
        progress(f"shape {start + 1} of {len(cases)}")
        # Compiling and recording leave the device idle, so they are done for many cases at once.
        recorded = {
            case: [our_trial(case, *choice, args.count or case.count) for choice in ours]
            for case in cases[start : start + CASES_AT_ONCE]
        }
        for case, made in recorded.items():
            yield from (cell for cell in made if isinstance(cell, Cell))
            trials = [trial for trial in made if isinstance(trial, Trial)]
            with ExitStack() as stack:
                for pool in pools if peer and case in with_peer else ():
                    # The wall clock is noisier than the device's, so the peer's runs are longer.
                    trials += onnx_trials(peer, case, pool, args.count or 4 * case.count, stack)
                yield from time_trials(trials, clocks)


def time_layers(
    cases: Sequence[Case],
    device: ag.Device,
    libraries: str,
    clocks: Stopwatch,
    report: dict[str, Any],
) -> Iterator[Cell]:
    """An f16 weight, cold, by the method of against_llama_cpp.py: all by the wall clock.

    `linear` takes and gives f32 as the peer does. `matmul` takes and gives f16.
    """
    peer = fair_peer(libraries, device)
    report["peers"][LLAMA] = peer.description
    shape = cases[0].n, cases[0].k
    values = np.random.default_rng(0).standard_normal(shape, dtype=np.float32) * 0.02
    halves = values.astype(np.float16)
    matrix = Matrix(halves.view(np.uint8), "F16", shape, device)
    copies = [ag.asarray(halves, device).mT for _ in matrix.copies]
    for case in cases:
        progress(f"{case} beside llama.cpp")
        work = Workload(matrix, case.m)
        sizes = {"copies": len(copies), "count": work.count}
        with ExitStack() as stack:
            our_lead_in, their_lead_in = lead_ins(peer, stack)
            trials = list(our_layer_trials(case, work, copies, our_lead_in))
            for variant, f32_sums in (("default", False), ("f32 sums", True)):
                theirs = peer.product(matrix.raw, "F16", shape, work.xs, f32_sums=f32_sums, **sizes)
                stack.enter_context(theirs)
                cell = Cell(case, "f16", LLAMA, variant, bound=PEER_BOUNDS["f16"])
                timer = partial(after, their_lead_in, theirs.run)
                trials.append(layer_trial(cell, work, timer, theirs.output))
            yield from time_trials(trials, clocks)


def layer_trial(cell: Cell, work: Workload, timer: Timer, output: Callable[[], NDArray]) -> Trial:
    def finish() -> None:
        cell.error = work.error(output())

    return Trial(cell, timer, finish)


def our_layer_trials(
    case: Case, work: Workload, copies: Sequence[ag.Tensor], lead_in: Callable
) -> Iterator[Trial]:
    device = work.matrix.device
    xs = [ag.asarray(x.astype(np.float16), device) for x in work.xs]
    y = ag.asarray(np.full((case.m, case.n), np.nan, np.float16), device)
    with device.record() as products:
        for i in range(work.count):
            ag.matmul(xs[i % 2], copies[i % len(copies)], out=y)

    for variant, recording, output, plan in (
        ("matmul", products, y, plan_text(xs[0], copies[0], out=y)),
        ("linear", work.record(), work.output, plan_text(work.inputs[0], work.matrix.copies[0])),
    ):
        cell = Cell(case, "f16", "vulkan", variant, plan, bound=ERROR_BOUNDS["f16"])
        yield layer_trial(
            cell,
            work,
            partial(after, lead_in, partial(wall_seconds, work, recording)),
            output.numpy,
        )


def progress(step: str) -> None:
    print(f"{time.strftime('%X')} {step}", file=sys.stderr, flush=True)
