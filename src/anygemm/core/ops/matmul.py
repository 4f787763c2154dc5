"""A product, described without its data. Named tuples, since every call hashes one."""

from collections.abc import Callable
from math import prod, sqrt
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from anygemm.core.functions import ACTIVATIONS
from anygemm.core.op import (
    ERROR_BOUNDS,
    F16,
    F32,
    Array,
    Arrays,
    DType,
    Precision,
    Rng,
    Stored,
    TensorSpec,
)
from anygemm.core.views import GRAIN, View, closed, shrunk

FloatType = Literal["f32", "f16"]
DTYPES: dict[str, DType] = {"f32": F32, "f16": F16}
ITEM_BYTES: dict[FloatType, int] = {"f32": 4, "f16": 2}

# Times the bound on a norm. A sound kernel's error is at most about half of that bound in the
# mean, so it stays far inside this, and a lost or misplaced term does not.
WORST_ELEMENT = 10
_STORED_K, _STORED_GRAIN = 4096, 256  # a K tile for many subgroups, in whole blocks of any format
_OUT_WIDTH = 17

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

    def part(self, rows: range, columns: range) -> TensorSpec:
        offset = self.offset + rows.start * self.row_stride + columns.start * self.column_stride
        return TensorSpec(View((len(rows), len(columns)), self[2:], offset), DTYPES[self.dtype])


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


class RmsNorm(NamedTuple):
    """x over its rows' root mean square, times the input "norm": contiguous f32 [K] at offset 0."""

    epsilon: float


class Glu(NamedTuple):
    """activation(x) × up, where up lies as x does, `up` elements further in the same buffer."""

    activation: str
    up: int


class PostNorm(NamedTuple):
    """x is a branch that joins a stream: ("stream" + rms_norm(x, "post_norm")) × "gain".

    That takes x's place, and is also the output "joined". Both lie as x does, in f32. The weight is
    contiguous [K] and the gain one number, each at offset 0.
    """

    epsilon: float
    has_gain: bool = False


class Routing(NamedTuple):
    """Where the input "ids" lies: the i32 number of an expert for each token and slot."""

    offset: int
    token_stride: int
    slot_stride: int
    summed: bool = False
    logits: Strided | None = None
    scaled: bool = False


