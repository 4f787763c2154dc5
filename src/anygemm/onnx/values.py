"""The values of a graph while it is traced for one set of shapes. Nothing here is on a device."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from anygemm.core.op import Array, DType, Shape
from anygemm.core.terms import Read, Term, with_sources
from anygemm.core.views import View

if TYPE_CHECKING:
    from anygemm.onnx.steps import Step


@dataclass(eq=False)
class Storage:
    """Elements that will be given memory once it is known when they are needed."""

    dtype: DType
    size: int
    constant: Array | None = None
    is_input: bool = False
    inside: tuple[Storage, int] | None = None
    """A concatenation that it is part of, and where."""

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def is_movable(self) -> bool:
        return self.constant is None and not self.is_input and self.inside is None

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


@dataclass(eq=False)
class Lazy:
    """A value on the device, as a formula over `Placed` operands that all have its shape."""

    shape: Shape
    dtype: DType  # the model's, which need not be how it is held
    term: Term
    producer: Step | None = None
    """The step that writes it, for as long as its only reader may still join that step."""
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


def is_contiguous(view: View) -> bool:
    wanted = View.contiguous(view.shape).strides
    return all(size == 1 or a == b for size, a, b in zip(*view[:2], wanted, strict=True))


def reshaped(view: View, shape: Shape) -> View | None:
    """The same elements in the same order under another shape, if strides can say that."""
    if not prod(shape):
        return View.contiguous(shape)
    old = [(size, stride) for size, stride in zip(*view[:2], strict=True) if size != 1]
    strides, left, step = [], 1, 1  # `left` elements, `step` apart, are yet to be shared out
    for size in reversed(shape):
        while left % size:
            next_size, next_stride = old.pop()
            if left == 1:
                step = next_stride
            elif next_stride != step * left:
                return None
            left *= next_size
        strides.append(step)
        left, step = left // size, step * size
    return View(shape, tuple(reversed(strides)), view.offset)


def integers(value: Value | None) -> list[int]:
    """The numbers in an input that its operator asks to have on the host."""
    assert not isinstance(value, Lazy)
    if value is None or not value.size:
        return []
    require_integers(value, "sizes, axes and bounds")
    return [int(number) for number in np.ravel(value)]


def require_integers(value: Value, what: str) -> None:
    if value.dtype.kind != "i":
        raise ValueError(f"{what} must be integers, not {value.dtype}")
