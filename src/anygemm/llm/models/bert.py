"""BERT: learnt positions, attention in both directions, and a layer norm after each residual."""

from anygemm.graph.values import Value
from anygemm.llm.attention import Attending, Heads, attend, project
from anygemm.llm.blocks import Blocks


def forward(net: Blocks) -> Value:
    g, keys, width = net.g, net.keys, net.width
    places = net.embedding(
        "position_embd", width, net.tokens.positions, keys.count("context_length")
    )
    h: Value = g.add(net.embedding("token_embd", width), places)
    if net.has("token_types"):
        h = g.add(h, net.vector("token_types", net.rows_of("token_types"), width)[0])
    h = net.layer_norm(h, "token_embd_norm")
    for layer in net.layers():
        mixed = attend(layer, Attending(is_causal=False), *project(layer, h, Heads.read(layer)))
        h = layer.layer_norm(g.add(layer.residual(h), mixed), "attn_output_norm")
        hidden = g.elementwise("gelu", layer.linear(h, "ffn_up", keys.count("feed_forward_length")))
        h = layer.layer_norm(g.add(h, layer.linear(hidden, "ffn_down", width)), "layer_output_norm")
    return h