class Matmul(NamedTuple):
    """y = activation(alpha × x @ w.T + beta × bias), where x is M × K, and y and bias M × N.

    A residual, also M × N, is added after the activation, or before it if `residual_first`. With
    `residual_multiplies` it is a factor of the activation. It may be y itself. A prologue changes x
    before the product, and a post-norm before that. Only its subclasses are ops.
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
    prologue: RmsNorm | Glu | None = None
    residual_multiplies: bool = False
    experts: Routing | None = None
    post_norm: PostNorm | None = None

    @property
    def inputs(self) -> dict[str, TensorSpec | Stored]:
        """With a `Glu`, x has a first axis of two: the gate, and then up."""
        inputs: dict[str, TensorSpec | Stored] = {
            name: self.w if name == "w" and isinstance(self.w, Stored) else self.spec(name)
            for name in ("x", "w", "bias", "residual")
            if getattr(self, name)
        }
        weight = TensorSpec(View.contiguous((self.w.k,)), F32)
        if self.post_norm:
            inputs |= {"stream": self.spec("x"), "post_norm": weight}
            if self.post_norm.has_gain:
                inputs["gain"] = TensorSpec(View.contiguous((1,)), F32)
        if isinstance(self.prologue, RmsNorm):
            inputs["norm"] = weight
        elif self.prologue:
            (shape, strides, offset), dtype = self.spec("x")
            inputs["x"] = TensorSpec(View((2, *shape), (self.prologue.up, *strides), offset), dtype)
        return inputs

    @property
    def outputs(self) -> dict[str, TensorSpec]:
        return {"y": self.spec("y")} | ({"joined": self.spec("x")} if self.post_norm else {})

    @property
    def work(self) -> int:
        work = dense_work(self.m, self.w.n, self.w.k)
        return work * prod(axis.size for axis in self.batch) if self.batch else work

    def placement(self, name: str) -> Strided:
        operand: Strided | Dense = getattr(self, name)
        return operand.at if isinstance(operand, Dense) else operand

    def spec(self, name: str) -> TensorSpec:
        """A strided operand, as [*batch, rows, columns]."""
        at, (sides, steps) = self.placement(name), self._axes(name)
        shape = (*(axis.size for axis in self.batch), *sides)
        strides = (*(getattr(axis, name) for axis in self.batch), *steps)
        return TensorSpec(View(shape, strides, at.offset), DTYPES[at.dtype])

    def summary(self) -> str:
        w, batch = self.w, "".join(f"{axis.size} × " for axis in self.batch)
        x = f"{self.x.dtype} [{self.m}, {w.k}]"
        if self.prologue:
            x = f"{'glu' if isinstance(self.prologue, Glu) else 'rms_norm'}({x})"
        return (
            f"{batch}{x} @ {w.format} [{w.n}, {w.k}].T, "
            f"layout {w.layout}, precision {self.precision}"
        )

    def miniature(self, config: Any) -> Self:
        """At most two workgroups along M, along N and along each axis of the batch.

        A shader depends on which axes are contiguous and on what sizes, strides and offsets leave
        over when divided by small powers of two. All of that is kept.
        """
        small = self._replace(
            m=shrunk(self.m, config.block_m + 1),
            w=self._small_w(config),
            batch=tuple(axis._replace(size=min(axis.size, 2)) for axis in self.batch),
            alpha=1.0,
            beta=1.0,
        )
        for name, spec in {**small.inputs, **small.outputs}.items():
            if isinstance(spec, TensorSpec) and name in ("x", "w", "y", "bias", "residual"):
                small = small.placed(name, self._closed(name, spec.view))
        return small

    def placed(self, name: str, view: View) -> Self:
        """With one operand elsewhere; `view` has the axes of its spec in `inputs` or `outputs`."""
        prologue = self.prologue
        if name == "x" and isinstance(prologue, Glu):
            prologue, view = prologue._replace(up=view.strides[0]), view.indexed(0)
        at = Strided(self.placement(name).dtype, view.offset, *view.strides[-2:])
        own = zip(self.batch, view.strides, strict=False)
        batch = tuple(BatchAxis(**{**axis._asdict(), name: stride}) for axis, stride in own)
        operand = self.w._replace(at=at) if name == "w" and isinstance(self.w, Dense) else at
        return type(self)(**{**self._asdict(), name: operand, "batch": batch, "prologue": prologue})

    def example(self, rng: Rng) -> Arrays:
        return {}

    def reference(self, arrays: Arrays) -> dict[str, Array]:
        return {"y": self._y(arrays)} | ({"joined": self._x(arrays)} if self.post_norm else {})

    def _y(self, arrays: Arrays) -> Array:
        x, w = self.factors(arrays)
        y: Array = self.alpha * x @ w.swapaxes(-1, -2) + self.beta * arrays.get("bias", 0.0)
        residual = arrays.get("residual", 0.0)
        if not self.activation:
            return y + residual
        activate: Callable[[Array], Array] = ACTIVATIONS[self.activation]
        if self.residual_multiplies:
            return activate(y) * residual
        return activate(y + residual) if self.residual_first else activate(y) + residual

    def tolerance(self, arrays: Arrays, precision: Precision) -> Array:
        x, w = (np.linalg.norm(it, axis=-1) for it in self.factors(arrays))
        usual: Array = abs(self.alpha) * x[..., None] * w[..., None, :] / sqrt(max(self.w.k, 1))
        return WORST_ELEMENT * ERROR_BOUNDS[precision] * usual

    def factors(self, arrays: Arrays) -> tuple[Array, Array]:
        """The two matrices that are multiplied, each with K last."""
        return self._after_prologue(arrays), arrays["w"]

    def _x(self, arrays: Arrays) -> Array:
        if not self.post_norm:
            return arrays["x"]
        branch = _normed(arrays["x"], self.post_norm.epsilon) * arrays["post_norm"]
        joined: Array = (arrays["stream"] + branch) * arrays.get("gain", 1.0)
        return joined

    def _after_prologue(self, arrays: Arrays) -> Array:
        x = self._x(arrays)
        if isinstance(self.prologue, RmsNorm):
            x = _normed(x, self.prologue.epsilon) * arrays["norm"]
        elif self.prologue:
            x = ACTIVATIONS[self.prologue.activation](x[0]) * x[1]
        return x

    def _axes(self, name: str) -> tuple[tuple[int, ...], tuple[int, ...]]:
        at, w = self.placement(name), self.w
        sides = {"x": (self.m, w.k), "w": (w.n, w.k)}.get(name, (self.m, w.n))
        return sides, (at.row_stride, at.column_stride)

    def _small_w(self, config: Any) -> Stored | Dense:
        raise NotImplementedError

    def _closed(self, name: str, view: View) -> View:
        return closed(view)


class QuantizedMatmul(Matmul):
    """By a stored weight. The bias is one row, alpha and beta are 1, and there is no batch."""

    __slots__ = ()
    w: Stored

    @property
    def work(self) -> int:
        return max(self.m, LEAST_TOKENS) * self.w.n * self.w.k

    def _small_w(self, config: Any) -> Stored:
        return shrunk_weight(self.w, config.block_n + 1)


class DenseMatmul(Matmul):
    """By an operand that is read where it lies."""

    __slots__ = ()
    w: Dense

    @property
    def has_aligned_rows(self) -> bool:
        """Whether w is an image whose rows, and the result's, are whole and aligned fours."""
        if not (image := self.w.patches):
            return False
        strides = self.w.at.column_stride, image.down_stride, *(axis.w for axis in self.batch)
        numbers = image.width, image.out_width, self.w.at.offset, *strides
        return image.across_stride == 1 and not any(it % 4 for it in numbers)

    def transposed(self) -> Self:
        """The product that gives y.T in the same memory, with x and w in each other's places."""

        def turned(at: Strided) -> Strided:
            return at._replace(row_stride=at.column_stride, column_stride=at.row_stride)

        return self._replace(
            m=self.w.n,
            w=Dense(self.m, self.w.k, self.x),
            x=self.w.at,
            y=turned(self.y),
            bias=self.bias and turned(self.bias),
            residual=self.residual and turned(self.residual),
            batch=tuple(axis._replace(x=axis.w, w=axis.x) for axis in self.batch),
        )

    def _small_w(self, config: Any) -> Dense:
        k = shrunk(self.w.k, 8 * config.depth, config.depth)
        return self.w._replace(n=shrunk(self.w.n, config.block_n + 1), k=k)


