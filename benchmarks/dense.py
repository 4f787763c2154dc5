"""Time dense products over a sweep of shapes, beside ONNX Runtime WebGPU and llama.cpp.

    python -m benchmarks.dense --llama PREFIX/lib --json dense.json

A cell is one shape, type, interface and kernel. Its products all write one output, so each runs
after the last, and a sample of that output is checked against float64. Both sides use the same
operands again and again, so they may stay in the cache; only beside llama.cpp are weights cold.
anygemm is timed by the device's clock, and benchmarks/onnx_runtime.py says how that peer is.
"""

import argparse
import json
import random
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from functools import partial
from math import inf, isqrt, prod
from pathlib import Path
from statistics import geometric_mean
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import anygemm as ag
from anygemm.bench.measure import ERROR_BOUNDS
from anygemm.bench.timing import Timer, median_seconds
from anygemm.bench.workload import Matrix, Workload
from anygemm.core.errors import KernelError
from anygemm.runtime.recording import Recording
from anygemm.runtime.views import View

if TYPE_CHECKING:
    from benchmarks.onnx_runtime import OnnxRuntime, Product

DTYPES = {"f32": np.float32, "f16": np.float16}
CHOSEN, ONNX, LLAMA = "chosen", "onnxruntime", "llama.cpp"
PEER_BOUNDS = {"f32": 1e-5, "f16": 3e-2}  # both peers may sum in f16
ONNX_TARGETS = {
    ("vulkan", "f32"): 1.3,
    ("vulkan", "f16"): 4.0,
    ("webgpu", "f32"): 1.1,
    ("webgpu", "f16"): 1.1,
}
PACKED_TARGET, LLAMA_TARGET = 0.95, 1.1

SWEEP_SHAPES = 420
RANGES = (64, 4096), (512, 5120), (64, 4096)  # of M, N and K
CHECKED_ROWS = 6
CASES_AT_ONCE = 30
SHIFT = 256  # elements; keeps every alignment that a kernel may ask for
LONGEST_PAUSE = 0.1  # seconds, after which the clocks are warmed again


