"""The values and steps of a graph while it is built. Only state has memory yet."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from math import prod
from typing import ClassVar, NamedTuple

import numpy as np

from anygemm.core.caps import Caps
from anygemm.core.op import I64, Array, DType, Op, Shape, TensorSpec
from anygemm.core.terms import Read, Term, with_sources
from anygemm.core.views import View
from anygemm.runtime.pool import Allocation
from anygemm.runtime.weight import Weight

_F16_RANGE = float(np.finfo(np.float16).max)


@dataclass(eq=False)
class Storage:
    """Elements that will be given memory once it is known when they are needed."""

    dtype: DType
    size: int
    constant: Array | None = None
    is_input: bool = False
    memory: Allocation | None = None  # of state
    is_wide: bool = False  # it is f32, and may hold numbers that f16 cannot
    inside: tuple[Storage, int] | None = None
    """A concatenation that it is part of, and where."""

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def is_movable(self) -> bool:
        return self.constant is None and not (self.is_input or self.inside or self.memory)

    def root(self) -> tuple[Storage, int]:
        storage, offset = self, 0
        while storage.inside:
            storage, start = storage.inside
            offset += start
        return storage, offset


class Placed(NamedTuple):
    storage: Storage
    view: View

    @staticmethod
    def fresh(dtype: DType, shape: Shape) -> Placed:
        return Placed(Storage(dtype, prod(shape)), View.contiguous(shape))

    def viewed(self, view: View) -> Placed:
        return Placed(self.storage, view)

    @property
    def root(self) -> Storage:
        return self.storage.root()[0]

    @property
    def spec(self) -> TensorSpec:
        """Where it lies in its root's buffer."""
        (shape, strides, offset), start = self.view, self.storage.root()[1]
        return TensorSpec(View(shape, strides, offset + start), self.storage.dtype)


class Job(NamedTuple):
    op: Op
    operands: Mapping[str, Placed]
    weight: Weight | None = None  # the op's stored "w"


@dataclass(eq=False)
class Step(ABC):
    kind: ClassVar[str]

    out: Placed
    labels: list[str] = field(default_factory=list, kw_only=True)  # the model's parts that it does

    @abstractmethod
    def reads(self) -> list[Placed]: ...

    def writes(self) -> list[Placed]:
        return [self.out]

    @abstractmethod
    def jobs(self, caps: Caps) -> Iterator[Job]: ...


@dataclass(eq=False)
class Lazy:
    """A value on the device, as a formula over `Placed` operands that all have its shape."""

    shape: Shape
    dtype: DType  # the model's, which need not be how it is held
    term: Term
    producer: Step | None = None
    """The step that writes it, while a reader may merge with that step."""
    labels: tuple[str, ...] = ()
    """The nodes in the formula."""

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def placed(self) -> Placed | None:
        """Where it lies, if there is nothing left to compute."""
        return self.term.source if isinstance(self.term, Read) else None


Value = Array | Lazy
"""An array is known on the host: a constant, or arithmetic on shapes."""


def with_views(term: Term, change: Callable[[View], View]) -> Term:
    return with_sources(term, lambda it: it.viewed(change(it.view)) if type(it) is Placed else it)


def owner(array: Array) -> Array:
    """The array whose memory a view shares."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def fits_f16(array: Array) -> bool:
    return not array.size or bool(array.min() >= -_F16_RANGE and array.max() <= _F16_RANGE)


def fits_i32(array: Array) -> bool:
    return not array.size or bool(-(2**31) <= array.min() <= array.max() < 2**31)


def narrowed(array: Array, dtype: DType) -> Array:
    """As the device holds it."""
    if array.dtype == I64 and not fits_i32(array):
        raise ValueError(
            f"integers from {array.min()} to {array.max()} pass the range of int32, in which the "
            "device holds them"
        )
    return np.ascontiguousarray(array, dtype)
