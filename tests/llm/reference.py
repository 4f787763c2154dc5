"""A model's logits in float64, from the file as the `gguf` package reads and decodes it."""

import math
import os
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np

_WEIGHTS_AT_ONCE = 1 << 19  # decoding them stays in a core's cache
_QUERIES_AT_ONCE = 32  # all the scores of a long prompt would take tens of GB
_ADJACENT = ("llama", "granite", "granitemoe", "mistral3")


def on_all_cores(work, items):
    """Decoding a real model's weights takes far longer than multiplying them."""
    if len(items) == 1:
        return [work(items[0])]
    with ThreadPoolExecutor(min(os.cpu_count(), 16)) as pool:
        return list(pool.map(work, items))


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def silu(x):
    return x * sigmoid(x)


def gelu_tanh(x):
    return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


class Reference:
    """Values are [..., position, width]. `context` chooses among LongRoPE's factors."""

    def __init__(self, path, context=None):
        reader = gguf.GGUFReader(path)
        self.name = reader.fields["general.architecture"].contents()
        prefix = f"{self.name}."
        self.keys = {
            key.removeprefix(prefix): field.contents()
            for key, field in reader.fields.items()
            if key.startswith(prefix)
        }
        self.tensors = {tensor.name: tensor for tensor in reader.tensors}
        self.context = context or min(self.keys["context_length"], 4096)
        self.is_gemma = self.name.startswith("gemma")
        self.layers = self.keys["block_count"] - self.keys.get("nextn_predict_layers", 0)

    def has(self, name):
        return f"{name}.weight" in self.tensors

    def values(self, name, rows=slice(None)):
        """Decoded as one row, since `gguf` takes rows a few at a time, which stalls threads."""
        raw, kind = np.array(self.tensors[name].data[rows]), self.tensors[name].tensor_type
        return gguf.dequantize(raw.ravel(), kind).astype(float).reshape(*raw.shape[:-1], -1)

    def optional(self, name, absent, rows=slice(None)):
        return self.values(name, rows) if name in self.tensors else absent

    def linear(self, x, name):
        rows, weight = _WEIGHTS_AT_ONCE // x.shape[-1], f"{name}.weight"
        tops = range(0, len(self.tensors[weight].data), rows)
        parts = on_all_cores(lambda at: x @ self.values(weight, np.s_[at : at + rows]).T, tops)
        scale = self.optional(f"{name}.scale", [1])  # a longer one is Gemma 4's, for a norm
        y = np.concatenate(parts, axis=-1) * (scale if len(scale) == 1 else 1)
        return y + self.optional(f"{name}.bias", 0)

    def side_by_side(self, x, block, fused, *names):
        """Of the separate matrices that are there, or else of the fused one."""
        own = names if self.has(block + names[0]) else [fused]
        return np.concatenate(
            [self.linear(x, block + it) for it in own if self.has(block + it)], -1
        )

    def norm(self, x, name=None):
        power = np.mean(x * x, -1, keepdims=True) + self.keys["attention.layer_norm_rms_epsilon"]
        return x / np.sqrt(power) * (self.values(f"{name}.weight") if name else 1)

    def window(self, i):
        period = {"gemma3": 6, "gpt-oss": 2}.get(self.name)
        pattern = self.keys.get("attention.sliding_window_pattern")
        slides = pattern[i] if pattern else not period or i % period < period - 1
        return self.keys.get("attention.sliding_window") if slides else None

    def speeds(self, size, is_local):
        """Of each pair that turns, and the length of the turn."""
        keys = self.keys
        if is_local:
            return keys.get("rope.freq_base_swa", 1e4) ** (-np.arange(0, size, 2) / size), 1
        span, factor = keys.get("rope.dimension_count", size), keys.get("rope.scaling.factor") or 1
        speeds = keys.get("rope.freq_base", 1e4) ** (-np.arange(0, span, 2) / span)
        original = keys.get("rope.scaling.original_context_length", keys["context_length"])
        if keys.get("rope.scaling.type") != "yarn":
            kind = "long" if self.context > original else "short"
            divisors = self.optional(f"rope_factors_{kind}.weight", 1)
            speeds = speeds / self.optional("rope_freqs.weight", divisors) / factor
            return speeds, keys.get("rope.scaling.attn_factor", 1)
        turns = np.log(original * speeds[:2] / 2 / math.pi)  # falls evenly from pair to pair
        low, high = (turns[0] - np.log([32, 1])) / (turns[0] - turns[1])
        if keys.get("rope.scaling.yarn_truncate", self.name != "gpt-oss"):
            low, high = math.floor(low), math.ceil(high)
        share = np.clip((np.arange(span // 2) - max(low, 0)) / (high - max(low, 0)), 0, 1)
        length = 1 if keys.get("rope.scaling.yarn_log_multiplier") else 1 + math.log(factor) / 10
        return speeds * (1 - share) + speeds / factor * share, length

    def rotate(self, x, is_local=False):
        """x is [..., position, head, size]. A pair is a complex number."""
        speeds, length = self.speeds(x.shape[-1], is_local)
        x, still = np.split(x, [2 * len(speeds)], -1)
        turn = length * np.exp(1j * np.arange(x.shape[-3])[:, None, None] * speeds)
        parts = (x[..., ::2], x[..., 1::2]) if self.name in _ADJACENT else np.split(x, 2, -1)
        turned = (parts[0] + 1j * parts[1]) * turn
        return np.concatenate([turned.real, turned.imag, still], -1)  # scores ignore the order

    def attention(self, x, i, caches):
        keys, block, window = self.keys, f"blk.{i}.", self.window(i)
        heads, is_local = keys["attention.head_count"], bool(window) and self.is_gemma
        size = keys.get("attention.key_length", x.shape[-1] // heads)
        size = keys.get("attention.key_length_swa", size) if is_local else size
        is_gated, gate = self.name.startswith("qwen35"), np.inf
        qkv = self.side_by_side(x, block, "attn_qkv", "attn_q", "attn_k", "attn_v")
        q, kv = np.split(qkv, [heads * size * (1 + is_gated)], -1)
        q = q.reshape(*x.shape[:-1], heads, -1)
        if is_gated:
            q, gate = np.split(q, 2, -1)
        if self.has(f"{block}attn_q_norm"):
            q = self.norm(q, f"{block}attn_q_norm")
        if i < self.layers - keys.get("attention.shared_kv_layers", 0):
            kv_heads = np.resize(keys.get("attention.head_count_kv", heads), self.layers)[i]
            kv = kv.reshape(*x.shape[:-1], -1, size)
            k, v = kv[..., :kv_heads, :], kv[..., -kv_heads:, :]
            k = self.norm(k, f"{block}attn_k_norm") if self.has(f"{block}attn_k_norm") else k
            k = k if self.name == "bert" else self.rotate(k, is_local)
            caches[window] = k, self.norm(v) if self.name == "gemma4" else v
        if self.name != "bert":
            q = self.rotate(q, is_local)
        if growth := keys.get("attention.temperature_scale"):
            laps = np.arange(x.shape[-2]) // keys["rope.scaling.original_context_length"]
            q = q * (1 + growth * np.log(1 + laps))[:, None, None]
        q = q * keys.get("attention.scale", 1 if self.name == "gemma4" else size**-0.5)
        sinks = self.optional(f"{block}attn_sinks.weight", np.full(heads, -np.inf))
        mixed = _attend(q, *caches[window], window, sinks, self.name != "bert") * sigmoid(gate)
        return self.linear(mixed.reshape(*x.shape[:-1], -1), f"{block}attn_output")

    def delta_net(self, x, block):
        size, heads = self.keys["ssm.state_size"], self.keys["ssm.time_step_rank"]
        both = self.side_by_side(x, block, "attn_qkv_gate", "attn_qkv", "attn_gate")
        qkv, gate = np.split(both, [-heads * size], -1)
        both = self.side_by_side(x, block, "ssm_beta_alpha", "ssm_beta", "ssm_alpha")
        beta, alpha = np.split(both, 2, -1)
        steps = np.logaddexp(0, alpha + self.values(f"{block}ssm_dt.bias"))
        decays, count = np.exp(self.values(f"{block}ssm_a") * steps), x.shape[-2]
        taps = self.values(f"{block}ssm_conv1d.weight").T
        padded = np.pad(qkv, [*[(0, 0)] * (x.ndim - 2), (len(taps) - 1, 0), (0, 0)])
        qkv = silu(sum(tap * padded[..., at : at + count, :] for at, tap in enumerate(taps)))
        qk, v = np.split(qkv.reshape(*x.shape[:-1], -1, size), [-heads], -2)
        qk = qk / np.sqrt(np.sum(qk * qk, -1, keepdims=True) + 1e-6)
        q, k = (it[..., np.arange(heads) % it.shape[-2], None, :] for it in np.split(qk, 2, -2))
        state, outputs = np.zeros((*x.shape[:-2], heads, size, size)), []
        for at in range(count):
            own_q, own_k = q[..., at, :, :, :], k[..., at, :, :, :]
            state *= decays[..., at, :, None, None]
            change = v[..., at, :, None, :] - own_k @ state
            state += own_k.mT * (sigmoid(beta[..., at, :, None, None]) * change)
            outputs.append((own_q @ state)[..., 0, :] / math.sqrt(size))
        y = self.norm(np.stack(outputs, -3), f"{block}ssm_norm").reshape(gate.shape)
        return self.linear(y * silu(gate), f"{block}ssm_out")

    def gate(self, both):
        gate, up = np.split(both, 2, -1)
        if self.name == "gpt-oss":
            return silu(1.702 * np.minimum(gate, 7)) / 1.702 * (np.clip(up, -7, 7) + 1)
        return (gelu_tanh if self.is_gemma else silu)(gate) * up

    def dense(self, x, block, suffix=""):
        both = self.side_by_side(x, block, "ffn_up", f"ffn_gate{suffix}", f"ffn_up{suffix}")
        return self.linear(self.gate(both), f"{block}ffn_down{suffix}")

    def experts(self, x, block, routed_by):
        def product(x, name, expert):
            y = x @ self.values(f"{block}ffn_{name}_exps.weight", expert).T
            y *= self.optional(f"{block}ffn_{name}_exps.scale", 1, expert)
            return y + self.optional(f"{block}ffn_{name}_exps.bias", 0, expert)

        logits = self.linear(routed_by, f"{block}ffn_gate_inp")
        chosen = np.argsort(-logits)[..., : self.keys["expert_used_count"]]
        shares, y = softmax(np.take_along_axis(logits, chosen, -1)), np.zeros_like(x)
        names = ["gate", "up"] if self.has(f"{block}ffn_gate_exps") else ["gate_up"]

        def weighted(expert):
            own = (chosen == expert).any(-1)
            hidden = self.gate(np.concatenate([product(x[own], it, expert) for it in names], -1))
            return own, shares[chosen == expert][:, None] * product(hidden, "down", expert)

        for own, part in on_all_cores(weighted, np.unique(chosen)):
            y[own] += part
        if self.has(f"{block}ffn_gate_inp_shexp"):
            share = sigmoid(x @ self.values(f"{block}ffn_gate_inp_shexp.weight").reshape(-1, 1))
            y += share * self.dense(x, block, "_shexp")
        return y

    def feed_forward(self, h, block):
        name = "ffn_norm" if self.has(f"{block}ffn_norm") else "post_attention_norm"
        x = self.norm(h, block + name)
        if not self.has(f"{block}ffn_gate_inp"):
            return self.dense(x, block)
        if not self.is_gemma:
            return self.experts(x, block, x)
        routed_by = self.norm(h) * self.values(f"{block}ffn_gate_inp.scale") / h.shape[-1] ** 0.5
        sparse = self.experts(self.norm(h, f"{block}pre_ffw_norm_2"), block, routed_by)
        dense = self.norm(self.dense(x, block), f"{block}post_ffw_norm_1")
        return dense + self.norm(sparse, f"{block}post_ffw_norm_2")

    def rows(self, name, ids):
        return self.values(f"{name}.weight", ids.ravel()).reshape(*ids.shape, -1)

    def hidden(self, ids):
        """`ids` is one sequence, or several of one length."""
        ids, keys, caches = np.asarray(ids), self.keys, {}
        h, root = self.rows("token_embd", ids), math.sqrt(keys["embedding_length"])
        if self.name == "bert":
            return self.encoded(h)
        h = h * (root if self.is_gemma else keys.get("embedding_scale", 1))
        if size := keys.get("embedding_length_per_layer_input"):
            own = self.linear(h, "per_layer_model_proj").reshape(*ids.shape, -1, size) / root
            rows = self.rows("per_layer_token_embd", ids).reshape(own.shape) * math.sqrt(size)
            inputs = (self.norm(own, "per_layer_proj_norm") + rows) / math.sqrt(2)

        def branch(y, name):
            return self.norm(y, name) if self.is_gemma else y * keys.get("residual_scale", 1)

        for i in range(self.layers):
            x = self.norm(h, f"{(block := f'blk.{i}.')}attn_norm")
            y = (
                self.delta_net(x, block)
                if self.has(f"{block}ssm_out")
                else self.attention(x, i, caches)
            )
            h = h + branch(y, f"{block}post_attention_norm")
            h = h + branch(self.feed_forward(h, block), f"{block}post_ffw_norm")
            if size:
                gated = gelu_tanh(self.linear(h, f"{block}inp_gate")) * inputs[..., i, :]
                h = h + branch(self.linear(gated, f"{block}proj"), f"{block}post_norm")
            h = h * self.optional(f"{block}layer_output_scale.weight", 1)
        return self.norm(h, "output_norm")

    def encoded(self, h):
        def norm(x, name):
            x = x - x.mean(-1, keepdims=True)
            x = x / np.sqrt(x.var(-1, keepdims=True) + self.keys["attention.layer_norm_epsilon"])
            return x * self.values(f"{name}.weight") + self.values(f"{name}.bias")

        h = h + self.values("position_embd.weight")[: h.shape[-2]]
        h = norm(h + self.values("token_types.weight")[0], "token_embd_norm")
        for i in range(self.layers):
            h = norm(h + self.attention(h, i, {}), f"blk.{i}.attn_output_norm")
            x = self.linear(h, f"blk.{i}.ffn_up")
            x = x / 2 * (1 + np.vectorize(math.erf)(x / math.sqrt(2)))
            h = norm(h + self.linear(x, f"blk.{i}.ffn_down"), f"blk.{i}.layer_output_norm")
        return h

    def logits(self, ids, positions=slice(None)):
        table = "output" if self.has("output") else "token_embd"
        y = self.linear(self.hidden(ids)[..., positions, :], table) / self.keys.get(
            "logit_scale", 1
        )
        cap = self.keys.get("final_logit_softcapping")
        return cap * np.tanh(y / cap) if cap else y


def _attend(q, k, v, window, sinks, is_causal):
    """All are [..., position, head, size]. A sink is one more score, which has no value."""
    heads, count = q.shape[-2], q.shape[-3]
    q, k, v = (np.repeat(it, heads // it.shape[-2], -2).swapaxes(-2, -3) for it in (q, k, v))

    def mixed(first):
        own = np.arange(count)[first : first + _QUERIES_AT_ONCE]
        stop = own[-1] + 1 if is_causal else count
        scores, ages = q[..., own, :] @ k[..., :stop, :].mT, own[:, None] - np.arange(stop)
        if is_causal:
            scores[..., (ages < 0) | (ages >= (window or count))] = -np.inf
        sunk = np.broadcast_to(sinks[:, None, None], (*scores.shape[:-1], 1))
        return softmax(np.concatenate([scores, sunk], -1))[..., :-1] @ v[..., :stop, :]

    parts = on_all_cores(mixed, range(0, count, _QUERIES_AT_ONCE))
    return np.concatenate(parts, -2).swapaxes(-2, -3)


def worst_error(found, want):
    """The largest ‖y − y64‖ / ‖y64‖ of any row."""
    assert found.shape == want.shape
    return float(np.max(np.linalg.norm(found - want, axis=-1) / np.linalg.norm(want, axis=-1)))
