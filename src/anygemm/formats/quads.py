"""Four consecutive weights: the unit in which every format hands its weights to every kernel."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from anygemm.lang import Value, f16x2, f32, fma, opaque, vector

PAIRS = ((0, 2), (1, 3))
"""How a quad's weights pair up as f16: one mask takes bytes 0 and 2 of a word at once."""


def narrow_pairs(quad: Sequence[Value]) -> list[Value]:
    """Four f32 as two f16x2, in the order of `PAIRS`."""
    return [vector([quad[first], quad[second]]).to(f16x2) for first, second in PAIRS]


@dataclass(frozen=True, eq=False)
class Scale:
    """What a group of codes share: weight = `step` × centred code + `offset`.

    Codes are centred on zero so that the offset is small. Rounding a large offset and a large
    product to f16, which then cancel, would double the error.
    """

    step: Value
    offset: Value | None = None

    @cached_property
    def halves(self) -> tuple[Value, Value | None]:
        """Step and offset as f16 scalars, sharing one register."""
        pair = vector([self.step, self.step if self.offset is None else self.offset]).to(f16x2)
        return pair[0], None if self.offset is None else pair[1]


def _affine(code: Value, step: Value, offset: Value | None) -> Value:
    return code * step if offset is None else fma(code, step, offset)


def byte_fields(
    word: Value, bits: int, shift: int = 0, less: int = 0, log_unit: int = 0
) -> list[Value]:
    """From each byte, `bits` bits at `shift`, minus `less`, times 2**`log_unit`, as f32.

    Put in the mantissa of a power of two, a field is converted by one exact subtraction, which
    is several times cheaper than a GPU's conversion from an integer.
    """
    fields = []
    for source in (word, word >> 16):
        for place in (shift, shift + 8):
            exponent = 23 - place + log_unit
            biased = (source & (1 << bits) - 1 << place | opaque(exponent + 127 << 23)).bitcast(f32)
            fields.append(biased - (2.0**exponent + less * 2.0**log_unit))
    return fields


@dataclass(frozen=True, eq=False)
class Codes:
    """Unsigned codes of `bits` bits, at bit `shift` of each byte. Other bits may hold anything."""

    word: Value
    bits: int
    scale: Scale
    shift: int = 0

    def centred(self, log_unit: int = 0) -> list[Value]:
        """The centred codes, times 2**`log_unit`, as f32."""
        return byte_fields(self.word, self.bits, self.shift, 1 << self.bits - 1, log_unit)

    def floats(self) -> list[Value]:
        return [_affine(code, self.scale.step, self.scale.offset) for code in self.centred()]

    def pairs(self) -> list[Value]:
        """The weights as two f16x2, by the trick of `byte_fields`, two at a time."""
        exponent = 10 - self.shift
        mask = ((1 << self.bits) - 1 << self.shift) * 0x10001
        power = opaque((exponent + 15 << 10) * 0x10001)
        zero = 2.0**exponent + 2.0 ** (self.bits - 1)
        return [
            _affine((source & mask | power).bitcast(f16x2) - zero, *self.scale.halves)
            for source in (self.word, self.word >> 8)
        ]

    def magnitudes(self) -> list[Value]:
        """Values whose largest bounds everything that `pairs` rounds to f16."""
        reach = abs(self.scale.step) * 2.0 ** (self.bits - 1)
        return [reach if self.scale.offset is None else reach + abs(self.scale.offset)]


@dataclass(frozen=True, eq=False)
class Floats:
    """Weights that are already f32."""

    values: Sequence[Value]

    def floats(self) -> list[Value]:
        return list(self.values)

    def pairs(self) -> list[Value]:
        return narrow_pairs(self.values)

    def magnitudes(self) -> list[Value]:
        return [abs(value) for value in self.values]


Quad = Codes | Floats


def merge_bits(low: Value, high: Value) -> Value:
    """In each byte, the low nibble of `low` under the high nibble of `high`."""
    return low ^ (low ^ high) & opaque(0xF0F0F0F0)
