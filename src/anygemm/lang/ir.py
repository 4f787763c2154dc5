"""The IR that kernels are traced to, that printers print and that the simulator runs.

A program is a tree of operations. An operation's value is set once and is visible in the rest of
its block, nested blocks included; only variables carry values out of a block. Operands have
exactly the types given here, since the builder adds every splat and conversion. Integers wrap.

Values             arguments           attribute
  const                                a bool, int or finite float; scalar
  param                                index into `Program.params`; u32
  builtin                              a `Builtin`; u32
  add sub mul div  a, b                scalars or vectors of one type; `div` on floats or u32;
                                       a divisor past 2¹²⁶ may act as infinity
  mod              a, b                u32
  min max          a, b
  and or xor       a, b                bitwise on integers, logical on bool
  shl shr          a, count            count is u32, under 32; `shr` keeps the sign of an i32
  count_ones       a                   the set bits of a u32
  eq ne lt le      a, b                scalars; bool. With a NaN only `ne` is true
  neg abs exp      a                   floats
  exp2             a                   floats
  inverse_sqrt     a                   floats
  fma              a, b, c             a * b + c
  select           condition, a, b     the condition is a scalar
  convert          a                   by value, to the operation's type, of the same width
  bitcast          a                   to the operation's type, of the same size
  unpack_half      word                f32x2 from two f16, low half first; needs no f16 feature
  pack_half        f32x2               the inverse
  vector           scalars
  extract          vector or matrix    which component, or which of this lane's elements
  dot4             a, b                two u32, each four signed bytes; i32
  subgroup_add subgroup_max  a         scalars
  subgroup_shuffle  a, lane

Memory
  var              first value         a variable, set again each time control passes here
  get              var
  set              var, value
  load             index               the `Array`; indices are u32 and count its elements
  store            index, value        the `Array`
  atomic_and atomic_or  index, value   the `Array`, a buffer of u32; no result
  arrive           index               the same; adds 1, and gives the count before. It orders
                                       coherent buffers between the invocations that arrive there

Control
  loop             start, stop, step   one block; the operation's value is the u32 counter
  if               condition           one block
  barrier                              for the workgroup, ordering its shared memory; if the
                                       attribute is true, its coherent buffers too

Cooperative matrices, which every lane of a subgroup must reach together
  matrix_splat     scalar
  matrix_build     scalars             all of this lane's elements, in the driver's order
  matrix_length                        a `MatrixType`; how many elements a lane holds, as u32
  matrix_element   matrix, index       `extract` with an index known only at run time
  matrix_load      index, stride       a `MatrixAccess`; both count the array's elements
  matrix_store     index, stride, matrix
  matrix_mul       a, b                element by element, of sums
  matrix_muladd    a, b, sum
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from anygemm.lang.types import MatrixType, Type

NO_WRAP = "no wrap"
"""The attribute of an `add` of u32 whose sum may be taken in more bits."""

Builtin = Literal[
    "invocation", "workgroup_x", "workgroup_y", "workgroup_z", "subgroup", "lane", "subgroup_size"
]


@dataclass(frozen=True)
class Array:
    """Shared memory, or one typed view of a storage buffer; a buffer may have several views."""

    name: str
    element: Type
    binding: int | None = None  # None for shared memory
    length: int = 0  # of shared memory, in elements
    coherent: bool = False
    """Workgroups may read each other's stores. Only programs with matrices can have this."""


@dataclass(frozen=True)
class MatrixAccess:
    """Where a matrix lies. The array's element type need not be the matrix's: bytes are copied."""

    array: Array
    column_major: bool


@dataclass(eq=False, slots=True)
class Op:
    """One operation of the table above, and the value it gives."""

    name: str
    type: Type | MatrixType | None
    args: tuple["Op", ...] = ()
    attr: Any = None
    block: list["Op"] | None = None


@dataclass(frozen=True)
class BufferSlot:
    """A storage buffer of a program; its place in `Program.buffers` is its binding."""

    name: str
    writable: bool


@dataclass(frozen=True, eq=False)
class Program:
    """One compute shader."""

    name: str
    invocations: int  # in a workgroup, all along x
    subgroup_size: int | None  # required, with full subgroups; None takes any
    f16_subnormals: bool  # unless set, f16 operations and (un)pack_half may flush them to zero
    buffers: tuple[BufferSlot, ...]
    shared: tuple[Array, ...]
    params: tuple[str, ...]  # 32-bit words given with each dispatch
    body: list[Op]

    @property
    def shared_bytes(self) -> int:
        return sum(array.length * array.element.nbytes for array in self.shared)

    def walk(self) -> Iterator[Op]:
        """Every operation, in program order."""
        return _walk(self.body)


def _walk(block: list[Op]) -> Iterator[Op]:
    for op in block:
        yield op
        if op.block is not None:
            yield from _walk(op.block)
