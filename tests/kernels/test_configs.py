"""Each kernel over its config's fields, whether or not the planner would choose them today."""

from dataclasses import replace
from itertools import cycle, product

import numpy as np
import pytest

import anygemm as ag
from anygemm.kernels.matmul.parts.functions import ACTIVATIONS
from anygemm.planner.matmul import quantized_schedule
from tests import oracle
from tests.oracle import Sample, caps_of, check, configured, gaussian, ragged_k

BY_LANES = {16: "sim:xe2", 32: "sim:nvidia", 64: "sim:rdna3"}
PROBED = ["sim:nvidia", "sim:rdna3"] + ["vulkan"] * ("direct" in oracle.kernels_on("vulkan"))
STORED = [("Q4_K", "fragment"), ("Q5_0", "k_major"), ("F16", "rows"), ("Q6_K", "fragment")]


def with_formats(*axes):
    """Every combination, with formats of 8, 4 and 2 octets a run taking turns."""
    turns = zip(product(*axes), cycle([*STORED, ("Q8_0", "fragment")]))
    return [(*values, *stored) for values, stored in turns]


def run(device, choice, format, layout):
    """One token and three rows more than a block, so that there are four workgroups."""
    kernel, k = choice.kernel, ragged_k(format)
    sample = Sample.random(format, kernel.block_n + 3, k)
    check(gaussian(kernel.block_m + 1, k), sample, device, choice, layout)


STAGED = ("block_m", "block_n", "subgroups", "subgroups_m", "block_k", "padding")
STAGED_SHAPES = [
    (128, 128, 4, 2, 32, 4),
    (32, 64, 1, 1, 16, 0),
    (16, 64, 4, 1, 64, 8),
    (64, 16, 2, 2, 128, 4),
    (48, 96, 3, 3, 32, 0),
]


@pytest.mark.parametrize(
    ("lanes", "shape", "buffers", "format", "layout"),
    with_formats(BY_LANES, STAGED_SHAPES, (1, 2)),
)
def test_staged(lanes, shape, buffers, format, layout):
    device = BY_LANES[lanes]
    choice = configured("staged", device, buffers=buffers, **dict(zip(STAGED, shape, strict=True)))
    assert choice.kernel.subgroup_size == lanes
    run(device, choice, format, layout)


@pytest.mark.parametrize(
    ("grid", "block_k", "padding", "buffers", "format"),
    [((2, 2), 32, 4, 2, "F16"), ((2, 1), 64, 0, 1, "F16"), ((1, 2), 32, 8, 2, "Q4_0")],
)
def test_staged_on_vulkan(grid, block_k, padding, buffers, format):
    """On the software driver this is 8 lanes."""
    caps = caps_of("vulkan")
    tile = max(caps.tiles, key=lambda tile: (tile.k, tile.n))
    shape = tile.n * grid[0], caps.subgroup_size * grid[1], grid[0] * grid[1], grid[0]
    fields = dict(zip(STAGED, (*shape, block_k, padding), strict=True))
    run(
        "vulkan", configured("staged", "vulkan", tile=tile, buffers=buffers, **fields), format, None
    )


@pytest.mark.parametrize(
    ("device", "kernel", "ahead", "format", "layout"),
    with_formats(PROBED, ["direct", "few_rows", "one_pass"], (0, 1, 2, 3, 4, 8)),
)
def test_prefetch_depths(device, kernel, ahead, format, layout):
    of_x = {"x_ahead": 8 - ahead} if kernel == "few_rows" else {}
    choice = configured(kernel, device, ahead=ahead, subgroups=2, block_n=32, **of_x)
    run(device, choice, format, layout)


@pytest.mark.parametrize(
    ("device", "kernel", "block", "format", "layout"),
    with_formats(PROBED, ["direct", "few_rows"], [(16, 16, 1), (48, 48, 3), (32, 128, 4)]),
)
def test_fragment_blocks(device, kernel, block, format, layout):
    fields = dict(zip(("block_m", "block_n", "subgroups"), block, strict=True))
    run(device, configured(kernel, device, **fields), format, layout)


