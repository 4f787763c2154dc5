"""Granite, with or without experts: a llama whose embedding, branches and logits are scaled."""

from anygemm.graph.values import Value
from anygemm.llm.attention import attention
from anygemm.llm.blocks import Blocks
from anygemm.llm.feed_forward import feed_forward


def forward(net: Blocks) -> Value:
    keys = net.keys
    keys.one_of("rope.scaling.finetuned", True)  # Granite's key for whether it has rope at all
    branch = keys.real("residual_scale", 1.0)
    h = net.scaled(net.embedding("token_embd", net.width), keys.real("embedding_scale", 1.0))
    for layer in net.layers():
        mixed = attention(layer, layer.rms_norm(h, "attn_norm"), adjacent=True)
        h = net.g.add(layer.residual(h), net.scaled(mixed, branch))
        h = feed_forward(layer, layer.rms_norm(h, "ffn_norm"), h, branch)
    return net.rms_norm(h, "output_norm", times=1 / keys.real("logit_scale", 1.0))
