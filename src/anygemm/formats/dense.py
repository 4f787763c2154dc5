"""F32, F16 and BF16, taken as blocks of 32 so that they are laid out like any other format."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from anygemm.formats.base import Field, Format, Run
from anygemm.formats.quads import Floats, Scale
from anygemm.lang import Value, f16x2, f32, typed, u32


def _gaussian(rng: "np.random.Generator", n: int, k: int) -> NDArray[np.float32]:
    return rng.standard_normal((n, k), dtype=np.float32) * np.float32(0.02)


@dataclass(frozen=True, eq=False)
class _Halves(Floats):
    """Where subnormals are kept, f16 weights need no scaling, and go on as they are."""

    words: Sequence[Value]

    def pairs(self) -> list[Value]:
        low, high = self.words
        even, odd = low & 0xFFFF | high << 16, low >> 16 | high & 0xFFFF0000
        return [even.bitcast(f16x2), odd.bitcast(f16x2)]

    def magnitudes(self) -> list[Value]:
        return [typed(2.0**14, f32).bitcast(u32)]  # the one whose factor is 1


class F32(Format):
    name, element_bytes = "F32", 4
    run_starts, octets = (0, 16), (0, 8)
    fields = tuple(Field(f"quad{i}", 16, (16 * i, 64 + 16 * i), i // 2) for i in range(4))

    def quad(self, run: Run, scales: Sequence[Scale], octet: int, half: int) -> Floats:
        words = run.words[f"quad{2 * octet + half}"]
        return Floats([run.rescaled(word.bitcast(f32)) for word in words])

    def random_rows(self, rng: "np.random.Generator", n: int, k: int) -> NDArray[np.uint8]:
        return _gaussian(rng, n, k).view(np.uint8)


class F16(Format):
    name, element_bytes = "F16", 2
    run_starts, octets = (0, 16), (0, 8)
    fields = tuple(Field(f"octet{i}", 16, (16 * i, 32 + 16 * i), i) for i in range(2))

    def quad(self, run: Run, scales: Sequence[Scale], octet: int, half: int) -> Floats:
        words = run.words[f"octet{octet}"][2 * half : 2 * half + 2]
        values = [value for word in words for value in run.halves(word)]
        return _Halves(values, words) if run.keeps_subnormals else Floats(values)

    def random_rows(self, rng: "np.random.Generator", n: int, k: int) -> NDArray[np.uint8]:
        return _gaussian(rng, n, k).astype("<f2").view(np.uint8)


class BF16(F16):
    name = "BF16"

    def quad(self, run: Run, scales: Sequence[Scale], octet: int, half: int) -> Floats:
        words = run.words[f"octet{octet}"][2 * half : 2 * half + 2]
        tops = [top for word in words for top in (word << 16, word & 0xFFFF0000)]
        return Floats([run.rescaled(top.bitcast(f32)) for top in tops])

    def random_rows(self, rng: "np.random.Generator", n: int, k: int) -> NDArray[np.uint8]:
        return np.array(_gaussian(rng, n, k).view("<u4") >> 16, "<u2").view(np.uint8)
