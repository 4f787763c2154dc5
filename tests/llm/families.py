"""What a file of each family holds, for any sizes, and a small one of each with random weights."""

import gguf
import numpy as np

from tests.gguf_file.files import finish
from tests.oracle import Sample

VOCABULARY = 80
SMALL = {
    "block_count": 2,
    "context_length": 128,
    "embedding_length": 64,
    "feed_forward_length": 96,
    "attention.head_count": 4,
    "attention.head_count_kv": 2,
    "attention.key_length": 16,
    "attention.value_length": 16,
    "attention.layer_norm_rms_epsilon": 1e-6,
    "rope.freq_base": 1e4,
}
ONE = {"block_count": 1}
EXPERTS = {"expert_count": 8, "expert_used_count": 2, "expert_feed_forward_length": 32}
YARN = {
    "rope.scaling.type": "yarn",
    "rope.scaling.factor": 8.0,
    "rope.scaling.original_context_length": 16,
    "rope.freq_base": 100.0,
}
QWEN35 = {
    "full_attention_interval": 2,
    "rope.dimension_count": 8,
    "ssm.conv_kernel": 4,
    "ssm.state_size": 16,
    "ssm.group_count": 2,
    "ssm.time_step_rank": 4,
    "ssm.inner_size": 64,
}
GEMMA4 = {
    "attention.sliding_window": 8,
    "attention.sliding_window_pattern": [True, False],
    "attention.key_length": 32,
    "attention.value_length": 32,
    "attention.key_length_swa": 16,
    "attention.value_length_swa": 16,
    "rope.freq_base_swa": 50.0,
    "final_logit_softcapping": 3.0,
}
GEMMA4_E = GEMMA4 | {
    "block_count": 4,
    "attention.sliding_window_pattern": [True, False] * 2,
    "attention.shared_kv_layers": 2,
    "embedding_length_per_layer_input": 32,
    "feed_forward_length": [32, 32, 64, 64],
}
GRANITE = {
    "embedding_scale": 12.0,
    "residual_scale": 0.5,
    "attention.scale": 0.1,
    "logit_scale": 6.0,
}
LONGROPE = {
    "rope.dimension_count": 12,
    "rope.scaling.original_context_length": 16,
    "rope.scaling.attn_factor": 1.2,
}
MISTRAL3 = {"rope.scaling.yarn_log_multiplier": 1.0, "attention.temperature_scale": 0.5}
CASES = {
    "qwen3moe": ONE | EXPERTS,
    "qwen35": QWEN35 | {"block_count": 3, "nextn_predict_layers": 1},
    "qwen35moe fused": QWEN35 | EXPERTS | {"expert_shared_feed_forward_length": 32},
    "gemma3": {"block_count": 6, "attention.sliding_window": 8, "rope.scaling.factor": 8.0},
    "gemma4": GEMMA4_E,
    "gemma4 fused": GEMMA4 | EXPERTS | {"attention.head_count_kv": [2, 1]},
    "gpt-oss": EXPERTS | YARN | {"attention.sliding_window": 8},
    "granite": ONE | GRANITE,
    "granitemoe": ONE | GRANITE | EXPERTS,
    "phi3 fused": ONE | LONGROPE | {"attention.sliding_window": 12},
    "mistral3": ONE | YARN | MISTRAL3,
}
BERT = {"attention.layer_norm_epsilon": 1e-12, "attention.head_count_kv": 4, "pooling_type": 1}


