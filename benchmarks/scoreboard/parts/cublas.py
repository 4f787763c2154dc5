"""Dense products beside cuBLAS, as `torch.matmul` calls it in a CUDA graph with TF32 off.

Both sides use the same operands again and again, and are timed by the device's clock.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from statistics import geometric_mean

import numpy as np
from numpy.typing import NDArray

from benchmarks.scoreboard import tables
from benchmarks.scoreboard.part import OURS, Case, Headline, Options, Part, Reading, Readings
from benchmarks.scoreboard.parts.dense import DTYPES, Shape, error_of, our_entry
from benchmarks.scoreboard.sides import Entry, Pace, time_sides

CUBLAS = "cuBLAS"
PEER_BOUNDS = {"f32": 1e-4, "f16": 3e-2}  # its sums may be long, or partly in f16
SQUARE = Shape(4096, 4096, 4096)
SQUARE_SPAN = 1.0  # seconds; at its power limit, an H200's clock wanders by a tenth within one
SHAPES = (
    SQUARE,
    Shape(1, 8192, 8192),
    Shape(1, 1, 1 << 25),
    Shape(24, 24, 1_500_000),
    Shape(4, 4, 4, batch=(1_000_000,)),
    Shape(1024, 1024, 64, batch=(96,)),
    Shape(16384, 1, 4096),
    Shape(4_000_000, 3, 3),
    Shape(262_144, 16, 128),
    Shape(12, 12, 12, batch=(100_000,)),
    Shape(1000, 1000, 1000),
    Shape(16, 11008, 4096),
)
TINY = Shape(33, 32, 32), Shape(4, 4, 4, batch=(9,))


def measure(options: Options) -> Iterator[Reading]:
    shapes = TINY if options.tiny else SHAPES
    kinds = [*((shape, dtype) for dtype in DTYPES for shape in shapes), (shapes[0], "split")]
    cases = [({"shape": str(shape), "type": kind}, shape) for shape, kind in kinds]
    wanted = [it for it in cases if options.wants(it[0])]
    items = [wanted[first::4] for first in range(min(len(wanted), 4))]  # each worker loads PyTorch
    return time_sides(prepare, items, [OURS, CUBLAS], Pace(0.1, 5), options)


def prepare(options: Options, share: Sequence[list], stack: ExitStack) -> Iterator[Entry]:
    for case, shape in (it for item in share for it in item):
        rng, dtype = np.random.default_rng(shape[:3]), DTYPES.get(case["type"], np.float32)
        a, b = (rng.standard_normal(size, np.float32).astype(dtype) for size in shape.sizes[:2])
        count = 2 if options.tiny else 4 if shape.work > 1e10 else 16
        span = SQUARE_SPAN if shape == SQUARE else 0.0
        yield our_entry(case, OURS, shape, a, b, count, options.kernel)._replace(span=span)
        if not options.ours:
            yield peer_entry(case, a, b, count)._replace(span=span)


def peer_entry(case: Case, a: NDArray, b: NDArray, count: int) -> Entry:
    import torch

    torch.backends.cuda.matmul.allow_tf32 = False
    left, right = torch.from_numpy(a).cuda(), torch.from_numpy(b).cuda()
    y, graph = torch.matmul(left, right), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(count):
            torch.matmul(left, right, out=y)
    y.fill_(torch.nan)
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def seconds(_alive: object = (left, right)) -> float:
        start.record()
        graph.replay()
        stop.record()
        stop.synchronize()
        return start.elapsed_time(stop) / 1e3 / count

    error = partial(error_of, a, b, lambda: y.cpu().numpy())
    bound = PEER_BOUNDS.get(case["type"], PEER_BOUNDS["f32"])
    version = f"PyTorch {torch.__version__}, CUDA {torch.version.cuda}"
    return Entry(case, CUBLAS, seconds, error, bound, "torch.matmul", version)


def _ratios(readings: Readings) -> list[float]:
    return [it for dtype in DTYPES for it in readings.where(type=dtype).ratios(OURS, CUBLAS)]


def table(readings: Readings) -> str:
    rows = [
        [
            shape,
            *(
                tables.time(readings.where(shape=shape, type=dtype).value(side))
                for dtype in DTYPES
                for side in (OURS, CUBLAS)
            ),
        ]
        for shape in readings.distinct("shape")
    ]
    split = readings.where(type="split")
    summary = [
        ["All of them", tables.ratio(_ratios(readings)), ""],
        [
            "The first with `split`, beside f32",
            tables.ratio(split.ratios(OURS, CUBLAS)),
            tables.error(split.error(OURS)),
        ],
    ]
    times = tables.table(["µs", "f32", CUBLAS, "f16", CUBLAS], rows)
    return f"{times}\n\n{tables.table([f'Beside {CUBLAS}', 'Ratio', 'Error'], summary)}"


def headline(readings: Readings) -> Headline:
    ratios = _ratios(readings)
    speed = f"{geometric_mean(ratios):.1f}× in the mean, {min(ratios):.2f}× at worst"
    return Headline("Dense f32 and f16, from dot products to 4096³", speed, CUBLAS)


PARTS = (Part("cublas", measure, table, headline),)
