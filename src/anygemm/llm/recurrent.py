"""The gated delta-net block, from a layer's normed input to what joins the residual."""

from functools import partial

from anygemm.core.errors import UnsupportedModelError
from anygemm.core.op import F32
from anygemm.core.ops.attention import PassShape
from anygemm.core.ops.delta_net import MOST_SIZE, MOST_TAPS, DeltaNet
from anygemm.graph.steps import Specs
from anygemm.graph.values import Value
from anygemm.llm.blocks import Blocks
from anygemm.llm.kv_cache import Recurrent


def delta_net(layer: Blocks, x: Value) -> Value:
    key_heads, heads, size, taps = (
        layer.keys.count(f"ssm.{key}")
        for key in ("group_count", "time_step_rank", "state_size", "conv_kernel")
    )
    layer.keys.one_of("ssm.inner_size", heads * size)
    if heads % key_heads or size % 8 or size > MOST_SIZE or not 1 < taps <= MOST_TAPS:
        raise UnsupportedModelError(
            f"The model's delta-net has {heads} heads of {size} on {key_heads} key heads, and "
            f"{taps} taps. anygemm needs equal groups of heads, whose size is a multiple of 8 up "
            f"to {MOST_SIZE}, and 2 to {MOST_TAPS} taps."
        )
    channels = (2 * key_heads + heads) * size
    rows = {"attn_qkv": channels, "attn_gate": heads * size, "ssm_beta": heads, "ssm_alpha": heads}
    given = dict(zip(("qkv", "gate", "beta", "alpha"), layer.linears(x, rows), strict=True))
    given["state"], given["table"] = layer.caches(layer.number, Recurrent(heads, size, taps))
    given |= {
        "conv": layer.vector("ssm_conv1d", channels, taps),
        "a": layer.vector("ssm_a", heads),
        "dt_bias": layer.vector("ssm_dt.bias", heads),
        "norm": layer.vector("ssm_norm", size),
    }
    layer.g.label = "delta_net"
    make = partial(_op, layer.tokens.shape._replace(depth=0), layer.epsilon)  # for every depth
    (y,) = layer.g.apply(make, {"y": (given["gate"].shape, F32)}, **given)
    return layer.linear(layer.wanted(y), "ssm_out", layer.width)


def _op(shape: PassShape, epsilon: float, specs: Specs) -> DeltaNet:
    return DeltaNet(**specs, shape=shape, epsilon=epsilon)
