"""The gated delta-net: a layer that keeps one matrix a head in place of keys and values."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from anygemm.core.errors import ArgumentError
from anygemm.core.op import F32, I32, Array, Arrays, Precision, Rng, Shape, TensorSpec
from anygemm.core.ops.attention import PassShape
from anygemm.core.views import View

NO_STATE = -1
MOST_SIZE, MOST_TAPS = 256, 8
UNIT_EPSILON = 1e-6  # under the root, where q and k are made unit vectors
INPUTS = ("qkv", "gate", "alpha", "beta", "conv", "a", "dt_bias", "norm", "state", "table")


class StateRun(NamedTuple):
    """Neighbouring tokens of one sequence. No run may read a state that another writes."""

    tokens: int
    source: int  # NO_STATE at the start of a sequence
    target: int  # may be the source
    mark: int = 0  # after so many tokens, fewer than all, the state is also written to `marked`
    marked: int = NO_STATE


ROW = 1 + len(StateRun._fields)


def state_spec(states: int, heads: int, size: int, taps: int) -> TensorSpec:
    """A head's matrix, and then its q, k and v as they entered the convolution, oldest first.

    Heads that share q and k each have a copy, so that no workgroup writes what another reads.
    """
    return TensorSpec(View.contiguous((states, heads, size + 3 * (taps - 1), size)), F32)


def table_length(shape: PassShape) -> int:
    return (shape.chunks + shape.singles) * ROW + shape.tokens


def state_table(shape: PassShape, runs: Sequence[StateRun]) -> Array:
    """A row for each run, which is its first token and its fields: chunks, then single tokens.

    After the rows, each token has a 1 if it is of a chunk. The tokens left over are padding.
    """
    table, first = np.zeros(table_length(shape), I32), 0
    rows, in_chunk = table[: -shape.tokens].reshape(-1, ROW), table[-shape.tokens :]
    chunk_rows, single_rows = iter(range(shape.chunks)), iter(range(shape.chunks, len(rows)))
    for run in runs:
        rows[next(chunk_rows if run.tokens > 1 else single_rows)] = first, *run
        if run.tokens > 1:
            in_chunk[first : first + run.tokens] = 1
        first += run.tokens
    return table


@dataclass(frozen=True)
class DeltaNet:
    """Each token, in each head: S ← decay · S, then S ← S + k ⊗ β (v − Sᵀk), and o = Sᵀq.

    q, k and v are the SiLU of a causal convolution; k is made a unit vector, and q one of length
    1 / √size. Head h takes the q and k of h mod key_heads. β = sigmoid(beta), decay = exp(a ·
    softplus(alpha + dt_bias)), and y = rms_norm(o) · norm · SiLU(gate). Padding gives zeros.
    """

    qkv: TensorSpec  # [tokens, channels]: all q, all k, all v
    gate: TensorSpec  # [tokens, heads · size], as is y
    alpha: TensorSpec  # [tokens, heads], as is beta
    beta: TensorSpec
    conv: TensorSpec  # [channels, taps]; the last tap is the token's own
    a: TensorSpec  # [heads], as is dt_bias
    dt_bias: TensorSpec
    norm: TensorSpec  # [size]
    state: TensorSpec  # as `state_spec` has it
    table: TensorSpec  # as `state_table` has it
    y: TensorSpec
    shape: PassShape
    epsilon: float

    def __post_init__(self) -> None:
        size, taps, key_heads = self.size, self.taps, self.key_heads
        if size % 8 or not (0 < size <= MOST_SIZE and 1 < taps <= MOST_TAPS):
            raise ArgumentError(
                f"A delta-net takes heads of a multiple of 8 up to {MOST_SIZE}, and 2 to "
                f"{MOST_TAPS} taps. This has heads of {size} and {taps} taps."
            )
        if key_heads < 1 or self.heads % key_heads:
            raise ArgumentError(f"A delta-net cannot have {self.heads} heads on {key_heads}.")
        specs = self.inputs | self.outputs
        for name, shape in self._shapes(self.shape, self.heads, key_heads, self.states).items():
            view, dtype = specs[name]
            is_dense = view.strides[-1] == 1 or shape[-1] == 1
            if name in ("conv", "state", "y"):
                is_dense = view.strides == View.contiguous(shape).strides
                is_dense &= name == "conv" or not view.offset
            if view.shape != shape or not is_dense or dtype != (I32 if name == "table" else F32):
                raise ArgumentError(
                    f"A delta-net's {name} must be 32-bit and {shape}, and contiguous. It is "
                    f"{dtype} {view.shape}, with strides {view.strides}."
                )

    def _shapes(
        self, shape: PassShape, heads: int, key_heads: int, states: int
    ) -> dict[str, Shape]:
        channels = (2 * key_heads + heads) * self.size
        return {
            "qkv": (shape.tokens, channels),
            **dict.fromkeys(("gate", "y"), (shape.tokens, heads * self.size)),
            **dict.fromkeys(("alpha", "beta"), (shape.tokens, heads)),
            "conv": (channels, self.taps),
            **dict.fromkeys(("a", "dt_bias"), (heads,)),
            "norm": (self.size,),
            "state": state_spec(states, heads, self.size, self.taps).view.shape,
            "table": (table_length(shape),),
        }

    @property
    def inputs(self) -> dict[str, TensorSpec]:
        return {name: getattr(self, name) for name in INPUTS}

    @property
    def outputs(self) -> dict[str, TensorSpec]:
        return {"y": self.y, "state": self.state}

    @property
    def states(self) -> int:
        return self.state.view.shape[0]

    @property
    def heads(self) -> int:
        return self.a.view.shape[0]

    @property
    def key_heads(self) -> int:
        return (self.qkv.view.shape[-1] // max(self.size, 1) - self.heads) // 2

    @property
    def size(self) -> int:
        return self.norm.view.shape[0]

    @property
    def taps(self) -> int:
        return self.conv.view.shape[-1]

    @property
    def is_aligned(self) -> bool:
        """Whether every row of channels starts at a multiple of four floats."""
        qkv, gate = self.qkv.view, self.gate.view
        starts = (it.offset for it in (qkv, gate, self.conv.view, self.norm.view))
        return not any(it % 4 for it in (*starts, qkv.strides[0], gate.strides[0]))

    @property
    def work(self) -> int:
        return 3 * self.shape.tokens * self.heads * self.size**2

    def summary(self) -> str:
        return (
            f"delta-net of {self.shape.tokens} tokens, {self.heads} heads on {self.key_heads} of "
            f"size {self.size}"
        )

    def miniature(self, config: Any) -> "DeltaNet":
        singles = min(self.shape.singles, 1)
        shape = PassShape(23, 2, singles, 0) if self.shape.chunks else PassShape(2, 0, 2, 0)
        shapes = self._shapes(shape, 2 * self.heads // self.key_heads, 2, 4)
        specs = {
            name: TensorSpec(View.contiguous(it), I32 if name == "table" else F32)
            for name, it in shapes.items()
        }
        specs["norm"] = TensorSpec(View((self.size,), (1,), int(not self.is_aligned)), F32)
        return replace(self, **specs, shape=shape)  # type: ignore[arg-type]

    def example(self, rng: Rng) -> Arrays:
        shape, free = self.shape, rng.permutation(self.states).tolist()
        runs, count = [], shape.tokens - shape.singles
        if shape.chunks and len(free) > 2:
            runs.append(StateRun(count, free.pop(), free.pop(), count // 2, free.pop()))
        runs += [StateRun(1, state, state) for state in free[: shape.singles]]
        state = rng.standard_normal(self.state.view.shape, F32)
        state[:, :, self.size :] = state[:, np.arange(self.heads) % self.key_heads, self.size :]
        a = -rng.uniform(0.01, 0.5, self.heads)
        return {"table": state_table(shape, runs), "state": state, "a": a}

    def reference(self, arrays: Arrays) -> dict[str, Array]:
        heads, size, past = self.heads, self.size, self.taps - 1
        keys = np.arange(heads) % self.key_heads
        parts = np.stack([keys, self.key_heads + keys, 2 * self.key_heads + np.arange(heads)], 1)
        channels = parts[..., None] * size + np.arange(size)  # [heads, q k v, size]
        weights = arrays["conv"][channels].transpose(0, 3, 1, 2)
        decays = np.exp(arrays["a"] * np.logaddexp(0, arrays["alpha"] + arrays["dt_bias"]))
        betas = 1 / (1 + np.exp(-arrays["beta"]))
        states, o = arrays["state"].copy(), np.zeros((self.shape.tokens, heads, size))
        rows = arrays["table"][: -self.shape.tokens].reshape(-1, ROW)
        for first, count, source, target, mark, marked in rows[rows[:, 1] > 0]:
            state = np.zeros(states.shape[1:]) if source == NO_STATE else states[source].copy()
            matrix = state[:, :size]
            for token in range(first, first + count):
                before = state[:, size:].reshape(heads, past, 3, size)
                window = np.concatenate([before, arrays["qkv"][token][channels][:, None]], 1)
                state[:, size:] = window[:, 1:].reshape(heads, -1, size)
                q, k, v = _silu((window * weights).sum(1)).swapaxes(0, 1)
                q, k = (x / np.sqrt((x * x).sum(1, keepdims=True) + UNIT_EPSILON) for x in (q, k))
                matrix *= decays[token, :, None, None]
                delta = betas[token, :, None] * (v - np.einsum("hij,hi->hj", matrix, k))
                matrix += k[:, :, None] * delta[:, None]
                o[token] = np.einsum("hij,hi->hj", matrix, q) / size**0.5
                if token + 1 == first + mark:
                    states[marked] = state
            states[target] = state
        o *= arrays["norm"] / np.sqrt((o * o).mean(-1, keepdims=True) + self.epsilon)
        return {"y": o.reshape(len(o), -1) * _silu(arrays["gate"]), "state": states}

    def tolerance(self, arrays: Arrays, precision: Precision) -> float:
        return 2e-3


def _silu(x: Array) -> Array:
    y: Array = x / (1 + np.exp(-x))
    return y
