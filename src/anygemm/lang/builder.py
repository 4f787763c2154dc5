"""Tracing: a program's memory, variables and control flow.

with Builder("double", invocations=64) as b:
    numbers, count = b.buffer("numbers", f32, writable=True), b.param("count")
    with loop(b.invocation, count, 64) as i:
        numbers[i] = numbers[i] * 2
program = b.program
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Generic, TypeVar

from anygemm.lang.ir import NO_WRAP, Array, BufferSlot, Builtin, MatrixAccess, Op, Program
from anygemm.lang.matrices import Matrix
from anygemm.lang.types import MatrixType, Type, boolean, u32
from anygemm.lang.values import Index, Operand, Value, emit, open_blocks, typed

Held = TypeVar("Held", Value, Matrix)

ZERO_PARAM = "zero"
"""The parameter behind `opaque`, to which every dispatch gives 0."""

_tracing: ContextVar[Builder] = ContextVar("tracing")
_enclosing: ContextVar[Callable[[Builder], AbstractContextManager[None]] | None] = ContextVar(
    "enclosing", default=None
)


class Var(Generic[Held]):
    """A variable: the way to carry a value round a loop or out of a branch."""

    def __init__(self, first: Held) -> None:
        self._wrap: type[Held] = type(first)
        self._op = emit("var", first.type, first.op)

    @property
    def value(self) -> Held:
        return self._wrap(emit("get", self._op.type, self._op))

    @value.setter
    def value(self, new: Held) -> None:
        if new.type != self._op.type:
            raise TypeError(f"expected {self._op.type}, got {new.type}")
        emit("set", None, self._op, new.op)


class Memory:
    """A storage buffer or a shared array, indexed in elements."""

    def __init__(self, array: Array, writable: bool, start: Value | None = None) -> None:
        self._array, self._writable, self._start = array, writable, start

    def view(self, element: Type) -> Memory:
        """The same buffer with another element type, for wider or narrower accesses."""
        if self._array.binding is None:
            raise TypeError("shared memory has one element type")
        return Memory(replace(self._array, element=element), self._writable, self._start)

    def __getitem__(self, index: Index) -> Value:
        return Value(emit("load", self._array.element, self._at(index), attr=self._array))

    def at_sum(self, first: Index, *others: Index) -> Value:
        """The element at the sum of some indices, none of which is negative.

        Given addresses, they are added one by one to a pointer. Only then does NVIDIA's compiler
        keep the parts that all lanes share, and the constants, out of each lane's arithmetic.
        """
        index = self._at(first)
        for other in others:
            if isinstance(other, Value) or other:
                index = emit("add", u32, index, typed(other, u32).op, attr=NO_WRAP)
        return Value(emit("load", self._array.element, index, attr=self._array))

    def __setitem__(self, index: Index, value: Operand) -> None:
        self._write("store", index, value)

    def atomic_and(self, index: Index, bits: Value) -> None:
        self._atomic("atomic_and", index, bits)

    def atomic_or(self, index: Index, bits: Value) -> None:
        self._atomic("atomic_or", index, bits)

    def arrive(self, index: Index) -> Value:
        """Count this invocation in. It gives how many came before, and sees what they stored."""
        self._require_atomics("arrive")
        return Value(emit("arrive", u32, self._at(index), attr=self._array))

    def store_bits(self, index: Index, shift: Value, mask: int, bits: Value) -> None:
        """Set a part of a word whose rest may be another workgroup's, in any order."""
        self.atomic_and(index, typed(mask, u32) << shift ^ 0xFFFFFFFF)
        self.atomic_or(index, bits << shift)

    def load_matrix(
        self, of: MatrixType, index: Index, stride: Index, *, column_major: bool = False
    ) -> Matrix:
        place = self._at(index), typed(stride, u32).op
        return Matrix(emit("matrix_load", of, *place, attr=MatrixAccess(self._array, column_major)))

    def store_matrix(
        self, matrix: Matrix, index: Index, stride: Index, *, column_major: bool = False
    ) -> None:
        self._require_writable()
        place = self._at(index), typed(stride, u32).op
        emit("matrix_store", None, *place, matrix.op, attr=MatrixAccess(self._array, column_major))

    def _at(self, index: Index) -> Op:
        if self._start is not None:
            index = self._start * (16 // self._array.element.nbytes) + index
        return typed(index, u32).op

    def _atomic(self, name: str, index: Index, bits: Value) -> None:
        self._require_atomics(name)
        self._write(name, index, bits)

    def _require_atomics(self, name: str) -> None:
        if self._array.binding is None or self._array.element != u32:
            raise TypeError(f"`{name}` needs a buffer of u32")
        self._require_writable()

    def _write(self, name: str, index: Index, value: Operand) -> None:
        self._require_writable()
        args = self._at(index), typed(value, self._array.element).op
        emit(name, None, *args, attr=self._array)

    def _require_writable(self) -> None:
        if not self._writable:
            raise TypeError(f"buffer `{self._array.name}` is read-only")


class Builder:
    """Collects one program. Inside its `with` block, operations on values are traced into it."""

    def __init__(
        self,
        name: str,
        invocations: int,
        *,
        subgroup_size: int | None = None,
        f16_subnormals: bool = False,
    ) -> None:
        self.program = Program(name, invocations, subgroup_size, f16_subnormals, (), (), (), [])
        self._fixed: dict[str, Index] = {}
        self._starts: dict[str, Value] = {}
        self._strides: dict[str, Callable[[Value], Value]] = {}
        self._workgroup: tuple[Value, Value, Value] | None = None
        self._enclosure = ExitStack()

    def __enter__(self) -> Builder:
        self._outer = open_blocks.set([self.program.body]), _tracing.set(self)
        if enclose := _enclosing.get():
            self._enclosure.enter_context(enclose(self))
        return self

    def __exit__(self, *_: object) -> None:
        self._enclosure.close()
        open_blocks.reset(self._outer[0])
        _tracing.reset(self._outer[1])

    def buffer(
        self, name: str, element: Type, *, writable: bool = False, coherent: bool = False
    ) -> Memory:
        """Declare the next storage buffer; asking for a name again gives the same one."""
        if (slot := BufferSlot(name, writable)) not in self.program.buffers:
            self.program = replace(self.program, buffers=(*self.program.buffers, slot))
        array = Array(name, element, self.program.buffers.index(slot), coherent=coherent)
        return Memory(array, writable, self._starts.get(name))

    def shared(self, name: str, element: Type, length: int) -> Memory:
        array = Array(name, element, length=length)
        if array in self.program.shared:  # equal arrays would be the same memory
            raise ValueError(f"shared array `{name}` is declared twice")
        self.program = replace(self.program, shared=(*self.program.shared, array))
        return Memory(array, writable=True)

    def fix(self, **values: Index) -> None:
        """Give these parameters their values from here on. A program may have only 32 others."""
        self._fixed |= values

    def shift(self, **starts: Value) -> None:
        """Have these buffers, once declared, begin so many times 16 bytes into their bindings."""
        self._starts |= starts

    def redirect(self, **strides: Callable[[Value], Value]) -> None:
        """Have functions give the places along these axes."""
        self._strides |= strides

    def redirection(self, name: str) -> Callable[[Value], Value] | None:
        return self._strides.get(name)

    def stride(self, name: str) -> Callable[[Value], Value]:
        """What gives the place of an index: its product with this parameter, unless redirected."""
        if redirected := self.redirection(name):
            return redirected
        step = self.param(name)
        return lambda index: index * step

    def param(self, name: str) -> Value:
        """A u32 given with each dispatch; asking for a name again gives the same one."""
        if name in self._fixed:
            return typed(self._fixed[name], u32)
        if name not in self.program.params:
            self.program = replace(self.program, params=(*self.program.params, name))
        return Value(emit("param", u32, attr=self.program.params.index(name)))

    @property
    def invocation(self) -> Value:
        """The index within the workgroup, which has no fixed relation to `lane`."""
        return _builtin("invocation")

    @property
    def workgroup(self) -> tuple[Value, Value, Value]:
        if self._workgroup:
            return self._workgroup
        return _builtin("workgroup_x"), _builtin("workgroup_y"), _builtin("workgroup_z")

    @workgroup.setter
    def workgroup(self, place: tuple[Value, Value, Value]) -> None:
        self._workgroup = place

    @property
    def subgroup(self) -> Value:
        return _builtin("subgroup")

    @property
    def lane(self) -> Value:
        return _builtin("lane")

    @property
    def subgroup_size(self) -> Value:
        return _builtin("subgroup_size")


@contextmanager
def enclosed(enclose: Callable[[Builder], AbstractContextManager[None]]) -> Iterator[None]:
    """Trace the body of any program built in here inside `with enclose(its builder)`."""
    outer = _enclosing.set(enclose)
    try:
        yield
    finally:
        _enclosing.reset(outer)


def opaque(number: int) -> Value:
    """A u32 constant that the driver cannot see, and so keeps in a register.

    NVIDIA's instruction for logic on three inputs takes one constant. Given two, the driver
    splits it in two or reloads a constant for every use.
    """
    return _tracing.get().param(ZERO_PARAM) + number


def _builtin(name: Builtin) -> Value:
    return Value(emit("builtin", u32, attr=name))


@contextmanager
def _inside(op: Op) -> Iterator[None]:
    op.block = []
    open_blocks.get().append(op.block)
    try:
        yield
    finally:
        open_blocks.get().pop()


@contextmanager
def loop(start: Index, stop: Index, step: Index = 1) -> Iterator[Value]:
    """A loop that runs on the device and is never unrolled; Python's `for` unrolls."""
    op = emit("loop", u32, *(typed(bound, u32).op for bound in (start, stop, step)))
    with _inside(op):
        yield Value(op)


@contextmanager
def when(condition: Value) -> Iterator[None]:
    with _inside(emit("if", None, typed(condition, boolean).op)):
        yield


def barrier(*, buffers: bool = False) -> None:
    emit("barrier", None, attr=buffers)
