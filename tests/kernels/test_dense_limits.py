"""Dense products at the limits of devices: split K, bindings, grids, memory and subgroup sizes."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import anygemm as ag
from anygemm import planner
from anygemm.core.ops.matmul import Dense, DenseMatmul, Strided
from tests import oracle
from tests.dense_oracle import (
    DRIVERS,
    GENERAL,
    REPACKING,
    assert_product,
    check,
    guarded,
    kernels_on,
    ones,
    with_limits,
)
from tests.oracle import gaussian

SPLITTERS = [
    (device, kernel)
    for device in ("sim:nvidia", "sim:minimal", *DRIVERS)
    for kernel in kernels_on(device)
    if kernel != "subgroup16"
]


@pytest.mark.parametrize(("device", "kernel"), SPLITTERS)
def test_split_k_scales_and_adds_once_and_gives_equal_bits(device, kernel):
    shapes = (2, 5, 1100), (2, 1100, 18), (2, 5, 18)
    a, b, c = (gaussian(*shape, dtype="f2") for shape in shapes)
    assert ag.explain(a, b, device=device, kernel=kernel).splits > 1
    y = guarded(device, a, b, c, 0.5, -2, kernel=kernel, margins=(1, 2))
    assert_product(y, a, b, "f32", c, 0.5, -2, norm=True)
    tensor = ag.asarray(c, device)
    ag.gemm(a, b, tensor, 0.5, -2, out=tensor, kernel=kernel)
    np.testing.assert_array_equal(tensor.numpy(), y)


@pytest.mark.parametrize("kernel", GENERAL)
@pytest.mark.parametrize("along_k", [True, False])
def test_an_operand_larger_than_a_binding(kernel, along_k):
    device = with_limits(max_binding_bytes=1 << 20)
    b = np.tile(np.arange(513) % 7, (1024, 1)).astype("f2", order="F" if along_k else "C")
    y = guarded(device, ones(2, 1024, dtype="f2"), b, kernel=kernel)
    np.testing.assert_array_equal(y, 1024 * b[:2])


@pytest.mark.parametrize("kernel", GENERAL)
@pytest.mark.parametrize(
    ("limits", "a", "b"),
    [
        ({"max_grid": 2}, (300, 8), (8, 20)),
        ({"max_grid": 2}, (20, 8), (8, 300)),
        ({"max_grid": 2}, (3, 1, 4, 8), (3, 3, 8, 5)),
        ({"max_grid": 2}, (3, 1100), (1100, 5)),
        ({"max_binding_bytes": 2048}, (70, 3), (3, 40)),
        ({"max_binding_bytes": 2048}, (1100,), (1100,)),
    ],
    ids=str,
)
def test_work_is_cut_to_fit(kernel, limits, a, b):
    if kernel in REPACKING and "max_binding_bytes" in limits:
        limits = {"max_binding_bytes": REPACKING[kernel]}
    device = with_limits(**limits)
    a, b = gaussian(*a, dtype="f2"), gaussian(*b, dtype="f2", seed=1)
    check(device, a, b, kernel=kernel)


@pytest.mark.parametrize("m", [1, 2, 512])
def test_little_shared_memory(m):
    device = oracle.simulated("nvidia", max_shared_bytes=16 << 10, multiprocessors=1)
    for kernel in GENERAL:
        y = guarded(device, ones(m, 32, dtype="f2"), ones(32, 72, dtype="f2"), kernel=kernel)
        assert (y == 32).all()


def test_more_workgroups_than_an_axis_of_the_grid_takes():
    column, one = ones(8388609, 1), ones(1, 1)
    # Both ways round are the same problem, so one run covers them.
    assert len({ag.explain(a, b).problem for a, b in ((column, one), (one, column.T))}) == 1
    assert (guarded("vulkan", column, one) == 1).all()


def test_offsets_past_4_gib_stay_in_the_bindings():
    caps, side = oracle.caps_of("sim:nvidia"), 40000
    rows = Strided("f32", 0, 8, 1)
    plan = planner.plan(
        DenseMatmul(side, Dense(side, 8, rows), rows, Strided("f32", 0, side, 1), precision="f32"),
        caps,
    )
    written = 0
    for step in plan.dispatches:
        y, m, n = step.buffers["y"], step.params["m"], step.params["n"]
        assert y.size <= min(caps.max_binding_bytes, 1 << 32)
        assert y.offset + 4 * step.params["y_offset"] == 4 * written
        assert 4 * (step.params["y_offset"] + (m - 1) * side + n) <= y.size
        written += m * n
    assert written == side * side


def test_a_product_too_large_for_memory_and_then_a_small_one():
    device = oracle.simulated("minimal", memory_bytes=64 << 20)
    with pytest.raises(MemoryError, match="134217728 bytes needed"):
        ag.matmul(ones(8192, 1), ones(1, 4096), device=device)
    assert (guarded(device, ones(2, 3), ones(3, 4)) == 3).all()


def test_a_long_product_is_split_over_submissions(monkeypatch):
    device = oracle.simulated("minimal", multiprocessors=1)
    engine, a = device._engine(), ag.asarray(ones(4096, 4096), device)
    events = []
    monkeypatch.setattr(engine.backend, "run", lambda launches: events.append("run"))
    monkeypatch.setattr(engine.backend, "flush", lambda: events.append("flush"))
    a @ a
    assert "run" in events[events.index("flush") :]


@pytest.mark.parametrize("dtype", ["f4", "f2"])
def test_all_m_share_a_few_pipelines(dtype):
    b = ones(64, 64, dtype=dtype)
    plans = [ag.explain(ones(m, 64, dtype=dtype), b, device="sim:nvidia") for m in range(1, 201)]
    assert len({step.shader for plan in plans for step in plan.dispatches}) <= 6


def check_subgroups(device, kernel):
    rows, columns = np.float32(np.arange(1, 33)[:, None]), np.float32(np.arange(1, 33))
    y = guarded(device, np.tile(rows, 64), np.tile(columns, (64, 1)), kernel=kernel)
    np.testing.assert_array_equal(y, 64 * rows * columns)
    # Those operands are constant along K, and would hide a shuffle from the wrong lane.
    check(device, gaussian(40, 36), gaussian(36, 68), kernel=kernel)


@pytest.mark.parametrize("kernel", ["packed", "subgroup16"])
@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize("size", [4, 8, 16, 32, 64, 128])
def test_every_subgroup_size(size, pinned, kernel):
    caps = {"subgroup_size": size, "pinnable_sizes": (size,) * pinned, "max_subgroups": 32}
    check_subgroups(oracle.simulated("apple", **caps), kernel)


SUBPROCESS = """
import sys
import anygemm as ag
from tests.kernels.test_dense_limits import check_subgroups, oracle

if ag.device("vulkan").kind == "cpu":
    assert oracle.caps_of("vulkan").subgroup_size == int(sys.argv[1])
for device in ("vulkan", "webgpu"):
    for kernel in ("packed", "subgroup16"):
        check_subgroups(device, kernel)
"""


@pytest.mark.parametrize("size", [4, 8, 16])
def test_the_software_driver_at_each_subgroup_size(size):
    done = subprocess.run(
        [sys.executable, "-c", SUBPROCESS, str(size)],
        env=os.environ | {"LP_NATIVE_VECTOR_WIDTH": str(32 * size)},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=180,
    )
    assert (done.returncode, done.stderr) == (0, "")
