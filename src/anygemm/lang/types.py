"""The types of the kernel language."""

from dataclasses import dataclass
from typing import Literal

Kind = Literal["bool", "u32", "i32", "f32", "f16"]


@dataclass(frozen=True)
class Type:
    """A scalar, or a vector of two or four."""

    kind: Kind
    width: int = 1

    @property
    def scalar(self) -> "Type":
        return Type(self.kind)

    @property
    def nbytes(self) -> int:
        return self.width * (2 if self.kind == "f16" else 4)

    @property
    def is_float(self) -> bool:
        return self.kind in ("f32", "f16")

    def __str__(self) -> str:
        return self.kind if self.width == 1 else f"{self.kind}x{self.width}"


@dataclass(frozen=True)
class MatrixType:
    """A cooperative matrix, spread over the lanes of one subgroup."""

    kind: Kind
    rows: int
    columns: int
    use: Literal["a", "b", "sum"]

    @property
    def scalar(self) -> Type:
        return Type(self.kind)


boolean = Type("bool")
u32, u32x2, u32x4 = Type("u32"), Type("u32", 2), Type("u32", 4)
i32 = Type("i32")
f32, f32x2, f32x4 = Type("f32"), Type("f32", 2), Type("f32", 4)
f16, f16x2 = Type("f16"), Type("f16", 2)
