"""A GGUF file with a Qwen3's shape, Q4_K_M's formats and random weights, for timing."""

from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np

Q4_K, Q6_K = gguf.GGMLQuantizationType.Q4_K, gguf.GGMLQuantizationType.Q6_K


class Shape(NamedTuple):
    layers: int
    width: int
    hidden: int
    heads: int
    kv_heads: int
    head: int
    vocabulary: int


QWEN3_8B = Shape(36, 4096, 12288, 32, 8, 128, 151936)
TINY = Shape(3, 256, 256, 4, 2, 64, 256)


def random_blocks(kind: int, count: int, rng: np.random.Generator) -> np.ndarray:
    """Their weights have a mean of 0 and a deviation near 0.02."""
    blocks = rng.integers(0, 256, (count, gguf.GGML_QUANT_SIZES[kind][1]), dtype=np.uint8)
    if kind == Q4_K:
        blocks[:, :4] = np.array([7.7e-5, 7.5 * 7.7e-5], np.float16).view(np.uint8)
    else:
        blocks[:, -2:] = np.array([1.5e-5], np.float16).view(np.uint8)
    return blocks


def write(path: Path, shape: Shape) -> None:
    layers, width, hidden, heads, kv_heads, head, vocabulary = shape
    partial, rng = path.with_suffix(".partial"), np.random.default_rng(0)
    out = gguf.GGUFWriter(partial, "qwen3")
    out.add_block_count(layers)
    out.add_context_length(40960)
    out.add_embedding_length(width)
    out.add_feed_forward_length(hidden)
    out.add_head_count(heads)
    out.add_head_count_kv(kv_heads)
    out.add_key_length(head)
    out.add_value_length(head)
    out.add_rope_freq_base(1e6)
    out.add_layer_norm_rms_eps(1e-6)
    out.add_vocab_size(vocabulary)
    out.add_tokenizer_model("none")
    # Every matrix is a stretch of one pool, the size of the largest.
    pools = {kind: random_blocks(kind, vocabulary * width // 256, rng) for kind in (Q4_K, Q6_K)}

    def matrix(name: str, n: int, k: int, kind: int = Q4_K) -> None:
        count = n * k // 256
        start = rng.integers(len(pools[kind]) - count + 1)
        blocks = pools[kind][start : start + count]
        out.add_tensor(f"{name}.weight", blocks.reshape(n, -1), raw_dtype=kind)

    def norm(name: str, size: int) -> None:
        out.add_tensor(f"{name}.weight", np.ones(size, np.float32))

    matrix("token_embd", vocabulary, width)
    norm("output_norm", width)
    matrix("output", vocabulary, width, Q6_K)
    for i in range(layers):
        # Q4_K_M gives about half the layers six bits in two of their matrices.
        more_bits = i < layers // 8 or i >= 7 * layers // 8 or (i - layers // 8) % 3 == 2
        norm(f"blk.{i}.attn_norm", width)
        matrix(f"blk.{i}.attn_q", heads * head, width)
        matrix(f"blk.{i}.attn_k", kv_heads * head, width)
        matrix(f"blk.{i}.attn_v", kv_heads * head, width, Q6_K if more_bits else Q4_K)
        norm(f"blk.{i}.attn_q_norm", head)
        norm(f"blk.{i}.attn_k_norm", head)
        matrix(f"blk.{i}.attn_output", width, heads * head)
        norm(f"blk.{i}.ffn_norm", width)
        matrix(f"blk.{i}.ffn_gate", hidden, width)
        matrix(f"blk.{i}.ffn_up", hidden, width)
        matrix(f"blk.{i}.ffn_down", width, hidden, Q6_K if more_bits else Q4_K)

    path.parent.mkdir(parents=True, exist_ok=True)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
    partial.replace(path)