class Convolution(DenseMatmul):
    """x is filters, and w an image's patches; its spec is [*batch, channels, height, width].

    The bias is one column, alpha and beta are 1, and a batch is images and then groups.
    """

    __slots__ = ()

    @property
    def patches(self) -> Patches:
        assert self.w.patches
        return self.w.patches

    def factors(self, arrays: Arrays) -> tuple[Array, Array]:
        return self._after_prologue(arrays), self.gathered(arrays["w"], np.arange(self.w.n))

    def gathered(self, image: Array, pixels: Array) -> Array:
        """The patches of these pixels of the result."""
        patches, taps = self.patches, self.patches.taps
        outs = np.divmod(pixels[:, None], patches.out_width)
        offsets = np.divmod(np.arange(taps.area), taps.size[1])
        down, across = (
            outs[axis] * taps.stride[axis] + offsets[axis] * taps.dilation[axis] - pad
            for axis, pad in enumerate((patches.top, taps.left))
        )
        inside = (down >= 0) & (down < patches.height) & (across >= 0) & (across < patches.width)
        gathered: Array = image[..., down * inside, across * inside] * inside
        return gathered.swapaxes(-3, -2).reshape(*image.shape[:-3], len(pixels), -1)

    def _axes(self, name: str) -> tuple[tuple[int, ...], tuple[int, ...]]:
        if name != "w":
            return super()._axes(name)
        image = self.patches
        return (
            (self.w.k // image.taps.area, image.height, image.width),
            (self.w.at.column_stride, image.down_stride, image.across_stride),
        )

    def _small_w(self, config: Any) -> Dense:
        (taps, *_, top, out_width), n = self.patches, shrunk(self.w.n, config.block_n + 1)
        channels = shrunk(self.w.k // taps.area, -(-8 * config.depth // taps.area), config.depth)
        out_width = min(out_width, _OUT_WIDTH + 3 * self.has_aligned_rows)
        height, width = (
            max((out - 1) * stride + (size - 1) * dilation + 1 - 2 * pad, 1)
            for out, size, stride, dilation, pad in zip(
                (-(-n // out_width), out_width), *taps[:3], (top, taps.left), strict=True
            )
        )
        width += -width % 4 * self.has_aligned_rows
        image = Patches(taps, height, width, width, 1, top, out_width)
        return Dense(n, channels * taps.area, self.w.at, image)

    def _closed(self, name: str, view: View) -> View:
        if name != "w":
            return closed(view)
        *batch, channel, _, _ = View.contiguous(view.shape).strides  # its own axes are new
        return View(view.shape[:-1], (*batch, 0, channel), view.offset % GRAIN)


def _normed(x: Array, epsilon: float) -> Array:
    root: Array = np.sqrt(np.square(x).sum(-1, keepdims=True) / max(x.shape[-1], 1) + epsilon)
    return x / root


def shrunk_weight(w: Stored, rows: int) -> Stored:
    n = shrunk(w.slabs[0], rows)
    return w._replace(n=n, k=shrunk(w.k, _STORED_K, _STORED_GRAIN), slabs=(n,), place=0)


def packed_rows(at: Strided, rows: int, columns: int) -> Strided:
    """A matrix of that size that lies as `at` does, without its gaps."""
    view = closed(View((rows, columns), (at.row_stride, at.column_stride), at.offset))
    return Strided(at.dtype, view.offset, *view.strides)
