"""Dense products beside ONNX Runtime WebGPU.

Both sides use the same operands again and again, so they may stay in the cache. anygemm is timed
by the device's clock, and benchmarks/onnx_runtime.py says how the peer is.
"""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from math import inf, prod
from statistics import geometric_mean
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

import anygemm as ag
from anygemm.core.op import ERROR_BOUNDS
from benchmarks.scoreboard import tables
from benchmarks.scoreboard.part import OURS, Case, Headline, Options, Part, Reading, Readings
from benchmarks.scoreboard.sides import Entry, Pace, time_sides

ORT = "ONNX Runtime"
INTERFACES = {OURS: "vulkan", f"{OURS} WebGPU": "webgpu"}
DTYPES = {"f32": np.float32, "f16": np.float16}
PEER_BOUNDS = {"f32": 1e-5, "f16": 3e-2}  # it may sum in f16
CHECKED_ROWS = 6
WORKERS = 8  # each opens the GPU three times, which the driver is slow to allow
SWEEP_SHAPES, TIMED_SHAPES = 420, 42
RANGES = (64, 4096), (512, 5120), (64, 4096)  # of M, N and K


class Shape(NamedTuple):
    """[*batch, m, k] @ [*batch, k, n]. With an `image`, m filters meet its n pixels."""

    m: int
    n: int
    k: int
    batch: tuple[int, ...] = ()
    image: tuple[int, int] | None = None

    def __str__(self) -> str:
        if self.image:
            return f"Pointwise convolution, {self.n} pixels × {self.k} × {self.m}"
        a, b = (str(list(size)).replace(" ", "") for size in self.sizes[:2])
        return f"{a} @ {b}"

    @property
    def sizes(self) -> list[tuple[int, ...]]:
        """Of a, b and the result."""
        m, n, k = self.m, self.n, self.k
        return [(*self.batch, *last) for last in ((m, k), (k, n), (m, n))]

    @property
    def work(self) -> int:
        return prod(self.sizes[0]) * self.n


NAMED = (
    Shape(1280, 384, 2560, image=(16, 24)),
    Shape(400, 400, 32, batch=(4, 2)),
    Shape(32, 400, 400, batch=(4, 2)),
)
TINY = [Shape(33, 32, 32)], [Shape(32, 24, 32, image=(4, 6)), Shape(8, 8, 32, batch=(2, 2))]


