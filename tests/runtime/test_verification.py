"""A kernel is checked on first use, and one that fails gives way."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import anygemm as ag
from anygemm.bench import measure
from anygemm.bench.dry_run import Setup
from anygemm.bench.report import survey
from anygemm.bench.report.sources import random_sources
from anygemm.bench.suite import Sizes
from anygemm.cli import main
from anygemm.core.errors import DeviceError, KernelError
from anygemm.core.op import TensorSpec
from anygemm.core.ops.matmul import RmsNorm
from anygemm.formats import FORMATS
from anygemm.kernels import CONVOLUTION_KERNELS, KERNELS
from anygemm.kernels.matmul.base import Product
from anygemm.llm import Model
from anygemm.measure import workloads
from anygemm.planner.choose import plan_choice
from anygemm.planner.family import Choice
from anygemm.runtime import discovery, verdicts
from tests import fused
from tests.dense_oracle import GENERAL
from tests.llm.models import write_model
from tests.oracle import Sample, assert_close, check, gaussian, problem_of, simulated


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ANYGEMM_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "set-aside"


def gpu(profile="nvidia", **caps):
    """The simulator itself is never checked, so this one poses as a driver."""
    return simulated(profile, kind="discrete", **caps)


def sabotaged(device, name, how):
    """Its driver gets every program of that name wrong."""
    backend = device._engine().backend
    build, bind, marked = backend.compile, backend.bind, []

    def compile_badly(program):
        if program.name == name and how == "refuses":
            raise DeviceError("The compiler ran out of registers.")
        pipeline = build(program)
        if program.name == name:
            marked.append(pipeline)
        return pipeline

    def bind_badly(pipeline, bindings, params, grid):
        if any(pipeline is it for it in marked):
            if how == "skips an edge" and grid[1] > 1:
                grid = grid[0], grid[1] - 1, grid[2]
            elif how == "gives zeros":
                return None, bindings
        return bind(pipeline, bindings, params, grid)

    def run_badly(launches):
        for launch in launches:
            if type(launch) is not tuple:
                run([launch])
                continue
            for buffer, offset, size in launch[1]:
                before = np.empty(size, np.uint8)
                backend.read(buffer, offset, before)
                if (before == 0xFF).all():  # the output of a trial
                    backend.write(buffer, offset, 0 * before)

    run = backend.run
    backend.compile, backend.bind, backend.run = compile_badly, bind_badly, run_badly
    return device


@pytest.mark.parametrize(
    ("how", "reason"),
    [("gives zeros", "such as 0 for"), ("skips an edge", "such as nan"), ("refuses", "registers")],
)
def test_a_faulty_kernel_gives_way_and_says_why(how, reason):
    device, x, sample = gpu("xe2"), gaussian(40, 64), Sample.random("Q8_0", 150, 64)
    w = sample.on(sabotaged(device, "staged", how))
    assert ag.explain(x, w).kernel == "staged"
    with pytest.warns(RuntimeWarning, match=f"'staged' failed its check.*{reason}"):
        y = ag.linear(x, w)
    assert_close(y, x, sample.values, "f16")
    assert ag.explain(x, w).kernel != "staged"
    assert reason in ag.explain(x, w).passed_over["staged"]
    with pytest.raises(KernelError, match=f"set aside.*{reason}"):
        ag.linear(x, w, kernel="staged")


def skipping(device, name):
    """Its driver silently drops every dispatch of that name, as Metal can."""
    backend = device._engine().backend
    run = backend.run
    backend.run = lambda launches: run([it for it in launches if it.pipeline.program.name != name])
    return device


def test_a_plain_kernel_that_is_skipped_gives_way_to_another():
    x, sample = gaussian(1, 64), Sample.random("Q8_0", 40, 64)
    w = sample.on(skipping(gpu("apple"), "matvec"))
    with pytest.warns(RuntimeWarning, match="'matvec' failed its check"):
        assert_close(ag.linear(x, w), x, sample.values, "f16")


def test_a_skipped_kernel_that_has_no_rival_raises_and_is_not_set_aside(folder):
    w = Sample.random("Q8_0", 40, 64).on(skipping(gpu("apple"), "embedding"))
    with pytest.raises(DeviceError, match=r"'embedding' failed its check.*wrote nothing"):
        ag.embedding([1, 2], w)
    assert not folder.exists()


@pytest.mark.parametrize("n", [16, 400_000])
def test_a_plain_kernel_is_checked_with_its_prologue_where_the_op_has_it(n):
    engine = gpu("apple")._engine()
    plan = engine.sound_plan(problem_of(4, "Q8_0", n, 512, engine.caps, prologue=RmsNorm(1e-5)))
    assert ("rows" in [it.shader.name for it in plan.dispatches]) == (n > 16)
    assert {it for it in engine.compiled if it.name == plan.kernel} == product_shaders(plan)


def _benched(device):
    matrix = workloads.random_matrix("Q8_0", 150, 64, device)
    matrix.on_gpu = False  # one product, not hundreds
    return [measure.measure(matrix, 40).plan.kernel]


def _surveyed(device):
    sources = random_sources(["Q8_0"], [(150, 64)])
    work = survey.Survey(sources, [40], ["rows", "k_major"], Setup(device))
    work.run(lambda step: None, lambda report: None)
    return [cell.kernel for cell in work.report.cells]


@pytest.mark.parametrize("timed_kernels", [_benched, _surveyed])
def test_a_timing_names_the_kernel_that_took_its_place(timed_kernels, monkeypatch):
    monkeypatch.setattr(workloads, "_COLD_BYTES", 1)
    monkeypatch.setattr(survey, "is_gpu", lambda device: False)
    monkeypatch.setattr(survey, "default_sizes", lambda device: Sizes((1,), 1, 16, 256))
    monkeypatch.setattr(survey, "ceiling_trials", lambda engine: {})
    monkeypatch.setattr(survey, "_CONTROL_M", 1)
    with pytest.warns(RuntimeWarning, match="'staged' failed its check"):
        kernels = timed_kernels(sabotaged(gpu("xe2"), "staged", "skips an edge"))
    assert kernels and "staged" not in kernels


def test_a_dense_kernel_is_set_aside_inside_a_recording_and_spares_its_namesake():
    device, a = sabotaged(gpu(), "direct", "refuses"), gaussian(32, 32, dtype=np.float16)
    t = ag.asarray(a, device)
    with device.record() as step:
        with pytest.warns(RuntimeWarning, match="dense direct"), pytest.raises(KernelError):
            ag.matmul(t, t, kernel="direct")
        y = t @ t
    step.run()
    assert_close(y.numpy(), a, a.T.astype(float), "f16")
    w = Sample.random("Q8_0", 32, 32).on(device)
    assert ag.explain(a, w, kernel="direct").kernel == "direct"


@pytest.mark.parametrize("name", ["attend_staged", "one_pass"])
def test_a_language_model_goes_on_without_it(name, tmp_path):
    path = write_model(tmp_path / "m.gguf", layers=1, heads=2, kv_heads=1, head=32)
    expected = Model(path, "sim:minimal").logits(range(20))
    model = Model(path, sabotaged(gpu(), name, "gives zeros"))
    with pytest.warns(RuntimeWarning, match=name) as caught:
        found = model.logits(range(20))
    assert len(caught) == 1
    assert np.linalg.norm(found - expected) < 5e-3 * np.linalg.norm(expected)


def test_the_verdict_outlives_the_process_but_not_the_driver_or_release(monkeypatch, capsys):
    device, x, sample = gpu("xe2"), gaussian(40, 64), Sample.random("Q8_0", 32, 64)
    with pytest.warns(RuntimeWarning, match="delete .*staged.json"):
        ag.linear(x, sample.on(sabotaged(device, "staged", "refuses")))
    assert ag.explain(x, sample.on(gpu("xe2"))).kernel != "staged"
    assert ag.explain(x, sample.on(gpu("xe2", driver="newer"))).kernel == "staged"

    monkeypatch.setattr(discovery, "devices", lambda: [gpu("xe2")])
    with pytest.raises(SystemExit):
        main(["devices"])
    assert "staged: the driver refused it" in capsys.readouterr().out

    monkeypatch.setattr(verdicts, "release", lambda: "99")
    assert ag.explain(x, sample.on(gpu("xe2"))).kernel == "staged"


@pytest.mark.parametrize("damage", [b"", b'{"kernel": "sta', b"[1]", b"\xff\xfe\0", b"[" * 9999])
def test_a_damaged_verdict_is_ignored_and_replaced(damage):
    caps = gpu()._caps
    verdicts.remember(caps, "staged", "why").write_bytes(damage)
    assert verdicts.recalled(caps) == ()
    path = verdicts.remember(caps, "staged", "why")
    assert verdicts.recalled(caps) == (("staged", "why"),)
    assert json.loads(path.read_bytes())["version"] == 1


def test_a_cache_that_cannot_be_written_costs_only_the_memory_of_it(folder):
    folder.parent.write_text("not a folder")
    x, sample = gaussian(40, 64), Sample.random("Q8_0", 32, 64)
    with pytest.warns(RuntimeWarning, match=r"may mend it\.$"):
        y = ag.linear(x, sample.on(sabotaged(gpu("xe2"), "staged", "refuses")))
    assert_close(y, x, sample.values, "f16")


def fast_shaders(engine):
    return {it for it in engine.compiled if isinstance(it, Product) and not it.kernel.is_plain}


@pytest.mark.parametrize("kernel", [name for name, it in KERNELS.items() if not it.is_plain])
def test_a_sound_kernel_passes_once_on_the_pipeline_that_is_then_used(kernel, monkeypatch):
    device, sample = gpu(), Sample.random("Q4_K", 24, 512)
    w, engine, x = sample.on(device), device._engine(), gaussian(3, 512)
    options = {"kernel": kernel, "precision": "int8", "activation": "gelu", "bias": gaussian(24)}
    ag.linear(x, w, **options)
    assert len(engine.sound) == 1
    assert fast_shaders(engine) == engine.sound
    monkeypatch.setattr("anygemm.runtime.verification.first_use_fault", None)
    ag.linear(x, sample.on(device), **options)


@pytest.mark.parametrize("format", [name for name in FORMATS if name != "F32"])
def test_no_format_raises_a_false_alarm(format):
    device = gpu()
    check(gaussian(2, 256), Sample.random(format, 20, 256), device)
    assert device._engine().sound


@pytest.mark.parametrize("k", [24, 1000])
def test_pipelined_passes_on_a_miniature_that_it_takes(k):
    device, a, b = gpu(), gaussian(2, 20, k, dtype="f2"), gaussian(2, k, 200, dtype="f2")
    ag.matmul(a, b, device=device, kernel="pipelined")
    assert len(device._engine().sound) == 1


@pytest.mark.parametrize("kernel", [n for n in GENERAL if not CONVOLUTION_KERNELS[n].is_plain])
def test_sound_dense_kernels_pass_with_views_patches_and_endings(kernel):
    device = gpu(max_bindings=8)

    def halves(*shape):
        return ag.asarray(gaussian(*shape, dtype=np.float16), device)

    ag.matmul(halves(3, 1, 40, 32)[:, :, ::-1], halves(3, 24, 32).mT, kernel=kernel)
    ag.gemm(halves(16, 32), halves(32, 16), halves(16), alpha=2.0, beta=-1.0, kernel=kernel)
    ag.conv2d(halves(2, 8, 9, 41), halves(16, 8, 3, 2), halves(16), 2, 1, (1, 2), kernel=kernel)
    fused.multiply(
        halves(16, 32), halves(32, 16), out=halves(16, 16), activation="silu",
        residual=halves(16, 16), residual_first=True,
    )  # fmt: skip
    assert len(device._engine().sound) == 4


def product_shaders(plan):
    return {it.shader for it in plan.dispatches if isinstance(it.shader, Product)}


def assert_small_twin(plan, caps):
    (shader,) = product_shaders(plan)
    small = plan.problem.miniature(shader.kernel)
    twin = plan_choice(small, caps, Choice(shader.kernel, plan.splits), "", {})
    assert product_shaders(twin) == {shader}
    for spec in (*small.inputs.values(), *small.outputs.values()):
        if isinstance(spec, TensorSpec):
            assert 0 <= spec.view.reach().start < spec.view.reach().stop < 2 << 20


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.integers(1, 9000), st.integers(1, 20000), st.integers(1, 100), st.booleans())
def test_a_miniature_shares_the_shader_of_a_weight(m, n, blocks, odd):
    engine = ag.device("sim:nvidia")._engine()
    problem = problem_of(m, "Q4_K", n, 256 * blocks, engine.caps)
    problem = problem._replace(x=problem.x._replace(offset=1_000_000 + odd))
    assert_small_twin(engine.plan(problem), engine.caps)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(2, 700), min_size=3, max_size=3), st.sampled_from([1, 8]), st.data())
def test_a_miniature_shares_the_shader_of_a_dense_product(sizes, unit, data):
    m, n, k = (unit * size for size in sizes)
    orders = [data.draw(st.sampled_from("CF")) for _ in "ab"]
    a, b = np.empty((m, k), np.float16, orders[0]), np.empty((k, n), np.float16, orders[1])
    caps = ag.device("sim:nvidia")._engine().caps
    assert_small_twin(ag.explain(a, b, device="sim:nvidia"), caps)
