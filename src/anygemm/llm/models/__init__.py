"""Model families, by `general.architecture`.

Each is a function from a pass's blocks to its last hidden states. What it asks for is all that a
file must hold, and all that it may.
"""

from collections.abc import Callable

from anygemm.graph.values import Value
from anygemm.llm.blocks import Blocks
from anygemm.llm.models import bert, gemma3, gemma4, gpt_oss, granite, llama, mistral3, qwen, qwen35

MODELS: dict[str, Callable[[Blocks], Value]] = {
    "llama": llama.forward,
    "qwen2": qwen.qwen2,
    "qwen3": qwen.qwen3,
    "qwen3moe": qwen.qwen3,
    "qwen35": qwen35.forward,
    "qwen35moe": qwen35.forward,
    "gemma3": gemma3.forward,
    "gemma4": gemma4.forward,
    "gpt-oss": gpt_oss.forward,
    "granite": granite.forward,
    "granitemoe": granite.forward,
    "phi3": qwen.qwen2,  # its fused tensors and LongRoPE are open to every family
    "mistral3": mistral3.forward,
    "bert": bert.forward,
}
ENCODERS = frozenset({"bert"})
"""Their tokens see both ways, so they give embeddings and no logits."""