def sweep() -> list[Shape]:
    """Sizes are even in the logarithm and in no order, so any few are a fair sample.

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
    return [Shape(*shape) for shape in shapes + corners]


def measure(options: Options) -> Iterator[Reading]:
    # From the end, since the planner's costs were fitted to shapes from the start.
    swept, named = TINY if options.tiny else (sweep()[-TIMED_SHAPES:], NAMED)
    cases = [
        ({"set": name, "shape": str(shape), "type": dtype}, shape)
        for dtype in DTYPES
        for name, shapes in (("sweep", swept), ("named", named))
        for shape in shapes
    ]
    wanted = [it for it in cases if options.wants(it[0])]
    items = [wanted[at::WORKERS] for at in range(min(len(wanted), WORKERS))]
    return time_sides(prepare, items, [*INTERFACES, ORT], Pace(0.01, 3), options)


def prepare(options: Options, share: Sequence[list], stack: ExitStack) -> Iterator[Entry]:
    for case, shape in (it for item in share for it in item):
        rng, dtype = np.random.default_rng(shape[:3]), DTYPES[case["type"]]
        a, b = (rng.standard_normal(size, np.float32).astype(dtype) for size in shape.sizes[:2])
        count = 4 if options.tiny else 2 * min(max(int(3e10 / shape.work), 1), 128)  # some 4 ms
        for side in INTERFACES:
            yield our_entry(case, side, shape, a, b, count, options.kernel)
        if not options.ours:
            yield from peer_entries(case, shape, a, b, count, stack)


def our_entry(
    case: Case, side: str, shape: Shape, a: NDArray, b: NDArray, count: int, kernel: str | None
) -> Entry:
    device, blank = ag.device(INTERFACES[side]), np.full(shape.sizes[2], np.nan, a.dtype)
    if shape.image:
        arrays = (
            b.reshape(1, -1, *shape.image),
            a[..., None, None],
            blank.reshape(1, -1, *shape.image),
        )
    else:
        arrays = a, b, blank
    *operands, y = (ag.asarray(it, device) for it in arrays)
    options = {"out": y, "kernel": kernel, "precision": case["type"]}
    with device.record() as recording:
        for _ in range(count):
            (ag.conv2d if shape.image else ag.matmul)(*operands, **options)
    error = partial(error_of, a, b, lambda: y.numpy().reshape(blank.shape))
    chosen = "" if shape.image else ag.explain(*operands, **options).kernel
    bound = ERROR_BOUNDS[case["type"]]
    return Entry(case, side, lambda: recording._time() / count, error, bound, chosen)


def peer_entries(
    case: Case, shape: Shape, a: NDArray, b: NDArray, count: int, stack: ExitStack
) -> Iterator[Entry]:
    from benchmarks.onnx_runtime import OnnxRuntime  # its provider is no dependency of the tests

    def entry(variant: str, product, as_matrix: Callable = np.asarray) -> Entry:
        stack.enter_context(product)
        error = partial(error_of, a, b, lambda: as_matrix(product.output()))
        bound = PEER_BOUNDS[case["type"]]
        return Entry(case, ORT, product.run, error, bound, variant, peer.description)

    peer = OnnxRuntime()
    if not shape.image:
        yield entry("MatMul", peer.matmul(a, b, count))
        return
    x, w = b.reshape(1, shape.k, *shape.image), a[..., None, None]
    yield entry("Conv", peer.conv(x, w, count), lambda y: y.reshape(shape.m, shape.n))
    last = peer.conv(x.transpose(0, 2, 3, 1), w, count, channels_last=True)
    yield entry("Conv, channels last", last, lambda y: y.reshape(shape.n, shape.m).T)


def error_of(a: NDArray, b: NDArray, output: Callable[[], NDArray]) -> float:
    """Over a spread of whole rows. It is infinite if any element at all is unwritten."""
    y, rows = output(), np.linspace(0, a.shape[-2] - 1, CHECKED_ROWS).astype(int)
    expected = a[..., rows, :].astype(np.float64) @ b
    error = np.linalg.norm(y[..., rows, :] - expected) / np.linalg.norm(expected)
    return float(error) if np.isfinite(y).all() else inf


def table(readings: Readings) -> str:
    sides, rows, times = (*INTERFACES, ORT), [], []
    for dtype in readings.distinct("type"):
        own = readings.where(type=dtype)
        swept = own.where(set="sweep")
        ratios = (tables.ratio(swept.ratios(side, ORT)) for side in INTERFACES)
        errors = own.error(*INTERFACES), own.error(ORT)
        rows.append([dtype, *ratios, *map(tables.error, errors)])
        for name, its in [("The sweep's geometric mean", swept), *named(own)]:
            times.append([name, dtype, *(tables.time(its.mean(side)) for side in sides)])
    heading = ["Type", "Vulkan's ratio", "WebGPU's", "Largest error", f"{ORT}'s"]
    below = tables.table(["µs", "Type", "Vulkan", "WebGPU", ORT], times)
    return f"{tables.table(heading, rows)}\n\n{below}"


def named(readings: Readings) -> list[tuple[str, Readings]]:
    own = readings.where(set="named")
    return [(shape, own.where(shape=shape)) for shape in own.distinct("shape")]


def headline(readings: Readings) -> Headline:
    ratios = (readings.where(set="sweep", type=dtype).ratios(OURS, ORT) for dtype in DTYPES)
    speed = " and ".join(f"{geometric_mean(it):.1f}×" for it in ratios)
    return Headline("Dense f32 and f16 on Vulkan", speed, "ONNX Runtime WebGPU")


PARTS = (Part("dense", measure, table, headline),)
