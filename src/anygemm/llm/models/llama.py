"""Llama and Mixtral, and the stack of pre-norm layers that most families share."""

from collections.abc import Callable
from functools import partial

from anygemm.graph.values import Value
from anygemm.llm.attention import attention
from anygemm.llm.blocks import Blocks
from anygemm.llm.feed_forward import feed_forward


def forward(net: Blocks) -> Value:
    return decoder(net, partial(attention, adjacent=True))


def decoder(
    net: Blocks,
    mix: Callable[[Blocks, Value], Value],
    feed: Callable[[Blocks, Value, Value], Value] = feed_forward,
    second_norm: str = "ffn_norm",
) -> Value:
    """`feed` adds the residual itself, since experts do that as they are summed."""
    h = net.embedding("token_embd", net.width)
    for layer in net.layers():
        mixed = mix(layer, layer.rms_norm(h, "attn_norm"))
        h = net.g.add(layer.residual(h), mixed)
        h = feed(layer, layer.rms_norm(h, second_norm), h)
    return net.rms_norm(h, "output_norm")