@pytest.mark.parametrize(
    ("device", "tokens", "stored"), list(product(PROBED, (1, 2, 4, 8), STORED)), ids=str
)
def test_one_pass_shares_columns_among_tokens(device, tokens, stored):
    run(device, configured("one_pass", device, block_m=tokens, subgroups=2), *stored)


@pytest.mark.parametrize(
    ("device", "shape", "ahead", "format", "layout"),
    with_formats(PROBED, [(32, 4, 2), (64, 6, 2), (32, 3, 1)], (0, 8))
    + with_formats(["sim:nvidia"], [(8, 3, 1)], (0, 8)),
)
def test_one_pass_groups_and_prefetch(device, shape, ahead, format, layout):
    fields = dict(zip(("block_n", "subgroups", "row_groups"), shape, strict=True))
    fields |= {"block_m": 4, "ahead": ahead, "together": shape[1] % 2}
    run(device, configured("one_pass", device, **fields), format, layout)


@pytest.mark.parametrize(
    ("device", "shape", "splits", "format", "layout"),
    with_formats(PROBED, [(32, 64, 6, 2), (16, 32, 2, 2), (64, 64, 14, 2)], (1, 2)),
)
def test_few_rows_in_groups(device, shape, splits, format, layout):
    fields = dict(zip(("block_m", "block_n", "subgroups", "row_groups"), shape, strict=True))
    if device == "sim:rdna3" and shape[2] > 8:
        fields["subgroups"] = 8
    fields["x_ahead"] = 2 * (splits - 1)
    run(device, configured("few_rows", device, splits, **fields), format, layout)


@pytest.mark.parametrize("kernel", ["staged", "direct", "few_rows"])
@pytest.mark.parametrize("which", range(3))
def test_every_tile_of_a_device(kernel, which):
    tile = caps_of("sim:nvidia").tiles[which]
    choice = configured(kernel, "sim:nvidia", tile=tile, block_m=32, block_n=64, subgroups=4)
    run("sim:nvidia", choice, *STORED[which])


@pytest.mark.parametrize(
    ("shape", "ahead", "format", "layout"),
    with_formats([(1, 4, 1, 1), (3, 12, 4, 2), (2, 16, 2, 3)], (0, 2, 8)),
)
def test_matvec(shape, ahead, format, layout):
    fields = dict(zip(("block_m", "block_n", "rows", "k_groups"), shape, strict=True))
    run("sim:minimal", configured("matvec", "sim:minimal", ahead=ahead, **fields), format, layout)


@pytest.mark.parametrize(
    ("shape", "format", "layout"), with_formats([(4, 8, 2, 2), (24, 32, 3, 4), (64, 64, 8, 4)])
)
def test_packed(shape, format, layout):
    fields = dict(zip(("block_m", "block_n", "tokens", "rows"), shape, strict=True))
    run("sim:minimal", configured("packed", "sim:minimal", **fields), format, layout)


@pytest.mark.parametrize(
    ("kernel", "fields"),
    [
        ("matvec", {"block_n": 16, "rows": 3}),
        ("packed", {"block_m": 32, "tokens": 5}),
        ("staged", {"padding": 2}),
        ("staged", {"block_k": 48}),
        ("staged", {"buffers": 3}),
        ("staged", {"subgroups": 4, "subgroups_m": 3}),
        ("staged", {"block_m": 512, "block_n": 512, "buffers": 2}),
        ("direct", {"block_n": 24}),
        ("direct", {"subgroups": 64, "block_n": 1024}),
        ("few_rows", {"block_m": 5}),
        ("few_rows", {"subgroup_size": 16}),
        ("one_pass", {"block_m": 3}),
    ],
    ids=str,
)
def test_a_config_that_cannot_work_is_refused(kernel, fields):
    assert replace(configured(kernel, "sim:nvidia").kernel, **fields).refusal(caps_of("sim:nvidia"))


