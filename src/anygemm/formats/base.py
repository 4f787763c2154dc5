"""What a format tells layouts and kernels.

A block is cut into *runs*, each decoded by one lane. A run is a list of *octets*, eight
consecutive weights each, in whichever order is cheapest to decode: a dot product does not care.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextvars import Context
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from anygemm.formats.codebooks import Codebook, LookUp
from anygemm.formats.quads import Codes, Quad, Scale, Scaled
from anygemm.lang import Builder, Index, Value, typed, u32
from anygemm.lang.halves import widen


@dataclass(frozen=True)
class Field:
    """Bytes of a block that a lane fetches in one load."""

    name: str
    size: int  # 1, 2, 4, 8 or 16
    offsets: tuple[int, ...]
    """Where each piece lies. Runs share the pieces evenly: one piece serves them all."""
    first_octet: int = 0
    """The octet that first needs it, so that it need not hold a register earlier."""


@dataclass
class Run:
    """One run's data in registers, as a format sees it."""

    part: Index  # which run of its block
    keeps_subnormals: bool
    look_up: LookUp  # an entry of the format's codebook
    factor: Value | None = None  # a power of two that multiplies every weight
    feeds_cores: bool = False  # NVIDIA's matrix cores, which logic instructions hold up
    words: dict[str, Sequence[Value]] = field(default_factory=dict)

    def rescaled(self, value: Value) -> Value:
        return value if self.factor is None else value * self.factor

    def halves(self, word: Value) -> list[Value]:
        """The two f16 of a word as rescaled f32."""
        return [self.rescaled(value) for value in widen(word, self.keeps_subnormals)]


class Format(ABC):
    """A tensor type of GGUF, or of ONNX."""

    name: str
    fields: tuple[Field, ...]
    run_starts: tuple[int, ...] = (0,)
    """The first weight of each run of a block."""
    octets: tuple[int, ...]
    """Where each octet starts, from the start of its run, in the order of decoding."""
    element_bytes: int | None = None
    """Set by unquantised formats, whose rows may end inside a block."""
    codebook: Codebook | None = None

    def __repr__(self) -> str:
        return self.name

    @cached_property
    def block(self) -> int:
        """Weights in a block."""
        return len(self.run_starts) * len(self.octets) * 8

    @property
    def codebook_bytes(self) -> int:
        return self.codebook.nbytes if self.codebook else 0

    @cached_property
    def block_bytes(self) -> int:
        return sum(field.size * len(field.offsets) for field in self.fields)

    def blocks(self, k: int) -> int:
        return -(-k // self.block)

    def row_bytes(self, k: int) -> int:
        """The size of a row in a file."""
        return k * self.element_bytes if self.element_bytes else self.blocks(k) * self.block_bytes

    def values(self, raw: NDArray[np.uint8]) -> NDArray[np.float32]:
        """What rows decode to, on the host."""
        import gguf  # slow to import

        return gguf.dequantize(raw, gguf.GGMLQuantizationType[self.name])

    def blank_quads(self) -> list[list[Quad]]:
        """By octet, of a run that no program loads: their kinds and what they share."""
        return Context().run(self._trace_blank)  # apart from any program that is being traced

    def _trace_blank(self) -> list[list[Quad]]:
        with Builder("blank", 1):
            zero, entry = typed(0, u32), self.codebook.entry if self.codebook else u32
            run = Run(zero, True, lambda _: typed(0, entry))
            run.words = {it.name: [zero] * -(-it.size // 4) for it in self.fields}
            scales, octets = self.scales(run), range(len(self.octets))
            return [[self.quad(run, scales, octet, half) for half in range(2)] for octet in octets]

    @cached_property
    def log_shrink(self) -> int:
        """That of its `small_pairs`; 0 if it has none, or too few bits to leave them a range."""
        quad = self.blank_quads()[0][0]
        return quad.log_shrink if isinstance(quad, Codes) and quad.bits >= 4 else 0

    @cached_property
    def has_offsets(self) -> bool:
        quad = self.blank_quads()[0][0]
        return isinstance(quad, Scaled) and quad.scale.offset is not None

    def scales(self, run: Run) -> Sequence[Scale]:
        """The scales of a run's groups, decoded once for all of its octets."""
        return ()

    def scales_from_zero(self, run: Run) -> Sequence[Scale]:
        """The same for codes that are not centred, if a format has those more cheaply."""
        return ()

    @abstractmethod
    def quad(self, run: Run, scales: Sequence[Scale], octet: int, half: int) -> Quad:
        """The first or second four weights of an octet."""

    @abstractmethod
    def random_rows(self, rng: "np.random.Generator", n: int, k: int) -> NDArray[np.uint8]:
        """[n, row bytes] that decode to finite weights of mean near zero, for demos and timing."""


class Quantised(Format):
    """A format of codes and scales."""

    typical_scales: tuple[tuple[int, float], ...] = ()
    """The byte offset of each f16 in a block, and a value for it that gives weights near 0.02."""

    def random_rows(self, rng: "np.random.Generator", n: int, k: int) -> NDArray[np.uint8]:
        count = n * self.blocks(k)
        blocks = rng.integers(0, 256, (count, self.block_bytes), dtype=np.uint8)
        self.make_typical(blocks, rng.uniform(0.5, 1.5, (count, 1)))
        return blocks.reshape(n, self.row_bytes(k))

    def make_typical(self, blocks: NDArray[np.uint8], spread: NDArray[np.float64]) -> None:
        """Give random blocks the scales of real weights, each block's times its `spread`."""
        for offset, typical in self.typical_scales:
            blocks[:, offset : offset + 2] = (spread * typical).astype("<f2").view(np.uint8)
