"""What `anygemm bench` and `anygemm demo` time: a random weight, or the matrices of a file."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import NamedTuple

from anygemm.bench.dry_run import Setup, is_matrix, plan_product
from anygemm.bench.measure import Measurement, measure
from anygemm.core.errors import ArgumentError, KernelError, OutOfMemoryError, SizeError
from anygemm.formats import FORMATS, find_format
from anygemm.gguf_file import GgufFile, TensorInfo
from anygemm.measure.timing import is_gpu
from anygemm.measure.workloads import Matrix, random_matrix
from anygemm.runtime.device import Device

Progress = Callable[[str], None]
"""Is told what is about to be timed."""


class Sizes(NamedTuple):
    ms: tuple[int, ...]
    demo_m: int
    n: int
    k: int


# The feed-forward matrix of an 8B model, in decoding, batched decoding and prompt processing.
_GPU_SIZES = Sizes((1, 16, 512), 16, 4096, 14336)
# More tokens would pick a tiled kernel, which lavapipe takes ten seconds to compile.
_SOFTWARE_SIZES = Sizes((1, 4), 4, 1024, 1024)
# The simulator multiplies by ten million weights a second: a whole model would take it minutes.
_MOST_SIMULATED_WEIGHTS = 1 << 21


@dataclass(frozen=True)
class Case:
    """A weight to time. `count` matrices of the file, from `tensor` on, are like it."""

    format: str
    n: int
    k: int
    tensor: str | None = None
    count: int = 1
    whole: bool = True  # False if `n` is only the tensor's first rows


@dataclass(frozen=True)
class Timed:
    case: Case
    measurement: Measurement


@dataclass(frozen=True)
class Skipped:
    case: Case
    m: int | None  # None if it is skipped for every M
    reason: str


def default_sizes(device: Device) -> Sizes:
    """Sizes that the device times in seconds."""
    return _GPU_SIZES if is_gpu(device) else _SOFTWARE_SIZES


def most_rows(device: Device, k: int) -> int | None:
    """How many rows of a file's matrix are timed, in whole tiles; None for all."""
    return max(_MOST_SIMULATED_WEIGHTS // k // 16, 1) * 16 if device.kind == "simulated" else None


def time_random(
    format: str, n: int, k: int, ms: Sequence[int], setup: Setup, progress: Progress
) -> list[Timed]:
    """Times a random weight at each M. What cannot run raises before any time is spent."""
    case = Case(find_format(format).name, n, k)
    for m in ms:
        plan_product(format, m, n, k, setup)
    matrix = random_matrix(format, n, k, setup.device, setup.layout)
    return [_time(case, matrix, m, setup, progress) for m in ms]


def time_file(
    file: GgufFile, ms: Sequence[int], setup: Setup, progress: Progress
) -> tuple[list[Timed], list[Skipped]]:
    """Times one matrix of each format and shape at each M, and says what cannot run."""
    outcomes = [
        outcome
        for case, tensor in distinct_matrices(file).items()
        for outcome in _time_tensor(file, tensor, case, ms, setup, progress)
    ]
    return (
        [outcome for outcome in outcomes if isinstance(outcome, Timed)],
        [outcome for outcome in outcomes if isinstance(outcome, Skipped)],
    )


def distinct_matrices(file: GgufFile) -> dict[Case, TensorInfo]:
    """The first tensor of each format and shape. A stack counts as the matrices in it."""
    alike: dict[tuple[str, tuple[int, ...]], list[TensorInfo]] = {}
    for tensor in filter(is_matrix, file.tensors.values()):
        alike.setdefault((tensor.format, tensor.shape), []).append(tensor)
    if not alike:
        raise ArgumentError("The file holds no matrix. `anygemm inspect` lists what it does hold.")
    return {
        Case(format, shape[-2], shape[-1], group[0].name, len(group) * prod(shape[:-2])): group[0]
        for (format, shape), group in alike.items()
    }


def _time_tensor(
    file: GgufFile,
    tensor: TensorInfo,
    case: Case,
    ms: Sequence[int],
    setup: Setup,
    progress: Progress,
) -> Iterator[Timed | Skipped]:
    if case.format not in FORMATS:
        yield Skipped(case, None, f"anygemm cannot multiply by the format {case.format}.")
        return
    if (most := most_rows(setup.device, case.k)) and case.n > most:
        case = replace(case, n=most, whole=False)
    raw, matrix = file.raw(tensor.name)[(0,) * (len(tensor.shape) - 2)][: case.n], None
    for m in ms:
        try:
            plan_product(case.format, m, case.n, case.k, setup)
            matrix = matrix or Matrix(
                raw, case.format, (case.n, case.k), setup.device, setup.layout
            )
            yield _time(case, matrix, m, setup, progress)
        except (KernelError, SizeError, OutOfMemoryError) as error:
            yield Skipped(case, m, str(error))


def _time(case: Case, matrix: Matrix, m: int, setup: Setup, progress: Progress) -> Timed:
    progress(f"{case.format} [{case.n}, {case.k}] at M = {m}")
    return Timed(case, measure(matrix, m, setup.kernel, setup.precision))
