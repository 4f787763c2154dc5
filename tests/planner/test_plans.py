"""The planner, on problems that are only described: whatever it picks keeps to every limit."""

from contextlib import suppress
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from anygemm.backends.simulator import PROFILE_NAMES
from anygemm.core.errors import KernelError, SizeError
from anygemm.core.ops.matmul import Strided
from anygemm.formats import FORMATS
from anygemm.kernels import KERNELS, STORED_KERNELS
from anygemm.kernels.matmul.base import Product
from anygemm.layouts import LAYOUTS, find_packing
from anygemm.planner import plan
from anygemm.planner.devices import recognised
from anygemm.planner.matmul.quantized_rules import ranking
from anygemm.planner.storage import plan_storage, plan_upload
from tests.oracle import caps_of, kernels_on, precision_of, problem_of

GIB = 1 << 30


def assert_within_limits(dispatch, caps):
    assert all(0 < extent <= caps.max_grid for extent in dispatch.grid)
    assert all(-(1 << 31) <= value < 1 << 32 for value in dispatch.params.values())
    for extent in dispatch.buffers.values():
        assert extent.offset % caps.binding_alignment == 0
        assert extent.size <= caps.max_binding_bytes


def assert_sound(found, caps):
    """Limits hold, and the dispatches that write y cover it once, from the right places."""
    problem, blocks = found.problem, []
    n, k = problem.w.n, problem.w.k
    for dispatch in found.dispatches:
        assert_within_limits(dispatch, caps)
        buffers, params = dispatch.buffers, dispatch.params
        for extent in buffers.values():
            if extent.operand == "scratch" and extent.size:
                assert extent.offset + extent.size <= found.scratch_bytes
        if isinstance(dispatch.shader, Product):
            assert dispatch.shader.kernel.refusal(caps) is None
        if "y" in buffers and buffers["y"].operand == "y":
            token, row = divmod(buffers["y"].offset // 4 + params["y_offset"], n)
            assert buffers["x"].offset // 4 + params["x_offset"] == token * k
            assert row == sum(problem.w.slabs[: int(buffers["w"].operand[1:])])
            assert (
                4 * (params["y_offset"] + (params["m"] - 1) * n + params["n"]) <= buffers["y"].size
            )
            assert 4 * (params["x_offset"] + params["m"] * k) <= buffers["x"].size
            blocks.append((token, row, params["m"], params["n"]))
    next_token, next_row = 0, 0
    for token, row, tokens, rows in sorted(blocks):
        assert (token, row) == (next_token, next_row)
        next_token, next_row = (token + tokens, 0) if row + rows == n else (token, row + rows)
    assert (next_token, next_row) == (problem.m, 0)


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(
    profile=st.sampled_from(PROFILE_NAMES),
    limits=st.fixed_dictionaries(
        {},
        optional={
            "max_binding_bytes": st.sampled_from([8 << 20, 128 << 20]),
            "max_shared_bytes": st.just(16 << 10),
            "max_invocations": st.sampled_from([128, 256]),
            "max_grid": st.just(1000),
            "binding_alignment": st.just(256),
        },
    ),
    format=st.sampled_from(list(FORMATS)),
    layout=st.sampled_from([None, *LAYOUTS]),
    m=st.integers(1, 40) | st.integers(1, 3000),
    n=st.integers(1, 20000),
    blocks=st.integers(1, 60),
    data=st.data(),
)
def test_any_problem_gets_a_sound_plan(profile, limits, format, layout, m, n, blocks, data):
    caps = replace(caps_of(f"sim:{profile}"), **limits)
    problem = problem_of(m, format, n, 256 * blocks, caps, layout)
    assert_sound(plan(problem, caps), caps)
    kernel = data.draw(st.sampled_from(["matvec", "packed"]))
    assert_sound(plan(problem._replace(kernel=kernel), caps), caps)
    for rows in set(problem.w.slabs):
        packing = find_packing(FORMATS[format], problem.w.layout)
        for dispatch in plan_upload(packing, rows, problem.w.k, caps):
            assert_within_limits(dispatch, caps)


@pytest.mark.parametrize("profile", PROFILE_NAMES)
@pytest.mark.parametrize(
    ("m", "n", "k"),
    [(40000, 40000, 256), (300000, 16, 8192), (2, 300000, 8192), (8388609, 1, 1), (1, 8388609, 1)],
    ids=["y-past-4GiB", "x-past-4GiB", "w-past-4GiB", "many-tokens", "many-rows"],
)
def test_huge_operands(profile, m, n, k):
    caps = caps_of(f"sim:{profile}")
    for kernel in [None, *kernels_on(f"sim:{profile}")]:
        format, precision = ("Q8_0", "int8") if "int8" in str(kernel) else ("F16", "f16")
        problem = problem_of(m, format, n, k, caps, kernel=kernel, precision=precision)
        assert_sound(plan(problem, caps), caps)


@pytest.mark.parametrize("kernel", ["matvec", "staged", "direct", "few_rows", "one_pass"])
def test_a_codebook_counts_as_shared_memory(kernel):
    caps = caps_of("sim:nvidia")
    problem = problem_of(4, "IQ2_S", 4096, 4096, caps, kernel=kernel)

    def shared_bytes(limit):
        dispatches = plan(problem, replace(caps, max_shared_bytes=limit)).dispatches
        return max(dispatch.shader.program().shared_bytes for dispatch in dispatches)

    wanted, codebook = shared_bytes(caps.max_shared_bytes), FORMATS["IQ2_S"].codebook_bytes
    assert wanted > codebook
    with suppress(KernelError):  # some kernels have no smaller config
        assert shared_bytes(wanted - 1) < wanted
    with pytest.raises(KernelError, match="shared memory"):
        shared_bytes(codebook)


def test_a_view_past_4_gib_is_bound_from_there():
    caps, offset = caps_of("sim:nvidia"), 5 * GIB + 3
    problem = problem_of(3, "F16", 8, 64, caps)._replace(x=Strided("f32", offset, -64, 1))
    first = plan(problem, caps).dispatches[0]
    assert_within_limits(first, caps)
    assert first.buffers["x"].offset + 4 * first.params["x_offset"] == 4 * offset
    assert first.buffers["x"].offset <= 4 * (offset - 2 * 64)


@pytest.mark.parametrize("operand", ["x", "y", "bias"])
def test_a_row_that_no_binding_holds_is_a_size_error(operand):
    caps = caps_of("sim:minimal")
    problem = problem_of(2, "F16", 64, 64, caps)._replace(**{operand: Strided("f32", 0, 1, GIB)})
    with pytest.raises(SizeError, match=f"row of {operand}"):
        plan(problem, caps)


def test_a_weight_row_that_no_binding_holds_is_a_size_error():
    with pytest.raises(SizeError, match="along K"):
        plan_storage(FORMATS["F32"], 1, 1 << 26, None, caps_of("sim:minimal"))


def test_rows_too_long_to_tile_stay_as_they_are():
    stored = plan_storage(FORMATS["F32"], 64, 1 << 23, None, caps_of("sim:minimal"))
    assert (stored.layout, sum(stored.slabs)) == ("rows", 64)


@pytest.mark.parametrize("profile", PROFILE_NAMES)
@pytest.mark.parametrize("format", FORMATS)
def test_a_weight_takes_little_more_than_its_file(profile, format):
    for n, k in [(4096, 14336), (151936, 1024), (576, 1536), (1001, 768), (100, 512), (1, 4096)]:
        stored = plan_storage(FORMATS[format], n, k, None, caps_of(f"sim:{profile}"))
        packing = find_packing(FORMATS[format], stored.layout)
        held = sum(packing.slab_bytes(rows, k) for rows in stored.slabs)
        assert sum(stored.slabs) == n
        codebooks = len(stored.slabs) * FORMATS[format].codebook_bytes
        assert held <= 1.05 * n * FORMATS[format].row_bytes(k) + codebooks


@pytest.mark.parametrize("profile", PROFILE_NAMES)
def test_every_kernel_is_ranked_and_accounted_for(profile):
    caps = caps_of(f"sim:{profile}")
    for m in (1, 8, 64, 4096):
        problem = problem_of(m, "Q4_K", 4096, 4096, caps)
        found = plan(problem, caps)
        assert found == plan(problem, replace(caps))
        assert set(ranking(problem, caps)) == set(KERNELS)
        assert sorted([found.kernel, *found.passed_over]) == sorted(STORED_KERNELS)


@pytest.mark.parametrize("profile", PROFILE_NAMES)
@pytest.mark.parametrize("m", [1, 8, 512])
def test_f32_precision_never_narrows(profile, m):
    caps = caps_of(f"sim:{profile}")
    found = plan(problem_of(m, "Q4_K", 4096, 4096, caps, precision="f32"), caps)
    assert precision_of(found.kernel) == "f32"


# Every matrix config spills on Arc A, so it leaves its matrices unused.
@pytest.mark.parametrize("profile", ["nvidia", "rdna3", "rdna4", "xe2"])
def test_many_tokens_use_the_matrix_cores(profile):
    caps = caps_of(f"sim:{profile}")
    assert precision_of(plan(problem_of(512, "Q4_K", 4096, 4096, caps), caps).kernel) == "f16"


@pytest.mark.parametrize("profile", PROFILE_NAMES)
def test_shapes_share_a_handful_of_shaders(profile):
    caps = caps_of(f"sim:{profile}")
    plans = [plan(problem_of(m, "F16", 64, 64, caps), caps) for m in range(1, 201)]
    assert len({step.shader for found in plans for step in found.dispatches}) <= 16


def test_a_forced_kernel_that_cannot_run_names_those_that_can():
    caps = caps_of("sim:apple")
    with pytest.raises(KernelError, match=r"no cooperative matrices.*These can: .*packed"):
        plan(problem_of(8, "Q4_K", 64, 256, caps, kernel="staged"), caps)


@pytest.mark.parametrize(("lanes", "kept"), [(8, True), (16, False)])
def test_the_software_drivers_broken_matrices_are_dropped(lanes, kept):
    caps = replace(caps_of("sim:arc"), name="llvmpipe (LLVM)", vendor="other", subgroup_size=lanes)
    assert bool(recognised(caps).tiles) == kept
