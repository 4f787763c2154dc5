"""Gemma 3: a norm on each side of each branch, and five layers in six within a window."""

from anygemm.graph.values import Value
from anygemm.llm.attention import Attending, Heads, attend, project, window_of
from anygemm.llm.blocks import Blocks
from anygemm.llm.feed_forward import gated
from anygemm.llm.rope import Rotation, read_rotation

_LAYERS_OF_27B = 62


def forward(net: Blocks) -> Value:
    h = net.scaled(net.embedding("token_embd", net.width), net.width**0.5)
    for layer in net.layers():
        mixed = attention(layer, layer.rms_norm(h, "attn_norm"))
        h = net.g.add(layer.residual(h), layer.rms_norm(mixed, "post_attention_norm"))
        fed = gated(layer, layer.rms_norm(h, "ffn_norm"), "gelu_tanh")
        h = net.g.add(h, layer.rms_norm(fed, "post_ffw_norm"))
    return net.rms_norm(h, "output_norm")


def attention(layer: Blocks, x: Value) -> Value:
    heads, window = Heads.read(layer), window_of(layer, 6)
    # No key records that the 27B scales its scores by another size.
    size = layer.width / heads.queries if layer.depth == _LAYERS_OF_27B else heads.size
    kind = Attending(rotation_of(layer, heads.size, window), window, size**-0.5, norms="qk")
    return attend(layer, kind, *project(layer, x, heads))


def rotation_of(layer: Blocks, size: int, window: int | None) -> Rotation:
    """Layers in a window have a base of their own, and are never stretched."""
    if not window:
        return read_rotation(layer, size)
    span = layer.keys.count("rope.dimension_count_swa", size)
    return Rotation(span, layer.keys.real("rope.freq_base_swa", 1e4))
