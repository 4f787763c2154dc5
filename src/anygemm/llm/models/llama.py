"""Llama, and Qwen2 and Qwen3, which add biases and norms to its queries and keys."""

from anygemm.graph.values import Value
from anygemm.llm.blocks import Blocks


def forward(net: Blocks) -> Value:
    h = net.embedding("token_embd")
    for layer in net.layers():
        attended = attention(layer, layer.rms_norm(h, "attn_norm"))
        h, attended = layer.wanted(h, attended)
        h = net.g.add(h, layer.linear(attended, "attn_output"))
        h = net.g.add(h, feed_forward(layer, layer.rms_norm(h, "ffn_norm")))
    return net.linear(
        net.rms_norm(h, "output_norm"), "output" if net.has("output") else "token_embd"
    )


def attention(layer: Blocks, x: Value) -> Value:
    q, k, v = layer.linears(x, "attn_q", "attn_k", "attn_v")
    return layer.attention(q, k, v)


def feed_forward(layer: Blocks, x: Value) -> Value:
    gate, up = layer.linears(x, "ffn_gate", "ffn_up")
    return layer.linear(layer.g.multiply(layer.g.elementwise("silu", gate), up), "ffn_down")
