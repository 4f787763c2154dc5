"""The IQ2 and IQ3 formats: magnitudes from a codebook of points, and a sign for each weight.

A point is eight weights in IQ2 and four in IQ3. A scale is the block's f16 times a nibble plus a
half, times a power of two. The XXS and XS kinds store seven signs of an octet, whose minus signs
are always even in number. A run is 64 consecutive weights.
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from anygemm.formats.base import Field, Quantised, Run
from anygemm.formats.codebooks import Codebook, gguf_table
from anygemm.formats.quads import EACH_BYTE, Scale, Scaled, bit_field, select_bits
from anygemm.lang import Type, Value, count_ones, f16x2, u32, u32x2

_LOG_GAIN = 24  # read as a subnormal f16, a byte is this much less


def _spread(bits: Value, first: int, place: int) -> Value:
    """Bit `first` at `place` of the low half, and bit `first` + 2 there in the high, among others.

    It takes one multiplication, whose two copies do not meet while `bits` is under 2**14.
    """
    return bits * (1 + (1 << 14) << place - first)


@dataclass(frozen=True, eq=False)
class Signed(Scaled):
    """Four bytes from 1 to 127, negative where the bits of `signs` from `first` on are set."""

    word: Value
    signs: Value  # under 2**14
    first: int
    scale: Scale
    keeps_subnormals: bool

    def signed_bytes(self) -> tuple[Value, int]:
        # The product repeats the signs 7 bits apart, which lands bit i in byte i.
        minus = (self.signs >> self.first & 15) * 0x00204081 & EACH_BYTE
        return (self.word ^ minus * 0xFF) + minus, 0

    def pairs(self) -> list[Value]:
        if not self.keeps_subnormals:
            return super().pairs()
        small = [
            select_bits(0x80008000, _spread(self.signs, self.first + i, 15), source & 0x00FF00FF)
            for i, source in enumerate((self.word, self.word >> 8))
        ]
        return [self.scale.times(pair.bitcast(f16x2), _LOG_GAIN) for pair in small]

    def magnitudes(self) -> list[Value]:
        return [self.scale.magnitude(_LOG_GAIN)] if self.keeps_subnormals else super().magnitudes()


def _codebook(name: str, length: int, entry: Type, gain: int) -> Codebook:
    """A byte a weight. The gain takes the largest near 127, since `pairs` has little range."""
    return Codebook(length, entry, lambda: gguf_table(name) * gain)


def _byte(words: Sequence[Value], index: int) -> Value:
    return words[index // 4] >> index % 4 * 8 & 0xFF


def _eight_signs(word: Value, place: int) -> Value:
    seven = word >> place if place == 25 else word >> place & 0x7F
    return count_ones(seven) * 128 + seven


class _SignedPoints(Quantised):
    run_starts = (0, 64, 128, 192)
    octets = (0, 8, 16, 24, 32, 40, 48, 56)
    log_unit: int
    """The scale's power of two, less the codebook's gain."""

    @abstractmethod
    def nibbles(self, run: Run) -> list[tuple[Value, int]]:
        """The word and place of each of a run's scales."""

    @abstractmethod
    def point(self, run: Run, octet: int, half: int) -> Value:
        """A quad's magnitudes."""

    def signs(self, run: Run, octet: int) -> Value:
        return _byte(run.words["signs"], octet)

    def scales(self, run: Run) -> Sequence[Scale]:
        unit = run.halves(run.words["unit"][0])[0]
        return [
            Scale(bit_field(word, 4, place, -0.5, self.log_unit) * unit)
            for word, place in self.nibbles(run)
        ]

    def quad(self, run: Run, scales: Sequence[Scale], octet: int, half: int) -> Signed:
        point, scale = self.point(run, octet, half), scales[octet * len(scales) // 8]
        return Signed(point, self.signs(run, octet), 4 * half, scale, run.keeps_subnormals)


def _per_run(name: str, size: int, start: int) -> Field:
    return Field(name, size, tuple(start + size * run for run in range(4)))


_UNIT = Field("unit", 2, (0,))


class IQ2_XXS(_SignedPoints):
    """Every 32 weights have a word of indices, and a word of signs with a scale on top."""

    name, log_unit = "IQ2_XXS", -3
    codebook = _codebook(name, 256, u32x2, gain=2)
    fields = (_UNIT, _per_run("codes", 16, 2))
    typical_scales = ((0, 4e-4),)

    def nibbles(self, run: Run) -> list[tuple[Value, int]]:
        return [(word, 28) for word in run.words["codes"][1::2]]

    def point(self, run: Run, octet: int, half: int) -> Value:
        return run.look_up(_byte(run.words["codes"][::2], octet))[half]

    def signs(self, run: Run, octet: int) -> Value:
        return _eight_signs(run.words["codes"][1::2][octet // 4], octet % 4 * 7)


class IQ2_XS(_SignedPoints):
    """An octet has 16 bits: nine of index, then its signs."""

    name, log_unit = "IQ2_XS", -3
    codebook = _codebook(name, 512, u32x2, gain=2)
    fields = (_UNIT, _per_run("scales", 2, 66), _per_run("codes", 16, 2))
    typical_scales = ((0, 4e-4),)

    def nibbles(self, run: Run) -> list[tuple[Value, int]]:
        return [(run.words["scales"][0], 4 * group) for group in range(4)]

    def point(self, run: Run, octet: int, half: int) -> Value:
        return run.look_up(run.words["codes"][octet // 2] >> octet % 2 * 16 & 0x1FF)[half]

    def signs(self, run: Run, octet: int) -> Value:
        return _eight_signs(run.words["codes"][octet // 2], octet % 2 * 16 + 9)


class IQ2_S(_SignedPoints):
    """An octet has a byte of signs, and an index of a byte and two more bits."""

    name, log_unit = "IQ2_S", -3
    codebook = _codebook(name, 1024, u32x2, gain=2)
    fields = (
        _UNIT,
        _per_run("scales", 2, 74),
        _per_run("high", 2, 66),
        _per_run("indices", 8, 2),
        _per_run("signs", 8, 34),
    )
    typical_scales = ((0, 4e-4),)

    def nibbles(self, run: Run) -> list[tuple[Value, int]]:
        return [(run.words["scales"][0], 4 * group) for group in range(4)]

    def point(self, run: Run, octet: int, half: int) -> Value:
        high = run.words["high"][0] << 8 >> 2 * octet & 0x300
        return run.look_up(_byte(run.words["indices"], octet) | high)[half]


class IQ3_XXS(_SignedPoints):
    """A quad has a byte of index, and every 32 weights a word of signs with a scale on top."""

    name, log_unit = "IQ3_XXS", -2
    codebook = _codebook(name, 256, u32, gain=2)
    fields = (_UNIT, _per_run("signs", 8, 66), _per_run("indices", 16, 2))
    typical_scales = ((0, 1.4e-4),)

    def nibbles(self, run: Run) -> list[tuple[Value, int]]:
        return [(word, 28) for word in run.words["signs"]]

    def point(self, run: Run, octet: int, half: int) -> Value:
        return run.look_up(_byte(run.words["indices"], 2 * octet + half))

    def signs(self, run: Run, octet: int) -> Value:
        return _eight_signs(run.words["signs"][octet // 4], octet % 4 * 7)


class IQ3_S(_SignedPoints):
    """A quad has an index of a byte and one more bit, and an octet a byte of signs."""

    name, log_unit = "IQ3_S", -2
    codebook = _codebook(name, 512, u32, gain=8)
    fields = (
        _UNIT,
        _per_run("scales", 1, 106),
        _per_run("high", 2, 66),
        _per_run("indices", 16, 2),
        _per_run("signs", 8, 74),
    )
    typical_scales = ((0, 1.4e-4),)

    def nibbles(self, run: Run) -> list[tuple[Value, int]]:
        return [(run.words["scales"][0], 4 * group) for group in range(2)]

    def point(self, run: Run, octet: int, half: int) -> Value:
        # The indices of this quad and of the next octet's are put together at once.
        high = _spread(_byte(run.words["high"], octet // 4), (octet & 2) * 2 + half, 8)
        both = select_bits(0x00FF00FF, run.words["indices"][octet // 2] >> 8 * half, high)
        return run.look_up(both >> octet % 2 * 16 & 0x1FF)
