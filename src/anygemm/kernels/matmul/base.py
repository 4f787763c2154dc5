"""What every product kernel's config record provides."""

from abc import ABC, abstractmethod
from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, Self

from anygemm.core.caps import Caps, MatrixTile
from anygemm.core.op import Precision
from anygemm.formats.base import Format
from anygemm.kernels.base import Config
from anygemm.kernels.matmul.parts.activations import Input
from anygemm.kernels.matmul.parts.joining import JOINING_BYTES, join_splits
from anygemm.kernels.matmul.parts.output import Output
from anygemm.kernels.matmul.parts.prepared import PreparedOrder
from anygemm.lang import Builder, Program, Value
from anygemm.layouts import Packing


@dataclass(frozen=True)
class Operands:
    """What a program must know of its operands. Sizes are parameters, so shapes share programs."""

    packing: Packing
    x: Input | None  # None where it comes prepared
    y: Output
    f16_subnormals: bool
    slots: int | None = None
    """How many experts' products it sums, each times the parameter `share`."""
    joined: Output | None = None
    """The result, where the kernel adds its own splits; `y` is then `to_join`."""


class Order(Protocol):
    """How a pre-pass lays out m tokens of so many K tiles: their values, and then their scales."""

    def scales_at(self, m: int, k_tiles: int) -> int: ...

    def nbytes(self, m: int, k_tiles: int) -> int: ...


SWITCH = (0, 1)
MOST_JOINED = 4096  # results in a block; with twice as many, an H200 gained nothing by joining
PREFETCH = range(9)  # octets; no run has more


def _shared_refusal(nbytes: int, caps: Caps) -> str | None:
    if nbytes > caps.max_shared_bytes:
        return f"needs {nbytes} bytes of shared memory, and the limit is {caps.max_shared_bytes}"
    return None


@dataclass(frozen=True)
class MatmulConfig(Config, ABC):
    """A workgroup computes `block_m` tokens by `block_n` weight rows, over one split of K."""

    use: ClassVar[str]
    """What it is best at, which `explain` gives as the reason."""
    ranges: ClassVar[Mapping[str, Container[int]]] = {}
    """The values that some fields take. The other numbers must be positive."""
    block_m: int
    block_n: int

    @classmethod
    def default(cls) -> Self:
        return cls()  # type: ignore[call-arg]  # a kernel that has no rule gives every field a default

    @property
    @abstractmethod
    def invocations(self) -> int: ...

    @property
    @abstractmethod
    def shared_bytes(self) -> int:
        """Of its own arrays."""

    @property
    def accumulators(self) -> float:
        return self.block_m * self.block_n / self.invocations

    def _field_fault(self) -> str | None:
        for name, value in vars(self).items():
            if isinstance(value, int) and value not in self.ranges.get(name, range(1, 1 << 31)):
                return f"{self.name} takes no {name} of {value!r}"
        return None

    @abstractmethod
    def fault(self) -> str | None:
        """What is inconsistent in this config, whatever the device. Each field is in its range."""

    @abstractmethod
    def trace(self, b: Builder, operands: Any) -> None: ...

    def builder(self, f16_subnormals: bool) -> Builder:
        return Builder(self.name, self.invocations, f16_subnormals=f16_subnormals)

    def refusal(self, caps: Caps) -> str | None:
        if fault := self._field_fault() or self.fault():
            return fault
        if self.invocations > caps.max_invocations:
            return f"needs {self.invocations} invocations, and the limit is {caps.max_invocations}"
        return _shared_refusal(self.shared_bytes, caps)