def shapes_of(name, keys, vocabulary, fused=False):
    """Each tensor's shape. Names that hold no "." but the layer's lack their ".weight"."""
    width, layers = keys["embedding_length"], keys["block_count"]
    found = {"token_embd": (vocabulary, width)}
    if name == "bert":
        found |= {"position_embd": (keys["context_length"], width), "token_types": (2, width)}
        found |= dict.fromkeys(("token_embd_norm", "token_embd_norm.bias"), (width,))
    else:
        found["output_norm"] = (width,)
    if name != "bert" and not name.startswith("gemma"):
        found["output"] = (vocabulary, width)
    if name == "gemma4":
        found["rope_freqs"] = (keys["attention.key_length"] // 2,)
    if name == "phi3":
        factors = "rope_factors_long", "rope_factors_short"
        found |= dict.fromkeys(factors, (keys["rope.dimension_count"] // 2,))
    if size := keys.get("embedding_length_per_layer_input"):
        found["per_layer_token_embd"] = (vocabulary, layers * size)
        found |= {"per_layer_model_proj": (layers * size, width), "per_layer_proj_norm": (size,)}
    found = {_whole(it): shape for it, shape in found.items()}
    for i in range(layers):
        own = {
            key: it[i] if isinstance(it, list) and "sections" not in key else it
            for key, it in keys.items()
        }
        recurrent = name.startswith("qwen35") and (i + 1) % keys["full_attention_interval"]
        layer = (_delta_net if recurrent else _attention)(name, own) | _feed_forward(name, own)
        if fused:
            _fuse(name, layer)
        if name in ("gpt-oss", "bert"):
            layer |= {f"{it}.bias": shape[:-1] for it, shape in layer.items() if len(shape) > 1}
        layer |= dict.fromkeys(_norms(name, own), (width,))
        found |= {f"blk.{i}.{_whole(it)}": shape for it, shape in layer.items() if shape}
    return found


def _whole(name):
    return name if "." in name or name == "ssm_a" else f"{name}.weight"


def _attention(name, keys):
    slides = keys.get("attention.sliding_window_pattern")
    size, width = keys["attention.key_length" + "_swa" * bool(slides)], keys["embedding_length"]
    q, kv = (keys[f"attention.head_count{it}"] * size for it in ("", "_kv"))
    found = {"attn_q": (2 * q if name.startswith("qwen35") else q, width), "attn_k": (kv, width)}
    if not (name == "gemma4" and "expert_count" in keys and not slides):
        found["attn_v"] = (kv, width)
    if name.startswith(("qwen3", "gemma")):
        found |= dict.fromkeys(("attn_q_norm", "attn_k_norm"), (size,))
    if name == "gpt-oss":
        found["attn_sinks"] = (q // size,)
    return found | {"attn_output": (width, q)}


def _delta_net(_, keys):
    size, heads, width = (
        keys["ssm.state_size"],
        keys["ssm.time_step_rank"],
        keys["embedding_length"],
    )
    channels = (2 * keys["ssm.group_count"] + heads) * size
    return {
        "attn_qkv": (channels, width),
        "attn_gate": (heads * size, width),
        "ssm_beta": (heads, width),
        "ssm_alpha": (heads, width),
        "ssm_conv1d": (channels, keys["ssm.conv_kernel"]),
        "ssm_a": (heads,),
        "ssm_dt.bias": (heads,),
        "ssm_norm": (size,),
        "ssm_out": (width, heads * size),
    }


def _feed_forward(name, keys):
    width, experts, found = keys["embedding_length"], keys.get("expert_count"), {}

    def gated(suffix, hidden, *stack):
        found[f"ffn_gate{suffix}"] = found[f"ffn_up{suffix}"] = (*stack, hidden, width)
        found[f"ffn_down{suffix}"] = (*stack, width, hidden)

    if not experts or name == "gemma4":
        gated("", keys["feed_forward_length"])
    if experts:
        gated("_exps", keys["expert_feed_forward_length"], experts)
        found["ffn_gate_inp"] = (experts, width)
    if hidden := keys.get("expert_shared_feed_forward_length"):
        gated("_shexp", hidden)
        found["ffn_gate_inp_shexp"] = (width,)
    if size := keys.get("embedding_length_per_layer_input"):
        found |= {"inp_gate": (size, width), "proj": (width, size), "post_norm": (width,)}
    if name == "gemma4":
        found["layer_output_scale"] = (1,)
        found |= {"ffn_down_exps.scale": (experts,)} if experts else {}
    if name == "bert":
        del found["ffn_gate"]
    return found


def _norms(name, keys):
    if name == "bert":
        return [f"{it}_output_norm{part}" for it in ("attn", "layer") for part in ("", ".bias")]
    if not name.startswith("gemma"):
        renamed = name.startswith(("qwen35", "gpt-oss"))
        return ["attn_norm", "post_attention_norm" if renamed else "ffn_norm"]
    beside = ["pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2", "ffn_gate_inp.scale"]
    usual = ["attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm"]
    return usual + beside * ("expert_count" in keys)


def _fuse(name, layer):
    merges = [("ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps")]
    merges += [
        ("attn_qkv_gate", "attn_qkv", "attn_gate"),
        ("ssm_beta_alpha", "ssm_beta", "ssm_alpha"),
    ]
    merges += [("attn_qkv", "attn_q", "attn_k", "attn_v")]
    merges += [("ffn_up", "ffn_gate", "ffn_up")] * (name == "phi3")
    for fused, *members in merges:
        if all(it in layer for it in members):
            shapes = [layer.pop(it) for it in members]
            layer[fused] = (*shapes[0][:-2], sum(it[-2] for it in shapes), shapes[0][-1])


def writer_of(path, name, keys):
    writer = gguf.GGUFWriter(path, name)
    for key, value in keys.items():
        add = {int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}
        (add | {list: writer.add_array})[type(value)](f"{name}.{key}", value)
    writer.add_tokenizer_model("none")
    return writer


def write_family(path, case, keys, more=None):
    """A case is an architecture, and then "fused" if its tensors are. `more` has shapes."""
    name, *fused = case.split()
    rng, writer = np.random.default_rng(0), writer_of(path, name, SMALL | keys)
    shapes = shapes_of(name, SMALL | keys, VOCABULARY, bool(fused)) | (more or {})
    for tensor, shape in shapes.items():
        values = rng.normal(0, shape[-1] ** -0.5, shape)
        if "rope" in tensor:
            values = rng.uniform(1, 8, shape)
        elif tensor.endswith("ssm_a"):
            values = -np.exp(rng.uniform(-4, 0, shape))
        elif "scale" in tensor or ("norm" in tensor and "bias" not in tensor):
            # Gemma 4 has no 1 / √size to tame its scores.
            values = rng.normal(1, 0.2, shape) * (
                0.3 if name == "gemma4" and "k_n" in tensor else 1
            )
        elif name == "gpt-oss" and tensor.endswith(("gate_exps.weight", "up_exps.weight")):
            values *= 4  # so that the clamps act
        if len(shape) > 1 and not shape[-1] % 32 and tensor.endswith("weight"):
            raw = Sample.encoding(values.reshape(-1, shape[-1]), "Q8_0").raw
            kind = gguf.GGMLQuantizationType.Q8_0
            writer.add_tensor(tensor, raw.reshape(*shape[:-1], -1), raw_dtype=kind)
        else:
            writer.add_tensor(tensor, values.astype(np.float32))
    finish(writer)
    return path
