"""What every op provides, so that one code plans, checks, explains, tunes and runs them all."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from anygemm.core.views import View

Array = NDArray[Any]
Arrays = Mapping[str, Array]
DType = np.dtype[Any]
Rng: TypeAlias = "np.random.Generator"  # which is slow to import
Shape = tuple[int, ...]
F32, F16, I32, I64, BOOL = (np.dtype(name) for name in ("f4", "f2", "i4", "i8", "?"))
I8, U8 = np.dtype("i1"), np.dtype("u1")

Precision = Literal["f32", "split", "f16", "int8"]
ERROR_BOUNDS: dict[Precision, float] = {"f32": 1e-5, "split": 2e-6, "f16": 1e-3, "int8": 1e-2}
"""The most that ‖y − y64‖ / ‖y64‖ may be."""


class TensorSpec(NamedTuple):
    """An operand without its data: where it lies in its buffer, and its type."""

    view: View
    dtype: DType


class Stored(NamedTuple):
    """An N × K weight on a device. As the input "w", its slabs are the buffers "w0" and on.

    A stack's matrices go in *banks*. A buffer holds the same slab of all a bank's matrices, end to
    end, and the buffers are numbered as [bank][slab].
    """

    format: str
    layout: str
    n: int
    k: int
    slabs: tuple[int, ...]  # the rows in each
    banks: tuple[int, ...] = ()  # the matrices in each, if it is a whole stack
    place: int = 0  # in its bank, if it is one matrix of a stack

    def matrix(self, number: int) -> "Stored":
        """One matrix of a stack, whose bank's buffers are then "w0" and on."""
        return self._replace(banks=(), place=number % self.banks[0]) if self.banks else self


class Op(Protocol):
    """Frozen and hashable. *State* is an operand that is both an input and an output."""

    @property
    def inputs(self) -> Mapping[str, TensorSpec | Stored]: ...

    @property
    def outputs(self) -> Mapping[str, TensorSpec]: ...

    @property
    def work(self) -> int:
        """Multiply-adds, as a measure of its time."""

    def summary(self) -> str:
        """One line, for `explain`."""

    def miniature(self, config: Any) -> "Op":
        """A small op for which `config` gives the same shader, for the check on first use."""

    def example(self, rng: Rng) -> Arrays:
        """Values for the inputs that cannot be Gaussian, such as indices."""

    def reference(self, arrays: Arrays) -> dict[str, Array]:
        """The outputs, from inputs whose floats are float64."""

    def tolerance(self, arrays: Arrays, precision: Precision) -> Array | float:
        """How far a sound kernel's result may be from the reference, apart from its rounding.

        An array is for the output "y".
        """
