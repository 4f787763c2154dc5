"""gpt-oss: attention with sinks, every other layer in a window, and experts with a clamped gate."""

from anygemm.graph.values import Value
from anygemm.llm.attention import Attending, Heads, attend, project, window_of
from anygemm.llm.blocks import Blocks
from anygemm.llm.feed_forward import routed
from anygemm.llm.models.llama import decoder
from anygemm.llm.rope import read_rotation


def forward(net: Blocks) -> Value:
    return decoder(net, attention, experts, "post_attention_norm")


def attention(layer: Blocks, x: Value) -> Value:
    heads = Heads.read(layer)
    # The first files do not say that their YaRN ramp is left unrounded.
    rotation = read_rotation(layer, heads.size, rounds_ramp=False)
    sinks = layer.vector("attn_sinks", heads.queries)
    return attend(
        layer, Attending(rotation, window_of(layer, 2)), *project(layer, x, heads), sinks=sinks
    )


def experts(layer: Blocks, x: Value, residual: Value) -> Value:
    return routed(layer, x, "clamped_swiglu", residual)
