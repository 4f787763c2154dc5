"""Where a token's place, its heads, and a layer's keys and values lie."""

from dataclasses import dataclass

from anygemm.lang import Builder, Index, Value, u32x2


@dataclass(frozen=True)
class Heads:
    """A token's row of `qkv` is its query heads, then its key heads, then its value heads.

    A layer's `cache` is f16, as [slot][keys, then values][head][position][size].
    """

    queries: int
    keys: int
    size: int

    @property
    def group(self) -> int:
        """The query heads that share a key head."""
        return self.queries // self.keys

    @property
    def count(self) -> int:
        return self.queries + 2 * self.keys

    def work(self, tokens: int, depth: int) -> int:
        """The multiply-adds of attention."""
        return 2 * tokens * depth * self.queries * self.size

    def cache_bytes(self, slots: int, context: int) -> int:
        return 2 * slots * 2 * self.keys * context * self.size

    def line(self, b: Builder, slot: Value, head: Index, position: Index) -> Value:
        """The number of a cached line. Value heads are counted after the key heads."""
        return (slot * (2 * self.keys) + head) * b.param("context") + position


def place_of(b: Builder, token: Index) -> tuple[Value, Value]:
    """A token's slot and position. One at or past the context is padding, and is never cached."""
    slot, position = b.buffer("places", u32x2)[token]
    return slot, position
