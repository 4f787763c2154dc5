"""The delta-net's kernels against the recurrence, with their states kept by the cache."""

from dataclasses import replace

import numpy as np
import pytest

import anygemm as ag
from anygemm.core.errors import ArgumentError, SizeError
from anygemm.core.ops.attention import PassShape
from anygemm.llm.kv_cache import Recurrent, Run
from anygemm.runtime.internals import engine_of
from tests.delta_net_oracle import Layer, Sequences
from tests.oracle import simulated

CASES = [
    ("vulkan", Layer(4, 2, 32)),
    ("webgpu", Layer(6, 2, 16, taps=3, odd=True)),
    ("sim:nvidia", Layer(4, 2, 128)),
    ("sim:minimal", Layer(2, 1, 128, odd=True)),
    ("sim:rdna3", Layer(3, 3, 24, taps=2)),
    ("sim:apple", Layer(3, 1, 8, taps=6)),
]


def sequences_on(device, layer):
    return Sequences(layer, engine_of(ag.device(device)))


@pytest.mark.parametrize(("device", "layer"), CASES, ids=[it[0] for it in CASES])
def test_prompts_and_steps_of_unequal_sequences(device, layer):
    sequences = sequences_on(device, layer)
    sequences.run([(0, 0, 2), (1, 0, 1), (2, 0, 19)], padding=2)
    sequences.run([(2, 19, 1), (3, 0, 1), (1, 1, 1)], padding=1)
    sequences.run([(1, 2, 8), (2, 20, 2), (0, 2, 1)])
    assert sequences.cache.cut(0) == 0
    sequences.run([(0, 0, 1), (1, 10, 1), (2, 22, 1)])


def test_a_step_is_one_dispatch_and_a_prompt_three():
    sequences = sequences_on("sim:nvidia", Layer(2, 1, 8))
    plans = sequences.run([(0, 0, 5)]), sequences.run([(0, 5, 1)])
    assert [len(it.dispatches) for it in plans] == [3, 1]


def test_rejected_drafts_leave_no_trace():
    sequences = sequences_on("sim:nvidia", Layer(2, 1, 8))
    sequences.run([Run(0, 0, 12, drafts=9)])
    assert sequences.cache.cut(0, 7) == 3
    sequences.run([Run(0, 3, 3, drafts=2)])
    assert sequences.cache.cut(0, 4) == 4
    sequences.run([Run(0, 4, 9, drafts=1)])
    sequences.run([(0, 13, 1)])
    assert sequences.cache.pages_in_use == 1


def test_sequences_go_on_from_one_snapshot_side_by_side():
    sequences = sequences_on("sim:nvidia", Layer(2, 1, 8))
    sequences.run([Run(0, 0, 20, snapshot=11)])
    assert [sequences.fork(0, slot, most) for slot, most in ((1, 15), (2, 11), (3, 20))] == [
        11,
        11,
        20,
    ]
    sequences.run([(0, 20, 1), (1, 11, 3), (2, 11, 1), (3, 20, 2)])
    assert sequences.cache.cut(0, 20) == 11
    sequences.run([(0, 11, 1), (1, 14, 1), (2, 12, 1), (3, 22, 1)])


def test_one_token_repeated_at_full_strength_and_decays_that_underflow():
    """Equal keys make the chunk's triangle as far from diagonal as it can be."""
    layer = Layer(2, 1, 8)
    rows = np.repeat(layer.draw(1), 40, axis=0)
    rows[:, layer.columns["beta"]] = 30
    rows[:, layer.columns["alpha"]] = -30, 60
    sequences_on("sim:nvidia", layer).run([(0, 0, 40)], rows=rows)


@pytest.mark.parametrize("profile", ["nvidia", "rdna3", "arc", "apple", "minimal"])
@pytest.mark.parametrize("size", [8, 72, 128, 256])
def test_every_size_of_head_has_a_plan(profile, size):
    layer, engine = Layer(4, 1, size), engine_of(ag.device(f"sim:{profile}"))
    plan = engine.plan(layer.op(PassShape(64, 2, 1, 0), Recurrent(4, size, 4).spec(2)))
    assert plan.dispatches[-1].shader.invocations <= engine.caps.max_invocations


def test_what_cannot_run_is_refused():
    op = Layer(2, 1, 8).op(PassShape(4096, 2, 0, 0), Recurrent(2, 8, 4).spec(1))
    with pytest.raises(SizeError, match="fewer tokens"):
        engine_of(simulated("minimal", max_binding_bytes=1 << 20)).plan(op)
    with pytest.raises(ArgumentError, match="gate must be"):
        replace(op, gate=op.qkv)
    with pytest.raises(ArgumentError, match="multiple of 8"):
        Layer(2, 1, 12).op(op.shape, op.state)
