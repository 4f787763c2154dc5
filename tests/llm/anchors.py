"""The vocabularies and seeded models whose results under llama.cpp are in `llama_cpp.json`.

After a change here, record them again with `python -m benchmarks.random_models BIN --write`.
"""

import hashlib
from pathlib import Path

import numpy as np

from anygemm.llm.text.pre_tokenizers import PRE_TOKENIZERS
from tests.llm.vocabularies import (
    CHATML,
    MIXED_TEXT,
    SPECIAL_TEXT,
    byte_level,
    sentencepiece,
    write_file,
)

RECORD = Path(__file__).with_name("llama_cpp.json")
TEXT = MIXED_TEXT + SPECIAL_TEXT
WINDOW, WINDOWS = 64, 2

# Build 9222 parts from these models' own patterns at combining marks or wide spaces.
_INEXACT = {"gpt-4o", "tekken", "pixtral", "deepseek-coder"}
VOCABULARIES = {name: byte_level(name) for name in PRE_TOKENIZERS if name not in _INEXACT} | {
    "sentencepiece": sentencepiece(),
    "sentencepiece, no space": sentencepiece(add_space_prefix=False),
}
# Each model's architecture and vocabulary.
MODELS = {
    "llama": ("llama", "sentencepiece"),
    "llama, rope_freqs": ("llama", "llama-bpe"),
    "llama, linear scaling": ("llama", "smollm"),
    "qwen2": ("qwen2", "qwen2"),
    "qwen3": ("qwen3", "qwen2"),
}


def digest(ids: list[int]) -> str:
    return f"{len(ids)} ids, {hashlib.sha256(str(ids).encode()).hexdigest()[:16]}"


def perplexity(model, logits_of, text: str, window=WINDOW, windows=WINDOWS) -> float:
    """As llama-perplexity does: each window starts afresh, and only its second half is scored."""
    ids, bos, losses = model.tokenize(text), model.tokenize(""), []
    for own in np.reshape(ids[: window * windows], (windows, window)):
        logits = logits_of([*bos, *own[len(bos) :]])
        logits = logits[window // 2 : -1].astype(float)
        chosen = logits[np.arange(len(logits)), own[window // 2 + 1 :]]
        losses.append(np.logaddexp.reduce(logits, axis=1) - chosen)
    return float(np.exp(np.mean(losses)))


def write_anchor(path: Path, name: str) -> Path:
    """Two layers in F32, with 8 heads on 2 KV heads."""
    architecture, vocabulary = MODELS[name][0], VOCABULARIES[MODELS[name][1]]
    width, hidden, heads, kv_heads = 128, 96, 8, 2
    head = 32 if architecture == "qwen3" else width // heads
    random, tensors = np.random.RandomState(0), {}  # whose stream NumPy promises never to change

    def add(name, *shape, mean=0.0):
        spread = shape[1] ** -0.5 if shape[1:] else 0.3
        tensors[name] = random.normal(mean, spread, shape).astype(np.float32)

    for table in ["token_embd"] if architecture == "qwen3" else ["token_embd", "output"]:
        add(f"{table}.weight", len(vocabulary["tokenizer.ggml.tokens"]), width)
    add("output_norm.weight", width, mean=1)
    if "rope_freqs" in name:
        tensors["rope_freqs.weight"] = np.array([1, 1, 2.5, 8, 8, 8, 8, 8], np.float32)
    for block in ("blk.0.", "blk.1."):
        for part, count in (("q", heads), ("k", kv_heads), ("v", kv_heads)):
            add(f"{block}attn_{part}.weight", count * head, width)
            if architecture == "qwen2":
                add(f"{block}attn_{part}.bias", count * head)
            if architecture == "qwen3" and part != "v":
                add(f"{block}attn_{part}_norm.weight", head, mean=1)
        add(f"{block}attn_output.weight", width, heads * head)
        add(f"{block}attn_norm.weight", width, mean=1)
        add(f"{block}ffn_norm.weight", width, mean=1)
        add(f"{block}ffn_gate.weight", hidden, width)
        add(f"{block}ffn_up.weight", hidden, width)
        add(f"{block}ffn_down.weight", width, hidden)

    keys = {
        "block_count": 2,
        "context_length": 256,
        "embedding_length": width,
        "feed_forward_length": hidden,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": head,
        "attention.value_length": head,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "rope.freq_base": 1e4 if architecture == "llama" else 1e6,
    }
    if "linear" in name:
        keys |= {"rope.scaling.type": "linear", "rope.scaling.factor": 4.0}
    metadata = {f"{architecture}.{key}": value for key, value in keys.items()}
    metadata |= vocabulary | {"tokenizer.chat_template": CHATML}
    return write_file(path, metadata, tensors, architecture)
