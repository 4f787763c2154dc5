"""A model's sizes, read from its file's metadata and checked against its tensors."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import inf
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anygemm.core.errors import FormatError
from anygemm.core.ops.attention import MOST_HEAD_SIZE
from anygemm.formats import FORMATS
from anygemm.gguf_file.file import GgufFile

# Whether neighbours turn together. Converters reorder a llama's rows of Q and K to make that so.
_ADJACENT = {"llama": True, "qwen2": False, "qwen3": False}


@dataclass(frozen=True)
class Architecture:
    name: str
    layers: int
    width: int
    hidden: int  # of the feed-forward
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    trained_context: int
    epsilon: float
    rope_base: float
    rope_stretch: float  # what linear scaling divides positions by
    window: int  # how far back a token may see

    @property
    def adjacent(self) -> bool:
        return _ADJACENT[self.name]

    def require_window(self, context: int) -> None:
        if context > self.window:
            raise FormatError(
                f"The model attends over a sliding window of {self.window:,} tokens, which anygemm "
                f"does not apply. Load it with a `context` of {self.window:,} or less."
            )

    def rope_table(self, context: int, divisors: NDArray[np.float32] | None) -> NDArray[np.float32]:
        """[position, each pair's cosine and sine]. Llama 3 divides each frequency by a number."""
        frequencies = self.rope_base ** -(np.arange(0, self.head_size, 2) / self.head_size)
        frequencies /= self.rope_stretch if divisors is None else self.rope_stretch * divisors
        angles = np.outer(np.arange(context), frequencies)
        return np.stack([np.cos(angles), np.sin(angles)], axis=-1, dtype=np.float32).reshape(
            context, -1
        )


def read_architecture(file: GgufFile) -> Architecture:
    """Raises for any model that would not be run exactly as its file describes it."""
    name = file.metadata.get("general.architecture")
    if not isinstance(name, str) or name not in _ADJACENT:
        raise FormatError(
            f"The model's architecture is {name!r:.60}, and anygemm runs {', '.join(_ADJACENT)}. "
            "Its matrices still work with `open_gguf` and `linear`."
        )
    keys = _Keys(file.metadata, name)
    width, queries = keys.count("embedding_length"), keys.count("attention.head_count")
    size = keys.count("attention.key_length", width // queries)
    kv_heads = keys.count("attention.head_count_kv", queries)
    keys.require("attention.value_length", size)
    keys.require("rope.dimension_count", size)
    keys.require("expert_count", 0)
    keys.require("rope.scaling.attn_factor", 1.0)
    keys.require("attention.causal", True)
    for unset in ("attention.scale", "attention.clamp_kqv", "attention.max_alibi_bias"):
        keys.require(unset, 0)
    trained = keys.count("context_length")
    windowed = file.metadata.get(f"{name}.attention.sliding_window")
    scaling = keys.require("rope.scaling.type", "linear", "none")
    found = Architecture(
        name,
        keys.count("block_count"),
        width,
        keys.count("feed_forward_length"),
        queries,
        kv_heads,
        size,
        next(iter(file.tensors["token_embd.weight"].shape), 0),  # its shape is checked below
        trained,
        keys.real("attention.layer_norm_rms_epsilon"),
        keys.real("rope.freq_base", 1e4),
        1.0
        if scaling == "none"
        else keys.real("rope.scaling.factor", keys.real("rope.scale_linear", 1.0)),
        keys.count("attention.sliding_window") if windowed else trained,
    )
    if queries % kv_heads or width % 8 or found.hidden % 8 or size % 8 or size > MOST_HEAD_SIZE:
        raise FormatError(
            f"The model has {queries} heads of {size} on {kv_heads} key heads, and widths of "
            f"{width} and {found.hidden}. anygemm needs equal groups of heads, sizes that are "
            f"multiples of 8, and heads of at most {MOST_HEAD_SIZE}."
        )
    _check_tensors(file, found)
    return found


class _Keys:
    def __init__(self, metadata: Mapping[str, Any], architecture: str) -> None:
        self._metadata, self._prefix = metadata, f"{architecture}."

    def count(self, key: str, default: int | None = None) -> int:
        return int(self._positive(key, default, (int,)))

    def real(self, key: str, default: float | None = None) -> float:
        return self._positive(key, default, (int, float))

    def require(self, key: str, *supported: object) -> object:
        """A value that must be one of these; the first is its default."""
        value = self._metadata.get(self._prefix + key, supported[0])
        if value not in supported:
            raise FormatError(
                f"The model's {self._prefix}{key} is {value!r:.60}, and anygemm runs only "
                f"{' or '.join(map(repr, supported))}. Use a variant of the model without it."
            )
        return value

    def _positive(self, key: str, default: float | None, types: tuple[type, ...]) -> float:
        value: Any = self._metadata.get(self._prefix + key, default)
        if type(value) not in types or not 0 < value < inf:
            raise FormatError(
                f"The model's {self._prefix}{key} is {value!r:.60}, and must be one positive "
                "number. Convert the model again with llama.cpp's converter."
            )
        return float(value)


def _tensors(model: Architecture) -> Iterator[tuple[str, tuple[int, ...], bool]]:
    """Each tensor's name and shape, and whether it must be there."""
    width, hidden, size = model.width, model.hidden, model.head_size
    yield "token_embd.weight", (model.vocabulary, width), True
    yield "output.weight", (model.vocabulary, width), False
    yield "output_norm.weight", (width,), True
    yield "rope_freqs.weight", (size // 2,), False
    for block in (f"blk.{i}." for i in range(model.layers)):
        for part, count in (("q", model.heads), ("k", model.kv_heads), ("v", model.kv_heads)):
            yield f"{block}attn_{part}.weight", (count * size, width), True
            yield f"{block}attn_{part}.bias", (count * size,), model.name == "qwen2"
        for part in "qk" if model.name == "qwen3" else "":
            yield f"{block}attn_{part}_norm.weight", (size,), True
        yield f"{block}attn_output.weight", (width, model.heads * size), True
        yield f"{block}attn_norm.weight", (width,), True
        yield f"{block}ffn_norm.weight", (width,), True
        yield f"{block}ffn_gate.weight", (hidden, width), True
        yield f"{block}ffn_up.weight", (hidden, width), True
        yield f"{block}ffn_down.weight", (width, hidden), True


def _check_tensors(file: GgufFile, model: Architecture) -> None:
    unused = dict(file.tensors)
    for name, shape, needed in _tensors(model):
        if not needed and name not in unused:
            continue
        info = file.tensors[name]
        del unused[name]
        if tuple(info.shape) != shape or not shape[0]:
            raise FormatError(
                f"The tensor {name!r} has shape {tuple(info.shape)}, and the model's metadata "
                f"calls for {shape}. The file is damaged; download or convert it again."
            )
        if info.format not in FORMATS:
            raise FormatError(
                f"The tensor {name!r} is {info.format}, and anygemm cannot read that format. "
                "llama-quantize converts a model to another."
            )
    if unused:
        raise FormatError(
            f"The model has tensors that anygemm's {model.name} would leave out, such as "
            f"{next(iter(unused))!r:.80}, so its answers would be wrong. "
            f"Use a plain {model.name} model."
        )
