"""What is tuned: each stored weight with all the ops that it meets, and each other op by itself."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import product

from anygemm.bench.dry_run import Setup, attention_of, plan_product
from anygemm.bench.suite import distinct_matrices, most_rows
from anygemm.core.caps import Caps
from anygemm.core.errors import (
    FormatError,
    KernelError,
    MissingTensorError,
    OutOfMemoryError,
    SizeError,
)
from anygemm.core.op import Op, Stored
from anygemm.formats import FORMATS
from anygemm.gguf_file import GgufFile
from anygemm.layouts import LAYOUTS
from anygemm.measure.harness import harness_bytes, matrix_bytes, weight_of
from anygemm.measure.timing import is_gpu
from anygemm.planner.families import family_of
from anygemm.runtime import settings
from anygemm.runtime.internals import engine_of

_UNKNOWN_MEMORY = 4 << 30
_GPU_DEPTHS, _SOFTWARE_DEPTHS = (512, 4096), (128,)


@dataclass
class Subject:
    w: Stored | None
    free_layout: bool  # whether other layouts are tried
    problems: list[Op] = field(default_factory=list)

    def nbytes(self, on_gpu: bool) -> int:
        """The device memory that tuning it takes, less scratch."""
        total = sum(harness_bytes(op, on_gpu) for op in self.problems)
        layouts = len(LAYOUTS) if self.free_layout else 1
        return total + (matrix_bytes(self.w, on_gpu) * layouts if self.w else 0)


def gather(problems: Iterable[tuple[Op, bool]]) -> list[Subject]:
    """From ops, each with whether its layout is free. One serves for all of its bucket."""
    subjects: dict[object, Subject] = {}
    buckets = set()
    for op, free in problems:
        if (bucket := family_of(op).bucket(op)) and bucket not in buckets:
            buckets.add(bucket)
            w = weight_of(op)
            free = free and bool(w) and not settings.default_layout()
            subjects.setdefault((w or op, free), Subject(w, free)).problems.append(op)
    return list(subjects.values())


def in_batches(subjects: Sequence[Subject], caps: Caps, on_gpu: bool) -> Iterator[list[Subject]]:
    """Groups that fit a quarter of the memory. A group shares its compiling and its warming."""
    room, held = (caps.memory_bytes or _UNKNOWN_MEMORY) // 4, 0
    batch: list[Subject] = []
    for subject in subjects:
        if batch and held + subject.nbytes(on_gpu) > room:
            yield batch
            batch, held = [], 0
        batch.append(subject)
        held += subject.nbytes(on_gpu)
    if batch:
        yield batch


def of_shape(format: str, n: int, k: int, ms: Sequence[int], setup: Setup) -> list[Subject]:
    return gather((plan_product(format, m, n, k, setup).problem, not setup.layout) for m in ms)


def of_file(
    file: GgufFile, ms: Sequence[int], depths: Sequence[int] | None, setup: Setup
) -> tuple[list[Subject], list[tuple[str, str]]]:
    """One matrix of each format and shape, and attention; then what cannot be tuned, and why."""
    problems, skipped = list[tuple[Op, bool]](), []
    for case, tensor in distinct_matrices(file).items():
        name = f"{case.format} [{case.n}, {case.k}]"
        if case.format not in FORMATS:
            skipped.append((name, f"anygemm cannot multiply by the format {case.format}."))
        elif case.n > (most_rows(setup.device, case.k) or case.n):
            skipped.append((name, "The simulator is too slow for a matrix of this size."))
        else:
            for m in ms:
                try:
                    plan = plan_product(case.format, m, case.n, case.k, setup)
                    problems.append((plan.problem, not setup.layout and len(tensor.shape) == 2))
                except (KernelError, SizeError, OutOfMemoryError) as error:
                    skipped.append((f"{name} at M = {m}", str(error)))
    depths = depths or (_GPU_DEPTHS if is_gpu(setup.device) else _SOFTWARE_DEPTHS)
    for m, depth in product(ms, depths):
        try:
            op = attention_of(file, m, depth)
            problems.append((engine_of(setup.device).plan(op).problem, False))
        except (FormatError, MissingTensorError) as error:
            skipped.append(("attention", str(error)))
            break
        except (KernelError, SizeError) as error:
            skipped.append((op.summary(), str(error)))
    return gather(problems), skipped
