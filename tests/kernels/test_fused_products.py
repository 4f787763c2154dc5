"""Products with a prologue and an epilogue, against float64."""

import numpy as np
import pytest

import anygemm as ag
from anygemm import planner
from anygemm.core.errors import KernelError
from anygemm.core.ops.matmul import (
    BatchAxis,
    Dense,
    DenseMatmul,
    Glu,
    PostNorm,
    QuantizedMatmul,
    RmsNorm,
    Strided,
)
from anygemm.planner.choose import plan_choice
from anygemm.planner.family import Choice
from anygemm.runtime import verification
from tests import oracle
from tests.oracle import ACTIVATIONS, GUARD, NORM_BOUND, Sample, caps_of, configured, gaussian

EPSILON = 0.25  # large enough to show


def after(prologue, both, norm):
    """`both` is x and then up, along its last axis."""
    x, up = np.split(both.astype(float), 2, -1)
    if prologue == "norm":
        return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + EPSILON) * norm
    return ACTIVATIONS[prologue](x) * up if prologue else x


def described(prologue, k):
    return RmsNorm(EPSILON) if prologue == "norm" else prologue and Glu(prologue, k)


def run(device, op, choice, arrays, slabs=None):
    """The plan, and y's whole buffer. A residual without an array lies in y's."""
    engine = ag.device(device)._engine()
    tensors = {name: ag.asarray(it, device) for name, it in arrays.items()}
    plan = plan_choice(op, engine.caps, choice, "under test", {}) if choice else engine.plan(op)
    memory = {"residual": tensors["y"]._memory, "scratch": engine.allocate(plan.scratch_bytes)}
    memory |= {name: it._memory for name, it in tensors.items()} | (slabs or {})
    with engine:
        engine.backend.run(engine.bind(plan.dispatches, memory))
    return plan, tensors["y"].numpy()


def check(device, kernel, prologue, residual, m=3, n=36, k=768, format="Q4_K", **more):
    """`residual` is None, "y" or "apart". Returns the plan."""
    sample, dtype = Sample.random(format, n, k), more.get("dtype", "f32")
    both = more.get("both", gaussian(m, 2 * k) * np.arange(1, m + 1)[:, None])
    both, norm = both.astype({"f32": np.float32, "f16": np.float16}[dtype]), gaussian(k) + 1
    product = after(prologue, both, norm) @ sample.values.T
    size = np.sqrt(np.mean(product**2, -1, keepdims=True))
    added, bias = (gaussian(m, n, seed=2) * size).astype(np.float32), gaussian(n, seed=3)
    frame = np.full((m + 1, n + 4), GUARD, np.float32)
    frame[:m, 4:] = added if residual == "y" else np.nan
    w, y = sample.on(device), Strided("f32", 4, n + 4, 1)
    choice = kernel if isinstance(kernel, Choice) else None
    name = choice.kernel.name if choice else kernel
    op = QuantizedMatmul(
        m,
        w._stored,
        Strided(dtype, 0, 2 * k, 1),
        y,
        Strided("f32", 0, 0, 1) if "activation" in more else None,
        more.get("activation"),
        oracle.precision_of(name),
        name,
        residual={None: None, "y": y, "apart": Strided("f32", 0, n, 1)}[residual],
        prologue=described(prologue, k),
    )
    arrays = {"x": both, "norm": norm, "bias": bias, "y": frame}
    arrays |= {"residual": added} if residual == "apart" else {}
    plan, found = run(device, op, choice, arrays, w._slabs[()])
    want = ACTIVATIONS[op.activation](product + bias) if op.bias else product
    error = np.linalg.norm(found[:m, 4:] - (want + added if residual else want), axis=-1)
    assert (error <= 2 * NORM_BOUND[op.precision] * np.linalg.norm(product, axis=-1)).all()
    assert (found[m] == GUARD).all() and (found[:, :4] == GUARD).all()
    return plan


def names(plan):
    return [dispatch.shader.name for dispatch in plan.dispatches]


