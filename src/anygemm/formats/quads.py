"""Four consecutive weights: the unit in which every format hands its weights to every kernel."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field

from anygemm.lang import Value, f16, f16x2, f32, fma, opaque, typed, u32, vector

PAIRS = ((0, 2), (1, 3))
"""How a quad's weights pair up as f16: one mask takes bytes 0 and 2 of a word at once."""

EACH_BYTE = 0x01010101
_NIBBLE_LIFT = 2
"""How far up `small_pairs` moves nibbles, which gives them the range that codes of 6 bits have."""


def narrow_pairs(quad: Sequence[Value]) -> list[Value]:
    """Four f32 as two f16x2, in the order of `PAIRS`."""
    return [vector([quad[first], quad[second]]).to(f16x2) for first, second in PAIRS]


def times_power_of_two(values: Sequence[Value], power: int) -> list[Value]:
    return [value * 2.0**power for value in values] if power else list(values)


def _magnitude(value: Value) -> Value:
    return value.bitcast(u32) & 0x7FFFFFFF


@dataclass(frozen=True, eq=False)
class Scale:
    """What a group of codes share: weight = `step` × centred code + `offset`.

    Codes are centred on zero so that the offset is small. Rounding a large offset and a large
    product to f16, which then cancel, would double the error.
    """

    step: Value
    offset: Value | None = None
    _halves: dict[int, tuple[Value, Value | None]] = field(default_factory=dict, init=False)

    def times(self, codes: Value, log_gain: int = 0) -> Value:
        """Weights as f16x2, from centred codes as f16x2 that are 2**`log_gain` times too small."""
        if log_gain not in self._halves:
            self._halves[log_gain] = self._narrowed(log_gain)
        return _affine(codes, *self._halves[log_gain])

    def _narrowed(self, log_gain: int) -> tuple[Value, Value | None]:
        """Step and offset as f16, sharing one register."""
        step = self.step * 2.0**log_gain if log_gain else self.step
        pair = vector([step, step if self.offset is None else self.offset]).to(f16x2)
        return pair[0], None if self.offset is None else pair[1]

    def times_subnormal(self, codes: Value, shift: int, centre: int, log_shrink: int) -> Value:
        """Centred codes × step / 2**`log_shrink`, from codes at bit `shift` of a subnormal f16.

        The offset is left out: it would be rounded together with the large weight of code 0, and
        that error adds up over a group where x has one sign.
        """
        if (key := -1 - shift) not in self._halves:
            step = vector([self.step * 2.0 ** (24 - shift - log_shrink)] * 2).to(f16x2)[0]
            # From the rounded step, so it is exact if the centre is a power of two.
            self._halves[key] = step, typed(-centre * 2.0 ** (shift - 24), f16) * step
        return _affine(codes, *self._halves[key])

    def magnitude(self, log_steps: int) -> Value:
        """The bits of an f32 that bounds 2**`log_steps` steps from the offset."""
        reach = abs(self.step) * 2.0**log_steps
        return _magnitude(reach if self.offset is None else reach + abs(self.offset))

    def add_steps(self, count: Value, log_gain: int, total: Value) -> Value:
        """`total` + `count` × 2**`log_gain` × step, in f32."""
        return fma(count, self.step * 2.0**log_gain, total)


def _affine(code: Value, step: Value, offset: Value | None) -> Value:
    return code * step if offset is None else fma(code, step, offset)


def _under(power: Value, mantissa: Value, signed: bool) -> Value:
    """Only a sign must be flipped. AMD has one instruction for AND and OR, and none with XOR."""
    return mantissa ^ power if signed else mantissa | power


def bit_field(
    word: Value, bits: int, place: int = 0, less: float = 0, log_unit: int = 0, signed: bool = False
) -> Value:
    """`bits` bits at `place`, minus `less`, times 2**`log_unit`, as f32.

    Put in the mantissa of a power of two, a field is converted by one exact subtraction, which
    is several times cheaper than a GPU's conversion from an integer.
    """
    if place + bits > 23:
        word, place = word >> 16, place - 16
    exponent, sign = 23 - place + log_unit, signed << bits - 1
    power = opaque(exponent + 127 << 23 | sign << place)
    biased = _under(power, word & (1 << bits) - 1 << place, signed)
    return biased.bitcast(f32) - (2.0**exponent + (less + sign) * 2.0**log_unit)


def byte_fields(
    word: Value, bits: int, shift: int = 0, less: int = 0, log_unit: int = 0, signed: bool = False
) -> list[Value]:
    """The `bit_field` at `shift` of each byte."""
    return [
        bit_field(source, bits, place, less, log_unit, signed)
        for source in (word, word >> 16)
        for place in (shift, shift + 8)
    ]


