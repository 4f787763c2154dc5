"""GGUF files with real models' shapes, Q4_K_M's formats and random weights, for timing."""

from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np

from tests.gguf_file.files import finish
from tests.llm.families import shapes_of, writer_of
from tests.llm.vocabularies import add_metadata

Type = gguf.GGMLQuantizationType
_SIZES = (
    "block_count",
    "embedding_length",
    "feed_forward_length",
    "attention.head_count",
    "attention.head_count_kv",
    "attention.key_length",
    "vocab_size",
)
_TINY = dict(zip(_SIZES[1:], (256, 256, 4, 2, 64, 256), strict=True)) | {
    "expert_count": 16,
    "expert_feed_forward_length": 256,
    "ssm.state_size": 32,
    "ssm.group_count": 4,
    "ssm.time_step_rank": 8,
    "ssm.inner_size": 256,
    "attention.key_length_swa": 64,
    "attention.value_length_swa": 64,
    "rope.dimension_count_swa": 64,
}


class Shape(NamedTuple):
    architecture: str
    sizes: tuple[int, ...]  # as in `_SIZES`
    fewest: int  # layers that hold every kind
    more: dict[str, Any]

    def keys(self, layers: int | None = None, tiny: bool = False) -> dict[str, Any]:
        keys = dict(zip(_SIZES, self.sizes, strict=True)) | self.more
        keys |= {key: it for key, it in _TINY.items() if tiny and key in keys}
        layers = keys["block_count"] = layers or (self.fewest if tiny else keys["block_count"])
        keys["attention.value_length"] = keys["attention.key_length"]
        if self.architecture == "gemma4":
            # The fewest end with a sliding and a global layer that share the caches before them.
            is_whole = layers > self.fewest
            slides = [i % 6 < 5 and (is_whole or i != 3) for i in range(layers)]
            keys["attention.sliding_window_pattern"] = slides
            keys["attention.shared_kv_layers"] = layers - (
                6 * (2 * layers // 21) if is_whole else 4
            )
        usual = {"context_length": 40960, "attention.layer_norm_rms_epsilon": 1e-6}
        return usual | {"rope.freq_base": 1e6} | keys


SHAPES = {
    "qwen3-8b": Shape("qwen3", (36, 4096, 12288, 32, 8, 128, 151936), 2, {}),
    "qwen3-30b-a3b": Shape(
        "qwen3moe",
        (48, 2048, 6144, 32, 4, 128, 151936),
        2,
        {"expert_count": 128, "expert_used_count": 8, "expert_feed_forward_length": 768},
    ),
    "qwen3.5-9b": Shape(
        "qwen35",
        (32, 4096, 12288, 16, 4, 256, 248320),
        4,
        {
            "rope.freq_base": 1e7,
            "rope.dimension_count": 64,
            "rope.dimension_sections": [11, 11, 10, 0],
            "full_attention_interval": 4,
            "ssm.conv_kernel": 4,
            "ssm.state_size": 128,
            "ssm.group_count": 16,
            "ssm.time_step_rank": 32,
            "ssm.inner_size": 4096,
        },
    ),
    "gemma4-e4b": Shape(
        "gemma4",
        (42, 2560, 10240, 8, 2, 512, 262144),
        6,
        {
            "attention.sliding_window": 512,
            "attention.key_length_swa": 256,
            "attention.value_length_swa": 256,
            "rope.dimension_count_swa": 256,
            "rope.freq_base_swa": 1e4,
            "embedding_length_per_layer_input": 256,
            "final_logit_softcapping": 30.0,
        },
    ),
}


def random_blocks(kind: int, count: int, rng: np.random.Generator) -> np.ndarray:
    """Their weights have a mean of 0 and a deviation near 0.02."""
    blocks = rng.integers(0, 256, (count, gguf.GGML_QUANT_SIZES[kind][1]), dtype=np.uint8)
    if kind == Type.Q4_K:
        blocks[:, :4] = np.array([7.7e-5, 7.5 * 7.7e-5], np.float16).view(np.uint8)
    else:
        blocks[:, -2:] = np.array([1.5e-5], np.float16).view(np.uint8)
    return blocks


def format_of(name: str, shapes: dict[str, tuple[int, ...]], layers: int) -> Type:
    """Q4_K_M gives six bits to the output, and to some matrices of about half the layers."""
    *block, own, _ = name.split(".")
    if len(shapes[name]) < 2 or own in ("ffn_gate_inp", "ssm_conv1d"):
        return Type.F32
    if not block:
        is_untied = own == "token_embd" and "output.weight" in shapes
        return Type.BF16 if own.endswith("proj") else Type.Q4_K if is_untied else Type.Q6_K
    i = int(block[1])
    more_bits = i < layers // 8 or i >= 7 * layers // 8 or (i - layers // 8) % 3 == 2
    is_rich = more_bits and own in ("attn_v", "attn_qkv", "ffn_down", "ffn_down_exps")
    return Type.Q6_K if is_rich else Type.Q4_K


def floats(architecture: str, name: str, shape: tuple[int, ...], rng: np.random.Generator):
    normal = rng.standard_normal(shape, np.float32)
    special = {
        "ssm_conv1d": 0.5 * normal,
        "ssm_dt": normal - 3,
        "ssm_a": -np.exp(normal),
        "rope_freqs": np.where(np.arange(shape[0]) < shape[0] // 4, 1, 1e30),
        "layer_output_scale": 0.9,
        "attn_k_norm": shape[0] ** -0.5 if architecture == "gemma4" else 1,
        # Random attention at full strength blends the tokens until all pick the same experts.
        "attn_norm": 0.01 if architecture == "qwen3moe" else 1,
    }
    own = name.split(".")[2 if name.startswith("blk") else 0]
    values = special.get(own, 1 if len(shape) == 1 else 0.02 * normal)
    return np.broadcast_to(values, shape).astype(np.float32)


def write(
    path: Path, architecture: str, keys: dict[str, Any], vocabulary: dict[str, Any] | None = None
) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial, rng = path.with_suffix(".partial"), np.random.default_rng(0)
    out, shapes = (
        writer_of(partial, architecture, keys),
        shapes_of(architecture, keys, keys["vocab_size"]),
    )
    if vocabulary:
        del out.kv_data[0]["tokenizer.ggml.model"]
        add_metadata(out, vocabulary)
    # Every matrix is a stretch of one pool, the size of the embedding, or repeats it.
    size = prod(shapes["token_embd.weight"]) // 256
    pools = {kind: random_blocks(kind, size, rng) for kind in (Type.Q4_K, Type.Q6_K)}
    for name, shape in shapes.items():
        kind, count = format_of(name, shapes, keys["block_count"]), prod(shape) // 256
        if kind in pools:
            start = rng.integers(max(size - count, 0) + 1)
            blocks = pools[kind][start : start + count]
            blocks = blocks if count <= size else np.resize(blocks, (count, blocks.shape[1]))
            raw = blocks.reshape(*shape[:-1], -1)
        else:
            raw = gguf.quantize(floats(architecture, name, shape, rng), kind)
        out.add_tensor(name, raw, raw_dtype=kind)
    finish(out)
    partial.replace(path)
