"""`route`: each token's largest logits, and their softmax. It needs nothing of the device.

A workgroup serves a token. Each invocation finds an expert's rank by counting those ahead of it,
so there are two barriers however many are chosen.
"""

from dataclasses import dataclass

from anygemm.core.ops.matmul import FloatType
from anygemm.kernels.matmul.parts.activations import read_element
from anygemm.lang import (
    Builder,
    Program,
    Value,
    Var,
    barrier,
    exp,
    f32,
    loop,
    minimum,
    select,
    typed,
    u32,
    when,
)

_INVOCATIONS = 128
_UNROLLED = 32


@dataclass(frozen=True)
class RouteKernel:
    """The grid is (tokens, 1, 1)."""

    name = "route"
    experts: int
    slots: int
    dtype: FloatType
    scaled: bool
    f16_subnormals: bool

    @property
    def _padded(self) -> int:
        return -(-self.experts // _UNROLLED) * _UNROLLED

    @property
    def shared_bytes(self) -> int:
        return 4 * (self._padded + 2 * self.slots)

    def program(self) -> Program:
        with Builder(self.name, _INVOCATIONS, f16_subnormals=self.f16_subnormals) as b:
            logits, token = b.buffer("logits", u32), b.workgroup[0]
            ids, shares = (b.buffer(it, u32, writable=True) for it in ("ids", "shares"))
            keys = b.shared("keys", u32, self._padded)
            chosen, top = b.shared("chosen", u32, self.slots), b.shared("top", f32, self.slots)
            row = b.param("logits_offset") + token * b.param("logits_row_stride")
            with loop(b.invocation, self._padded, _INVOCATIONS) as expert:
                at = row + minimum(expert, self.experts - 1) * b.param("logits_column_stride")
                key = _key(read_element(b, logits, self.dtype, at))
                keys[expert] = select(expert < self.experts, key, 0)
            barrier()
            with loop(b.invocation, self.experts, _INVOCATIONS) as expert:
                key, rank = keys[expert], Var(typed(0, u32))
                with loop(0, self._padded, _UNROLLED) as first:
                    for other in (first + i for i in range(_UNROLLED)):
                        is_ahead = keys[other] > select(other < expert, key - 1, key)
                        rank.value += select(is_ahead, typed(1, u32), 0)
                with when(rank.value < self.slots):
                    chosen[rank.value], top[rank.value] = expert, _logit(key)
            barrier()
            with loop(b.invocation, self.slots, _INVOCATIONS) as slot:
                first, *others = (exp(top[i] - top[0]) for i in range(self.slots))
                share = exp(top[slot] - top[0]) / sum(others, first)
                if self.scaled:
                    share *= b.buffer("scales", f32)[chosen[slot]]
                at = token * self.slots + slot
                ids[b.param("ids_offset") + at] = chosen[slot]
                shares[b.param("shares_offset") + at] = share.bitcast(u32)
        return b.program


def _key(logit: Value) -> Value:
    """Above 0 and ordered as the logits are. NaN comes first, so that it reaches the result."""
    bits = logit.bitcast(u32)
    size = bits & 0x7FFFFFFF
    is_negative = bits.ne(size) & (size <= 0x7F800000)
    return select(is_negative, 0x80000000 - size, size + 0x80000000)


def _logit(key: Value) -> Value:
    return select(key < 0x80000000, 0 - key, key - 0x80000000).bitcast(f32)