@dataclass(frozen=True)
class Kernel(MatmulConfig):
    """A kernel for stored weights. The grid is (token blocks, row blocks, splits)."""

    shares_codebook: ClassVar[bool] = True
    """What it tells its `WeightReader`: whether to copy the format's codebook to shared memory."""

    def shared_bytes_for(self, format: Format) -> int:
        return self.shared_bytes + (format.codebook_bytes if self.shares_codebook else 0)

    def refusal_for(self, format: Format, caps: Caps) -> str | None:
        """Why it cannot run on a device with weights of a format, if it cannot."""
        return self.refusal(caps) or _shared_refusal(self.shared_bytes_for(format), caps)

    @property
    @abstractmethod
    def lanes(self) -> int:
        """How many runs make a K tile."""

    @property
    def rows_sharing_x(self) -> int | None:
        """How many rows one read of x serves, if it takes a prologue in its own loop."""
        return None

    @property
    def norm_bytes(self) -> int:
        """The further shared memory that it then needs for a norm."""
        return 0

    @property
    def post_norm_bytes(self) -> int | None:
        """The same for a post-norm; None if neither it nor its pre-pass takes one."""
        return None

    @property
    def joins_splits(self) -> bool:
        """Whether one workgroup adds a block's splits sooner than a pass of their own would."""
        return False

    def least_splits(self, k: int) -> int:
        return 1

    def cut(self, tokens: int, rows: int, k_tiles: int, splits: int) -> tuple[int, dict[str, int]]:
        """The workgroups down a slab, and any parameters that tell them their shares."""
        return -(-rows // self.block_n), {}

    def sums_slots(self, slots: int) -> bool:
        """Whether its groups along K can take so many experts of one token in turn."""
        return False

    def k_group(self, b: Builder) -> Value:
        """Which of those an invocation is in."""
        raise NotImplementedError

    def prepared(self, format: Format) -> Order | None:
        """The order in which it wants x prepared; None if it reads x as given."""
        return None


@dataclass(frozen=True)
class OnMatrixCores(MatmulConfig):
    """A kernel with f16 operands and f32 sums in cooperative matrices."""

    precision: ClassVar[Precision] = "f16"
    tile: MatrixTile
    subgroup_size: int
    subgroups: int

    @property
    def invocations(self) -> int:
        return self.subgroups * self.subgroup_size

    def builder(self, f16_subnormals: bool) -> Builder:
        return Builder(
            self.name,
            self.invocations,
            subgroup_size=self.subgroup_size,
            f16_subnormals=f16_subnormals,
        )

    def refusal(self, caps: Caps) -> str | None:
        if self.tile not in caps.tiles or self.subgroup_size != caps.subgroup_size:
            return "the device has no such cooperative matrix"
        if self.subgroups > caps.max_subgroups:
            return f"needs {self.subgroups} subgroups, and the limit is {caps.max_subgroups}"
        return super().refusal(caps)


@dataclass(frozen=True)
class MatrixKernel(OnMatrixCores, Kernel):
    """A kernel for stored weights that scales both operands, row by row, into f16."""

    @property
    def post_norm_bytes(self) -> int | None:
        return 0

    def order(self, format: Format) -> PreparedOrder:
        return PreparedOrder(format, self.block_m, self.lanes)

    def prepared(self, format: Format) -> PreparedOrder | None:
        return self.order(format)


@dataclass(frozen=True)
class Product:
    """The shader of a kernel for some operands."""

    kernel: MatmulConfig
    operands: Any  # the record that the kernel's `trace` takes

    @property
    def name(self) -> str:
        return self.kernel.name

    def program(self) -> Program:
        with self.kernel.builder(self.operands.f16_subnormals) as b:
            self.kernel.trace(b, self.operands)
            if joined := isinstance(self.kernel, Kernel) and self.operands.joined:
                join_splits(b, joined, self.kernel.block_m, self.kernel.block_n)
        promised = self.kernel.shared_bytes
        if isinstance(self.kernel, Kernel):
            promised = self.kernel.shared_bytes_for(self.operands.packing.format)
            promised += JOINING_BYTES if joined else 0
            if x := self.operands.x:
                promised += self.kernel.norm_bytes if x.norm else 0
                promised += (self.kernel.post_norm_bytes or 0) if x.post_norm else 0
        assert b.program.shared_bytes == promised
        return b.program
