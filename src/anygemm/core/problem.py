"""A product, described without its data. Named tuples, since every call hashes one."""

from typing import Literal, NamedTuple

FloatType = Literal["f32", "f16"]
Precision = Literal["f32", "f16", "int8"]
ITEM_BYTES: dict[FloatType, int] = {"f32": 4, "f16": 2}


class Strided(NamedTuple):
    """Where a matrix lies in its buffer, in elements. Strides may be zero or negative."""

    dtype: FloatType
    offset: int
    row_stride: int
    column_stride: int


class Stored(NamedTuple):
    """An N × K weight on a device."""

    format: str
    layout: str
    n: int
    k: int
    slabs: tuple[int, ...]  # the rows in each


class Problem(NamedTuple):
    """y = activation(x @ w.T + bias), where x is M × K and y is M × N."""

    m: int
    w: Stored
    x: Strided
    y: Strided
    bias: Strided | None = None
    activation: str | None = None
    precision: Precision = "f16"
    kernel: str | None = None  # forced by the caller
