"""Any shader of a product by a stored weight, turned to the experts that ids choose.

The shader is traced as it is. Before its body, a workgroup finds its expert and its pairs, shifts
`w` and `bias` to that expert, and redirects the tokens of x and y to those pairs.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial

from anygemm.core.plan import Shader
from anygemm.kernels.experts.group import expert_of, place_of
from anygemm.kernels.experts.route import RouteKernel
from anygemm.kernels.matmul.add_splits import AddSplits
from anygemm.kernels.matmul.base import Kernel, Product
from anygemm.kernels.matmul.parts.output import Output, OutputWriter
from anygemm.lang import (
    Builder,
    Program,
    Value,
    enclosed,
    f32,
    loop,
    minimum,
    opaque,
    select,
    subgroup_shuffle,
    u32,
    u32x2,
    when,
)

_NAN_BITS = 0x7FC00000


@dataclass(frozen=True)
class _Routed(ABC):
    shader: Shader
    slots: int

    @property
    def name(self) -> str:
        return self.shader.name

    def program(self) -> Program:
        with enclosed(self._enclose):
            program: Program = self.shader.program()
        return program

    @abstractmethod
    def _enclose(self, b: Builder) -> AbstractContextManager[None]: ...

    def _redirect(self, b: Builder, pair_of: Callable[[Value], Value]) -> None:
        def place(name: str, token: Value) -> Value:
            return place_of(b, name, pair_of(token), self.slots)

        b.redirect(x_row_stride=partial(place, "x"), y_row_stride=partial(place, "y"))


@dataclass(frozen=True)
class RoutedPrePass(_Routed):
    """The grid's x axis counts the pairs. If `seated`, each is prepared in its seat."""

    seated: bool

    @contextmanager
    def _enclose(self, b: Builder) -> Iterator[None]:
        pair, part, z = b.workgroup
        self._redirect(b, lambda _: pair)
        if self.seated:
            b.workgroup = b.buffer("groups", u32)[b.param("seats_at") + pair], part, z
        yield


@dataclass(frozen=True)
class RoutedProduct(_Routed):
    """The grid is (row blocks, token blocks, splits), so an expert's workgroups run together.

    A block of one token is a pair, and larger ones come from `group`. Each bank's dispatch sees
    them all and works on its own; the first also fills with NaN those that no bank has.
    """

    shader: Product
    sharing: int  # pairs to a prepared token, for a kernel that gathers those
    route: RouteKernel | None = None  # which each subgroup then does, as far as its pair's slot

    @contextmanager
    def _enclose(self, b: Builder) -> Iterator[None]:
        kernel, y = self.shader.kernel, self.shader.operands.y
        row_block, block, split = b.workgroup
        b.workgroup = block, row_block, split
        if kernel.block_m == 1:
            expert = self._expert_of(b, block, row_block | split)
            self._redirect(b, lambda _: block)
        else:
            groups, pairs_at = b.buffer("groups", u32), b.param("pairs_at")
            expert, end = groups.view(u32x2)[block]
            b.fix(m=end)
            self._redirect(b, lambda seat: groups[pairs_at + seat])
            b.redirect(prepared_token=lambda seat: groups[pairs_at + seat] // self.sharing)
        in_bank = expert - b.param("first_expert")
        b.shift(w=in_bank * b.param("w_pitch"))
        if y.bias:
            _shift_bias(b, expert)
        with when(in_bank < b.param("bank")):
            yield
        with when(expert.eq(b.param("experts")) & b.param("first_expert").eq(0)):
            writer = OutputWriter(b, Output(y.dtype, stores_halves=y.stores_halves))
            with loop(b.invocation, kernel.block_m * kernel.block_n, kernel.invocations) as at:
                token, row = divmod(at, kernel.block_n)
                writer.write(
                    block * kernel.block_m + token, row_block * kernel.block_n + row, _nan()
                )

    def _expert_of(self, b: Builder, pair: Value, part: Value) -> Value:
        if not self.route:
            return expert_of(b, pair, self.slots)
        token, slot = divmod(pair, self.slots)
        writes = (part | slot | b.subgroup).eq(0)
        return subgroup_shuffle(self.route.in_a_subgroup(b, token, slot + 1, writes), slot)


@dataclass(frozen=True)
class SummedProduct(_Routed):
    """A workgroup serves all slots of a token: its groups along K take the slots in turn.

    The grid is (tokens, row blocks, 1), and there is one bank.
    """

    shader: Product

    @contextmanager
    def _enclose(self, b: Builder) -> Iterator[None]:
        kernel = self.shader.kernel
        assert isinstance(kernel, Kernel)
        pair = b.workgroup[0] * self.slots + kernel.k_group(b) % self.slots
        expert, last = expert_of(b, pair, self.slots), b.param("experts") - 1
        share = b.buffer("shares", f32)[b.param("shares_offset") + pair]
        b.shift(w=minimum(expert, last) * b.param("w_pitch"))
        b.fix(share=select(expert <= last, share, _nan()).bitcast(u32))
        b.redirect(x_row_stride=lambda _: place_of(b, "x", pair, self.slots))
        yield


@dataclass(frozen=True)
class RoutedAddSplits(_Routed):
    """Its tokens are the pairs."""

    shader: AddSplits

    @contextmanager
    def _enclose(self, b: Builder) -> Iterator[None]:
        self._redirect(b, lambda pair: pair)
        if self.shader.y.bias:
            expert = expert_of(b, b.workgroup[1], self.slots)
            _shift_bias(b, minimum(expert, b.param("experts") - 1))
        yield


def _shift_bias(b: Builder, expert: Value) -> None:
    b.fix(bias_offset=b.param("bias_offset") + expert * b.param("bias_row_stride"))


def _nan() -> Value:
    return opaque(_NAN_BITS).bitcast(f32)  # WGSL refuses it as a constant
