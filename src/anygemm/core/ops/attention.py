"""y = softmax(scale · q kᵀ) v, over given keys and values or over a paged cache."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, Literal, NamedTuple

import numpy as np

from anygemm.core.errors import ArgumentError
from anygemm.core.op import BOOL, F16, F32, I32, Array, Arrays, Precision, Rng, Shape, TensorSpec
from anygemm.core.ops import q8_0_cache
from anygemm.core.views import View

PAGE = 64  # positions
HEADER = 4  # the numbers before the pages in a row of a page table
MOST_HEAD_SIZE = 512

CacheFormat = Literal["f16", "q8_0"]


def cache_spec(pages: int, kv_heads: int, size: int, format: CacheFormat = "f16") -> TensorSpec:
    """A layer's cache: [pages, keys and values, heads], and then a head's `PAGE` positions.

    In q8_0 those are words: every position's int8 codes, and then every position's f16 scales,
    one for 32 codes, filled up to a whole word.
    """
    if format == "f16":
        return TensorSpec(View.contiguous((pages, 2, kv_heads, PAGE, size)), F16)
    words = PAGE * (size // 4 + -(-size // 64))
    return TensorSpec(View.contiguous((pages, 2, kv_heads, words)), I32)


class TokenRun(NamedTuple):
    """Neighbouring tokens of a pass, at consecutive positions of one sequence."""

    start: int
    tokens: int
    pages: Sequence[int]  # the sequence's, in order; padding has none


class PassShape(NamedTuple):
    """All that a recording knows of a pass; the rest is in its page table.

    That has a row for each run: its first token, its count of tokens, its first position, the
    length of its sequence, and then its pages. The rows of chunks come before those of single
    tokens, and after the rows comes each token's row. Padding is a run of a sequence of length 0.
    """

    tokens: int
    chunks: int  # rows; with none, token i has row i
    singles: int  # rows
    depth: int  # no sequence is longer

    @property
    def row_length(self) -> int:
        return HEADER + -(-self.depth // PAGE)

    @property
    def rows_end(self) -> int:
        return (self.chunks + self.singles) * self.row_length

    @property
    def table_spec(self) -> TensorSpec:
        return TensorSpec(View.contiguous((self.rows_end + self.tokens,)), I32)

    def page_table(self, runs: Sequence[TokenRun]) -> Array:
        """For runs in the order of their tokens. The tokens that are left over are padding."""
        table, end = np.zeros(self.rows_end + self.tokens, I32), self.rows_end
        spare, length = self.tokens - sum(run.tokens for run in runs), self.row_length
        padding = [TokenRun(0, spare, ())] if self.chunks else [TokenRun(0, 1, ())] * spare
        chunk_rows, single_rows = iter(range(self.chunks)), iter(range(self.chunks, end // length))
        first = 0
        for start, count, pages in (*runs, *padding):
            row = next(chunk_rows if self.chunks and (count > 1 or not pages) else single_rows)
            numbers = first, count, start, start + count if pages else 0, *pages
            table[row * length : row * length + len(numbers)] = numbers
            table[end + first : end + first + count] = row
            first += count
        return table


@dataclass(frozen=True)
class Contiguous:
    """k and v are all there is. Operands are [batch, tokens, heads, size], with any strides."""

    start: int = 0  # the first query's position among the keys


@dataclass(frozen=True)
class Paged:
    """k and v, if given, are appended to the cache first. Operands are [tokens, heads, size].

    A query, key or value beyond the range of f16 gives NaN. Pages that lie wholly before a run's
    window are never read.
    """

    cache: TensorSpec  # a `cache_spec`; state, if there is something to append
    page_table: TensorSpec
    shape: PassShape

    @property
    def format(self) -> CacheFormat:
        return "f16" if self.cache.dtype == F16 else "q8_0"


@dataclass(frozen=True)
class Causal:
    """A token sees its own position and those before."""


@dataclass(frozen=True)
class Window:
    """A token sees the last `size` positions, its own among them."""

    size: int


@dataclass(frozen=True)
class MaskTensor:
    """The operand "mask": true where a key is seen, or floats that are added to the scores."""

    spec: TensorSpec  # q's shape, with positions in place of its last axis
    within: Causal | Window | None = None


@dataclass(frozen=True)
class HeadNorm:
    """An RMS norm of each head of q and of k, by the weights "q_norm" and "k_norm"."""

    q: TensorSpec  # [size]
    k: TensorSpec | None
    epsilon: float
    values: bool = False  # v is normed too, with no weight


@dataclass(frozen=True)
class Temperature:
    """q is multiplied by 1 + scale · ln(1 + ⌊position / interval⌋)."""

    scale: float
    interval: int


@dataclass(frozen=True)
class Rope:
    """Turns the first `span` elements of each head of q and k, after their norm."""

    table: TensorSpec  # the operand "rope": [positions, span], a cosine and a sine for each pair
    adjacent: bool  # neighbours turn together; else an element and the one half a span further

    @property
    def span(self) -> int:
        return self.table.view.shape[1]


@dataclass(frozen=True)
class Attention:
    """Neighbouring heads of q share a head of k and v. A token that sees nothing gives zeros."""

    q: TensorSpec
    k: TensorSpec | None  # without k and v, a cache is read as it is
    v: TensorSpec | None
    y: TensorSpec
    kv: Contiguous | Paged = Contiguous()
    mask: Causal | Window | MaskTensor | None = None
    scale: float | None = None  # 1 / √size unless given
    softcap: float | None = None  # scores become softcap · tanh(score / softcap), before the mask
    sinks: TensorSpec | None = None  # [heads]: one more score, which has no value
    norm: HeadNorm | None = None
    rope: Rope | None = None
    temperature: Temperature | None = None
    gate: TensorSpec | None = None  # of y's shape; y is multiplied by its sigmoid
    precision: Precision = "f32"  # unless it is f32, operands may be rounded to f16

    def __post_init__(self) -> None:
        paged, q, y = isinstance(self.kv, Paged), self.q.view.shape, self.y.view.shape
        if bool(self.k) != bool(self.v) or not (paged or self.k):
            raise ArgumentError("Attention needs both k and v, or a cache and neither.")
        k, v = (it.view.shape if it else (q[0], self.kv_heads, q[-1]) for it in (self.k, self.v))
        if not (
            len(q) == len(k) == (3 if paged else 4)
            and (k[0], k[-1], k[:-1], y) == (q[0], q[-1], v[:-1], (*q[:-1], v[-1]))
            and 0 not in (*q, *v)
            and q[-2] % k[-2] == 0
        ):
            raise ArgumentError(f"Attention cannot take q {q}, k {k} and v {v} into {y}.")
        if max(q[-1], v[-1]) > MOST_HEAD_SIZE or (paged and (q[-1] % 8 or k != v)):
            raise ArgumentError(
                f"Attention takes heads of up to {MOST_HEAD_SIZE} elements, and in a cache one "
                f"multiple of 8 for keys and values. These have {k[-1]} and {v[-1]}."
            )
        if isinstance(self.kv, Paged):
            held = self.kv.cache.view.shape
            if held != cache_spec(held[0], k[1], k[2], self.kv.format).view.shape:
                raise ArgumentError(f"A cache of shape {held} does not hold keys of shape {k}.")
        elif self.norm or self.rope or self.temperature or self.gate:
            raise ArgumentError("Attention norms, turns and gates only in a cache that it appends.")
        if self.norm and bool(self.norm.k) != bool(self.k):
            raise ArgumentError("A norm has a weight for k if, and only if, there is a k.")
        if self.gate and self.gate.view.shape != y:
            raise ArgumentError(f"A gate of shape {self.gate.view.shape} does not fit y {y}.")
        if self.rope and (self.rope.span % 2 or not 0 < self.rope.span <= q[-1]):
            raise ArgumentError(f"Rope cannot turn {self.rope.span} of a head's {q[-1]} elements.")
        if isinstance(self.mask, MaskTensor):
            found = self.mask.spec.view.shape
            if found[:-1] != q[:-1] or not (paged or found[-1] == k[1]):
                raise ArgumentError(f"A mask of shape {found} does not fit q {q} and k {k}.")
        if self.depth < 1 or (isinstance(self.kv, Contiguous) and self.kv.start < 0):
            raise ArgumentError("A window needs a positive size, and no position is negative.")

    @property
    def inputs(self) -> dict[str, TensorSpec]:
        specs = {"q": self.q, "k": self.k, "v": self.v, "gate": self.gate}
        if isinstance(self.kv, Paged):
            specs |= {"cache": self.kv.cache, "page_table": self.kv.page_table}
        if isinstance(self.mask, MaskTensor):
            specs["mask"] = self.mask.spec
        if self.sinks:
            specs["sinks"] = self.sinks
        if self.norm:
            specs |= {"q_norm": self.norm.q, "k_norm": self.norm.k}
        if self.rope:
            specs["rope"] = self.rope.table
        return {name: spec for name, spec in specs.items() if spec}

    @property
    def outputs(self) -> dict[str, TensorSpec]:
        appended = {"cache": self.kv.cache} if isinstance(self.kv, Paged) and self.k else {}
        return {"y": self.y} | appended

    @property
    def batch(self) -> int:
        return prod(self.q.view.shape[:-3])

    @property
    def tokens(self) -> int:
        return self.q.view.shape[-3]

    @property
    def heads(self) -> int:
        return self.q.view.shape[-2]

    @property
    def kv_heads(self) -> int:
        if isinstance(self.kv, Paged) and not self.k:
            return self.kv.cache.view.shape[2]
        return self.inputs["k"].view.shape[-2]

    @property
    def size(self) -> int:
        return self.q.view.shape[-1]

    @property
    def value_size(self) -> int:
        return self.y.view.shape[-1]

    @property
    def length(self) -> int:
        """The most positions that a sequence has."""
        kv = self.kv
        return kv.shape.depth if isinstance(kv, Paged) else self.inputs["k"].view.shape[1]

    @property
    def key_format(self) -> str:
        if isinstance(self.kv, Paged):
            return self.kv.format
        return "f16" if self.inputs["k"].dtype == F16 else "f32"

    @property
    def lies_along_positions(self) -> bool:
        """Whether keys and values are contiguous there, in aligned fours."""
        views = [it.view for it in (self.k, self.v) if it and isinstance(self.kv, Contiguous)]
        return bool(views) and all(
            step == 1 and not any(it % 4 for it in (self.length, offset, batch, *others))
            for _, (batch, step, *others), offset in views
        )

    @property
    def allows_f16(self) -> bool:
        """Whether queries, keys, values and weights may be rounded to it."""
        is_exact = self.precision == "f32" and isinstance(self.kv, Contiguous)
        return not (is_exact and any(self.inputs[name].dtype != F16 for name in "qkv"))

    @property
    def band(self) -> Causal | Window | None:
        """The part of the mask that follows from positions."""
        return self.mask.within if isinstance(self.mask, MaskTensor) else self.mask

    @property
    def depth(self) -> int:
        """The most positions that a token sees."""
        return min(self.length, self.band.size) if isinstance(self.band, Window) else self.length

    @property
    def factor(self) -> float:
        return self.size**-0.5 if self.scale is None else self.scale

    @property
    def work(self) -> int:
        return self.batch * self.tokens * self.depth * self.heads * (self.size + self.value_size)

    def summary(self) -> str:
        kind = "paged" if isinstance(self.kv, Paged) else self.key_format
        return (
            f"attention of {self.batch * self.tokens} tokens over {self.depth} {kind} positions, "
            f"{self.heads} heads on {self.kv_heads} of size {self.size}"
        )

    def miniature(self, config: Any) -> "Attention":
        """Deep enough for a second iteration of the kernel's main loop."""
        kv, mask, rope, depth = self.kv, self.mask, self.rope, config.turn + PAGE + 9
        depth += -depth % 4 * self.lies_along_positions
        if isinstance(kv, Paged):
            singles, tokens = min(kv.shape.singles, 1), 39 if kv.shape.tokens > 16 else 11
            shape = (
                PassShape(tokens, 2, singles, depth)
                if kv.shape.chunks
                else PassShape(3, 0, 3, depth)
            )
            pages = 2 * -(-depth // PAGE)
            cache = cache_spec(pages, self.kv_heads, self.size, kv.format)
            kv = Paged(cache, shape.table_spec, shape)
            queries: Shape = (shape.tokens,)
            keys = queries
        else:
            kv, queries, keys = Contiguous(depth - 19), (2, 19), (2, depth)
        if isinstance(mask, MaskTensor):
            mask = replace(mask, spec=_resized(mask.spec, (*queries, self.heads, depth)))
        q, y = (_resized(it, (*queries, *it.view.shape[-2:])) for it in (self.q, self.y))
        k, v = (it and _resized(it, (*keys, *it.view.shape[-2:])) for it in (self.k, self.v))
        if k and v and self.lies_along_positions:
            k, v = (it._replace(view=_along_positions(it.view.shape)) for it in (k, v))
        gate = self.gate and _resized(self.gate, y.view.shape)
        rope = rope and replace(rope, table=_resized(rope.table, (depth, rope.span)))
        return replace(self, q=q, k=k, v=v, y=y, kv=kv, mask=mask, rope=rope, gate=gate)

    def example(self, rng: Rng) -> Arrays:
        """Sequences as deep as the cache and the rope's table allow, on shuffled pages."""
        if not isinstance(self.kv, Paged):
            return {}
        shape, free = self.kv.shape, rng.permutation(self.kv.cache.view.shape[0]).tolist()
        depth = min(shape.depth, self.rope.table.view.shape[0]) if self.rope else shape.depth
        counts = [shape.tokens - shape.singles] * bool(shape.chunks) + [1] * shape.singles
        runs: list[TokenRun] = []
        for count in counts:
            length = min(depth - len(runs), len(free) * PAGE)
            if length < count:
                break
            runs.append(
                TokenRun(length - count, count, [free.pop() for _ in range(-(-length // PAGE))])
            )
        arrays = {"page_table": shape.page_table(runs)}
        if self.kv.format == "q8_0":
            lines = rng.standard_normal((*self.kv.cache.view.shape[:3], PAGE, self.size), F32)
            arrays["cache"] = q8_0_cache.encoded(lines)
        return arrays

    def reference(self, arrays: Arrays) -> dict[str, Array]:
        y, mask = np.zeros(self.y.view.shape), arrays.get("mask")
        if isinstance(self.kv, Contiguous):
            positions = self.kv.start + np.arange(self.tokens)
            for i, (q, k, v) in enumerate(zip(*(arrays[name] for name in "qkv"), strict=True)):
                y[i] = self._attended(q, k, v, positions, None if mask is None else mask[i], arrays)
            return {"y": y}
        is_f16 = self.kv.format == "f16"
        cache = arrays["cache"]
        cache = cache.copy() if is_f16 else q8_0_cache.decoded(cache, PAGE, self.size)
        for tokens, positions, pages in _runs(self.kv.shape, arrays["page_table"]):
            if self.k:
                new = np.stack([self._turned(it, arrays, tokens, positions) for it in "kv"], axis=1)
                new = new.astype(F16) if is_f16 else q8_0_cache.rounded(new)
                cache[pages[positions // PAGE], :, :, positions % PAGE] = new
            q, held = self._turned("q", arrays, tokens, positions), np.arange(positions[-1] + 1)
            k, v = cache[pages[held // PAGE], :, :, held % PAGE].swapaxes(0, 1)
            own = None if mask is None else mask[tokens, :, : len(held)]
            y[tokens] = self._attended(q, k, v, positions, own, arrays)
        if self.gate:
            y /= 1 + np.exp(-arrays["gate"])
        # Codes that lie near a tie may differ, so they are judged only through y.
        return {"y": y, "cache": cache} if self.k and is_f16 else {"y": y}

    def tolerance(self, arrays: Arrays, precision: Precision) -> float:
        """It grows with the scores, since their errors pass through an exponential."""
        narrowed = precision != "f32" or self.allows_f16
        spread = abs(self.factor) * self.size**0.5 * (2 if self.rope else 1)
        bound = 4e-2 if self.key_format == "q8_0" else 1e-2 if narrowed else 1e-4
        return float(bound * max(1, spread))

    def _turned(self, name: str, arrays: Arrays, tokens: slice, positions: Array) -> Array:
        x = arrays[name][tokens].copy()
        if self.norm and (name != "v" or self.norm.values):
            x /= np.sqrt((x * x).mean(-1, keepdims=True) + self.norm.epsilon)
            x *= arrays.get(f"{name}_norm", 1)
        if self.temperature and name == "q":
            steps = positions[:, None, None] // self.temperature.interval
            x *= 1 + self.temperature.scale * np.log1p(steps)
        if self.rope and name != "v":
            span, turns = self.rope.span, arrays["rope"][positions, None]
            halves = np.arange(span).reshape(2, -1)
            real, imaginary = np.arange(span).reshape(-1, 2).T if self.rope.adjacent else halves
            z = (x[..., real] + 1j * x[..., imaginary]) * (turns[..., ::2] + 1j * turns[..., 1::2])
            x[..., real], x[..., imaginary] = z.real, z.imag
        return x

    def _attended(
        self, q: Array, k: Array, v: Array, positions: Array, mask: Array | None, arrays: Arrays
    ) -> Array:
        """One sequence. Scores are [heads, tokens, positions]."""
        k, v = (it.swapaxes(0, 1).repeat(self.heads // self.kv_heads, axis=0) for it in (k, v))
        scores = q.swapaxes(0, 1) @ k.swapaxes(1, 2) * self.factor
        if self.softcap:
            scores = self.softcap * np.tanh(scores / self.softcap)
        if mask is not None:
            scores += (np.where(mask, 0, -np.inf) if mask.dtype == BOOL else mask).swapaxes(0, 1)
        if self.band:
            age = positions[:, None] - np.arange(k.shape[1])
            oldest = self.band.size if isinstance(self.band, Window) else np.inf
            scores[:, (age < 0) | (age >= oldest)] = -np.inf
        sinks = arrays["sinks"][:, None, None] if self.sinks else np.finfo(float).min
        row_max = np.maximum(scores.max(-1, keepdims=True), sinks)
        weights = np.exp(scores - row_max)
        weights /= weights.sum(-1, keepdims=True) + np.exp(sinks - row_max)
        y: Array = (weights @ v).swapaxes(0, 1)
        return y


def _runs(shape: PassShape, table: Array) -> Iterator[tuple[slice, Array, Array]]:
    """The tokens, positions and pages of each run but padding."""
    for row in table[: shape.rows_end].reshape(-1, shape.row_length):
        first, count, start, length = row[:HEADER]
        if length:
            yield slice(first, first + count), start + np.arange(count), row[HEADER:]


def _along_positions(shape: Shape) -> View:
    batch, positions, heads, size = shape
    return View.contiguous((batch, heads, size, positions)).permuted(0, 3, 1, 2)


def _resized(spec: TensorSpec, shape: Shape) -> TensorSpec:
    """Of another shape, and aligned as it was."""
    view = spec.view
    strides = [view.strides[-1] if 0 <= view.strides[-1] <= 4 else 2]
    for size, stride in zip(shape[:0:-1], view.strides[-2::-1], strict=True):
        strides.insert(0, -(-size * max(strides[0], 1) // 8) * 8 + stride % 8)
    return spec._replace(view=View(shape, tuple(strides), view.offset % 8))
