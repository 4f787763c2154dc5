"""The kernel language: Python functions traced to a small IR."""

from anygemm.lang.builder import Builder, Memory, Var, barrier, enclosed, loop, opaque, when
from anygemm.lang.ir import Program
from anygemm.lang.matrices import Matrix, muladd
from anygemm.lang.types import (
    MatrixType,
    Type,
    boolean,
    f16,
    f16x2,
    f32,
    f32x2,
    f32x4,
    i32,
    u32,
    u32x2,
    u32x4,
)
from anygemm.lang.values import (
    Index,
    Operand,
    Value,
    count_ones,
    dot4,
    exp,
    exp2,
    fma,
    inverse_sqrt,
    maximum,
    minimum,
    pack_half,
    select,
    subgroup_add,
    subgroup_max,
    subgroup_shuffle,
    typed,
    unpack_half,
    vector,
)

__all__ = [
    "Builder", "Index", "Matrix", "MatrixType", "Memory", "Operand", "Program", "Type", "Value",
    "Var", "barrier", "boolean", "count_ones", "dot4", "enclosed", "exp", "exp2", "f16", "f16x2",
    "f32", "f32x2", "f32x4", "fma", "i32", "inverse_sqrt", "loop", "maximum", "minimum", "muladd",
    "opaque", "pack_half", "select", "subgroup_add", "subgroup_max", "subgroup_shuffle", "typed",
    "u32", "u32x2", "u32x4", "unpack_half", "vector", "when",
]  # fmt: skip
