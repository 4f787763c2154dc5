"""A model's logits in float64, from the file as the `gguf` package reads and decodes it."""

import gguf
import numpy as np

_ROWS_AT_ONCE = 8192
_QUERIES_AT_ONCE = 64  # all the scores of a long prompt would take tens of GB


class Reference:
    def __init__(self, path):
        reader = gguf.GGUFReader(path)
        self.name = reader.fields["general.architecture"].contents()
        prefix = f"{self.name}."
        self.keys = {
            key.removeprefix(prefix): field.contents()
            for key, field in reader.fields.items()
            if key.startswith(prefix)
        }
        self.tensors = {tensor.name: tensor for tensor in reader.tensors}

    def values(self, name, rows=slice(None)):
        tensor = self.tensors[name]
        return gguf.dequantize(np.array(tensor.data[rows]), tensor.tensor_type).astype(float)

    def linear(self, x, name):
        tops = range(0, len(self.tensors[f"{name}.weight"].data), _ROWS_AT_ONCE)
        parts = [x @ self.values(f"{name}.weight", np.s_[at : at + _ROWS_AT_ONCE]).T for at in tops]
        bias = self.values(f"{name}.bias") if f"{name}.bias" in self.tensors else 0
        return np.concatenate(parts, axis=-1) + bias

    def norm(self, x, name):
        power = np.mean(x * x, -1, keepdims=True) + self.keys["attention.layer_norm_rms_epsilon"]
        return x / np.sqrt(power) * self.values(f"{name}.weight")

    def rotate(self, x):
        """x is [..., position, head, size]. A pair is a complex number."""
        size = x.shape[-1]
        speeds = self.keys.get("rope.freq_base", 1e4) ** (-np.arange(0, size, 2) / size)
        if "rope_freqs.weight" in self.tensors:
            speeds = speeds / self.values("rope_freqs.weight")
        positions = np.arange(x.shape[-3]) / self.keys.get("rope.scaling.factor", 1)
        turn = np.exp(1j * positions[:, None, None] * speeds)
        parts = (x[..., ::2], x[..., 1::2]) if self.name == "llama" else np.split(x, 2, -1)
        turned = (parts[0] + 1j * parts[1]) * turn
        return np.concatenate([turned.real, turned.imag], -1)  # scores ignore the order

    def attention(self, x, block):
        heads, kv_heads = self.keys["attention.head_count"], self.keys["attention.head_count_kv"]
        q, k, v = (
            self.linear(x, f"{block}attn_{part}").reshape(*x.shape[:-1], count, -1)
            for part, count in (("q", heads), ("k", kv_heads), ("v", kv_heads))
        )
        if self.name == "qwen3":
            q, k = self.norm(q, f"{block}attn_q_norm"), self.norm(k, f"{block}attn_k_norm")
        q, k = self.rotate(q), self.rotate(k)
        q, k, v = (np.repeat(it, heads // it.shape[-2], -2).swapaxes(-2, -3) for it in (q, k, v))
        stops = range(_QUERIES_AT_ONCE, x.shape[-2] + _QUERIES_AT_ONCE, _QUERIES_AT_ONCE)
        parts = [
            _attend(q[..., stop - _QUERIES_AT_ONCE : stop, :], k[..., :stop, :], v[..., :stop, :])
            for stop in stops
        ]
        mixed = np.concatenate(parts, -2).swapaxes(-2, -3)
        return self.linear(mixed.reshape(*x.shape[:-1], -1), f"{block}attn_output")

    def logits(self, ids, positions=slice(None)):
        """`ids` is one sequence, or several of one length."""
        ids = np.asarray(ids)
        h = self.values("token_embd.weight", ids.ravel()).reshape(*ids.shape, -1)
        for block in (f"blk.{i}." for i in range(self.keys["block_count"])):
            h = h + self.attention(self.norm(h, f"{block}attn_norm"), block)
            x = self.norm(h, f"{block}ffn_norm")
            gate, up = (self.linear(x, f"{block}ffn_{name}") for name in ("gate", "up"))
            h = h + self.linear(gate * np.exp(-np.logaddexp(0, -gate)) * up, f"{block}ffn_down")
        table = "output" if "output.weight" in self.tensors else "token_embd"
        return self.linear(self.norm(h[..., positions, :], "output_norm"), table)


def _attend(q, k, v):
    """The queries are those of the last positions, and each sees the keys up to its own."""
    queries, keys = q.shape[-2], k.shape[-2]
    seen = np.tri(queries, keys, keys - queries)
    scores = np.where(seen, q @ k.mT / np.sqrt(q.shape[-1]), -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ v


def worst_error(found, want):
    """The largest ‖y − y64‖ / ‖y64‖ of any row."""
    assert found.shape == want.shape
    return float(np.max(np.linalg.norm(found - want, axis=-1) / np.linalg.norm(want, axis=-1)))
