"""The feed-forward blocks: gated, or routed to experts."""

from anygemm.core.errors import FormatError
from anygemm.graph.experts import Stack, routed_feed_forward
from anygemm.graph.values import Value
from anygemm.llm.blocks import Blocks


def feed_forward(layer: Blocks, x: Value, residual: Value, times: float = 1.0) -> Value:
    """residual + times × the layer's feed-forward, of either kind."""
    if layer.keys.count("expert_count", 0):
        return routed(layer, x, residual=residual, times=times)
    return layer.g.add(residual, layer.scaled(gated(layer, x), times))


def gated(
    layer: Blocks, x: Value, activation: str = "silu", hidden: int | None = None, suffix: str = ""
) -> Value:
    g, hidden = layer.g, hidden or layer.keys.count("feed_forward_length")
    gate, up = layer.linears(x, {f"ffn_gate{suffix}": hidden, f"ffn_up{suffix}": hidden})
    y = g.multiply(g.elementwise(activation, gate), up)
    return layer.linear(y, f"ffn_down{suffix}", layer.width)


def routed(
    layer: Blocks,
    x: Value,
    activation: str = "silu",
    residual: Value | None = None,
    times: float = 1.0,
    routed_by: Value | None = None,
) -> Value:
    """The router reads x too, unless it is given another value."""
    keys, width = layer.keys, layer.width
    experts, used = keys.count("expert_count"), keys.count("expert_used_count")
    if used > experts:
        raise FormatError(f"The model uses {used} experts a token, and has only {experts}.")
    hidden = keys.count("expert_feed_forward_length", 0) or keys.count("feed_forward_length")
    logits = layer.linear(x if routed_by is None else routed_by, "ffn_gate_inp", experts)
    if residual is not None and layer.has("ffn_down_shexp"):
        residual = layer.g.add(residual, layer.scaled(_shared_expert(layer, x), times))
    gate_up = layer.stacks({"ffn_gate_exps": hidden, "ffn_up_exps": hidden}, width, experts)
    (down,) = layer.stacks({"ffn_down_exps": width}, hidden, experts)
    firsts, last = [Stack(*it) for it in gate_up], Stack(down.weight, down.bias)
    scales = layer.filled(times, experts) if times != 1 else None
    if down.scale is not None and down.bias is None:  # in the shares it is free, but reaches a bias
        scales = layer.vector("ffn_down_exps.scale", experts, times=times)
    elif down.scale is not None:
        last = last._replace(scale=layer.vector("ffn_down_exps.scale", experts, 1))
    layer.g.label = "experts"
    return routed_feed_forward(layer.g, x, logits, used, firsts, last, activation, scales, residual)


def _shared_expert(layer: Blocks, x: Value) -> Value:
    g, share = layer.g, None
    if layer.has("ffn_gate_inp_shexp"):  # first, so that the products of x run abreast
        share = g.elementwise("sigmoid", layer.linear(x, "ffn_gate_inp_shexp", 1))
    hidden = layer.keys.count("expert_shared_feed_forward_length", 0)
    y = gated(layer, x, hidden=hidden, suffix="_shexp")
    return y if share is None else g.multiply(y, share)
