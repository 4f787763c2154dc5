"""`linear` with `experts`, against float64."""

from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import anygemm as ag
from anygemm.core.errors import ArgumentError, IndexingError
from anygemm.formats import FORMATS
from anygemm.kernels import KERNELS
from tests.oracle import GUARD, Sample, assert_close, gaussian, precision_of, ragged_k, simulated


def stack(format, experts, n, k):
    raw = Sample.random(format, experts * n, k).raw
    return Sample(raw.reshape(experts, n, -1), format)


def drawn(experts, *shape):
    return np.random.default_rng(shape).integers(experts, size=shape, dtype=np.int32)


def assert_routed(y, x, sample, ids, precision="f16", bias=None, activation=None):
    rows = np.broadcast_to(x if x.ndim > ids.ndim else x[..., None, :], (*ids.shape, x.shape[-1]))
    assert y.shape == (*ids.shape, sample.values.shape[1])
    for expert, w in enumerate(sample.values):
        if (own := ids == expert).any():
            added = None if bias is None else bias[expert]
            assert_close(y[own], rows[own], w, precision, added, activation, norm=False)


@pytest.mark.parametrize(("kernel", "tokens"), [*product(KERNELS, (1, 21)), ("one_pair", 2)])
def test_every_kernel_with_an_idle_expert_and_a_bad_id(kernel, tokens):
    sample, x, bias = stack("Q4_0", 4, 48, 160), gaussian(tokens, 160), gaussian(4, 48)
    ids = drawn(3, tokens, 3) + 1
    ids[0, 1], ids[-1, 2] = -1, 4
    w, precision = sample.on("sim:nvidia"), precision_of(kernel) if kernel in KERNELS else "f16"
    options = {"experts": ag.asarray(ids, w.device), "kernel": kernel, "precision": precision}
    y = ag.linear(x, w, bias, "silu", **options)
    assert_routed(y, x, sample, ids, precision, bias, "silu")
    assert np.isnan(y[[0, -1], [1, 2]]).all()


@pytest.mark.parametrize("format", FORMATS)
def test_every_format(format):
    k = ragged_k(format) if FORMATS[format].block < 256 else 256
    sample, x, ids = stack(format, 2, 16, k), gaussian(1, 2, k), np.array([[1, 0]])
    assert_routed(ag.linear(x, sample.on("sim:nvidia"), experts=ids), x, sample, ids)


@pytest.mark.parametrize("device", ["vulkan", "webgpu", "sim:minimal", "sim:rdna3"])
def test_one_recording_serves_any_routing(device):
    sample, x, bias = stack("Q8_0", 5, 32, 64), gaussian(40, 64), gaussian(5, 32)
    w, routings = sample.on(device), [drawn(5, 40, 2), np.full((40, 2), 3, np.int32)]
    xs, ids, added = (ag.asarray(it, device) for it in (x, drawn(1, 40, 2), bias))
    with w.device.record() as recording:
        many = ag.linear(xs, w, added, experts=ids)
        one = ag.linear(xs[0], w, experts=ids[0])
    for routing in routings:
        with ids._engine:
            ids._engine.backend.write(ids._memory.buffer, 0, routing.ravel().view(np.uint8))
        recording.run()
        assert_routed(many.numpy(), x, sample, routing, bias=bias)
        assert_routed(one.numpy(), x[0], sample, routing[0])


@pytest.mark.parametrize(("n", "tokens"), [(32, 1), (32, 30), (272, 4)])
def test_a_stack_past_one_binding(n, tokens):
    device = simulated("minimal", max_binding_bytes=16 << 10)
    sample, x, ids = stack("Q8_0", 9, n, 64), gaussian(tokens, 64), drawn(9, tokens, 2)
    w = sample.on(device)
    assert w.nbytes > 16 << 10
    assert_routed(ag.linear(x, w, experts=ids), x, sample, ids)
    assert_close(ag.linear(x[0], w), x[0], sample.values, "f16")
    np.testing.assert_array_equal(w.raw(), sample.raw)


