"""The first-use check of `attend_prompt`: a short prompt, compared with float64."""

import numpy as np

from anygemm.kernels.attention.flash_prefill import FlashPrefill
from anygemm.planner.transformer import plan_prompt_attention
from anygemm.runtime.engine import Engine
from anygemm.runtime.self_test import Floats, difference, run_into

_MOST_ERROR = 1e-2  # values have unit variance, and are rounded to f16 with their weights


def attention_fault(engine: Engine, shader: FlashPrefill) -> str | None:
    """Its tokens end inside a tile, and see across the end of a turn."""
    heads, m, start = shader.heads, 2 * shader.tile.m + 3, shader.turn - 9
    context, rng = start + m, np.random.default_rng(0)
    qkv = rng.standard_normal((m, heads.count, heads.size), np.float32)
    cache = rng.standard_normal((2, heads.keys, context, heads.size)).astype(np.float16)
    positions = np.arange(start, context)
    places = np.column_stack([0 * positions, positions]).astype("<u4")

    arrays: dict[str, Floats] = {"qkv": qkv, "cache": cache, "places": places}
    memory = {name: engine.upload(it.ravel().view(np.uint8)) for name, it in arrays.items()}
    count = m * heads.queries * heads.size
    sizes = {"x": 4 * count, **{name: it.nbytes for name, it in memory.items()}}
    dispatch = plan_prompt_attention(m, heads, context, sizes, engine.caps)
    assert dispatch
    found = run_into(engine, [dispatch], memory, "x", count)

    keys, values = np.repeat(cache.astype(np.float64), heads.group, axis=1)
    scores = qkv[:, : heads.queries].swapaxes(0, 1) @ keys.swapaxes(1, 2) / np.sqrt(heads.size)
    weights = np.exp(scores) * (np.arange(context) <= positions[:, None])
    expected = weights @ values / weights.sum(-1, keepdims=True)
    return difference(found, expected.swapaxes(0, 1).ravel(), _MOST_ERROR)
