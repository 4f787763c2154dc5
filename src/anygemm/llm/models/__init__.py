"""Model families, by `general.architecture`. Each is a function from a pass's blocks to logits."""

from collections.abc import Callable

from anygemm.graph.values import Value
from anygemm.llm.blocks import Blocks
from anygemm.llm.models import llama

MODELS: dict[str, Callable[[Blocks], Value]] = dict.fromkeys(
    ("llama", "qwen2", "qwen3"), llama.forward
)