def _byte_pairs(word: Value, bits: int, shift: int, less: int, signed: bool = False) -> list[Value]:
    """`byte_fields` as two f16x2: the same trick, two at a time."""
    exponent, sign = 10 - shift, signed << bits - 1
    mask = ((1 << bits) - 1 << shift) * 0x10001
    power = opaque((exponent + 15 << 10 | sign << shift) * 0x10001)
    zero = 2.0**exponent + less + sign
    return [_under(power, it & mask, signed).bitcast(f16x2) - zero for it in (word, word >> 8)]


def select_bits(mask: int, ones: Value, zeros: Value) -> Value:
    """The bits of `ones` where the mask is set, and those of `zeros` elsewhere."""
    return zeros ^ (zeros ^ ones) & opaque(mask)


def merge_bits(low: Value, high: Value) -> Value:
    """In each byte, the low nibble of `low` under the high nibble of `high`."""
    return select_bits(0xF0F0F0F0, high, low)


class Scaled(ABC):
    """Small integers under a scale. A kind gives `signed_bytes`, and overrides what it can beat."""

    scale: Scale
    log_fraction = -12
    """A `log_unit` that costs `centred` nothing, and at which a group's codes sum to 1 at most."""

    @abstractmethod
    def signed_bytes(self) -> tuple[Value, int]:
        """Four int8, byte i for weight i, and `less`: the centred code is byte − `less`."""

    def centred(self, log_unit: int = 0) -> list[Value]:
        """The centred codes, times 2**`log_unit`, as f32."""
        word, less = self.signed_bytes()
        return byte_fields(word, 8, 0, less, log_unit, signed=True)

    def floats(self) -> list[Value]:
        return [_affine(code, self.scale.step, self.scale.offset) for code in self.centred()]

    def pairs(self) -> list[Value]:
        """The weights as two f16x2."""
        word, less = self.signed_bytes()
        return [self.scale.times(pair) for pair in _byte_pairs(word, 8, 0, less, signed=True)]

    def magnitudes(self) -> list[Value]:
        """Bits of positive f32, whose largest bounds everything that `pairs` rounds to f16.

        Their exponent may run on into the sign bit.
        """
        return [self.scale.magnitude(7)]


@dataclass(frozen=True, eq=False)
class Bytes(Scaled):
    """Four int8."""

    word: Value
    scale: Scale

    def signed_bytes(self) -> tuple[Value, int]:
        return self.word, 0


@dataclass(frozen=True, eq=False)
class Codes(Scaled):
    """Unsigned codes of up to 7 bits, at bit `shift` of each byte. Other bits may hold anything."""

    word: Value
    bits: int
    scale: Scale
    shift: int = 0
    zero: int | None = None  # the code at the centre, if it is not 2**(bits - 1)

    @property
    def centre(self) -> int:
        return 1 << self.bits - 1 if self.zero is None else self.zero

    def signed_bytes(self) -> tuple[Value, int]:
        return self.word >> self.shift & ((1 << self.bits) - 1) * EACH_BYTE, self.centre

    def centred(self, log_unit: int = 0) -> list[Value]:
        return byte_fields(self.word, self.bits, self.shift, self.centre, log_unit)

    def pairs(self) -> list[Value]:
        pairs = _byte_pairs(self.word, self.bits, self.shift, self.centre)
        return [self.scale.times(pair) for pair in pairs]

    @property
    def log_shrink(self) -> int:
        """The least that keeps a step within f16 in `small_pairs`."""
        return 24 - self._log_steps - _NIBBLE_LIFT * (self.bits == 4)

    def small_pairs(self) -> list[Value]:
        """`pairs` less any offset, over 2**`log_shrink`, in one instruction less."""
        lift = _NIBBLE_LIFT * (self.bits == 4)
        mask, shift = ((1 << self.bits) - 1) * 0x10001, self.shift + lift
        return [
            self.scale.times_subnormal(
                (it & mask << shift).bitcast(f16x2), shift, self.centre, self.log_shrink
            )
            for it in (self.word << lift, self.word >> 8 - lift)
        ]

    @property
    def _log_steps(self) -> int:
        return (max(self.centre, (1 << self.bits) - 1 - self.centre) - 1).bit_length()

    def magnitudes(self) -> list[Value]:
        return [self.scale.magnitude(self._log_steps)]


@dataclass(frozen=True, eq=False)
class Floats:
    """Weights that are already f32."""

    values: Sequence[Value]

    def floats(self) -> list[Value]:
        return list(self.values)

    def pairs(self) -> list[Value]:
        return narrow_pairs(self.values)

    def magnitudes(self) -> list[Value]:
        return [_magnitude(value) for value in self.values]


Quad = Scaled | Floats