def test_dispatches_do_not_grow_with_the_experts():
    def dispatches(experts):
        w = ag.weight(np.zeros(experts * 16 * 34, "u1"), "Q8_0", (experts, 16, 32), "sim:minimal")
        plan = ag.explain(gaussian(8 * experts, 32), w, experts=drawn(experts, 8 * experts, 2))
        assert f"among {experts} experts" in str(plan)
        return [it.shader.name for it in plan.dispatches]

    assert dispatches(2) == dispatches(40)


@settings(max_examples=12, derandomize=True, deadline=None)
@given(
    tokens=st.lists(st.integers(0, 5), max_size=2),
    slots=st.integers(0, 3),
    own_rows=st.booleans(),
    step=st.sampled_from([1, -1, 2]),
    dtype=st.sampled_from(["f4", "f2"]),
)
def test_any_views(tokens, slots, own_rows, step, dtype):
    def view(array):
        frame = np.full([2 * size + 1 for size in array.shape], GUARD).astype(array.dtype)
        key = tuple(slice(1, 1 + size * abs(step), abs(step)) for size in array.shape)
        turn = (slice(None, None, -1 if step < 0 else 1),) * array.ndim
        frame[key][turn] = array
        return ag.asarray(frame, "sim:minimal")[key][turn]

    sample, ids = stack("F16", 3, 5, 9), drawn(3, *tokens, slots)
    x = gaussian(*(ids.shape if own_rows else tokens), 9, dtype=dtype)
    out = view(np.full((*ids.shape, 5), np.nan, dtype))
    ag.linear(view(x), sample.on("sim:minimal"), experts=view(ids), out=out)
    assert_routed(out.numpy(), x, sample, ids)


def test_a_routed_product_is_tuned():
    w, x, ids = stack("Q8_0", 4, 16, 64).on("sim:apple"), gaussian(2, 64), drawn(4, 2, 2)
    (outcome,) = ag.tune(
        [ag.explain(x, w, experts=ids)], 0.3, device=w.device, progress=False
    ).products
    assert outcome.plan.problem == ag.explain(x, w, experts=ids).problem


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"experts": [[0, 3]]}, IndexingError, r"experts\[0, 1\] is 3"),
        ({"experts": [[-1, 0]]}, IndexingError, "0 to 2"),
        ({"experts": [[0.0, 1.0]]}, ArgumentError, "integers"),
        ({"experts": 1}, ArgumentError, "last axis"),
        ({"experts": [[0], [1]]}, ArgumentError, r"\(2, 32\)"),
        ({"bias": gaussian(2, 4)}, ArgumentError, r"\(3, 4\)"),
        ({"out": gaussian(1, 4)}, ArgumentError, r"\(1, 2, 4\)"),
        ({"w": (4, 32)}, ArgumentError, "stack"),
    ],
)
def test_bad_arguments(changes, error, message):
    arguments = {"x": gaussian(1, 32), "w": (3, 4, 32), "experts": [[0, 1]]} | changes
    arguments["w"] = ag.weight(gaussian(*arguments["w"]), "F32", arguments["w"], "sim")
    with pytest.raises(error, match=message):
        ag.linear(**arguments)


@pytest.mark.parametrize(
    ("limits", "shape", "tokens"),
    [({}, (2, 8, 1024), 20), ({"max_grid": 16}, (3, 16, 32), 19), ({}, (2, 3, 0), 2)],
    ids=["split", "chunks", "no K"],
)
def test_splits_of_k_and_chunks_of_tokens(limits, shape, tokens):
    values, device = gaussian(*shape), simulated("minimal", **limits)
    w, ids = ag.weight(values, "F32", shape, device), drawn(shape[0], tokens, 2)
    x, bias = gaussian(tokens, shape[2]), gaussian(*shape[:2])
    plan = ag.explain(x, w, experts=ids)
    assert (plan.splits > 1, len(plan.dispatches) > 3) == (shape[2] > 32, bool(limits))
    want = np.einsum("tk,tjnk->tjn", x.astype(float), values[ids]) + bias[ids]
    np.testing.assert_allclose(ag.linear(x, w, bias, experts=ids), want, atol=1e-3)
