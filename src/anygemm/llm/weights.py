"""A model's matrices and vectors on a device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from anygemm.gguf_file.file import GgufFile
from anygemm.llm.architecture import Architecture
from anygemm.ops.weights import weight
from anygemm.runtime.device import Device
from anygemm.runtime.weight import Weight


@dataclass(frozen=True)
class Layer:
    """Matrices that share an input are joined, as far as their formats are equal.

    Vectors are given by where they start among the constants.
    """

    attention_norm_weight: int
    qkv: Sequence[Weight]
    qkv_bias: int | None
    head_norm_weight: int | None  # the queries', then the keys'
    attention_output: Sequence[Weight]
    feed_forward_norm_weight: int
    gate_and_up: Sequence[Weight]
    down: Sequence[Weight]


class Weights:
    """`constants` is f32: the rotary table, and then every vector."""

    def __init__(
        self,
        file: GgufFile,
        model: Architecture,
        context: int,
        device: Device,
        uploaded: Callable[[int], None],
    ) -> None:
        self._file, self._device, self._uploaded = file, device, uploaded
        divisors = (
            self._values("rope_freqs.weight") if "rope_freqs.weight" in file.tensors else None
        )
        self._vectors = [model.turns(context, divisors).ravel()]
        (self.embedding,) = self._joined("token_embd")
        self.layers = [self._layer(f"blk.{i}.") for i in range(model.layers)]
        self.output_norm_weight = self._constant("output_norm.weight")
        self.output = (
            self._joined("output") if "output.weight" in file.tensors else [self.embedding]
        )
        self.constants = device._engine().upload(np.concatenate(self._vectors).view(np.uint8))
        del self._file, self._vectors, self._uploaded

    def _layer(self, block: str) -> Layer:
        qkv, tensors = [f"{block}attn_{part}" for part in "qkv"], self._file.tensors
        biases = [
            self._values(f"{it}.bias")
            if f"{it}.bias" in tensors
            else np.zeros(tensors[f"{it}.weight"].shape[0], np.float32)
            for it in qkv
        ]
        norms = [f"{it}_norm.weight" for it in qkv[:2]]
        return Layer(
            self._constant(f"{block}attn_norm.weight"),
            self._joined(*qkv),
            self._append(biases) if any(bias.any() for bias in biases) else None,
            self._constant(*norms) if norms[0] in tensors else None,
            self._joined(f"{block}attn_output"),
            self._constant(f"{block}ffn_norm.weight"),
            self._joined(f"{block}ffn_gate", f"{block}ffn_up"),
            self._joined(f"{block}ffn_down"),
        )

    def _joined(self, *names: str) -> list[Weight]:
        infos, joined = [self._file.tensors[f"{name}.weight"] for name in names], []
        for format, alike in groupby(infos, lambda info: info.format):
            parts = [self._file.raw(info.name) for info in alike]
            raw = np.concatenate(parts) if len(parts) > 1 else parts[0]
            joined.append(weight(raw, format, (len(raw), infos[0].shape[1]), self._device))
            self._uploaded(raw.nbytes)
        return joined

    def _values(self, name: str) -> NDArray[np.float32]:
        raw, format = self._file.raw(name), self._file.tensors[name].format
        if format == "F32":
            return raw.view("<f4")
        import gguf  # slow to import, and seldom needed here

        return gguf.dequantize(raw, gguf.GGMLQuantizationType[format])

    def _constant(self, *names: str) -> int:
        return self._append([self._values(name) for name in names])

    def _append(self, vectors: Sequence[NDArray[np.float32]]) -> int:
        start = sum(map(len, self._vectors))
        self._vectors += vectors
        return start