@pytest.mark.parametrize("kernel", oracle.kernels_on("sim:nvidia"))
@pytest.mark.parametrize(("prologue", "residual"), [("norm", "apart"), ("silu", "y")])
def test_every_kernel(kernel, prologue, residual):
    check("sim:nvidia", kernel, prologue, residual)


@pytest.mark.parametrize("kernel", ["matvec", "one_pass", "few_rows", "direct", "matvec_int8"])
@pytest.mark.parametrize("prologue", ["norm", "gelu_tanh"])
def test_ragged_halves_with_splits_and_the_whole_epilogue(kernel, prologue):
    ragged = {"n": 19, "k": 171, "format": "F16"} if "int8" not in kernel else {"n": 19}
    for splits in (1, 2):
        choice = configured(kernel, "sim:nvidia", splits)
        check("sim:nvidia", choice, prologue, "y", dtype="f16", activation="relu", **ragged)


@pytest.mark.parametrize("device", ["vulkan", "webgpu", "sim:minimal"])
@pytest.mark.parametrize(("kernel", "prologue"), [("matvec", "norm"), ("packed", "silu")])
def test_other_devices(device, kernel, prologue):
    check(device, oracle.quick(kernel, device), prologue, "y", k=160, format="Q8_0")


@pytest.mark.parametrize("kernel", ["matvec", "one_pass", "few_rows", "direct", "matvec_int8"])
@pytest.mark.parametrize("prologue", ["norm", "silu"])
def test_values_beyond_f16_stay_finite(kernel, prologue):
    both = np.array([[40000.0], [1e9], [0.0], [1e-12]]) * np.ones(512)
    check("sim:nvidia", kernel, prologue, None, m=4, k=256, both=both)


@pytest.mark.parametrize(
    ("kernel", "m", "has_norm", "has_gain", "passes"),
    [
        ("one_pass", 1, True, True, ["one_pass"]),
        ("one_pass", 1, False, False, ["one_pass"]),
        ("few_rows", 3, True, False, ["prepare", "few_rows"]),
        ("direct", 3, False, True, ["prepare", "direct"]),
        ("matvec", 3, True, True, ["rows", "matvec"]),
    ],
)
def test_a_post_norm_joins_the_stream_and_writes_it(kernel, m, has_norm, has_gain, passes):
    n, k, device = 36, 768, "sim:nvidia"
    sample, engine = Sample.random("Q4_K", n, k), ag.device(device)._engine()
    given = {
        "x": gaussian(m, k) * np.arange(1, m + 1, dtype=np.float32)[:, None],
        "stream": gaussian(m, k, seed=2),
        "post_norm": gaussian(k, seed=3),
        "norm": gaussian(k, seed=4),
        "gain": np.float32([0.75]),
        "joined": np.full((m, k), np.nan, np.float32),
        "y": np.full((m, n), np.nan, np.float32),
    }
    w = sample.on(device)
    op = QuantizedMatmul(
        m,
        w._stored,
        Strided("f32", 0, k, 1),
        Strided("f32", 0, n, 1),
        kernel=kernel,
        prologue=RmsNorm(EPSILON) if has_norm else None,
        post_norm=PostNorm(EPSILON, has_gain),
    )
    tensors, plan = {name: ag.asarray(it, device) for name, it in given.items()}, engine.plan(op)
    engine.run(op, {name: it._memory for name, it in tensors.items()} | w._slabs[()])
    joined = given["stream"] + after("norm", np.tile(given["x"], 2), given["post_norm"])
    joined *= 0.75 if has_gain else 1
    x = after(has_norm and "norm", np.tile(joined, 2), given["norm"])
    np.testing.assert_allclose(tensors["joined"].numpy(), joined, atol=1e-5)
    oracle.assert_close(tensors["y"].numpy(), x, sample.values, "f16")
    assert names(plan)[:2] == passes
    assert verification.fault(engine, plan) is None


