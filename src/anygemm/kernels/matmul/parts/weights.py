"""Reading a slab of weights, in any format and layout.

`lanes` lanes work side by side on one row, each on a run of its own; those runs make a *K tile*.
Kernels loop over K tiles, and unroll over the octets of a run.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, reduce
from itertools import islice, pairwise
from operator import and_
from typing import NamedTuple

from anygemm.formats.base import Field, Format, Run
from anygemm.formats.quads import Codes, Quad, Scale
from anygemm.kernels.matmul.parts.codebook import CodebookReader
from anygemm.kernels.matmul.parts.scaling import factor_of
from anygemm.lang import (
    Builder,
    Index,
    Memory,
    Type,
    Value,
    Var,
    loop,
    minimum,
    opaque,
    select,
    u32,
)
from anygemm.lang.tables import lookup
from anygemm.layouts import Packing, Placement


def k_tile_count(format: Format, k: int, lanes: int) -> int:
    return -(-format.blocks(k) * len(format.run_starts) // lanes)


def slab_params(packing: Packing, rows: int, k: int) -> dict[str, int]:
    """The parameters that a `WeightReader` asks for."""
    return {
        "n": rows,
        "blocks": packing.format.blocks(k),
        "block_stride": packing.block_stride(rows),
        "tile_stride": packing.tile_stride(k),
        "w_exponents": packing.exponents_at(rows, k) // 4,
        "w_codebook": packing.codebook_at(rows, k) // 16,
    }


class Row(NamedTuple):
    """The row `first + further`; both lie in the same aligned `group` of rows."""

    first: Value
    further: int = 0
    group: int = 1

    @property
    def number(self) -> Value:
        return self.first + self.further


class RunPlace(NamedTuple):
    """A run's block, which may lie past the end of the row, and which of its runs it is."""

    block: Value
    part: Index

    @staticmethod
    def of(format: Format, k_tile: Value, lanes: int, lane: Index) -> "RunPlace":
        # Spelled out by case, so that the driver sees what does not change from K tile to K tile.
        runs = len(format.run_starts)
        if lanes == runs:
            return RunPlace(k_tile, lane)
        if lanes > runs:
            return RunPlace(k_tile * (lanes // runs) + lane // runs, lane % runs)
        return RunPlace(k_tile // (runs // lanes), k_tile % (runs // lanes) * lanes + lane)

    def first_k(self, format: Format) -> Value:
        return self.block * format.block + lookup(format.run_starts, self.part)


class Decoder:
    """One run of one row. Its scales are decoded once, on first use."""

    def __init__(self, format: Format, run: Run, small: bool = False) -> None:
        self._format, self.run, self._small = format, run, small

    @cached_property
    def _scales(self) -> Sequence[Scale]:
        return self._format.scales(self.run)

    def quads(self, octet: int) -> list[Quad]:
        return [self._format.quad(self.run, self._scales, octet, half) for half in range(2)]

    def offset(self, octet: int) -> Value:
        """That of an octet's group."""
        quad = self.quads(octet)[0]
        assert isinstance(quad, Codes) and quad.scale.offset is not None
        return quad.scale.offset

    def pairs(self, octet: int) -> list[Value]:
        """An octet as four f16x2."""
        return [
            pair
            for it in self.quads(octet)
            for pair in (it.small_pairs() if self._small and isinstance(it, Codes) else it.pairs())
        ]


class WeightReader:
    """The buffer `w`. Tiles past either end read as the last, so nothing needs a branch.

    With `small`, weights come as `small_pairs` if they can, and `exponent` allows for that. Those
    leave out offsets, so a format that has any needs a kernel that `adds_offsets` itself.
    """

    def __init__(
        self,
        b: Builder,
        packing: Packing,
        *,
        writable: bool = False,
        shares_codebook: bool = True,
        small: bool = False,
        adds_offsets: bool = False,
    ) -> None:
        self.packing, self.format = packing, packing.format
        self.keeps_subnormals = b.program.f16_subnormals
        self._feeds_cores = small and self.keeps_subnormals
        shrinks = self._feeds_cores and (adds_offsets or not self.format.has_offsets)
        self.log_shrink = self.format.log_shrink if shrinks else 0
        self.words = b.buffer("w", u32, writable=writable)
        self.rows, self.blocks = b.param("n"), b.param("blocks")
        self._block_stride, self._tile_stride = b.param("block_stride"), b.param("tile_stride")
        self.exponents_at = b.param("w_exponents")
        self.codebook = CodebookReader(b, self.words, self.format.codebook, shares_codebook)

    def decoder(self, part: Index, factor: Value | None = None) -> Decoder:
        """For a run whose words are yet to be loaded."""
        run = Run(part, self.keeps_subnormals, self.codebook.entry, factor, self._feeds_cores)
        return Decoder(self.format, run, small=bool(self.log_shrink))

    def exponent_word(self, row: Value) -> Value:
        return self.words[self.exponents_at + (minimum(row, self.rows - 1) >> 2)]

    @staticmethod
    def exponent_in(word: Value, row: Value) -> Value:
        return word >> (row & 3) * 8 & 0xFF

    def exponent(self, row: Value) -> Value:
        return self.exponent_in(self.exponent_word(row), row) - self.log_shrink

    def load(self, field: Field, row: Row, place: RunPlace) -> list[Value]:
        """A run's piece of a field, as words; a smaller field is the low end of one."""
        piece = self._piece(field, row, place)
        return piece.trimmed(piece.fetch())

    def fetch_runs(self, rows: Sequence[Row], place: RunPlace) -> list[Value]:
        """Load a run of each row, for `decoders_of`. Nothing waits for these words until then."""
        pieces = (self._piece(field, row, place) for row in rows for field in self.format.fields)
        return [word for piece in pieces for word in piece.fetch(by_pointer=True)]

    def decoders_of(
        self,
        words: Sequence[Value],
        rows: Sequence[Row],
        place: RunPlace,
        factors: Sequence[Value | None],
    ) -> list[Decoder]:
        decoders, rest = [self.decoder(place.part, it) for it in factors], iter(words)
        for decoder, row in zip(decoders, rows, strict=True):
            for field in self.format.fields:
                piece = self._piece(field, row, place)
                decoder.run.words[field.name] = piece.trimmed(list(islice(rest, piece.length)))
        return decoders

    def _piece(self, field: Field, row: Row, place: RunPlace) -> "Piece":
        height, placement = self.packing.layout.tile_rows, self.packing.placements[field.name]
        # Rows of one tile share all their arithmetic, and differ by a constant.
        further = row.further * placement.row_stride
        first_row = row.first
        if height % row.group or further % 4:
            first_row, further = row.number, 0
        down = minimum(first_row // height, (self.rows - 1) // height)
        tile = minimum(place.block, self.blocks - 1) * self._block_stride + down * self._tile_stride
        at = self.packing.address(field, tile, first_row, place.part)
        return Piece(self.words, field.size, placement, at, further)


class Piece(NamedTuple):
    """A run's piece of a field, `further` bytes after `at` units of its alignment."""

    words: Memory
    size: int
    placement: Placement
    at: Value
    further: int

    @property
    def length(self) -> int:
        """In words, wherever it starts."""
        unit = self.placement.alignment
        return -(-self.size // 4) + (unit < min(self.size, 4))

    def fetch(self, by_pointer: bool = False) -> list[Value]:
        """Load them. With `by_pointer`, a run's fields share their addresses."""
        at, unit = self.at, self.placement.alignment
        if unit < 4:
            first = at // (4 // unit) + self.further // 4
            return [self.words[first + i] for i in range(self.length)]
        view, start = self.words.view(Type("u32", unit // 4)), min(self.placement.starts) // unit
        steps = [self.further // unit + i for i in range(self.size // unit)]
        loads = (view.at_sum(at - start, start + i) if by_pointer else view[at + i] for i in steps)
        return [word for it in loads for word in it]

    def trimmed(self, words: Sequence[Value]) -> list[Value]:
        """The same, moved down to its first byte."""
        if (unit := self.placement.alignment) >= 4:
            return list(words)
        shift = self.at % (4 // unit) * (8 * unit)
        if self.size == unit:
            return [words[0] >> shift]
        # Two shifts, since one of 32 is undefined.
        return [low >> shift | high << 1 << 31 - shift for low, high in pairwise(words)]


class KRange(NamedTuple):
    first: Value
    stop: Value
    step: int = 1

    @staticmethod
    def of_split(b: Builder) -> "KRange":
        """This workgroup's share of K; the grid's z axis counts the splits."""
        share = b.param("split_k_tiles")
        first = b.workgroup[2] * share
        return KRange(first, minimum(first + share, b.param("k_tiles")))


class KTile:
    """One iteration of a `WeightStream`: a decoder for each row, and the loads that feed them."""

    def __init__(self, stream: "WeightStream", index: Value, following: Value) -> None:
        self._stream = stream
        self.index, self.following = index, following
        self.place = stream.place(index)
        reader = stream.reader
        self.decoders = [reader.decoder(self.place.part, f) for f in stream.factors(index)]
        for field, rows in stream.carried.items():
            for decoder, words in zip(self.decoders, rows, strict=True):
                decoder.run.words[field.name] = [word.value for word in words]

    def fetch_all(self, together: bool = False) -> None:
        """Issue this iteration's loads; `together` holds the decoding back until they are out.

        To save registers, a driver moves each load down to its use, and a K tile then waits for
        memory twice. So the first word to be decoded is made to depend on them all.
        """
        self.fetch(range(len(self._stream.reader.format.octets)))
        if together:
            loaded = [words for decoder in self.decoders for words in decoder.run.words.values()]
            nothing = reduce(and_, (words[0] for words in loaded), opaque(0))
            for decoder in self.decoders:
                name, (first, *rest) = next(iter(decoder.run.words.items()))
                decoder.run.words[name] = [first | nothing, *rest]

    def fetch(self, octets: range) -> None:
        """Issue the loads that fall due while these octets are worked on. Call it before them."""
        stream, reader = self._stream, self._stream.reader
        for field in reader.format.fields:
            if (field.first_octet - stream.prefetch) % len(reader.format.octets) not in octets:
                continue
            for i, row in enumerate(stream.rows):
                if field in stream.carried:
                    loaded = reader.load(field, row, stream.place(self.following))
                    for word, value in zip(stream.carried[field][i], loaded, strict=True):
                        word.value = value
                else:
                    self.decoders[i].run.words[field.name] = reader.load(field, row, self.place)


class WeightStream:
    """A lane's runs of some rows, K tile after K tile, each load issued `prefetch` octets early.

    Making one may pass a barrier, so all of a workgroup must do it together.
    """

    def __init__(
        self,
        reader: WeightReader,
        rows: Sequence[Value | Row],
        lanes: int,
        lane: Index,
        k_tiles: KRange,
        *,
        prefetch: int = 0,
        rescale: bool = False,
    ) -> None:
        self.reader, self._k_tiles = reader, k_tiles
        self.rows = [row if isinstance(row, Row) else Row(row) for row in rows]
        self._lanes, self._lane = lanes, lane
        self.prefetch = min(prefetch, len(reader.format.octets))
        first = self.place(k_tiles.first)
        self.carried = {
            field: [[Var(word) for word in reader.load(field, row, first)] for row in self.rows]
            for field in reader.format.fields
            if field.first_octet < self.prefetch
        }
        self._exponent_words = [reader.exponent_word(row.number) for row in self.rows if rescale]
        reader.codebook.share()  # now, so that its wait overlaps that of the loads above

    def factors(self, k_tile: Value) -> list[Value | None]:
        if not self._exponent_words:
            return [None] * len(self.rows)
        # With nothing prefetched, a wait for the exponents before the loop would hold up the
        # first weights. Their words then depend on the iteration, and are taken apart in it.
        nothing = 0 if self.carried else k_tile & opaque(0)
        return [
            factor_of(self.reader.exponent_in(word | nothing, row.number))
            for word, row in zip(self._exponent_words, self.rows, strict=True)
        ]

    def place(self, k_tile: Value) -> RunPlace:
        return RunPlace.of(self.reader.format, k_tile, self._lanes, self._lane)

    @contextmanager
    def each_k_tile(self) -> Iterator[KTile]:
        k_tiles = self._k_tiles
        with loop(*k_tiles) as index:
            # The last iteration fetches its own K tile again, from the cache, instead of branching.
            yield KTile(
                self,
                index,
                select(index + k_tiles.step < k_tiles.stop, index + k_tiles.step, index),
            )
