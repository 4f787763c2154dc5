"""Gemma 4: Gemma 3 with shared caches and an input for each layer, or experts beside the dense."""

from anygemm.core.errors import FormatError
from anygemm.graph.values import Value
from anygemm.llm.attention import Attending, Heads, attend, attend_to, project, window_of
from anygemm.llm.blocks import Blocks
from anygemm.llm.feed_forward import gated, routed
from anygemm.llm.models.gemma3 import rotation_of


def forward(net: Blocks) -> Value:
    g, width = net.g, net.width
    net = net.sharing(net.keys.count("attention.shared_kv_layers", 0))
    h = net.scaled(net.embedding("token_embd", width), width**0.5)
    inputs = per_layer_inputs(net, h)
    last_of_kind: dict[int | None, int] = {}
    for layer in net.layers():
        mixed = attention(layer, layer.rms_norm(h, "attn_norm"), last_of_kind)
        h = g.add(layer.residual(h), layer.rms_norm(mixed, "post_attention_norm"))
        h = g.add(h, layer.rms_norm(feed_forward(layer, h), "post_ffw_norm"))
        if inputs is not None:
            inputs = layer.residual(inputs)
            gate = g.elementwise("gelu_tanh", layer.linear(h, "inp_gate", inputs.shape[2]))
            own = g.multiply(gate, g.slice(inputs, 1, layer.number))
            h = g.add(h, layer.rms_norm(layer.linear(own, "proj", width), "post_norm"))
        if layer.has("layer_output_scale"):
            h = g.multiply(h, layer.scalar("layer_output_scale"))
    return net.rms_norm(h, "output_norm")


def per_layer_inputs(net: Blocks, h: Value) -> Value | None:
    """[token, layer, size]."""
    g, size = net.g, net.keys.count("embedding_length_per_layer_input", 0)
    if not size:
        return None
    shape = (h.shape[0], net.depth, size)
    rows = g.reshape(net.embedding("per_layer_token_embd", net.depth * size), shape)
    projected = g.reshape(net.linear(h, "per_layer_model_proj", net.depth * size), shape)
    # Dividing the projection by √width would change its norm only as a larger epsilon does.
    weight = net.vector("per_layer_proj_norm", size, times=0.5**0.5)
    normed = g.rms_norm(projected, weight, net.epsilon * net.width)
    return g.add(normed, net.scaled(rows, (size / 2) ** 0.5))


def attention(layer: Blocks, x: Value, last_of_kind: dict[int | None, int]) -> Value:
    window = window_of(layer, 6)
    heads = Heads.read(layer, "_swa" if window else "")
    kind = Attending(rotation_of(layer, heads.size, window), window, 1.0, norms="qkv")
    is_fused = layer.has("attn_qkv")
    if not layer.is_shared:
        last_of_kind[window] = layer.number
        q, *kv = project(layer, x, heads, "qkv" if is_fused or layer.has("attn_v") else "qk")
        return attend(layer, kind, q, kv[0], kv[-1])
    if window not in last_of_kind:
        raise FormatError(f"Layer {layer.number} shares a cache that no layer before it fills.")
    layer.ignore("attn_k", "attn_v", "attn_k_norm")
    q, *_ = project(layer, x, heads, "qkv" if is_fused else "q")
    return attend_to(layer, kind, q, last_of_kind[window], heads.keys)


def feed_forward(layer: Blocks, h: Value) -> Value:
    g, width = layer.g, layer.width
    dense = gated(layer, layer.rms_norm(h, "ffn_norm"), "gelu_tanh")
    if not layer.has("ffn_gate_inp"):
        return dense
    routed_by = layer.rms_norm(h, "ffn_gate_inp.scale", times=width**-0.5)
    sparse = routed(layer, layer.rms_norm(h, "pre_ffw_norm_2"), "gelu_tanh", routed_by=routed_by)
    return g.add(
        layer.rms_norm(dense, "post_ffw_norm_1"), layer.rms_norm(sparse, "post_ffw_norm_2")
    )
