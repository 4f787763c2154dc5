"""What each kind of layer keeps, and how much of it some sequences need."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from anygemm.core.op import TensorSpec
from anygemm.core.ops.attention import PAGE, CacheFormat, cache_spec
from anygemm.core.ops.delta_net import state_spec

FULL, SLIDING, STATES = KINDS = range(3)
"""Layers of a kind share their page numbers and their table. A state counts as one page."""


class LayerShape(NamedTuple):
    """An attention layer."""

    kv_heads: int
    size: int
    window: int | None = None  # the positions that a token sees, its own among them
    format: CacheFormat = "f16"

    @property
    def kind(self) -> int:
        return SLIDING if self.window else FULL

    @property
    def page_bytes(self) -> int:
        return _bytes(self.spec(1))

    def spec(self, pages: int) -> TensorSpec:
        return cache_spec(pages, self.kv_heads, self.size, self.format)


class Recurrent(NamedTuple):
    """A delta-net layer."""

    heads: int  # of values
    size: int
    taps: int

    @property
    def kind(self) -> int:
        return STATES

    @property
    def page_bytes(self) -> int:
        return _bytes(self.spec(1))

    def spec(self, pages: int) -> TensorSpec:
        return state_spec(pages, *self)


Layer = LayerShape | Recurrent


def widest_window(layers: Sequence[Layer]) -> int:
    return max((it.window or 0 for it in layers if isinstance(it, LayerShape)), default=0)


def pages_for(length: int) -> int:
    return -(-length // PAGE)


def pages_needed(window: int, lengths: Sequence[int], chunk: int) -> list[int]:
    """Of each kind, for sequences of these lengths in passes of up to `chunk` tokens.

    Each has room for one snapshot or for drafts, beside its present state and window.
    """
    full = sum(map(pages_for, lengths))
    windows = sum(min(pages_for(it), pages_for(window) + 2) for it in lengths)
    sliding = min(2 * windows + pages_for(chunk), full + len(lengths))
    return [full, sliding, 2 * len(lengths) + 1]


def layer_bytes(layers: Sequence[Layer], lengths: Sequence[int], chunk: int) -> list[int]:
    """What `KvCache.reserve` takes for each layer."""
    pages = pages_needed(widest_window(layers), lengths, chunk)
    return [pages[it.kind] * it.page_bytes for it in layers]


def _bytes(spec: TensorSpec) -> int:
    return prod(spec.view.shape) * spec.dtype.itemsize
