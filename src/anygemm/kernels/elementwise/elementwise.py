"""`elementwise`: a formula of strided operands, at every element. With a bare read it is a copy."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from anygemm.core.terms import Term, sources
from anygemm.kernels.elementwise.access import (
    INVOCATIONS,
    Access,
    Halves,
    Port,
    unravel,
    workgroup_number,
)
from anygemm.kernels.elementwise.functions import evaluate
from anygemm.lang import Builder, Program, Value, when


class Formulas:
    """The operands `x0` and on, at one row."""

    def __init__(
        self, b: Builder, inputs: Sequence[Access], halves: Halves, indices: Sequence[Value]
    ) -> None:
        self._ports = [Port(b, f"x{i}", access, halves) for i, access in enumerate(inputs)]
        self._rows = [port.row(indices) for port in self._ports]

    def at(
        self, term: Term, column: Value, width: int, given: Mapping[str, list[Value]] | None = None
    ) -> list[Value]:
        """A term at `width` neighbouring columns. `given` holds sources that are in no buffer."""
        read = {
            it: given[it] if given and it in given else self._read(it, column, width)
            for it in sources(term)
        }
        return [evaluate(term, {it: read[it][i] for it in read}.__getitem__) for i in range(width)]

    def _read(self, number: int, column: Value, width: int) -> list[Value]:
        return self._ports[number].read(self._rows[number], column, width)


@dataclass(frozen=True)
class ElementwiseKernel:
    """An invocation computes `width` neighbours on the last axis."""

    name = "elementwise"
    term: Term
    inputs: tuple[Access, ...]
    output: Access
    axes: int
    width: int
    halves: Halves

    def program(self) -> Program:
        with Builder(self.name, INVOCATIONS, f16_subnormals=self.halves.subnormals) as b:
            y = Port(b, "y", self.output, self.halves, writable=True)
            number = workgroup_number(b) * INVOCATIONS + b.invocation
            with when(number < b.param("count")):
                *indices, last = unravel(b, number, self.axes)
                formulas, column = Formulas(b, self.inputs, self.halves, indices), last * self.width
                y.write(y.row(indices), column, formulas.at(self.term, column, self.width))
        return b.program
