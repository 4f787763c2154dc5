"""Activations as the matrix kernels read them: scaled, f16, and in the weights' order of K.

Octets of 16 bytes lie as [token block][K tile][octet of the run][token][lane], so what a workgroup
needs next is one contiguous stretch. Exponents follow, a word each, as [token][part]. A
*part* is the K tiles whose numbers leave one remainder; more parts spread the pre-pass wider.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from anygemm.formats.base import Format
from anygemm.formats.quads import narrow_pairs
from anygemm.kernels.matmul.parts.weights import RunPlace
from anygemm.lang import Builder, Index, Value, minimum, typed, u32, u32x4, vector
from anygemm.lang.tables import lookup


def narrow_octet(octet: Sequence[Value], factor: Value) -> Value:
    """Eight f32 times a factor, as a u32x4 of f16 in the order that weights are decoded in."""
    scaled = [value * factor for value in octet]
    pairs = narrow_pairs(scaled[:4]) + narrow_pairs(scaled[4:])
    return vector([pair.bitcast(u32) for pair in pairs])


@dataclass(frozen=True)
class PreparedOrder:
    format: Format
    tokens: int  # in a token block
    lanes: int
    parts: int = 1

    @property
    def octet_stride(self) -> int:
        return self.tokens * self.lanes

    @property
    def k_tile_stride(self) -> int:
        return len(self.format.octets) * self.octet_stride

    @property
    def k_tile_octets(self) -> int:
        """Of one token."""
        return len(self.format.octets) * self.lanes

    def place(self, item: Value) -> tuple[Value, Value, Value]:
        """The K tile, octet and lane of a token's octets, counted in this order."""
        return (
            item // self.k_tile_octets,
            item // self.lanes % len(self.format.octets),
            item % self.lanes,
        )

    def first_k(self, k_tile: Value, octet: Value, lane: Value) -> Value:
        run = RunPlace.of(self.format, k_tile, self.lanes, lane)
        return run.first_k(self.format) + lookup(self.format.octets, octet)

    def at(self, token: Value, k_tiles: Value, k_tile: Value, octet: Value, lane: Value) -> Value:
        block, own = divmod(token, self.tokens)
        return self.k_tile_start(block, k_tiles, k_tile) + self.within_k_tile(octet, own, lane)

    def k_tile_start(self, block: Value, k_tiles: Value, k_tile: Value) -> Value:
        return (block * k_tiles + k_tile) * self.k_tile_stride

    def within_k_tile(self, octet: Index, token: Index, lane: Index) -> Index:
        return token * self.lanes + lane + octet * self.octet_stride

    def scales_at(self, m: int, k_tiles: int) -> int:
        """In words."""
        return -(-m // self.tokens) * k_tiles * self.k_tile_stride * 4

    def nbytes(self, m: int, k_tiles: int) -> int:
        return 4 * (self.scales_at(m, k_tiles) + m * self.parts)


class PreparedReader:
    """The buffer `prepared`, for the token block that the grid's x axis names.

    Tokens past M hold anything. That is harmless: each only reaches its own, unwritten, results.
    Where `prepared_token` is redirected, the block is gathered from the tokens that it gives.
    """

    def __init__(self, b: Builder, order: PreparedOrder) -> None:
        self.order = order
        self.octets = b.buffer("prepared", u32x4)
        self._block, self._k_tiles = b.workgroup[0], b.param("k_tiles")
        self._exponents_at = b.param("x_scales")
        self.first_token, self.last_token = self._block * order.tokens, b.param("m") - 1
        self._source = b.redirection("prepared_token")
        self.gathers = bool(self._source)

    def k_tile_start(self, k_tile: Value) -> Value:
        block = typed(0, u32) if self._source else self._block
        return self.order.k_tile_start(block, self._k_tiles, k_tile)

    def token_at(self, token: Value) -> Value:
        """What stands for a token of the block, in `within_k_tile`."""
        if not self._source:
            return token
        source = self._source(minimum(self.first_token + token, self.last_token))
        block, own = divmod(source, self.order.tokens)
        return block * self._k_tiles * (self.order.k_tile_stride // self.order.lanes) + own

    def item_at(self, item: Value) -> Value:
        """The same for an octet, counted from the start of a K tile."""
        token = item // self.order.lanes % self.order.tokens
        return item + (self.token_at(token) - token) * self.order.lanes

    def exponent(self, token: Value, part: Index = 0) -> Value:
        first = self._first_exponent(token)
        return self.octets.view(u32)[self._exponents_at + (first + part)]

    def exponents(self, token: Value) -> list[Value]:
        """Those of every part."""
        first, parts = self._exponents_at + self._first_exponent(token), self.order.parts
        if parts % 4:
            return [self.octets.view(u32)[first + it] for it in range(parts)]
        return [word for it in range(parts // 4) for word in self.octets[(first >> 2) + it]]

    def _first_exponent(self, token: Value) -> Value:
        token = minimum(token, self.last_token)
        return (self._source(token) if self._source else token) * self.order.parts
