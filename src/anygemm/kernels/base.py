"""What every product kernel's config record provides."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from typing import Any, ClassVar

from anygemm.core.caps import Caps, MatrixTile
from anygemm.formats.base import Format
from anygemm.kernels.parts.activations import Input
from anygemm.kernels.parts.output import Output
from anygemm.kernels.parts.prepared import PreparedOrder
from anygemm.lang import Builder, Program
from anygemm.layouts import Packing


@dataclass(frozen=True)
class Operands:
    """What a program must know of its operands. Sizes are parameters, so shapes share programs."""

    packing: Packing
    x: Input | None  # None where it comes prepared
    y: Output
    f16_subnormals: bool


@dataclass(frozen=True)
class Config(ABC):
    """A workgroup computes `block_m` tokens by `block_n` weight rows, over one split of K."""

    name: ClassVar[str]
    block_m: int
    block_n: int

    @property
    @abstractmethod
    def invocations(self) -> int: ...

    @property
    @abstractmethod
    def shared_bytes(self) -> int: ...

    @abstractmethod
    def fault(self) -> str | None:
        """What is inconsistent in this config, whatever the device."""

    @abstractmethod
    def trace(self, b: Builder, operands: Any) -> None: ...

    def builder(self, f16_subnormals: bool) -> Builder:
        return Builder(self.name, self.invocations, f16_subnormals=f16_subnormals)

    def refusal(self, caps: Caps) -> str | None:
        """Why it cannot run on a device, if it cannot."""
        if fault := self.fault():
            return fault
        if self.invocations > caps.max_invocations:
            return f"needs {self.invocations} invocations, and the limit is {caps.max_invocations}"
        if self.shared_bytes > caps.max_shared_bytes:
            return (
                f"needs {self.shared_bytes} bytes of shared memory, "
                f"and the limit is {caps.max_shared_bytes}"
            )
        return None

    def describe(self) -> dict[str, int | str]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {
            name: f"{value.m}x{value.n}x{value.k}" if isinstance(value, MatrixTile) else value
            for name, value in values.items()
        }


@dataclass(frozen=True)
class Kernel(Config):
    """A kernel for stored weights. The grid is (token blocks, row blocks, splits)."""

    @property
    @abstractmethod
    def lanes(self) -> int:
        """How many runs make a span."""

    def prepared(self, format: Format) -> PreparedOrder | None:
        """The order in which it wants x prepared; None if it reads x as given."""
        return None


@dataclass(frozen=True)
class OnMatrixCores(Config):
    """A kernel with f16 operands and f32 sums in cooperative matrices."""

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

    def order(self, format: Format) -> PreparedOrder:
        return PreparedOrder(format, self.block_m, self.lanes)

    def prepared(self, format: Format) -> PreparedOrder | None:
        return self.order(format)


@dataclass(frozen=True)
class Product:
    """The shader of a kernel for some operands."""

    kernel: Config
    operands: Any  # the record that the kernel's `trace` takes

    @property
    def name(self) -> str:
        return self.kernel.name

    def program(self) -> Program:
        with self.kernel.builder(self.operands.f16_subnormals) as b:
            self.kernel.trace(b, self.operands)
        assert b.program.shared_bytes == self.kernel.shared_bytes
        return b.program
