"""Mistral 3: a llama whose queries grow with each multiple of the original context."""

from functools import partial

from anygemm.core.ops.attention import Temperature
from anygemm.graph.values import Value
from anygemm.llm.attention import attention
from anygemm.llm.blocks import Blocks
from anygemm.llm.models.llama import decoder
from anygemm.llm.rope import original_context


def forward(net: Blocks) -> Value:
    growth = net.keys.real("attention.temperature_scale", 0.0)
    temperature = Temperature(growth, original_context(net)) if growth else None
    return decoder(net, partial(attention, adjacent=True, temperature=temperature))