def test_a_bias_and_a_residual_are_refused_on_four_bindings():
    with pytest.raises(KernelError, match="need 5 bindings"):
        check("sim:minimal", "matvec", None, "y", activation="relu")


@pytest.mark.parametrize(("device", "dtype"), [("sim:nvidia", "f16"), ("sim:minimal", "f32")])
@pytest.mark.parametrize(("prologue", "shared"), [("norm", True), ("gelu", False)])
def test_dense_batches(device, dtype, prologue, shared):
    m, n, k, kind = 5, 12, 40, {"f32": np.float32, "f16": np.float16}[dtype]
    both, w = gaussian(1 if shared else 2, m, 2 * k, dtype=kind), gaussian(2, n, k, dtype=kind)
    op = DenseMatmul(
        m,
        Dense(n, k, Strided(dtype, 0, k, 1)),
        Strided(dtype, 0, 2 * k, 1),
        Strided("f32", 0, n, 1),
        precision=dtype,
        batch=(BatchAxis(2, 0 if shared else m * 2 * k, n * k, m * n),),
        prologue=described(prologue, k),
    )
    arrays = {"x": both, "w": w, "norm": gaussian(k), "y": np.full((2, m, n), np.nan, np.float32)}
    plan, y = run(device, op, None, arrays)
    oracle.assert_close(y, after(prologue, both, gaussian(k)), w.astype(float), dtype)
    assert verification.fault(ag.device(device)._engine(), plan) is None


@pytest.mark.parametrize("m", [1, 8, 512])
@pytest.mark.parametrize("prologue", ["norm", "silu"])
def test_the_miniature_has_the_same_shader_and_passes(m, prologue):
    caps, y = caps_of("sim:nvidia"), Strided("f32", 0, 4096, 1)
    op = oracle.problem_of(m, "Q4_K", 4096, 12288, caps, prologue=described(prologue, 12288))
    plan = planner.plan(op._replace(x=Strided("f32", 0, 2 * 12288, 1), residual=y), caps)
    small = plan.problem.miniature(plan.chosen)
    twin = plan_choice(small, caps, Choice(plan.chosen, plan.splits), "under test", {})
    assert names(twin) == names(plan)
    at = names(plan).index(plan.kernel)
    assert twin.dispatches[at].shader == plan.dispatches[at].shader
    if m == 1:
        assert verification.fault(ag.device("sim:nvidia")._engine(), plan) is None


@pytest.mark.parametrize("prologue", ["norm", "silu"])
def test_a_prologue_and_a_residual_cost_no_dispatch(prologue):
    assert names(check("sim:nvidia", "one_pass", prologue, "y", m=1)) == ["one_pass"]
    assert names(check("sim:nvidia", "few_rows", prologue, "y")) == ["prepare", "few_rows"]
    assert names(check("sim:minimal", "matvec", prologue, None, m=1)) == ["matvec"]


@pytest.mark.parametrize("device", ["sim:nvidia", "sim:rdna3"])
@pytest.mark.parametrize(("tokens", "format"), [(1, "Q8_0"), (2, "Q6_K"), (8, "Q4_0")])
def test_one_pass_counts_each_square_once(device, tokens, format):
    fields = {"block_n": 32, "subgroups": 4, "row_groups": 2, "ahead": 8 * (tokens < 8)}
    choice = configured("one_pass", device, block_m=tokens, **fields)
    check(device, choice, "norm", "y", m=tokens + 1, k=oracle.ragged_k(format), format=format)


@pytest.mark.parametrize("kernel", ["few_rows", "direct", "matvec_int8"])
def test_a_norm_of_a_row_that_passes_the_registers(kernel):
    device = oracle.simulated("nvidia", max_invocations=128)
    check(device, kernel, "norm", None, m=2, n=16, k=5120)


def test_direct_gives_each_tile_of_tokens_its_own_residuals():
    choice = configured("direct", "sim:nvidia", block_m=96, block_n=64, subgroups=2)
    check("sim:nvidia", choice, None, "y", m=100, n=68, k=256)
