"""ONNX's `MatMulNBits`, where no GGUF type holds it exactly: 32 codes under f32 scales.

A block has a step for each group of 16 or 32 codes, then any offsets, and then the codes as Q4_0
or Q8_0 has them.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from anygemm.formats.base import Field, Quantised, Run
from anygemm.formats.quads import Bytes, Codes, Scale
from anygemm.lang import f32


class NBits(Quantised):
    def __init__(self, bits: int, group: int, has_offset: bool) -> None:
        self.name = name_of(bits, group, has_offset)
        self._bits, self._group, self._has_offset = bits, group, has_offset
        self._groups = 32 // group
        self._head = head = 4 * self._groups * (1 + has_offset)
        codes = (Field(f"codes{i}", 16, (head + 16 * i,), 2 * i) for i in range(bits // 4))
        self.fields = (Field("scale", head, (0,)), *codes)
        self.octets = (0, 16, 8, 24) if bits == 4 else (0, 8, 16, 24)

    def scales(self, run: Run) -> Sequence[Scale]:
        numbers = [run.rescaled(word.bitcast(f32)) for word in run.words["scale"]]
        return [Scale(*numbers[i :: self._groups]) for i in range(self._groups)]

    def quad(self, run: Run, scales: Sequence[Scale], octet: int, half: int) -> Bytes | Codes:
        scale = scales[self.octets[octet] // self._group]
        if self._bits == 8:
            return Bytes(run.words[f"codes{octet // 2}"][octet % 2 * 2 + half], scale)
        return Codes(run.words["codes0"][octet // 2 * 2 + half], 4, scale, octet % 2 * 4)

    def make_typical(self, blocks: NDArray[np.uint8], spread: NDArray[np.float64]) -> None:
        steps = spread * np.linspace(0.05, 0.09, self._head // 4) / 2**self._bits
        blocks[:, : self._head] = steps.astype("<f4").view(np.uint8)

    def values(self, raw: NDArray[np.uint8]) -> NDArray[np.float32]:
        blocks = raw.reshape(-1, self.block_bytes)
        numbers, codes = blocks[:, : self._head].copy().view("<f4"), blocks[:, self._head :]
        if self._bits == 4:
            codes = np.hstack([codes & 15, codes >> 4]) - np.uint8(8)
        each = numbers.repeat(self._group, axis=1)
        values = codes.view(np.int8) * each[:, :32] + (each[:, 32:] if self._has_offset else 0)
        return np.asarray(values, np.float32).reshape(*raw.shape[:-1], -1)


def name_of(bits: int, group: int, has_offset: bool) -> str:
    return f"NBITS{bits}_{group}" + "_OFFSET" * has_offset
