"""Qwen2, and Qwen3 with or without experts, which norms its queries and keys."""

from functools import partial

from anygemm.graph.values import Value
from anygemm.llm.attention import attention
from anygemm.llm.blocks import Blocks
from anygemm.llm.models.llama import decoder


def qwen2(net: Blocks) -> Value:
    return decoder(net, attention)


def qwen3(net: Blocks) -> Value:
    return decoder(net, partial(attention, norms="qk"))
