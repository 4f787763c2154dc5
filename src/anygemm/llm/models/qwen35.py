"""Qwen3.5, with or without experts: three gated delta-nets to each layer of gated attention."""

from anygemm.graph.values import Value
from anygemm.llm.attention import Attending, Heads, attend, project
from anygemm.llm.blocks import Blocks
from anygemm.llm.models.llama import decoder
from anygemm.llm.recurrent import delta_net
from anygemm.llm.rope import read_rotation


def forward(net: Blocks) -> Value:
    return decoder(net, mix, second_norm="post_attention_norm")


def mix(layer: Blocks, x: Value) -> Value:
    usual = (layer.number + 1) % layer.keys.count("full_attention_interval", 4)
    is_recurrent = layer.keys.get("attention.recurrent_layers", usual)
    return delta_net(layer, x) if is_recurrent else attention(layer, x)


def attention(layer: Blocks, x: Value) -> Value:
    """Each head's query is followed by its gate."""
    heads = Heads.read(layer)
    both, k, v = project(layer, x, heads, q_size=2 * heads.size)
    q, gate = (layer.g.slice(both, 2, it) for it in (slice(heads.size), slice(heads.size, None)))
    return attend(
        layer, Attending(read_rotation(layer, heads.size), norms="qk"), q, k, v, gate=gate
    )
