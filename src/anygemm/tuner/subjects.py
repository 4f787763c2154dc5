"""What is tuned: each weight, or dense product, with all the problems that it meets."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from anygemm.bench.dry_run import Setup, plan_product
from anygemm.bench.suite import distinct_matrices
from anygemm.core.caps import Caps
from anygemm.core.errors import KernelError, OutOfMemoryError, SizeError
from anygemm.core.op import Stored
from anygemm.core.ops.matmul import Dense, Matmul, Strided
from anygemm.formats import FORMATS
from anygemm.gguf_file import GgufFile
from anygemm.layouts import LAYOUTS
from anygemm.planner.table import bucket_of
from anygemm.runtime import settings
from anygemm.tuner.operands import buffer_bytes, copy_count, stored_bytes

_UNKNOWN_MEMORY = 4 << 30
_MOST_SIMULATED_WEIGHTS = 1 << 21  # beyond this, one product outlasts any budget


@dataclass
class Subject:
    w: Stored | Dense
    free_layout: bool  # whether other layouts are tried
    problems: list[Matmul] = field(default_factory=list)

    def nbytes(self, on_gpu: bool) -> int:
        """The device memory that tuning it takes, less scratch."""
        names = "xy" if isinstance(self.w, Stored) else "xyw"
        total = sum(buffer_bytes(problem, name) for problem in self.problems for name in names)
        if isinstance(self.w, Stored):
            layouts = len(LAYOUTS) if self.free_layout else 1
            total += stored_bytes(self.w) * copy_count(self.w, on_gpu) * layouts
        return total


def gather(problems: Iterable[tuple[Matmul, bool]]) -> list[Subject]:
    """From problems, each with whether its layout is free. One serves for all of its bucket."""
    subjects: dict[tuple[Stored | Dense, bool], Subject] = {}
    buckets = set()
    for given, free in problems:
        problem = _near_the_start(given)
        if (bucket := bucket_of(problem)) not in buckets:
            buckets.add(bucket)
            free = free and isinstance(problem.w, Stored) and not settings.default_layout()
            subjects.setdefault((problem.w, free), Subject(problem.w, free)).problems.append(
                problem
            )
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
    file: GgufFile, ms: Sequence[int], setup: Setup
) -> tuple[list[Subject], list[tuple[str, str]]]:
    """One matrix of each format and shape, and what cannot be tuned, with the reason."""
    problems, skipped = [], []
    for case, tensor in distinct_matrices(file).items():
        own, name = setup.for_tensor(tensor), f"{case.format} [{case.n}, {case.k}]"
        if case.format not in FORMATS:
            skipped.append((name, f"anygemm cannot multiply by the format {case.format}."))
        elif setup.device.kind == "simulated" and case.n * case.k > _MOST_SIMULATED_WEIGHTS:
            skipped.append((name, "The simulator is too slow for a matrix of this size."))
        else:
            for m in ms:
                try:
                    plan = plan_product(case.format, m, case.n, case.k, own)
                    problems.append((plan.problem, not own.layout))
                except (KernelError, SizeError, OutOfMemoryError) as error:
                    skipped.append((f"{name} at M = {m}", str(error)))
    return gather(problems), skipped


def _near_the_start(problem: Matmul) -> Matmul:
    """A view deep in a large tensor needs no buffer so large. Its alignment is kept."""

    def moved(name: str) -> Strided:
        at = problem.placement(name)
        return at._replace(offset=at.offset - problem.spec(name).view.reach().start // 8 * 8)

    w = problem.w._replace(at=moved("w")) if isinstance(problem.w, Dense) else problem.w
    return problem._replace(x=moved("x"), y=moved("y"), w=w)