class Case(NamedTuple):
    """[*batch, m, k] @ [*batch, k, n]. With an `image`, m filters meet its n pixels."""

    part: str
    m: int
    n: int
    k: int
    batch: tuple[int, ...] = ()
    image: tuple[int, int] | None = None

    def __str__(self) -> str:
        if self.image:
            return f"conv2d {self.n}×{self.k}×{self.m}"
        if self.batch:
            return "{} @ {}".format(*(str(list(shape)).replace(" ", "") for shape in self.shapes))
        return f"{self.m}×{self.n}×{self.k}"

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """Of a, b and the result."""
        m, n, k = self.m, self.n, self.k
        return [(*self.batch, *last) for last in ((m, k), (k, n), (m, n))]

    @property
    def count(self) -> int:
        """Products in a run, for about 2 ms at 30 TFLOP/s."""
        return min(max(int(3e10 / (prod(self.shapes[0]) * self.n)), 2), 64)

    def shrunk(self, divisor: int) -> "Case":
        """Smaller, with odd sizes still odd."""
        m, n, k = (max(size // divisor, 1) | size % 2 for size in (self.m, self.n, self.k))
        image = self.image and tuple(max(size // isqrt(divisor), 1) for size in self.image)
        return self._replace(m=m, n=prod(image) if image else n, k=k, image=image)


NAMED = (
    Case("named", 1280, 384, 2560, image=(16, 24)),
    Case("named", 384, 1280, 2560),  # the same convolution with its channels last
    Case("named", 400, 400, 32, batch=(4, 2)),
    Case("named", 32, 400, 400, batch=(4, 2)),
)
LAYERS = Case("layer", 512, 4096, 14336), Case("layer", 4096, 4096, 14336)


def sweep() -> list[Case]:
    """Sizes are even in the logarithm and in no order, so the first few are a fair sample.

    They are multiples of 32, but every fifth shape has an odd M, N or K, or all three.
    """
    draw = random.Random(0).random  # Python keeps this sequence the same in every version
    corners = list(zip(*RANGES, strict=True))
    shapes: list[tuple[int, ...]] = []
    while len(shapes) < SWEEP_SHAPES - len(corners):
        turn, place = divmod(len(shapes), 5)
        sizes = [low * (high / low) ** draw() for low, high in RANGES]
        shape = tuple(
            int(size) | 1 if place == 4 and turn % 4 in (axis, 3) else round(size / 32) * 32
            for axis, size in enumerate(sizes)
        )
        if shape not in shapes + corners:
            shapes.append(shape)
    return [Case("sweep", *shape) for shape in shapes + corners]


@dataclass
class Cell:
    case: Case
    dtype: str
    runner: str  # one of our devices, or a peer
    variant: str  # the kernel asked for, or how the product was set up
    plan: str | None = None
    seconds: float | None = None
    error: float | None = None
    bound: float | None = None
    refused: str | None = None
    submitting: float | None = None  # the peer's host time, which `seconds` leaves out

    @property
    def sound(self) -> bool:
        """Timed, and right. False for an error of NaN too."""
        return self.seconds is not None and self.seconds > 0 and self.error <= self.bound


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


class Clock:
    """Times trials in turn, and warms the device first only if it has been idle."""

    def __init__(self, rounds: int, warm_up: float) -> None:
        self._rounds, self._warm_up, self._last_busy = rounds, warm_up, -inf

    def run(self, trials: Sequence[Trial]) -> list[Cell]:
        idle = time.perf_counter() - self._last_busy > LONGEST_PAUSE
        timers = [trial.timer for trial in trials]
        medians = median_seconds(timers, self._warm_up if idle else 0.0, self._rounds)
        self._last_busy = time.perf_counter()
        for trial, seconds in zip(trials, medians, strict=True):
            trial.cell.seconds = seconds
            trial.finish()
        return [trial.cell for trial in trials]


def time_cases(
    cases: Sequence[Case],
    devices: dict[str, ag.Device],
    peer: "OnnxRuntime | None",
    clock: Clock,
    args: argparse.Namespace,
) -> Iterator[Cell]:
    pools = [Operands(dtype, cases, devices, args.kernels) for dtype in args.dtypes]
    ours = [(pool, name, kernel) for pool in pools for name in devices for kernel in args.kernels]
    with_peer = set(cases[: args.peer_shapes]) | {case for case in cases if case.part == "named"}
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
                    trials += onnx_trials(peer, case, pool, args.count or 2 * case.count, stack)
                yield from clock.run(trials)


def time_layers(
    cases: Sequence[Case], device: ag.Device, libraries: str, clock: Clock, report: dict[str, Any]
) -> Iterator[Cell]:
    """An f16 weight, cold, by the method of against_llama_cpp.py: all by the wall clock.

    `linear` takes and gives f32 as the peer does. `matmul` takes and gives f16.
    """
    from benchmarks.llama_cpp import LlamaCpp

    peer = LlamaCpp(libraries)
    if device.name not in peer.description:
        raise SystemExit(f"anygemm is on {device.name}, but the peer is {peer.description}.")
    if "NVIDIA" in device.name and peer.matrix_cores != "NV_coopmat2":
        raise SystemExit(f"{peer.description} is no fair peer: use a build with NV_coopmat2.")
    report["peers"][LLAMA] = peer.description
    shape = cases[0].n, cases[0].k
    values = np.random.default_rng(0).standard_normal(shape, dtype=np.float32) * 0.02
    halves = values.astype(np.float16)
    matrix = Matrix(halves.view(np.uint8), "F16", shape, device)
    copies = [ag.asarray(halves, device).mT for _ in matrix.copies]
    for case in cases:
        progress(f"{case} beside llama.cpp")
        work = Workload(matrix, case.m)
        trials = list(our_layer_trials(case, work, copies))
        sizes = {"copies": len(copies), "count": work.count}
        with ExitStack() as stack:
            for variant, f32_sums in (("default", False), ("f32 sums", True)):
                product = peer.product(
                    matrix.raw, "F16", shape, work.xs, f32_sums=f32_sums, **sizes
                )
                stack.enter_context(product)
                cell = Cell(case, "f16", LLAMA, variant, bound=PEER_BOUNDS["f16"])
                trials.append(layer_trial(cell, work, product.run, product.output))
            yield from clock.run(trials)


def layer_trial(cell: Cell, work: Workload, timer: Timer, output: Callable[[], NDArray]) -> Trial:
    def finish() -> None:
        cell.error = work.error(output())

    return Trial(cell, timer, finish)


def our_layer_trials(case: Case, work: Workload, copies: Sequence[ag.Tensor]) -> Iterator[Trial]:
    device = work.matrix.device
    xs = [ag.asarray(x.astype(np.float16), device) for x in work.xs]
    y = ag.asarray(np.full((case.m, case.n), np.nan, np.float16), device)
    with device.record() as products:
        for i in range(work.count):
            ag.matmul(xs[i % 2], copies[i % len(copies)], out=y)

    def seconds(recording: Recording) -> float:
        start = time.perf_counter()
        recording.run()
        device.synchronize()
        return (time.perf_counter() - start) / work.count

    for variant, recording, output, plan in (
        ("matmul", products, y, plan_text(xs[0], copies[0], out=y)),
        ("linear", work.record(), work.output, plan_text(work.inputs[0], work.matrix.copies[0])),
    ):
        cell = Cell(case, "f16", "vulkan", variant, plan, bound=ERROR_BOUNDS["f16"])
        yield layer_trial(cell, work, partial(seconds, recording), output.numpy)


def fastest(
    cells: Iterable[Cell], part: str, dtype: str, runner: str, variant: str | None = None
) -> dict[Case, float]:
    """Each case's seconds, by default of its fastest variant. Wrong results do not count."""
    found: dict[Case, float] = {}
    for cell in cells:
        wanted = (cell.case.part, cell.dtype, cell.runner) == (part, dtype, runner)
        if wanted and variant in (None, cell.variant) and cell.sound:
            found[cell.case] = min(cell.seconds, found.get(cell.case, inf))
    return found


def print_row(*columns: object) -> None:
    print(f"| {' | '.join(map(str, columns))} |")


def print_heading(*columns: str) -> None:
    print()
    print_row(*columns)
    print("|---" * len(columns) + "|")


def print_ratios(
    title: str,
    ours: dict[Case, float],
    against: str,
    theirs: dict[Case, float],
    *,
    mean_target: float | None = None,
    least_target: float | None = None,
) -> None:
    ratios = {case: theirs[case] / seconds for case, seconds in ours.items() if case in theirs}
    if not ratios:
        return
    mean, verdict = geometric_mean(ratios.values()), ""
    if mean_target:
        verdict = f"{mean_target}×: {'met' if mean >= mean_target else 'MISSED'}"
    elif least_target:
        below = sum(ratio < least_target for ratio in ratios.values())
        verdict = f"none below {least_target}×: {f'MISSED by {below}' if below else 'met'}"
    order = sorted(ratios, key=ratios.__getitem__)
    worst, best = (
        ", ".join(f"{ratios[case]:.2f} ({case})" for case in few) for few in (order[:3], order[-1:])
    )
    print_row(title, against, len(ratios), f"{mean:.2f}×", verdict, worst, best)


def print_targets(cells: Sequence[Cell], devices: Iterable[str], dtypes: Sequence[str]) -> None:
    pairs = [(name, dtype) for name in devices for dtype in dtypes]
    swept = partial(fastest, cells, "sweep")
    plans = {(c.case, c.dtype, c.runner, c.variant): c.plan for c in cells}
    noise = []
    print_heading("", "Against", "Shapes", "Geometric mean", "Target", "Worst (M×N×K)", "Best")
    for name, dtype in pairs:
        chosen, packed = swept(dtype, name, CHOSEN), swept(dtype, name, "packed")
        for case in chosen.keys() & packed.keys():
            # One plan timed twice differs only by noise, which is no loss and no win.
            if plans[case, dtype, name, CHOSEN] == plans[case, dtype, name, "packed"]:
                noise.append(abs(chosen[case] / packed[case] - 1))
                packed[case] = chosen[case]
        print_ratios(f"{name} {dtype}", chosen, "packed", packed, least_target=PACKED_TARGET)
    for name, dtype in pairs:
        chosen, target = swept(dtype, name, CHOSEN), ONNX_TARGETS.get((name, dtype))
        print_ratios(f"{name} {dtype}", chosen, ONNX, swept(dtype, ONNX), mean_target=target)
    layers = partial(fastest, cells, "layer", "f16")
    for variant, types in (("matmul", "f16"), ("linear", "f32")):
        title, ours = f"vulkan f16 {variant}, {types} in and out", layers("vulkan", variant)
        print_ratios(title, ours, LLAMA, layers(LLAMA), mean_target=LLAMA_TARGET)
    for name, dtype in pairs:
        forced, packed = swept(dtype, name, "subgroup16"), swept(dtype, name, "packed")
        print_ratios(f"{name} {dtype} subgroup16", forced, "packed", packed)
    if noise:
        print(
            f"\nIn {len(noise)} cells the choice is packed's own plan, and counts as 1.00×. Their "
            f"times differ by {np.median(noise):.1%} in the median and {max(noise):.1%} at most."
        )


def print_named(cells: Sequence[Cell]) -> None:
    groups: dict[tuple[Case, str, str], list[str]] = {}
    for cell in cells:
        if cell.case.part != "sweep":
            kernel = f" ({cell.plan.split()[0]})" if cell.plan and cell.variant == CHOSEN else ""
            result = "refused" if cell.refused else f"{cell.seconds * 1e6:.1f}"
            key = cell.case, cell.dtype, cell.runner
            groups.setdefault(key, []).append(f"{cell.variant}{kernel} {result}")
    if groups:
        print_heading("Product", "Type", "On", "µs")
        for key in sorted(groups, key=lambda key: (key[0].part, str(key[0]), key[1])):
            print_row(*key, "; ".join(groups[key]))


def print_checks(cells: Sequence[Cell]) -> None:
    print_heading("On", "Type", "Cells timed", "Refused", "Largest error", "Wrong or untimed")
    for runner, dtype in dict.fromkeys((cell.runner, cell.dtype) for cell in cells):
        own = [cell for cell in cells if (cell.runner, cell.dtype) == (runner, dtype)]
        timed = [cell for cell in own if not cell.refused]
        wrong = [f"{cell.case} {cell.variant}" for cell in timed if not cell.sound]
        largest = max((cell.error for cell in timed), default=0.0)
        faults = f"{len(wrong)}: {', '.join(wrong[:3])}" if wrong else 0
        print_row(runner, dtype, len(timed), len(own) - len(timed), f"{largest:.1e}", faults)
    if shares := [c.submitting / c.seconds for c in cells if c.runner == ONNX and c.sound]:
        print(
            f"\nLeft out of {ONNX}'s times, its host work would add {np.median(shares):.0%} "
            f"in the median and {max(shares):.0%} at most."
        )


def cell_record(cell: Cell) -> dict[str, Any]:
    record = {**cell.case._asdict(), **asdict(cell), "sound": cell.sound}
    del record["case"]
    return {key: None if value == inf else value for key, value in record.items()}


def progress(step: str) -> None:
    print(f"{time.strftime('%X')} {step}", file=sys.stderr, flush=True)


def arguments() -> argparse.Namespace:
    def names(*known: str) -> Callable[[str], list[str]]:
        def split(text: str) -> list[str]:
            if known and not set(text.split(",")) <= set(known):
                raise argparse.ArgumentTypeError(f"choose from {', '.join(known)}")
            return text.split(",")

        return split

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--parts", type=names("sweep", "named", "layer"), default="sweep,named,layer")
    add("--devices", type=names(), default="vulkan,webgpu")
    add("--dtypes", type=names(*DTYPES), default="f32,f16")
    add("--kernels", type=names(), default=f"{CHOSEN},packed,subgroup16")
    add("--first", type=int, default=SWEEP_SHAPES, help="how many of the sweep's shapes to time")
    add("--shapes", type=names(), help="MxNxK,... in place of the sweep")
    add("--peer-shapes", type=int, default=42, help="how many of them ONNX Runtime times too")
    add("--no-onnx", action="store_true", help="leave ONNX Runtime out")
    add("--llama", help="the folder that holds libggml-vulkan.so.0; the part `layer` needs it")
    add("--rounds", type=int, default=5, help="runs of each cell, of which the median is taken")
    add("--count", type=int, help="products in a run; by default it follows from the shape")
    add("--shrink", type=int, default=1, help="divide every size by this, for a software driver")
    add("--json", type=Path, help="also write every cell here")
    return parser.parse_args()


def main() -> None:
    args = arguments()
    swept = sweep()[: args.first]
    if args.shapes:
        swept = [
            Case("sweep", *map(int, text.replace("×", "x").split("x"))) for text in args.shapes
        ]
    wanted = [case.shrunk(args.shrink) for case in (*swept, *NAMED, *LAYERS)]
    wanted = [case for case in dict.fromkeys(wanted) if case.part in args.parts]
    cases = [case for case in wanted if case.part != "layer"]
    layers = [case for case in wanted if case.part == "layer"]

    devices = {name: ag.device(name) for name in args.devices}
    on_gpu = all(device.kind not in ("cpu", "simulated") for device in devices.values())
    clock, cells = Clock(args.rounds, 0.5 if on_gpu else 0.0), []
    report: dict[str, Any] = {
        "version": 1,
        "devices": {name: device.name for name, device in devices.items()},
        "peers": {},
        "rounds": args.rounds,
        "shrink": args.shrink,
    }
    peer = None
    if cases and not args.no_onnx:
        from benchmarks.onnx_runtime import OnnxRuntime

        peer = OnnxRuntime()
        report["peers"][ONNX] = peer.description
    try:
        if cases:
            cells += time_cases(cases, devices, peer, clock, args)
        if layers and args.llama:
            cells += time_layers(layers, ag.device("vulkan"), args.llama, clock, report)
        elif layers:
            progress("llama.cpp is left out: pass --llama")
    finally:  # what was timed before a fault is still worth having
        if args.json:
            args.json.write_text(json.dumps({**report, "cells": list(map(cell_record, cells))}))
        for name, description in (report["devices"] | report["peers"]).items():
            print(f"{name}: {description}")
        if not on_gpu:
            print("This ran on the CPU: its times are no claim about any GPU.")
        print_targets(cells, devices, args.dtypes)
        print_named(cells)
        print_checks(cells)
    if not all(cell.sound or cell.refused for cell in cells):
        raise SystemExit("Some cells were wrong or had no time, and are left out of the ratios.")


if __name__ == "__main__":
    main()