def split(kernel, device, splits):
    lean = oracle.quick(kernel, device)
    return configured(kernel, device, splits) if lean == kernel else lean._replace(splits=splits)


@pytest.mark.parametrize(("device", "kernel"), oracle.targets())
class TestFinishing:
    @pytest.mark.parametrize("splits", [2, 3, 16])
    def test_split_k(self, device, kernel, splits):
        x, sample = gaussian(9, 864), Sample.random("Q8_0", 35, 864)
        choice, w = split(kernel, device, splits), sample.on(device, "fragment")
        y, plan = oracle.guarded(x, w, choice)
        assert 1 < plan.splits <= splits
        oracle.assert_close(y, x, sample.values, oracle.precision_of(kernel))
        assert oracle.guarded(x, w, choice)[0].tobytes() == y.tobytes()

    @pytest.mark.parametrize("splits", [1, 2])
    @pytest.mark.parametrize(("dtype", "bias_dtype"), [("f4", "f2"), ("f2", "f4")])
    def test_bias_and_activation_apply_once(self, device, kernel, splits, dtype, bias_dtype):
        x, sample = gaussian(5, 288, dtype=dtype), Sample.random("Q8_0", 37, 288)
        bias = ag.asarray(gaussian(76, dtype=bias_dtype), device)[73::-2]
        plan = check(x, sample, device, split(kernel, device, splits), "fragment", bias, "silu")
        assert plan.splits == splits


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("splits", [1, 2])
@pytest.mark.parametrize("device", ["sim:minimal", "vulkan"])
def test_activations_over_all_of_f32(device, splits, activation):
    far = np.array([20, 88, 90, 200, 1e10, 1e20, 3e38, 1e-20])
    bias = np.concatenate([np.linspace(-9, 9, 145), far, -far]).astype(np.float32)
    x, sample = gaussian(2, 256) / 100, Sample.random("F32", len(bias), 256)
    y, _ = oracle.guarded(x, sample.on(device), split("matvec", device, splits), bias, activation)
    want = oracle.ACTIVATIONS[activation](x @ sample.values.T + bias)
    np.testing.assert_allclose(y, want, rtol=1e-5, atol=2e-6)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_keep_a_nan(activation):
    w = Sample.random("F32", 3, 4).on("sim:minimal")
    assert np.isnan(ag.linear(np.full(4, np.nan, np.float32), w, None, activation)).all()


@pytest.mark.parametrize(
    ("kernel", "n", "splits", "dtype"), [("few_rows", 37, 9, "f2"), ("direct", 132, 3, "f4")]
)
def test_the_last_workgroup_adds_the_splits_of_a_small_block(kernel, n, splits, dtype):
    sample = Sample.random("Q8_0", n, 1152)
    choice = configured(kernel, "sim:nvidia", splits, block_m=24, block_n=64, subgroups=4)
    x, bias = gaussian(choice.kernel.block_m + 1, 1152, dtype=dtype), gaussian(n)
    plan = check(x, sample, "sim:nvidia", choice, bias=bias, activation="relu")
    assert plan.splits == splits
    assert [it.shader.name for it in plan.dispatches] == ["prepare", kernel]


def test_direct_takes_many_tokens_in_bands(monkeypatch):
    monkeypatch.setattr(quantized_schedule, "_CACHED_BYTES", 0)
    choice = configured("direct", "sim:nvidia", block_m=16, block_n=32, subgroups=2)
    x = gaussian(133, 160) * np.logspace(-3, 3, 133, dtype=np.float32)[:, None]
    plan = check(x, Sample.random("Q8_0", 36, 160), "sim:nvidia", choice)
    assert [it.grid[0] for it in plan.dispatches[1:]] == [8, 1]
