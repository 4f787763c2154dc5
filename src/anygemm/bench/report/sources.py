"""The weights of a survey: random ones of chosen shapes, or a GGUF file's own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from anygemm.bench.report.records import Skip
from anygemm.bench.suite import distinct_matrices, most_rows
from anygemm.formats import find_format
from anygemm.gguf_file import GgufFile, TensorInfo
from anygemm.measure.workloads import random_rows
from anygemm.runtime.device import Device


@dataclass(frozen=True)
class Source:
    """A weight, whose bytes are made or read only when its turn comes."""

    format: str
    n: int
    k: int
    raw: Callable[[], NDArray[np.uint8]]
    cut_from: int | None = None  # the tensor's N, if these are only its first rows

    def __str__(self) -> str:
        return f"{self.format} [{self.n}, {self.k}]"

    def skip(self, m: int | None, layout: str | None, reason: object) -> Skip:
        return Skip(self.format, self.n, self.k, m, layout, str(reason))


def random_source(format: str, n: int, k: int) -> Source:
    return Source(find_format(format).name, n, k, partial(random_rows, format, n, k))


def random_sources(formats: Sequence[str], shapes: Sequence[tuple[int, int]]) -> list[Source]:
    names = dict.fromkeys(find_format(format).name for format in formats)
    return [random_source(name, n, k) for n, k in dict.fromkeys(shapes) for name in names]


def file_sources(file: GgufFile, device: Device) -> list[Source]:
    """The first matrix of each format and shape; those of one shape follow each other."""
    found: dict[tuple[int, int, str], Source] = {}
    for case, tensor in distinct_matrices(file).items():
        n = min(case.n, most_rows(device, case.k) or case.n)
        raw, cut_from = partial(_first_rows, file, tensor, n), case.n if n < case.n else None
        found.setdefault((case.k, n, case.format), Source(case.format, n, case.k, raw, cut_from))
    return [found[key] for key in sorted(found)]


def is_model(path: Path) -> bool:
    """Whether a path names a GGUF file, and so not a report."""
    if path.suffix.lower() == ".gguf":
        return True
    try:
        if not path.is_file():  # a pipe can be read only once
            return False
        with path.open("rb") as file:
            return file.read(4) == b"GGUF"
    except OSError:
        return False  # reading it as a report says why


def _first_rows(file: GgufFile, tensor: TensorInfo, n: int) -> NDArray[np.uint8]:
    return np.asarray(file.raw(tensor.name)[(0,) * (len(tensor.shape) - 2)][:n])
