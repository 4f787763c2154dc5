"""A product, described without its data. Named tuples, since every call hashes one."""

from math import prod
from typing import Literal, NamedTuple

FloatType = Literal["f32", "f16"]
Precision = Literal["f32", "f16", "int8"]
ITEM_BYTES: dict[FloatType, int] = {"f32": 4, "f16": 2}
ERROR_BOUNDS: dict[Precision, float] = {"f32": 1e-5, "f16": 1e-3, "int8": 1e-2}
"""The most that ‖y − y64‖ / ‖y64‖ may be."""
LEAST_TOKENS = 16
"""Fewer take about as long, since the weights must still be read."""
_LEAST_TILE = 32, 64


def dense_work(m: int, n: int, k: int) -> int:
    """The unused part of a tile takes as long as the rest."""
    return max(m, _LEAST_TILE[0]) * max(n, _LEAST_TILE[1]) * k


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


class Taps(NamedTuple):
    """How a filter moves over an image, which a shader holds constant. Pairs are (down, across)."""

    size: tuple[int, int]
    stride: tuple[int, int]
    dilation: tuple[int, int]
    left: int  # columns of padding
    padded: bool  # some tap falls outside the image

    @property
    def area(self) -> int:
        return self.size[0] * self.size[1]


class Patches(NamedTuple):
    """An image as a matrix: a row for each output pixel, K as [channel][tap row][tap column]."""

    taps: Taps
    height: int
    width: int
    down_stride: int
    across_stride: int
    top: int  # rows of padding
    out_width: int


class Dense(NamedTuple):
    """An N × K operand that is read where it lies.

    With `patches`, `at` is an image's first pixel, and its column stride steps between channels.
    """

    n: int
    k: int
    at: Strided
    patches: Patches | None = None

    @property
    def format(self) -> str:
        return self.at.dtype.upper()

    @property
    def layout(self) -> str:
        if not self.patches:
            return "strided"
        size, stride, dilation = ("x".join(map(str, pair)) for pair in self.patches.taps[:3])
        return f"patches {size} stride {stride} dilation {dilation}"

    @property
    def slabs(self) -> tuple[int, ...]:
        return (self.n,)


class BatchAxis(NamedTuple):
    """An axis of independent products, and each operand's stride along it."""

    size: int
    x: int
    w: int
    y: int
    bias: int = 0
    residual: int = 0


MOST_BATCH_AXES = 2


class Matmul(NamedTuple):
    """y = activation(alpha × x @ w.T + beta × bias), where x is M × K, and y and bias M × N.

    A residual, also M × N, is added after the activation, or before it if `residual_first`.
    Beside a stored weight, the bias is one row, alpha and beta are 1, and there is no batch and no
    residual. Beside patches, the bias is one column, alpha and beta are 1, and a batch is images
    and then groups.
    """

    m: int
    w: Stored | Dense
    x: Strided
    y: Strided
    bias: Strided | None = None
    activation: str | None = None
    precision: Precision = "f16"
    kernel: str | None = None  # forced by the caller
    batch: tuple[BatchAxis, ...] = ()
    alpha: float = 1.0
    beta: float = 1.0
    residual: Strided | None = None
    residual_first: bool = False

    @property
    def work(self) -> int:
        """Multiply-adds, as a measure of its time."""
        if isinstance(self.w, Stored):
            return max(self.m, LEAST_TOKENS) * self.w.n * self.w.k
        work = dense_work(self.m, self.w.n, self.w.k)
        return work * prod(axis.size for axis in self.batch) if self.batch else work

    @property
    def strided_operands(self) -> list[str]:
        """The names of those that have a `placement`."""
        names = ["x", "y", "w"] if isinstance(self.w, Dense) else ["x", "y"]
        return names + [name for name in ("bias", "residual") if getattr(self, name)]

    def placement(self, name: str) -> Strided:
        operand: Strided | Dense = getattr(self, name)
        return operand.at if isinstance(operand, Dense) else operand

    def axes(self, name: str) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """An operand's shape and strides: [*batch, rows, columns], or [*batch, *an image]."""
        at, w = self.placement(name), self.w
        sides: tuple[int, ...] = {"x": (self.m, w.k), "w": (w.n, w.k)}.get(name, (self.m, w.n))
        steps: tuple[int, ...] = at.row_stride, at.column_stride
        if name == "w" and isinstance(w, Dense) and (image := w.patches):
            sides = w.k // image.taps.area, image.height, image.width
            steps = at.column_stride, image.down_stride, image.across_stride
        return (
            (*(axis.size for axis in self.batch), *sides),
            (*(getattr(axis, name) for axis in self.batch), *steps),
        )


class Embedding(NamedTuple):
    """y = w[ids], where y is M × K."""

    m: int
    w: Stored
    ids: Strided  # M × 1 of i32, which lie as f32 would
    y: Strided
