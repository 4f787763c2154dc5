"""A transformer block that stays on the device: recorded once, then run with no transfer."""

import numpy as np

import anygemm as ag

TOKENS, HEADS, KV_HEADS, SIZE, HIDDEN = 24, 4, 2, 32, 256
WIDTH = HEADS * SIZE

rng = np.random.default_rng(0)


def random_weight(n: int, k: int) -> ag.Weight:
    matrix = rng.standard_normal((n, k), np.float32) / k**0.5
    return ag.weight(ag.quantize(matrix, "Q8_0"), "Q8_0", (n, k))


w_qkv, w_out = random_weight((HEADS + 2 * KV_HEADS) * SIZE, WIDTH), random_weight(WIDTH, WIDTH)
w_gate_up, w_down = random_weight(2 * HIDDEN, WIDTH), random_weight(WIDTH, HIDDEN)
norms = ag.asarray(rng.uniform(0.5, 1.5, (2, WIDTH)).astype(np.float32))
angles = np.outer(np.arange(TOKENS), 1e4 ** -np.linspace(0, 1, SIZE // 2, endpoint=False))
cos, sin = (ag.asarray(turn(angles).astype(np.float32)) for turn in (np.cos, np.sin))


def rope(x: ag.Tensor) -> ag.Tensor:
    a, b = x[..., : SIZE // 2], x[..., SIZE // 2 :]
    return ag.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1)


def block(x: ag.Tensor) -> ag.Tensor:
    qkv = ag.linear(ag.rms_norm(x, norms[0]), w_qkv).reshape(TOKENS, -1, SIZE).transpose(1, 0, 2)
    qk, v = rope(qkv[:-KV_HEADS]), qkv[-KV_HEADS:]
    heads = ag.attention(qk[:HEADS], qk[HEADS:], v, causal=True)
    x = x + ag.linear(heads.transpose(1, 0, 2).reshape(TOKENS, WIDTH), w_out)
    gate_up = ag.linear(ag.rms_norm(x, norms[1]), w_gate_up)
    return x + ag.linear(ag.silu(gate_up[:, :HIDDEN]) * gate_up[:, HIDDEN:], w_down)


x = ag.empty((TOKENS, WIDTH))
with x.device.record() as step:  # which would refuse any transfer
    y = block(x)

x[...] = rng.standard_normal(x.shape, np.float32)
step.run()
print(y, "has a root mean square of", float((y * y).mean()) ** 0.5)
