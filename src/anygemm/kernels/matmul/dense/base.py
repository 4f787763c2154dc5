"""What every dense kernel's config record provides."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from anygemm.kernels.matmul.base import MatmulConfig
from anygemm.kernels.matmul.dense.chunks import ChunkAccess, DenseReader
from anygemm.kernels.matmul.dense.patches import PatchAccess, PatchReader
from anygemm.kernels.matmul.parts.batch import BatchPlace
from anygemm.kernels.matmul.parts.output import Output, OutputWriter
from anygemm.lang import Builder, minimum

ONE_BITS = 0x3F800000  # the bits of 1.0


@dataclass(frozen=True)
class DenseOperands:
    x: ChunkAccess
    w: ChunkAccess | PatchAccess
    y: Output
    f16_subnormals: bool


@dataclass(frozen=True)
class DenseKernel(MatmulConfig):
    """The grid is (token blocks, row blocks, batch × splits)."""

    chunk: ClassVar[int] = 4  # elements in one load
    spans_batch: ClassVar[bool] = False  # the grid's x axis counts through M, N and the batch

    @classmethod
    def title(cls) -> str:
        return f"dense {cls.name}"

    @property
    def along_k(self) -> tuple[bool | None, bool | None]:
        """The way it must read x and w; None lets one be read as it lies."""
        return None, None

    @property
    @abstractmethod
    def depth(self) -> int:
        """How much of K a step takes."""

    @property
    def chains(self) -> int:
        """How many terms of K there are to each f32 addition of its longest running sum."""
        return 1

    def grid(self, m: int, n: int, items: int, splits: int) -> tuple[int, int, int]:
        return -(-m // self.block_m), -(-n // self.block_n), items * splits


def reader_of(
    b: Builder, name: str, access: ChunkAccess | PatchAccess, place: BatchPlace
) -> DenseReader | PatchReader:
    if isinstance(access, PatchAccess):
        return PatchReader(b, access, place)
    return DenseReader(b, name, access, place)


class Block:
    """A workgroup's operands, its corner of the result, and its share of K."""

    def __init__(
        self,
        b: Builder,
        kernel: DenseKernel,
        operands: DenseOperands,
        place: BatchPlace | None = None,
    ) -> None:
        if operands.y.residual:  # a pass that finishes the result has all of K
            b.fix(splits=1, split_k=1 << 31, y_split_stride=0)
        if isinstance(operands.w, PatchAccess):
            b.fix(alpha=ONE_BITS, beta=ONE_BITS)
            b.fix(x_outer_stride=0, bias_outer_stride=0, bias_column_stride=0)
        place, share = place or BatchPlace(b, operands.y.batched), b.param("split_k")
        self.x = DenseReader(b, "x", operands.x, place)
        self.w = reader_of(b, "w", operands.w, place)
        self.kernel = kernel
        self.y = OutputWriter(b, operands.y, place)
        self.first_token = b.workgroup[0] * kernel.block_m
        self.first_row = b.workgroup[1] * kernel.block_n
        self.first_k = place.split * share
        self.stop_k = minimum(self.first_k + share, b.param("k"))
        self.last_k = (self.stop_k - 1) // kernel.depth * kernel.depth  # where the last step starts
