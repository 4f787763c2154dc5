"""Sampling on a device, against probabilities found by sorting."""

import numpy as np
import pytest

import anygemm as ag
from anygemm.core.ops.sample import EDIT, Draw
from anygemm.llm.sampling import Sampler
from anygemm.runtime.internals import engine_of, memory_of, spec_of

DRAWS = 1500


def results(logits, count=1, *options, device="vulkan", **more):
    on_device = ag.asarray(np.array([logits], np.float32), device=device)
    keys = np.random.default_rng(0).integers(1 << 64, size=count, dtype=np.uint64).tolist()
    sampler = Sampler(engine_of(on_device.device))
    draws = [Draw(0, key, *options, **more) for key in keys]
    return sampler.start(memory_of(on_device), spec_of(on_device), draws)()


def drawn(*arguments, **more):
    return results(*arguments, **more)[:, 0].astype(int)


def probabilities(logits, temperature, top_k, top_p, min_p=0):
    order = np.argsort(-logits)[: top_k or None]
    weights = np.exp((logits[order].astype(float) - logits.max()) / temperature)
    weights[(np.cumsum(weights) - weights >= top_p * weights.sum()) | (weights < min_p)] = 0
    return np.bincount(order, weights / weights.sum(), len(logits))


@pytest.mark.parametrize(
    ("size", "options"),
    [
        *((50, it) for it in [(1, 0, 1), (0.7, 5, 1), (2, 40, 0.5), (1, 1, 1), (3, 0, 0.9, 0.3)]),
        *((2503, it) for it in [(1, 0, 1), (1.5, 0, 0.6), (2, 40, 0.5), (1, 2000, 0.01)]),
    ],
)
def test_frequencies(size, options):
    logits = np.random.default_rng(size).normal(0, 3, size).astype(np.float32)
    logits[-1] = logits.max() - 0.5  # in the ragged last slice
    logits[:3] = -np.inf
    expected = DRAWS * probabilities(logits, *options)
    counts = np.bincount(drawn(logits, DRAWS, *options), minlength=size)
    assert not counts[expected == 0].any()
    assert (abs(counts - expected) <= 4.5 * np.sqrt(expected) + 3).all()
    rare = expected < 5
    assert abs(counts[rare].sum() - expected[rare].sum()) <= 4.5 * np.sqrt(expected[rare].sum()) + 1


@pytest.mark.parametrize(
    "options", [(0, 0, 1), (1e-300, 0, 1), (1e-6, 0, 1), (1e300, 1, 1e-300), (5, 0, 0)]
)
def test_extremes_take_the_likeliest(options):
    assert drawn([-3e38, 1, 3e38, -np.inf], 1, *options) == [2]


def test_ties_do_not_widen_top_k():
    assert set(drawn(np.zeros(3000), 50, 1, 3, 0.5)) == {0, 1, 2}


@pytest.mark.parametrize("logits", [[1, np.nan], [np.nan, 1], [1, np.inf], [-np.inf, -np.inf]])
def test_broken_logits_give_no_token(logits):
    assert drawn(logits, 1, 0) == [-1]


@pytest.mark.parametrize("device", ["vulkan", "webgpu", "sim:minimal", "sim:nvidia"])
def test_edits_masks_and_logprobs(device):
    logits = np.random.default_rng(0).normal(-9, 1, 2100)
    logits[[5, 2070, 2099, 7, 40]] = 8, 6, 5, -1, -2
    edits = np.array([(2070, 2, 0), (7, 3, 0), (40, 1, 6.5), (2099, 1, -np.inf)], EDIT)
    mask = np.packbits(np.arange(2112) != 5, bitorder="little").tobytes()
    (found,) = results(logits, 1, 1, 3, 0.5, edits=edits, mask=mask, logprobs=3, device=device)
    ids, logprobs = found[:8].reshape(4, 2).T
    assert ids.tolist() == [40, 5, 2070, 2099]
    expected = logits[[40, 5, 2070, 2099]] - np.log(np.exp(logits).sum())
    np.testing.assert_allclose(logprobs, expected, atol=1e-4)
